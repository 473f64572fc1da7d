auto_scale_lr = dict(base_batch_size=8, enable=False)
backend_args = None
category_ids = [
    1,
    2,
    3,
]
data_folder = '/runs/data/deep'
data_root = 'data/coco/'
dataset_type = 'CocoDataset'
default_hooks = dict(
    checkpoint=dict(
        _scope_='mmdet', interval=30, max_keep_ckpts=2, type='CheckpointHook'),
    logger=dict(_scope_='mmdet', interval=50, type='cmt_dense.ProgressHook'),
    param_scheduler=dict(_scope_='mmdet', type='ParamSchedulerHook'),
    sampler_seed=dict(_scope_='mmdet', type='DistSamplerSeedHook'),
    timer=dict(_scope_='mmdet', type='IterTimerHook'),
    visualization=dict(_scope_='mmdet', type='DetVisualizationHook'))
default_scope = 'mmdet'
default_workers = 0
env_cfg = dict(
    cudnn_benchmark=False,
    dist_cfg=dict(backend='nccl'),
    mp_cfg=dict(mp_start_method='fork', opencv_num_threads=0))
epochs = 100
holdout = dict(
    cut='0d4ac8df08ca16b0',
    group='',
    marks=(
        '112571d471d1dcc2',
        '26b21b4a1daea870',
        '47aff8bd6fe228be',
        '9c04022d64d0c5a0',
        '9f3220322409ed45',
        'a3732fd17dedf393',
    ),
    seed=0,
    spared=(),
    taken=())
image_size = (
    352,
    256,
)
in_process = dict(num_workers=0, persistent_workers=False)
launcher = 'none'
load_from = None
log_level = 'INFO'
log_processor = dict(
    _scope_='mmdet', by_epoch=True, type='LogProcessor', window_size=50)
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
        out_indices=(
            1,
            2,
            3,
        ),
        type='cmt_dense.CMT'),
    bbox_head=dict(in_channels=16, num_classes=3, type='cmt_dense.LightHead'),
    data_preprocessor=dict(
        bgr_to_rgb=True,
        mean=[
            123.675,
            116.28,
            103.53,
        ],
        pad_size_divisor=32,
        std=[
            58.395,
            57.12,
            57.375,
        ],
        type='DetDataPreprocessor'),
    neck=dict(
        in_channels=[
            12,
            16,
            16,
        ], out_channels=16, type='cmt_dense.SumNeck'),
    test_cfg=dict(
        max_per_img=5,
        min_bbox_size=0,
        nms=dict(iou_threshold=0.55, type='nms'),
        nms_pre=1000,
        score_thr=0.003),
    type='RTMDet',
    use_syncbn=False)
optim_wrapper = dict(
    clip_grad=dict(max_norm=10),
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
        bias_decay_mult=0.0,
        custom_keys=dict({
            'bbox_head.to_': dict(muon=False),
            'position_bias': dict(decay_mult=0.0, muon=False)
        }),
        norm_decay_mult=0.0),
    type='OptimWrapper')
param_scheduler = [
    dict(begin=0, by_epoch=False, end=30, start_factor=0.01, type='LinearLR'),
    dict(begin=0, by_epoch=False, end=300, power=1.0, type='PolyLR'),
]
pixels = dict(
    bands=(), count=1, ranges=((
        3000.0,
        4872.0,
    ), ))
randomness = dict(seed=0)
resume = False
run_size = dict(images=6, processes=1)
test_cfg = dict(type='TestLoop')
test_dataloader = dict(
    batch_size=1,
    dataset=dict(
        _scope_='mmdet',
        ann_file='/runs/data/deep/labels.json',
        backend_args=None,
        data_prefix=dict(img='/runs/data/deep/images'),
        data_root=None,
        metainfo=dict(classes=(
            'circle',
            'star',
            'triangle',
        )),
        pipeline=[
            dict(_scope_='mmdet', backend_args=None, type='LoadImageFromFile'),
            dict(
                _scope_='mmdet',
                keep_ratio=True,
                scale=(
                    64,
                    64,
                ),
                type='Resize'),
            dict(_scope_='mmdet', type='LoadAnnotations', with_bbox=True),
            dict(
                _scope_='mmdet',
                meta_keys=(
                    'img_id',
                    'img_path',
                    'ori_shape',
                    'img_shape',
                    'scale_factor',
                ),
                type='PackDetInputs'),
        ],
        pixels=dict(bands=(), count=1, ranges=((
            3000.0,
            4872.0,
        ), )),
        subset=dict(
            holdout=dict(
                cut='0d4ac8df08ca16b0',
                group='',
                marks=(
                    '112571d471d1dcc2',
                    '26b21b4a1daea870',
                    '47aff8bd6fe228be',
                    '9c04022d64d0c5a0',
                    '9f3220322409ed45',
                    'a3732fd17dedf393',
                ),
                seed=0,
                spared=(),
                taken=()),
            side='val'),
        test_mode=True,
        type='cmt_dense.CocoDataset'),
    drop_last=False,
    num_workers=0,
    persistent_workers=False,
    sampler=dict(_scope_='mmdet', shuffle=False, type='DefaultSampler'))
test_evaluator = dict(
    ann_file='/runs/data/deep/labels.json',
    images='/runs/data/deep/images',
    metric='bbox',
    subset=dict(
        holdout=dict(
            cut='0d4ac8df08ca16b0',
            group='',
            marks=(
                '112571d471d1dcc2',
                '26b21b4a1daea870',
                '47aff8bd6fe228be',
                '9c04022d64d0c5a0',
                '9f3220322409ed45',
                'a3732fd17dedf393',
            ),
            seed=0,
            spared=(),
            taken=()),
        side='val'),
    type='cmt_dense.CocoMetric')
test_pipeline = [
    dict(_scope_='mmdet', backend_args=None, type='LoadImageFromFile'),
    dict(_scope_='mmdet', keep_ratio=True, scale=(
        352,
        256,
    ), type='Resize'),
    dict(_scope_='mmdet', type='LoadAnnotations', with_bbox=True),
    dict(
        _scope_='mmdet',
        meta_keys=(
            'img_id',
            'img_path',
            'ori_shape',
            'img_shape',
            'scale_factor',
        ),
        type='PackDetInputs'),
]
train_cfg = dict(max_epochs=150, type='EpochBasedTrainLoop', val_interval=30)
train_dataloader = dict(
    batch_sampler=dict(_scope_='mmdet', type='AspectRatioBatchSampler'),
    batch_size=4,
    dataset=dict(
        _scope_='mmdet',
        ann_file='/runs/data/deep/labels.json',
        backend_args=None,
        data_prefix=dict(img='/runs/data/deep/images'),
        data_root=None,
        filter_cfg=dict(filter_empty_gt=True, min_size=32),
        metainfo=dict(classes=(
            'circle',
            'star',
            'triangle',
        )),
        pipeline=[
            dict(type='LoadImageFromFile'),
            dict(type='LoadAnnotations'),
            dict(scale=(
                64,
                64,
            ), type='cmt_dense.Mosaic'),
            dict(prob=0.5, type='RandomFlip'),
            dict(type='PackDetInputs'),
        ],
        pixels=dict(bands=(), count=1, ranges=((
            3000.0,
            4872.0,
        ), )),
        subset=dict(
            holdout=dict(
                cut='0d4ac8df08ca16b0',
                group='',
                marks=(
                    '112571d471d1dcc2',
                    '26b21b4a1daea870',
                    '47aff8bd6fe228be',
                    '9c04022d64d0c5a0',
                    '9f3220322409ed45',
                    'a3732fd17dedf393',
                ),
                seed=0,
                spared=(),
                taken=()),
            side='train'),
        type='cmt_dense.CocoDataset'),
    num_workers=0,
    persistent_workers=False,
    sampler=dict(_scope_='mmdet', shuffle=True, type='DefaultSampler'))
train_pipeline = [
    dict(type='LoadImageFromFile'),
    dict(type='LoadAnnotations'),
    dict(scale=(
        352,
        256,
    ), type='cmt_dense.Mosaic'),
    dict(prob=0.5, type='RandomFlip'),
    dict(type='PackDetInputs'),
]
typical_image = (
    64,
    64,
)
val_cfg = dict(type='ValLoop')
val_dataloader = dict(
    batch_size=1,
    dataset=dict(
        _scope_='mmdet',
        ann_file='/runs/data/deep/labels.json',
        backend_args=None,
        data_prefix=dict(img='/runs/data/deep/images'),
        data_root=None,
        metainfo=dict(classes=(
            'circle',
            'star',
            'triangle',
        )),
        pipeline=[
            dict(_scope_='mmdet', backend_args=None, type='LoadImageFromFile'),
            dict(
                _scope_='mmdet',
                keep_ratio=True,
                scale=(
                    64,
                    64,
                ),
                type='Resize'),
            dict(_scope_='mmdet', type='LoadAnnotations', with_bbox=True),
            dict(
                _scope_='mmdet',
                meta_keys=(
                    'img_id',
                    'img_path',
                    'ori_shape',
                    'img_shape',
                    'scale_factor',
                ),
                type='PackDetInputs'),
        ],
        pixels=dict(bands=(), count=1, ranges=((
            3000.0,
            4872.0,
        ), )),
        subset=dict(
            holdout=dict(
                cut='0d4ac8df08ca16b0',
                group='',
                marks=(
                    '112571d471d1dcc2',
                    '26b21b4a1daea870',
                    '47aff8bd6fe228be',
                    '9c04022d64d0c5a0',
                    '9f3220322409ed45',
                    'a3732fd17dedf393',
                ),
                seed=0,
                spared=(),
                taken=()),
            side='val'),
        test_mode=True,
        type='cmt_dense.CocoDataset'),
    drop_last=False,
    num_workers=0,
    persistent_workers=False,
    sampler=dict(_scope_='mmdet', shuffle=False, type='DefaultSampler'))
val_evaluator = dict(
    ann_file='/runs/data/deep/labels.json',
    images='/runs/data/deep/images',
    metric='bbox',
    subset=dict(
        holdout=dict(
            cut='0d4ac8df08ca16b0',
            group='',
            marks=(
                '112571d471d1dcc2',
                '26b21b4a1daea870',
                '47aff8bd6fe228be',
                '9c04022d64d0c5a0',
                '9f3220322409ed45',
                'a3732fd17dedf393',
            ),
            seed=0,
            spared=(),
            taken=()),
        side='val'),
    type='cmt_dense.CocoMetric')
vis_backends = [
    dict(_scope_='mmdet', type='LocalVisBackend'),
]
visualizer = dict(
    _scope_='mmdet',
    name='visualizer',
    type='DetLocalVisualizer',
    vis_backends=[
        dict(type='LocalVisBackend'),
    ])
work_dir = '/runs/light/run'
