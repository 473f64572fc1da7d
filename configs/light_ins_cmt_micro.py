# Fine-tunes the shipped detector on your instance masks, under a new mask head. Pass --data DIR.
_base_ = "light_ins_cmt_n_small.py"

weights = dict(type="Pretrained", checkpoint="cmt_dense://micro")
model = dict(
    backbone=dict(arch="micro", frozen_stages=0, max_keys=64, init_cfg=weights),
    neck=dict(in_channels=[64, 128, 192], init_cfg=weights),
    bbox_head=dict(init_cfg=weights),
)

optim_wrapper = dict(optimizer=dict(interval=4), paramwise_cfg=dict(backbone_lr_mult=0.6))
