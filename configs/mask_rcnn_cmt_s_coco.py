# Mask R-CNN on CMT-S, for boxes and masks on COCO, as in the paper.
_base_ = [
    "mmdet::_base_/models/mask-rcnn_r50_fpn.py",
    "_base_/coco_instance.py",
    "_base_/schedule_1x.py",
    "_base_/runtime.py",
]

model = dict(
    backbone=dict(
        _delete_=True,
        type="cmt_dense.CMT",
        arch="s",
        drop_path_rate=0.1,
        norm_eval=True,  # two images a device are too few for BatchNorm's statistics
        init_cfg=dict(
            type="Pretrained",
            checkpoint="https://github.com/ggjy/CMT.pytorch/releases/download/release-v1/cmt_small.pth",
        ),
    ),
    neck=dict(in_channels=[64, 128, 256, 512]),
)

benchmark = dict(classes=80, first="person")  # on these classes, the recipe runs as published
