# UPerNet on ResNet-50, with CMT-S's recipe, for comparison.
_base_ = ["upernet_cmt_s_ade20k.py", "_base_/peers.py"]

model = dict(
    backbone=dict(_delete_=True, **_base_.peers.r50, norm_cfg=dict(type="SyncBN")),
    decode_head=dict(in_channels=[256, 512, 1024, 2048]),
    auxiliary_head=dict(in_channels=1024),
)
