# Learns classes from the shipped detector's backbone. Pass --data DIR.
_base_ = "classifier_cmt_ti_small.py"

model = dict(
    backbone=dict(arch="micro", init_cfg=dict(type="Pretrained", checkpoint="cmt_dense://micro")),
    head=dict(in_channels=192),
)
