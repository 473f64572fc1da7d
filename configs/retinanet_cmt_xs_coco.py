# RetinaNet on CMT-XS, for boxes on COCO.
_base_ = "retinanet_cmt_s_coco.py"

model = dict(
    backbone=dict(
        arch="xs",
        drop_path_rate=0.08,
        init_cfg=dict(
            checkpoint="https://github.com/ggjy/CMT.pytorch/releases/download/release-v1/cmt_xs.pth",
        ),
    ),
    neck=dict(in_channels=[52, 104, 208, 416]),
)
