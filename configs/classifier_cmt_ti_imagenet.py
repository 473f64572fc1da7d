# The paper's classifier on CMT-Ti, for ImageNet, from scratch.
_base_ = "classifier_cmt_s_imagenet.py"

published_weights = "https://github.com/ggjy/CMT.pytorch/releases/download/release-v1/cmt_tiny.pth"

model = dict(backbone=dict(arch="ti"), head=dict(in_channels=368))

train_pipeline, test_pipeline = _base_.train_pipeline, _base_.test_pipeline
train_pipeline[1].scale = test_pipeline[2].crop_size = 160
test_pipeline[1].scale = 160 * 256 // 224
train_dataloader = dict(batch_size=256, dataset=dict(pipeline=train_pipeline))
val_dataloader = dict(dataset=dict(pipeline=test_pipeline))
test_dataloader = val_dataloader

optim_wrapper = dict(optimizer=dict(lr=3.2e-3))
auto_scale_lr = dict(base_batch_size=2048)
param_scheduler = [
    dict(type="LinearLR", start_factor=1e-7 / 3.2e-3, end=20, convert_to_iter_based=True),
    dict(type="CosineAnnealingLR", eta_min=1e-5, begin=20),
]
train_cfg = dict(max_epochs=800)
