auto_scale_lr = dict(base_batch_size=4, enable=False)
category_ids = None
crop_size = (
    512,
    512,
)
data_folder = '/runs/data/masks'
data_root = 'data/ade/ADEChallengeData2016'
dataset_type = 'ADE20KDataset'
default_hooks = dict(
    checkpoint=dict(
        _scope_='mmseg',
        by_epoch=True,
        interval=83,
        max_keep_ckpts=2,
        type='CheckpointHook'),
    logger=dict(
        _scope_='mmseg',
        interval=50,
        log_metric_by_epoch=True,
        type='cmt_dense.ProgressHook'),
    param_scheduler=dict(_scope_='mmseg', type='ParamSchedulerHook'),
    sampler_seed=dict(_scope_='mmseg', type='DistSamplerSeedHook'),
    timer=dict(_scope_='mmseg', type='IterTimerHook'),
    visualization=dict(_scope_='mmseg', type='SegVisualizationHook'))
default_scope = 'mmseg'
env_cfg = dict(
    cudnn_benchmark=True,
    dist_cfg=dict(backend='nccl'),
    mp_cfg=dict(mp_start_method='fork', opencv_num_threads=0))
epochs = 24
holdout = None
image_size = (
    256,
    192,
)
img_ratios = [
    0.5,
    0.75,
    1.0,
    1.25,
    1.5,
    1.75,
]
in_process = dict(num_workers=0, persistent_workers=False)
launcher = 'none'
load_from = None
log_level = 'INFO'
log_processor = dict(by_epoch=True)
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
        init_cfg=None,
        norm_cfg=dict(type='BN'),
        type='cmt_dense.CMT'),
    data_preprocessor=dict(
        bgr_to_rgb=True,
        mean=[
            123.675,
            116.28,
            103.53,
        ],
        size=None,
        size_divisor=32,
        std=[
            58.395,
            57.12,
            57.375,
        ],
        type='SegDataPreProcessor'),
    decode_head=dict(
        channels=16,
        dropout_ratio=0.0,
        in_channels=[
            6,
            12,
            16,
            16,
        ],
        loss_decode=dict(type='cmt_dense.BalancedLoss'),
        num_classes=4,
        type='cmt_dense.TransposedConvHead'),
    test_cfg=dict(mode='whole'),
    type='EncoderDecoder')
optim_wrapper = dict(
    _scope_='mmseg',
    clip_grad=dict(max_norm=5),
    constructor='cmt_dense.GroupedOptimWrapperConstructor',
    optimizer=dict(
        betas=(
            0.9,
            0.99,
        ),
        lr=0.005,
        type='cmt_dense.Muon',
        weight_decay=0.05),
    paramwise_cfg=dict(
        custom_keys=dict(
            conv_seg=dict(muon=False),
            position_bias=dict(decay_mult=0.0, muon=False),
            upsamples=dict(muon=False)),
        norm_decay_mult=0.0),
    type='OptimWrapper')
optimizer = dict(
    _scope_='mmseg', lr=0.01, momentum=0.9, type='SGD', weight_decay=0.0005)
param_scheduler = [
    dict(begin=0, by_epoch=False, end=100, start_factor=0.01, type='LinearLR'),
    dict(begin=0, by_epoch=False, end=1000, power=1.0, type='PolyLR'),
]
randomness = dict(seed=0)
resume = False
run_size = dict(images=8, processes=1)
test_cfg = dict(_scope_='mmseg', type='TestLoop')
test_dataloader = dict(
    batch_size=1,
    dataset=dict(
        _scope_='mmseg',
        data_root='/runs/data/masks',
        metainfo=dict(
            classes=(
                '0',
                '1',
                '2',
                '3',
            ),
            mask_ignored=(255, ),
            mask_values=(
                0,
                1,
                2,
                3,
            )),
        pipeline=[
            dict(_scope_='mmseg', type='LoadImageFromFile'),
            dict(
                _scope_='mmseg',
                keep_ratio=True,
                scale=(
                    64,
                    64,
                ),
                type='Resize'),
            dict(type='cmt_dense.LoadMask'),
            dict(_scope_='mmseg', type='PackSegInputs'),
        ],
        split='val',
        type='cmt_dense.MaskFolderDataset'),
    num_workers=0,
    persistent_workers=False,
    sampler=dict(_scope_='mmseg', shuffle=False, type='DefaultSampler'))
test_evaluator = dict(
    _scope_='mmseg', iou_metrics=[
        'mIoU',
    ], type='cmt_dense.IoUMetric')
test_pipeline = [
    dict(_scope_='mmseg', type='LoadImageFromFile'),
    dict(_scope_='mmseg', keep_ratio=True, scale=(
        256,
        192,
    ), type='Resize'),
    dict(_scope_='mmseg', reduce_zero_label=True, type='LoadAnnotations'),
    dict(_scope_='mmseg', type='PackSegInputs'),
]
train_cfg = dict(max_epochs=500, type='EpochBasedTrainLoop', val_interval=83)
train_dataloader = dict(
    batch_size=4,
    dataset=dict(
        _scope_='mmseg',
        data_root='/runs/data/masks',
        metainfo=dict(
            classes=(
                '0',
                '1',
                '2',
                '3',
            ),
            mask_ignored=(255, ),
            mask_values=(
                0,
                1,
                2,
                3,
            )),
        pipeline=[
            dict(type='LoadImageFromFile'),
            dict(type='cmt_dense.LoadMask'),
            dict(
                keep_ratio=True,
                ratio_range=(
                    1.0,
                    1.35,
                ),
                scale=(
                    64,
                    64,
                ),
                type='RandomResize'),
            dict(crop_size=(
                64,
                85,
            ), type='RandomCrop'),
            dict(prob=0.5, type='RandomFlip'),
            dict(
                brightness_delta=20,
                contrast_range=(
                    0.75,
                    1.25,
                ),
                hue_delta=4,
                saturation_range=(
                    0.75,
                    1.25,
                ),
                type='PhotoMetricDistortion'),
            dict(type='PackSegInputs'),
        ],
        split='train',
        type='cmt_dense.MaskFolderDataset'),
    num_workers=0,
    persistent_workers=False,
    sampler=dict(_scope_='mmseg', shuffle=True, type='DefaultSampler'))
train_pipeline = [
    dict(type='LoadImageFromFile'),
    dict(type='LoadAnnotations'),
    dict(
        keep_ratio=True,
        ratio_range=(
            1.0,
            1.35,
        ),
        scale=(
            256,
            192,
        ),
        type='RandomResize'),
    dict(crop_size=(
        192,
        256,
    ), type='RandomCrop'),
    dict(prob=0.5, type='RandomFlip'),
    dict(
        brightness_delta=20,
        contrast_range=(
            0.75,
            1.25,
        ),
        hue_delta=4,
        saturation_range=(
            0.75,
            1.25,
        ),
        type='PhotoMetricDistortion'),
    dict(type='PackSegInputs'),
]
tta_model = dict(_scope_='mmseg', type='SegTTAModel')
tta_pipeline = None
typical_image = (
    64,
    64,
)
val_cfg = dict(_scope_='mmseg', type='ValLoop')
val_dataloader = dict(
    batch_size=1,
    dataset=dict(
        _scope_='mmseg',
        data_root='/runs/data/masks',
        metainfo=dict(
            classes=(
                '0',
                '1',
                '2',
                '3',
            ),
            mask_ignored=(255, ),
            mask_values=(
                0,
                1,
                2,
                3,
            )),
        pipeline=[
            dict(_scope_='mmseg', type='LoadImageFromFile'),
            dict(
                _scope_='mmseg',
                keep_ratio=True,
                scale=(
                    64,
                    64,
                ),
                type='Resize'),
            dict(type='cmt_dense.LoadMask'),
            dict(_scope_='mmseg', type='PackSegInputs'),
        ],
        split='val',
        type='cmt_dense.MaskFolderDataset'),
    num_workers=0,
    persistent_workers=False,
    sampler=dict(_scope_='mmseg', shuffle=False, type='DefaultSampler'))
val_evaluator = dict(
    _scope_='mmseg', iou_metrics=[
        'mIoU',
    ], type='cmt_dense.IoUMetric')
vis_backends = [
    dict(_scope_='mmseg', type='LocalVisBackend'),
]
visualizer = dict(
    _scope_='mmseg',
    name='visualizer',
    type='SegLocalVisualizer',
    vis_backends=[
        dict(type='LocalVisBackend'),
    ])
work_dir = '/runs/semantic/run'
