_base_ = ["mmseg::_base_/default_runtime.py", "mmseg::_base_/schedules/schedule_160k.py"]

default_hooks = dict(
    logger=dict(type="cmt_dense.ProgressHook"),
    # The stock scripts delete before they save, so keeping one would leave a moment with none.
    checkpoint=dict(max_keep_ckpts=2),
)

# The paper has no semantic segmentation. These settings are those of Swin's UPerNet.
optim_wrapper = dict(
    optimizer=dict(_delete_=True, type="AdamW", lr=6e-5, weight_decay=0.01),
    constructor="cmt_dense.GroupedOptimWrapperConstructor",
    paramwise_cfg=dict(norm_decay_mult=0.0, custom_keys={"position_bias": dict(decay_mult=0.0)}),
)
param_scheduler = [
    dict(type="LinearLR", start_factor=1e-6, by_epoch=False, end=1500),
    dict(type="PolyLR", power=1.0, by_epoch=False, begin=1500, end=160000),
]
auto_scale_lr = dict(enable=False, base_batch_size=16)
