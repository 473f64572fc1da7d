# Mask R-CNN on ResNet-50, with CMT-S's recipe, for comparison.
_base_ = ["mask_rcnn_cmt_s_coco.py", "_base_/peers.py"]

model = dict(
    backbone=dict(_delete_=True, **_base_.peers.r50, frozen_stages=1, norm_eval=True),
    neck=dict(in_channels=[256, 512, 1024, 2048]),
)
