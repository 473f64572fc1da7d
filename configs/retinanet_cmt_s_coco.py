# RetinaNet on CMT-S, for boxes on COCO, as in the paper.
_base_ = [
    "mmdet::_base_/models/retinanet_r50_fpn.py",
    "_base_/coco_detection.py",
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
    bbox_head=dict(loss_cls=dict(type="cmt_dense.ChunkedFocalLoss")),  # mmdet's, in less memory
)

# As in PVT's RetinaNet.
optim_wrapper = dict(optimizer=dict(weight_decay=1e-4))

benchmark = dict(classes=80, first="person")  # on these classes, the recipe runs as published
