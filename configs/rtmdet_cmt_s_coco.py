# RTMDet on CMT-S, from the published weights, for 8 GPUs. It has not been trained to the end.
_base_ = "_base_/rtmdet.py"

image_size = (640, 640)
epochs = 100

model = dict(
    backbone=dict(
        arch="s",
        drop_path_rate=0.1,
        init_cfg=dict(
            type="Pretrained",
            checkpoint="https://github.com/ggjy/CMT.pytorch/releases/download/release-v1/cmt_small.pth",
        ),
    ),
    neck=dict(in_channels=[128, 256, 512], out_channels=192, num_csp_blocks=2, use_depthwise=False),
    bbox_head=dict(in_channels=192, feat_channels=192, stacked_convs=2),
    test_cfg=dict(score_thr=0.001, nms=dict(iou_threshold=0.65)),
)

train_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="LoadAnnotations"),
    dict(type="cmt_dense.Mosaic", scale=image_size, ratio_range=(0.3, 2.5)),
    dict(type="YOLOXHSVRandomAug"),
    dict(type="RandomFlip", prob=0.5),
    dict(type="PackDetInputs"),
]
test_pipeline = _base_.test_pipeline
test_pipeline[1].scale = image_size
train_dataloader = dict(batch_size=16, dataset=dict(pipeline=train_pipeline))
val_dataloader = dict(dataset=dict(pipeline=test_pipeline))
test_dataloader = val_dataloader

optim_wrapper = dict(
    type="OptimWrapper",
    optimizer=dict(type="AdamW", lr=1e-3, weight_decay=0.05),
    constructor="cmt_dense.GroupedOptimWrapperConstructor",
    paramwise_cfg=dict(
        norm_decay_mult=0.0,
        bias_decay_mult=0.0,
        custom_keys={"position_bias": dict(decay_mult=0.0)},
    ),
    clip_grad=dict(max_norm=10),
)
auto_scale_lr = dict(enable=False, base_batch_size=128)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.001, by_epoch=False, end=1000),
    dict(type="CosineAnnealingLR", eta_min=5e-5, end=epochs, convert_to_iter_based=True),
]
train_cfg = dict(type="EpochBasedTrainLoop", max_epochs=epochs, val_interval=5)
val_cfg, test_cfg = dict(type="ValLoop"), dict(type="TestLoop")
custom_hooks = [
    dict(type="EMAHook", ema_type="ExpMomentumEMA", momentum=2e-4, update_buffers=True, priority=49)
]
