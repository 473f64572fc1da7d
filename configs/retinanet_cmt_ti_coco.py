# RetinaNet on CMT-Ti, for boxes on COCO.
_base_ = "retinanet_cmt_s_coco.py"

model = dict(
    backbone=dict(
        arch="ti",
        init_cfg=dict(
            checkpoint="https://github.com/ggjy/CMT.pytorch/releases/download/release-v1/cmt_tiny.pth",
        ),
    ),
    neck=dict(in_channels=[46, 92, 184, 368]),
)
