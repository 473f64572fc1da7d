# Dilated context, and then learned upsampling.
_base_ = "dilated_cmt_s_ade20k.py"

model = dict(decode_head=dict(upsample="transposed"))
