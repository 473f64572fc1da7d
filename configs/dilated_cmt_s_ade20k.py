# Our dilated head on CMT-S, for ADE20K.
_base_ = "transposed_cmt_s_ade20k.py"

# A 512×512 crop is 32×32 at stride 16, and these rates reach 15 cells each way.
model = dict(decode_head=dict(type="cmt_dense.DilatedConvHead", dilations=(1, 2, 4, 8)))
