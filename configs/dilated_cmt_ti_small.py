# Learns to label pixels from a few hundred images, from scratch, on a CPU. Pass --data DIR.
_base_ = "transposed_cmt_ti_small.py"

# The map is 12×16 at stride 16, and these rates reach 7 cells each way.
model = dict(decode_head=dict(type="cmt_dense.DilatedConvHead", dilations=(1, 2, 4)))
