# RetinaNet on Swin-T, with CMT-S's recipe, for comparison.
_base_ = ["retinanet_cmt_s_coco.py", "_base_/peers.py"]

model = dict(
    # Each returned stage has a norm, and DDP allows none that is unused.
    backbone=dict(_delete_=True, **_base_.peers.swin_t, out_indices=(1, 2, 3)),
    neck=dict(in_channels=[192, 384, 768], start_level=0),
)
