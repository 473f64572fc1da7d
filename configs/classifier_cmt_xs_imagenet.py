# The paper's classifier on CMT-XS, for ImageNet, from scratch.
_base_ = "classifier_cmt_s_imagenet.py"

published_weights = "https://github.com/ggjy/CMT.pytorch/releases/download/release-v1/cmt_xs.pth"

model = dict(backbone=dict(arch="xs", drop_path_rate=0.08), head=dict(in_channels=416))

train_pipeline, test_pipeline = _base_.train_pipeline, _base_.test_pipeline
train_pipeline[1].scale = test_pipeline[2].crop_size = 192
test_pipeline[1].scale = 192 * 256 // 224
train_dataloader = dict(batch_size=256, dataset=dict(pipeline=train_pipeline))
val_dataloader = dict(dataset=dict(pipeline=test_pipeline))
test_dataloader = val_dataloader

optim_wrapper = dict(optimizer=dict(lr=2.8e-3, weight_decay=0.04))
auto_scale_lr = dict(base_batch_size=2048)
param_scheduler = [
    dict(type="LinearLR", start_factor=1e-6 / 2.8e-3, end=20, convert_to_iter_based=True),
    dict(type="CosineAnnealingLR", eta_min=2e-5, begin=20),
]
train_cfg = dict(max_epochs=400)
