"""Users' configs that inherit a stock one, and change only the backbone and the widths after it."""

from pathlib import Path

from tests.helpers import TINY, WIDTHS

NECK = dict(neck=dict(in_channels=WIDTHS))
THREE_LEVELS = dict(backbone=dict(out_indices=(1, 2, 3)), neck=dict(in_channels=WIDTHS[1:]))
AUXILIARY = dict(auxiliary_head=dict(in_channels=WIDTHS[2]))
SWAPS = {
    "faster_rcnn": ("mmdet::faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py", NECK),
    "cascade_mask_rcnn": ("mmdet::cascade_rcnn/cascade-mask-rcnn_r50_fpn_1x_coco.py", NECK),
    "fcos": ("mmdet::fcos/fcos_r50-caffe_fpn_gn-head_1x_coco.py", NECK),
    "atss": ("mmdet::atss/atss_r50_fpn_1x_coco.py", NECK),
    "gfl": ("mmdet::gfl/gfl_r50_fpn_1x_coco.py", NECK),
    "rtmdet": ("mmdet::rtmdet/rtmdet_tiny_8xb32-300e_coco.py", THREE_LEVELS),
    "dino": ("mmdet::dino/dino-4scale_r50_8xb2-12e_coco.py", THREE_LEVELS),
    "mask2former": (
        "mmdet::mask2former/mask2former_r50_8xb2-lsj-50e_coco.py",
        dict(panoptic_head=dict(in_channels=WIDTHS)),
    ),
    "semantic_mask2former": (
        "mmseg::mask2former/mask2former_r50_8xb2-160k_ade20k-512x512.py",
        dict(decode_head=dict(in_channels=WIDTHS)),
    ),
    "deeplabv3plus": (
        "mmseg::deeplabv3plus/deeplabv3plus_r50-d8_4xb4-80k_ade20k-512x512.py",
        dict(decode_head=dict(in_channels=WIDTHS[3], c1_in_channels=WIDTHS[0]), **AUXILIARY),
    ),
    "pspnet": (
        "mmseg::pspnet/pspnet_r50-d8_4xb4-80k_ade20k-512x512.py",
        dict(decode_head=dict(in_channels=WIDTHS[3]), **AUXILIARY),
    ),
    "segformer": (
        "mmseg::segformer/segformer_mit-b0_8xb2-160k_ade20k-512x512.py",
        dict(decode_head=dict(in_channels=WIDTHS)),
    ),
}


def swapped(base, changes, arch=TINY):
    backbone = dict(_delete_=True, type="cmt_dense.CMT", arch=arch, **changes.get("backbone", {}))
    path = Path("mine.py")
    path.write_text(f"_base_ = {base!r}\nmodel = {dict(changes, backbone=backbone)}\n")
    return path
