# Learns classes from a few thousand images, from scratch, on a CPU. Pass --data DIR.
_base_ = "_base_/classification.py"

side = 64
epochs = 10

model = dict(
    backbone=dict(arch="ti", drop_path_rate=0.0), head=dict(in_channels=368), train_cfg=None
)

train_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(
        type="RandomResizedCrop",
        scale=side,
        crop_ratio_range=(0.5, 1.0),
        backend="pillow",
        interpolation="bicubic",
    ),
    dict(type="RandomFlip", prob=0.5),
    dict(type="PackInputs"),
]
test_pipeline = _base_.test_pipeline
test_pipeline[1].scale = side * 256 // 224
test_pipeline[2].crop_size = side

# On a CPU, worker processes would only take cores from the training itself.
default_workers = 0
in_process = dict(num_workers=0, persistent_workers=False)
train_dataloader = dict(batch_size=32, dataset=dict(pipeline=train_pipeline), **in_process)
val_dataloader = dict(dataset=dict(pipeline=test_pipeline), **in_process)
test_dataloader = val_dataloader

optim_wrapper = dict(optimizer=dict(fused=True), clip_grad=dict(max_norm=5))
auto_scale_lr = dict(base_batch_size=32)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.01, by_epoch=False, end=50),
    dict(type="CosineAnnealingLR", end=epochs, convert_to_iter_based=True),
]
train_cfg = dict(max_epochs=epochs, val_interval=2)
