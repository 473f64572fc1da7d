# The small recipe on ResNet-18, for comparison. Pass --data DIR.
_base_ = "dilated_cmt_ti_small.py"

model = dict(
    backbone=dict(_delete_=True, type="ResNet", depth=18),
    decode_head=dict(in_channels=[64, 128, 256, 512]),
)
