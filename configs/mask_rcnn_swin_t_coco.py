# Mask R-CNN on Swin-T, with CMT-S's recipe, for comparison.
_base_ = ["mask_rcnn_cmt_s_coco.py", "_base_/peers.py"]

model = dict(
    backbone=dict(_delete_=True, **_base_.peers.swin_t),
    neck=dict(in_channels=[96, 192, 384, 768]),
)
