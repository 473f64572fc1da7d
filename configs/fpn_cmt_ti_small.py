# The small recipe under mmseg's Semantic FPN, for comparison. Pass --data DIR.
_base_ = "transposed_cmt_ti_small.py"

model = dict(
    neck=dict(type="FPN", in_channels=[46, 92, 184, 368], out_channels=48, num_outs=4),
    decode_head=dict(
        type="FPNHead",
        in_channels=[48, 48, 48, 48],
        in_index=[0, 1, 2, 3],
        feature_strides=[4, 8, 16, 32],
        norm_cfg=dict(type="BN"),
    ),
)
