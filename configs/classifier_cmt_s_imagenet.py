# The paper's classifier on CMT-S, for ImageNet, from scratch.
_base_ = "_base_/classification.py"

# What `test` scores when it is given no checkpoint.
published_weights = "https://github.com/ggjy/CMT.pytorch/releases/download/release-v1/cmt_small.pth"

train_dataloader = dict(sampler=dict(type="RepeatAugSampler"), drop_last=True)
param_scheduler = [
    dict(type="LinearLR", start_factor=1e-4, end=20, convert_to_iter_based=True),
    dict(type="CosineAnnealingLR", eta_min=1e-5, begin=20),
]
benchmark = dict(classes=1000, first="tench")  # on these classes, the recipe runs as published
