# What `cmt-dense pretrain` runs. It sets the teacher's width, the folder and the length.
_base_ = "runtime.py"

epochs = 100
model = dict(
    type="cmt_dense.Distiller",
    data_preprocessor=dict(
        type="mmengine.ImgDataPreprocessor",
        mean=[123.675, 116.28, 103.53],
        std=[58.395, 57.12, 57.375],
    ),
    backbone=dict(type="cmt_dense.CMT", arch="n", out_indices=(1, 2, 3)),
    width=384,
)

default_workers = 0  # on CUDA, raised to suit the machine unless you set num_workers
train_dataloader = dict(
    batch_size=16,
    num_workers=0,
    sampler=dict(type="DefaultSampler", shuffle=True),
    dataset=dict(type="cmt_dense.TeacherViews", folder="teacher", side=160),
)

optim_wrapper = dict(
    type="OptimWrapper",
    optimizer=dict(type="cmt_dense.Muon", lr=8e-3, betas=(0.9, 0.99), weight_decay=0.05),
    constructor="cmt_dense.GroupedOptimWrapperConstructor",
    paramwise_cfg=dict(
        norm_decay_mult=0.0,
        bias_decay_mult=0.0,
        custom_keys={"position_bias": dict(decay_mult=0.0, muon=False)},
    ),
    clip_grad=dict(max_norm=5),
)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.01, by_epoch=False, end=100),
    dict(type="PolyLR", power=1.0, end=epochs, convert_to_iter_based=True),
]
train_cfg = dict(type="EpochBasedTrainLoop", max_epochs=epochs)
default_hooks = dict(checkpoint=dict(interval=10))
