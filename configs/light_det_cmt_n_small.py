# Learns boxes from a few hundred images, from scratch, on a CPU. Pass --data DIR.
_base_ = ["_base_/coco_detection.py", "_base_/runtime.py"]

image_size = (352, 256)
epochs = 100

model = dict(
    type="RTMDet",
    use_syncbn=False,
    data_preprocessor=dict(
        type="DetDataPreprocessor",
        mean=[123.675, 116.28, 103.53],
        std=[58.395, 57.12, 57.375],
        bgr_to_rgb=True,
        pad_size_divisor=32,
    ),
    backbone=dict(type="cmt_dense.CMT", arch="n", out_indices=(1, 2, 3)),
    # In 8 minutes on Aquarium, mmdet's own RTMDet neck and head reached half of this pair's AP50.
    neck=dict(type="cmt_dense.SumNeck", in_channels=[48, 96, 160], out_channels=64),
    bbox_head=dict(type="cmt_dense.LightHead", num_classes=80, in_channels=64),
    test_cfg=dict(
        nms_pre=1000,
        min_bbox_size=0,
        score_thr=0.003,
        nms=dict(type="nms", iou_threshold=0.55),
        box_voting=True,  # worth 0.002 to 0.018 AP, for the same weights on four sets
        max_per_img=100,
    ),
)

train_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="LoadAnnotations"),
    # Short runs lost 0.07 AP on BCCD without mosaics, and about 0.02 on Aquarium with colour=0.2.
    dict(type="cmt_dense.Mosaic", scale=image_size),
    dict(type="RandomFlip", prob=0.5),
    dict(type="PackDetInputs"),
]
test_pipeline = _base_.test_pipeline
test_pipeline[1].scale = image_size

# On a CPU, worker processes would only take cores from the training itself.
default_workers = 0
in_process = dict(num_workers=0, persistent_workers=False)
train_dataloader = dict(batch_size=8, dataset=dict(pipeline=train_pipeline), **in_process)
val_dataloader = dict(dataset=dict(pipeline=test_pipeline), **in_process)
test_dataloader = val_dataloader

# AdamW, at the one rate tried, had AP 0.30 on BCCD where Muon had 0.40. A moving average of the
# weights changed nothing in runs of up to 15 minutes.
optim_wrapper = dict(
    type="cmt_dense.AutoPrecisionOptimWrapper",
    optimizer=dict(type="cmt_dense.Muon", lr=7e-3, betas=(0.9, 0.99), weight_decay=0.05),
    constructor="cmt_dense.GroupedOptimWrapperConstructor",
    paramwise_cfg=dict(
        norm_decay_mult=0.0,
        bias_decay_mult=0.0,
        custom_keys={
            "position_bias": dict(decay_mult=0.0, muon=False),
            "bbox_head.to_": dict(muon=False),
        },
    ),
    clip_grad=dict(max_norm=10),
)
auto_scale_lr = dict(enable=False, base_batch_size=8)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.01, by_epoch=False, end=100),
    dict(type="PolyLR", power=1.0, end=epochs, convert_to_iter_based=True),
]
train_cfg = dict(type="EpochBasedTrainLoop", max_epochs=epochs, val_interval=20)
val_cfg, test_cfg = dict(type="ValLoop"), dict(type="TestLoop")
default_hooks = dict(checkpoint=dict(interval=20))
