# UPerNet on PVTv2-B2, with CMT-S's recipe, for comparison.
_base_ = ["upernet_cmt_s_ade20k.py", "_base_/peers.py"]

model = dict(
    backbone=dict(_delete_=True, **_base_.peers.pvtv2_b2),
    decode_head=dict(in_channels=[64, 128, 320, 512]),
    auxiliary_head=dict(in_channels=320),
)
