# Learns to label pixels from a few hundred images, from scratch, on a CPU. Pass --data DIR.
_base_ = ["_base_/segmenter_cmt_s.py", "_base_/ade20k.py", "_base_/segmentation_runtime.py"]

image_size = (256, 192)
epochs = 24
benchmark = None

model = dict(
    data_preprocessor=dict(size=None, size_divisor=32),
    backbone=dict(arch="ti", init_cfg=None, norm_cfg=dict(type="BN"), drop_path_rate=0.0),
    decode_head=dict(
        type="cmt_dense.TransposedConvHead",
        in_channels=[46, 92, 184, 368],
        channels=48,
        num_classes=150,
        dropout_ratio=0.0,
        loss_decode=dict(type="cmt_dense.BalancedLoss"),
    ),
)

# Small, nearly whole images teach far more in a short run than sharp crops of the same area.
train_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="LoadAnnotations"),
    dict(type="RandomResize", scale=image_size, ratio_range=(1.0, 1.35), keep_ratio=True),
    dict(type="RandomCrop", crop_size=image_size[::-1]),
    dict(type="RandomFlip", prob=0.5),
    dict(
        type="PhotoMetricDistortion",
        brightness_delta=20,
        contrast_range=(0.75, 1.25),
        saturation_range=(0.75, 1.25),
        hue_delta=4,
    ),
    dict(type="PackSegInputs"),
]
test_pipeline = _base_.test_pipeline
test_pipeline[1].scale = image_size
tta_pipeline = None  # --tta then merges an image with its mirror

# On a CPU, worker processes would only take cores from the training itself.
default_workers = 0
in_process = dict(num_workers=0, persistent_workers=False)
train_dataloader = dict(
    batch_size=4,
    sampler=dict(type="DefaultSampler"),
    dataset=dict(pipeline=train_pipeline),
    **in_process,
)
val_dataloader = dict(dataset=dict(pipeline=test_pipeline), **in_process)
test_dataloader = val_dataloader

optim_wrapper = dict(
    optimizer=dict(type="cmt_dense.Muon", lr=4e-3, betas=(0.9, 0.99), weight_decay=0.05),
    paramwise_cfg=dict(
        custom_keys={
            "position_bias": dict(muon=False),
            "upsamples": dict(muon=False),
            "conv_seg": dict(muon=False),
        }
    ),
    clip_grad=dict(_delete_=True, max_norm=5),
)
auto_scale_lr = dict(base_batch_size=4)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.01, by_epoch=False, end=50),
    dict(type="PolyLR", power=1.0, end=epochs, convert_to_iter_based=True),
]
train_cfg = dict(_delete_=True, type="EpochBasedTrainLoop", max_epochs=epochs, val_interval=4)
log_processor = dict(by_epoch=True)
default_hooks = dict(
    logger=dict(log_metric_by_epoch=True), checkpoint=dict(by_epoch=True, interval=4)
)
