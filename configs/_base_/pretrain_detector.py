# The second stage of `cmt-dense pretrain`, which sets the teacher, the data and the length.
_base_ = "../light_det_cmt_n_small.py"

model = dict(
    type="cmt_dense.DistilledDetector",
    backbone=dict(arch="micro"),
    neck=dict(in_channels=[64, 128, 192]),
    distillation=dict(teacher="mobilenetv4_conv_small.e2400_r224_in1k"),
)
custom_hooks = [dict(type="cmt_dense.FitTargetsHook")]

_base_.train_dataloader.dataset.pipeline[2].update(scale=(256, 192), colour=0.2)
train_dataloader = dict(batch_size=16, batch_sampler=None)

optim_wrapper = dict(optimizer=dict(lr=5e-3, weight_decay=0.03))
param_scheduler = None
train_cfg = dict(_delete_=True, type="IterBasedTrainLoop", max_iters=1000)
log_processor = dict(by_epoch=False)
default_hooks = dict(checkpoint=dict(by_epoch=False, interval=1000))
