# Dilated context, and then learned upsampling, on CMT-S, for ADE20K.
_base_ = "dilated_cmt_s_ade20k.py"

model = dict(decode_head=dict(upsample="transposed"))
