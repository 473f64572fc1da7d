# Mask R-CNN on CMT-B, for boxes and masks on COCO.
_base_ = "mask_rcnn_cmt_s_coco.py"

model = dict(
    backbone=dict(
        arch="b",
        drop_path_rate=0.25,
        init_cfg=dict(
            checkpoint="https://github.com/ggjy/CMT.pytorch/releases/download/release-v1/cmt_base.pth",
        ),
    ),
    neck=dict(in_channels=[76, 152, 304, 608]),
)
