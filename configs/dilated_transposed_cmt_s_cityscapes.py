# Dilated context, and then learned upsampling, on CMT-S, for Cityscapes.
_base_ = [
    "_base_/segmenter_cmt_s.py",
    "mmseg::_base_/datasets/cityscapes.py",
    "_base_/segmentation_runtime.py",
]

model = dict(
    data_preprocessor=dict(size=(512, 1024)),
    decode_head=dict(
        type="cmt_dense.DilatedConvHead",
        in_channels=[64, 128, 256, 512],
        channels=256,
        dilations=(1, 2, 4, 8, 16),  # a crop is 32×64 at stride 16
        upsample="transposed",
        num_classes=19,
        norm_cfg=dict(type="SyncBN"),
    ),
    # Attention's cost grows with the square of the area, and windows match the training crops.
    test_cfg=dict(mode="slide", crop_size=(512, 1024), stride=(341, 683)),
)

default_workers = 2  # on CUDA, raised to suit the machine unless you set num_workers
val_evaluator = dict(type="cmt_dense.IoUMetric")
test_evaluator = val_evaluator
benchmark = dict(classes=19, first="road")  # on these classes, the recipe runs as published
