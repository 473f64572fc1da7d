# RetinaNet on PVTv2-B2, with CMT-S's recipe, for comparison.
_base_ = ["retinanet_cmt_s_coco.py", "_base_/peers.py"]

model = dict(
    backbone=dict(_delete_=True, **_base_.peers.pvtv2_b2),
    neck=dict(in_channels=[64, 128, 320, 512]),
)
