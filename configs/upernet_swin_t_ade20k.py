# UPerNet on Swin-T, with CMT-S's recipe, for comparison.
_base_ = ["upernet_cmt_s_ade20k.py", "_base_/peers.py"]

model = dict(
    backbone=dict(_delete_=True, **_base_.peers.swin_t),
    decode_head=dict(in_channels=[96, 192, 384, 768]),
    auxiliary_head=dict(in_channels=384),
)
