# The authors' recipe for CMT-S, which is DeiT's: mmpretrain has it under Swin's name.
_base_ = [
    "mmpretrain::_base_/datasets/imagenet_bs64_swin_224.py",
    "mmpretrain::_base_/schedules/imagenet_bs1024_adamw_swin.py",
    "mmpretrain::_base_/default_runtime.py",
]

model = dict(
    type="ImageClassifier",
    backbone=dict(type="cmt_dense.CMT", arch="s", out_indices=(3,), drop_path_rate=0.1),
    head=dict(
        type="cmt_dense.CMTHead",
        num_classes=1000,
        in_channels=512,
        loss=dict(type="LabelSmoothLoss", label_smooth_val=0.1, mode="original"),
    ),
    train_cfg=dict(augments=[dict(type="Mixup", alpha=0.8), dict(type="CutMix", alpha=1.0)]),
)

default_workers = 5  # on CUDA, raised to suit the machine unless you set num_workers
train_dataloader = dict(batch_size=128, dataset=dict(type="cmt_dense.ClassFolderDataset"))
val_dataloader = dict(dataset=dict(type="cmt_dense.ClassFolderDataset"))
test_dataloader = val_dataloader
val_evaluator = dict(type="cmt_dense.Accuracy")
test_evaluator = val_evaluator

optim_wrapper = dict(
    constructor="cmt_dense.GroupedOptimWrapperConstructor",
    # The position bias is decayed, as the authors decay it.
    paramwise_cfg=dict(_delete_=True, flat_decay_mult=0.0),
)
default_hooks = dict(logger=dict(type="cmt_dense.ProgressHook"), checkpoint=dict(max_keep_ckpts=2))
