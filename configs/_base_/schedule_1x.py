# 12 epochs at batch 16, with 500 warm-up steps and tenfold decays after epochs 8 and 11.
_base_ = "mmdet::_base_/schedules/schedule_1x.py"

# The paper says only "1x". These optimizer settings are those of Swin's Mask R-CNN.
optim_wrapper = dict(
    optimizer=dict(_delete_=True, type="AdamW", lr=1e-4, weight_decay=0.05),
    constructor="cmt_dense.GroupedOptimWrapperConstructor",
    paramwise_cfg=dict(norm_decay_mult=0.0, custom_keys={"position_bias": dict(decay_mult=0.0)}),
)
