# Our upsampling head on CMT-S, for ADE20K.
_base_ = ["_base_/segmenter_cmt_s.py", "_base_/ade20k.py", "_base_/segmentation_runtime.py"]

model = dict(
    decode_head=dict(
        type="cmt_dense.TransposedConvHead",
        in_channels=[64, 128, 256, 512],
        channels=256,
        num_classes=150,
        norm_cfg=dict(type="SyncBN"),
    ),
    auxiliary_head=dict(
        type="FCNHead",
        in_channels=256,
        in_index=2,
        channels=256,
        num_convs=1,
        concat_input=False,
        num_classes=150,
        norm_cfg=dict(type="SyncBN"),
        loss_decode=dict(type="CrossEntropyLoss", loss_weight=0.4),
    ),
)
