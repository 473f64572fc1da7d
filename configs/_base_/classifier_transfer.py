# Starts CMT-S from the published weights. The authors released no such recipe, so this is ours.
_base_ = "classification.py"

model = dict(
    backbone=dict(
        init_cfg=dict(
            type="Pretrained",
            checkpoint="https://github.com/ggjy/CMT.pytorch/releases/download/release-v1/cmt_small.pth",
        ),
    ),
)

train_dataloader = dict(batch_size=64)
optim_wrapper = dict(optimizer=dict(lr=1e-4, weight_decay=1e-4))
auto_scale_lr = dict(base_batch_size=64)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.01, end=5, convert_to_iter_based=True),
    dict(type="CosineAnnealingLR", eta_min=1e-6, begin=5, end=100, convert_to_iter_based=True),
]
train_cfg = dict(max_epochs=100, val_interval=5)
