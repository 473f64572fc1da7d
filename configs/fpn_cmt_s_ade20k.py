# Semantic FPN on CMT-S, for ADE20K.
# It is as PVT reports it: 80,000 steps at batch 16.
_base_ = ["_base_/segmenter_cmt_s.py", "_base_/ade20k.py", "_base_/segmentation_runtime.py"]

model = dict(
    neck=dict(type="FPN", in_channels=[64, 128, 256, 512], out_channels=256, num_outs=4),
    decode_head=dict(
        type="FPNHead",
        in_channels=[256, 256, 256, 256],
        in_index=[0, 1, 2, 3],
        feature_strides=[4, 8, 16, 32],
        channels=128,
        num_classes=150,
        norm_cfg=dict(type="SyncBN"),
    ),
)

optim_wrapper = dict(optimizer=dict(lr=1e-4, weight_decay=1e-4))
param_scheduler = [dict(type="PolyLR", power=0.9, by_epoch=False, end=80000)]
train_cfg = dict(max_iters=80000, val_interval=8000)
default_hooks = dict(checkpoint=dict(interval=8000))
