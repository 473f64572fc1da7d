# The paper's classifier on CMT-B, for ImageNet, from scratch.
_base_ = "classifier_cmt_s_imagenet.py"

published_weights = "https://github.com/ggjy/CMT.pytorch/releases/download/release-v1/cmt_base.pth"

model = dict(backbone=dict(arch="b", drop_path_rate=0.25), head=dict(in_channels=608, dropout=0.3))

train_pipeline, test_pipeline = _base_.train_pipeline, _base_.test_pipeline
train_pipeline[1].scale = test_pipeline[2].crop_size = 256
test_pipeline[1].scale = 256 * 256 // 224
train_dataloader = dict(batch_size=64, dataset=dict(pipeline=train_pipeline))
val_dataloader = dict(dataset=dict(pipeline=test_pipeline))
test_dataloader = val_dataloader

optim_wrapper = dict(optimizer=dict(lr=5e-4))
auto_scale_lr = dict(base_batch_size=512)
param_scheduler = [
    dict(type="LinearLR", start_factor=1e-6 / 5e-4, end=20, convert_to_iter_based=True),
    dict(type="CosineAnnealingLR", eta_min=2e-5, begin=20),
]
