# Learns to label pixels from a few hundred images, from scratch, on a CPU. Pass --data DIR.
_base_ = "transposed_cmt_ti_small.py"

image_size = (384, 288)

model = dict(
    backbone=dict(arch="n"),
    decode_head=dict(
        type="cmt_dense.LightSegHead",
        in_channels=[16, 48, 96, 160],
        channels=32,  # 64 scored the same on CamVid
        dilations=(1, 2, 4),
    ),
)

train_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="LoadAnnotations"),
    dict(
        type="cmt_dense.ScaledCrop",
        scale=image_size,
        ratio_range=(0.45, 2.2),  # worth 10 mIoU on CamVid at twice the size; costs 2 at half
        balance=1.0,
        colour=0.2,
    ),
    dict(type="RandomFlip", prob=0.5),
    dict(type="PackSegInputs"),
]
test_pipeline = _base_.test_pipeline
test_pipeline[1].scale = image_size
train_dataloader = dict(batch_size=8, dataset=dict(pipeline=train_pipeline))
val_dataloader = dict(dataset=dict(pipeline=test_pipeline))
test_dataloader = val_dataloader

optim_wrapper = dict(type="cmt_dense.AutoPrecisionOptimWrapper", optimizer=dict(lr=7e-3))
auto_scale_lr = dict(base_batch_size=8)
