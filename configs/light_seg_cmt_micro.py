# Learns to label pixels from the shipped detector's backbone and neck. Pass --data DIR.
_base_ = "light_seg_cmt_n_small.py"

weights = dict(type="Pretrained", checkpoint="cmt_dense://micro")
model = dict(
    backbone=dict(arch="micro", frozen_stages=0, init_cfg=dict(weights, _delete_=True)),
    neck=dict(
        type="cmt_dense.SumNeck",
        in_channels=[32, 64, 128, 192],
        out_channels=64,
        start_level=1,
        init_cfg=weights,
    ),
    decode_head=dict(in_channels=[32, 64, 64, 64]),
)

optim_wrapper = dict(optimizer=dict(interval=4), paramwise_cfg=dict(backbone_lr_mult=0.25))
