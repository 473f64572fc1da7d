# The first stage of `cmt-dense pretrain`, which sets the teacher, the images and the length.
_base_ = "runtime.py"

model = dict(
    type="cmt_dense.Distiller",
    data_preprocessor=dict(
        type="mmengine.ImgDataPreprocessor",
        mean=[123.675, 116.28, 103.53],
        std=[58.395, 57.12, 57.375],
    ),
    backbone=dict(type="cmt_dense.CMT", arch="micro", out_indices=(1, 2, 3)),
    distillation=dict(teacher="mobilenetv4_conv_small.e2400_r224_in1k"),
)
custom_hooks = [dict(type="cmt_dense.FitTargetsHook")]

default_workers = 0  # on CUDA, raised to suit the machine unless you set num_workers
train_dataloader = dict(
    batch_size=32,
    num_workers=0,
    sampler=dict(type="DefaultSampler", shuffle=True),
    dataset=dict(type="cmt_dense.RandomViews", index="media_index.json", side=128),
)

optim_wrapper = dict(
    type="OptimWrapper",
    optimizer=dict(type="cmt_dense.Muon", lr=1e-2, betas=(0.9, 0.99), weight_decay=0.02),
    constructor="cmt_dense.GroupedOptimWrapperConstructor",
    paramwise_cfg=dict(
        norm_decay_mult=0.0,
        bias_decay_mult=0.0,
        custom_keys={"position_bias": dict(decay_mult=0.0, muon=False)},
    ),
    clip_grad=dict(max_norm=5),
)
train_cfg = dict(type="IterBasedTrainLoop", max_iters=1000)
log_processor = dict(by_epoch=False)
default_hooks = dict(checkpoint=dict(by_epoch=False, interval=1000))
