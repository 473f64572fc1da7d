# UPerNet on CMT-S, for ADE20K.
# It is as Swin and ConvNeXt report it: 160,000 steps, with the same auxiliary head.
_base_ = "transposed_cmt_s_ade20k.py"

model = dict(decode_head=dict(type="UPerHead", in_index=[0, 1, 2, 3], channels=512))
