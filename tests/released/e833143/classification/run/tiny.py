auto_scale_lr = dict(base_batch_size=32)
bgr_mean = [
    103.53,
    116.28,
    123.675,
]
bgr_std = [
    57.375,
    57.12,
    58.395,
]
data_folder = '/runs/data/classes'
data_preprocessor = dict(
    mean=[
        123.675,
        116.28,
        103.53,
    ],
    num_classes=3,
    std=[
        58.395,
        57.12,
        57.375,
    ],
    to_rgb=True)
dataset_type = 'ImageNet'
default_hooks = dict(
    checkpoint=dict(
        _scope_='mmpretrain',
        interval=1,
        max_keep_ckpts=2,
        type='CheckpointHook'),
    logger=dict(
        _scope_='mmpretrain', interval=100, type='cmt_dense.ProgressHook'),
    param_scheduler=dict(_scope_='mmpretrain', type='ParamSchedulerHook'),
    sampler_seed=dict(_scope_='mmpretrain', type='DistSamplerSeedHook'),
    timer=dict(_scope_='mmpretrain', type='IterTimerHook'),
    visualization=dict(
        _scope_='mmpretrain', enable=False, type='VisualizationHook'))
default_scope = 'mmpretrain'
env_cfg = dict(
    cudnn_benchmark=False,
    dist_cfg=dict(backend='nccl'),
    mp_cfg=dict(mp_start_method='fork', opencv_num_threads=0))
epochs = 10
holdout = None
in_process = dict(num_workers=0, persistent_workers=False, pin_memory=False)
launcher = 'none'
load_from = None
log_level = 'INFO'
model = dict(
    backbone=dict(
        arch=dict(
            depths=[
                1,
                1,
                1,
                1,
            ],
            ffn_ratio=2,
            native_size=64,
            stem_width=4,
            widths=[
                6,
                12,
                16,
                16,
            ]),
        drop_path_rate=0.0,
        out_indices=(3, ),
        type='cmt_dense.CMT'),
    head=dict(
        hidden_channels=16,
        in_channels=16,
        loss=dict(
            label_smooth_val=0.1, mode='original', type='LabelSmoothLoss'),
        num_classes=3,
        type='cmt_dense.CMTHead'),
    train_cfg=None,
    type='ImageClassifier')
optim_wrapper = dict(
    clip_grad=dict(max_norm=5),
    constructor='cmt_dense.GroupedOptimWrapperConstructor',
    optimizer=dict(
        _scope_='mmpretrain',
        betas=(
            0.9,
            0.999,
        ),
        eps=1e-08,
        fused=True,
        lr=0.005,
        type='AdamW',
        weight_decay=0.05),
    paramwise_cfg=dict(flat_decay_mult=0.0))
param_scheduler = [
    dict(begin=0, by_epoch=False, end=30, start_factor=0.01, type='LinearLR'),
    dict(begin=0, by_epoch=False, end=300, type='CosineAnnealingLR'),
]
randomness = dict(deterministic=False, seed=0)
resume = False
run_size = dict(images=16, processes=1)
side = 64
test_cfg = dict()
test_dataloader = dict(
    batch_size=64,
    dataset=dict(
        _scope_='mmpretrain',
        data_root='/runs/data/classes',
        metainfo=dict(classes=(
            'circle',
            'star',
            'triangle',
        )),
        pipeline=[
            dict(_scope_='mmpretrain', type='LoadImageFromFile'),
            dict(
                _scope_='mmpretrain',
                backend='pillow',
                edge='short',
                interpolation='bicubic',
                scale=73,
                type='ResizeEdge'),
            dict(_scope_='mmpretrain', crop_size=64, type='CenterCrop'),
            dict(_scope_='mmpretrain', type='PackInputs'),
        ],
        split='val',
        type='cmt_dense.ClassFolderDataset'),
    num_workers=0,
    persistent_workers=False,
    pin_memory=False,
    sampler=dict(_scope_='mmpretrain', shuffle=False, type='DefaultSampler'))
test_evaluator = dict(
    _scope_='mmpretrain', topk=(
        1,
        5,
    ), type='cmt_dense.Accuracy')
test_pipeline = [
    dict(_scope_='mmpretrain', type='LoadImageFromFile'),
    dict(
        _scope_='mmpretrain',
        backend='pillow',
        edge='short',
        interpolation='bicubic',
        scale=73,
        type='ResizeEdge'),
    dict(_scope_='mmpretrain', crop_size=64, type='CenterCrop'),
    dict(_scope_='mmpretrain', type='PackInputs'),
]
train_cfg = dict(by_epoch=True, max_epochs=150, val_interval=30)
train_dataloader = dict(
    batch_size=8,
    dataset=dict(
        _scope_='mmpretrain',
        data_root='/runs/data/classes',
        metainfo=dict(classes=(
            'circle',
            'star',
            'triangle',
        )),
        pipeline=[
            dict(type='LoadImageFromFile'),
            dict(
                backend='pillow',
                crop_ratio_range=(
                    0.5,
                    1.0,
                ),
                interpolation='bicubic',
                scale=64,
                type='RandomResizedCrop'),
            dict(prob=0.5, type='RandomFlip'),
            dict(type='PackInputs'),
        ],
        split='train',
        type='cmt_dense.ClassFolderDataset'),
    num_workers=0,
    persistent_workers=False,
    pin_memory=False,
    sampler=dict(_scope_='mmpretrain', shuffle=True, type='DefaultSampler'))
train_pipeline = [
    dict(type='LoadImageFromFile'),
    dict(
        backend='pillow',
        crop_ratio_range=(
            0.5,
            1.0,
        ),
        interpolation='bicubic',
        scale=64,
        type='RandomResizedCrop'),
    dict(prob=0.5, type='RandomFlip'),
    dict(type='PackInputs'),
]
val_cfg = dict()
val_dataloader = dict(
    batch_size=64,
    dataset=dict(
        _scope_='mmpretrain',
        data_root='/runs/data/classes',
        metainfo=dict(classes=(
            'circle',
            'star',
            'triangle',
        )),
        pipeline=[
            dict(_scope_='mmpretrain', type='LoadImageFromFile'),
            dict(
                _scope_='mmpretrain',
                backend='pillow',
                edge='short',
                interpolation='bicubic',
                scale=73,
                type='ResizeEdge'),
            dict(_scope_='mmpretrain', crop_size=64, type='CenterCrop'),
            dict(_scope_='mmpretrain', type='PackInputs'),
        ],
        split='val',
        type='cmt_dense.ClassFolderDataset'),
    num_workers=0,
    persistent_workers=False,
    pin_memory=False,
    sampler=dict(_scope_='mmpretrain', shuffle=False, type='DefaultSampler'))
val_evaluator = dict(
    _scope_='mmpretrain', topk=(
        1,
        5,
    ), type='cmt_dense.Accuracy')
vis_backends = [
    dict(_scope_='mmpretrain', type='LocalVisBackend'),
]
visualizer = dict(
    _scope_='mmpretrain',
    type='UniversalVisualizer',
    vis_backends=[
        dict(type='LocalVisBackend'),
    ])
work_dir = '/runs/classification/run'
