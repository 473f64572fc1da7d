auto_scale_lr = dict(base_batch_size=4, enable=False)
backend_args = None
category_ids = [
    1,
    2,
    3,
]
data_folder = '/runs/data/objects'
data_root = 'data/coco/'
dataset_type = 'CocoDataset'
default_hooks = dict(
    checkpoint=dict(
        _scope_='mmdet', interval=1, max_keep_ckpts=2, type='CheckpointHook'),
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
epochs = 30
fit_anchors = True
fitted_anchors = dict(
    octave_base_scale=2.5, ratios=[
        0.873,
        1.0,
        1.07,
    ])
holdout = None
image_size = (
    320,
    240,
)
in_process = dict(num_workers=0, persistent_workers=False)
launcher = 'none'
load_from = None
log_level = 'INFO'
log_processor = dict(
    _scope_='mmdet', by_epoch=True, type='LogProcessor', window_size=50)
model = dict(
    _scope_='mmdet',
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
        norm_eval=False,
        type='cmt_dense.CMT'),
    bbox_head=dict(
        anchor_generator=dict(
            octave_base_scale=2.5,
            ratios=[
                0.873,
                1.0,
                1.07,
            ],
            scales_per_octave=3,
            strides=[
                8,
                16,
                32,
            ],
            type='AnchorGenerator'),
        bbox_coder=dict(
            target_means=[
                0.0,
                0.0,
                0.0,
                0.0,
            ],
            target_stds=[
                1.0,
                1.0,
                1.0,
                1.0,
            ],
            type='DeltaXYWHBBoxCoder'),
        feat_channels=16,
        in_channels=16,
        loss_bbox=dict(loss_weight=2.0, type='GIoULoss'),
        loss_cls=dict(
            alpha=0.25,
            gamma=2.0,
            loss_weight=1.0,
            type='cmt_dense.ChunkedFocalLoss',
            use_sigmoid=True),
        norm_cfg=dict(num_groups=8, type='GN'),
        num_classes=3,
        reg_decoded_bbox=True,
        stacked_convs=1,
        type='RetinaHead'),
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
        add_extra_convs=False,
        in_channels=[
            6,
            12,
            16,
            16,
        ],
        num_outs=3,
        out_channels=16,
        start_level=1,
        type='FPN'),
    test_cfg=dict(
        max_per_img=5,
        min_bbox_size=0,
        nms=dict(iou_threshold=0.5, type='nms'),
        nms_pre=1000,
        score_thr=0.05),
    train_cfg=dict(
        allowed_border=-1,
        assigner=dict(
            ignore_iof_thr=-1,
            min_pos_iou=0,
            neg_iou_thr=0.4,
            pos_iou_thr=0.5,
            type='MaxIoUAssigner'),
        debug=False,
        pos_weight=-1,
        sampler=dict(type='PseudoSampler')),
    type='RetinaNet')
optim_wrapper = dict(
    _scope_='mmdet',
    clip_grad=dict(max_norm=5),
    constructor='cmt_dense.GroupedOptimWrapperConstructor',
    optimizer=dict(fused=True, lr=0.005, type='AdamW', weight_decay=0.05),
    paramwise_cfg=dict(
        custom_keys=dict(position_bias=dict(decay_mult=0.0)),
        norm_decay_mult=0.0),
    type='OptimWrapper')
param_scheduler = [
    dict(begin=0, by_epoch=False, end=30, start_factor=0.01, type='LinearLR'),
    dict(begin=0, by_epoch=False, end=300, type='CosineAnnealingLR'),
]
randomness = dict(seed=0)
resume = False
run_size = dict(images=8, processes=1)
test_cfg = dict(_scope_='mmdet', type='TestLoop')
test_dataloader = dict(
    batch_size=1,
    dataset=dict(
        _scope_='mmdet',
        ann_file='/runs/data/objects/annotations/val.json',
        backend_args=None,
        data_prefix=dict(img='/runs/data/objects/val'),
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
        test_mode=True,
        type='cmt_dense.CocoDataset'),
    drop_last=False,
    num_workers=0,
    persistent_workers=False,
    sampler=dict(_scope_='mmdet', shuffle=False, type='DefaultSampler'))
test_evaluator = dict(
    ann_file='/runs/data/objects/annotations/val.json',
    images='/runs/data/objects/val',
    metric='bbox',
    type='cmt_dense.CocoMetric')
test_pipeline = [
    dict(_scope_='mmdet', backend_args=None, type='LoadImageFromFile'),
    dict(_scope_='mmdet', keep_ratio=True, scale=(
        320,
        240,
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
train_cfg = dict(
    _scope_='mmdet',
    max_epochs=150,
    type='EpochBasedTrainLoop',
    val_interval=50)
train_dataloader = dict(
    batch_sampler=dict(_scope_='mmdet', type='AspectRatioBatchSampler'),
    batch_size=4,
    dataset=dict(
        _scope_='mmdet',
        ann_file='/runs/data/objects/annotations/train.json',
        backend_args=None,
        data_prefix=dict(img='/runs/data/objects/train'),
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
            dict(
                keep_ratio=True,
                ratio_range=(
                    0.8,
                    1.25,
                ),
                scale=(
                    64,
                    64,
                ),
                type='RandomResize'),
            dict(
                allow_negative_crop=True,
                crop_size=(
                    64,
                    64,
                ),
                type='RandomCrop'),
            dict(
                direction=[
                    'horizontal',
                    'vertical',
                    'diagonal',
                ],
                prob=0.75,
                type='RandomFlip'),
            dict(type='PackDetInputs'),
        ],
        type='cmt_dense.CocoDataset'),
    num_workers=0,
    persistent_workers=False,
    sampler=dict(_scope_='mmdet', shuffle=True, type='DefaultSampler'))
train_pipeline = [
    dict(type='LoadImageFromFile'),
    dict(type='LoadAnnotations'),
    dict(
        keep_ratio=True,
        ratio_range=(
            0.8,
            1.25,
        ),
        scale=(
            320,
            240,
        ),
        type='RandomResize'),
    dict(allow_negative_crop=True, crop_size=(
        320,
        240,
    ), type='RandomCrop'),
    dict(
        direction=[
            'horizontal',
            'vertical',
            'diagonal',
        ],
        prob=0.75,
        type='RandomFlip'),
    dict(type='PackDetInputs'),
]
typical_image = (
    64,
    64,
)
val_cfg = dict(_scope_='mmdet', type='ValLoop')
val_dataloader = dict(
    batch_size=1,
    dataset=dict(
        _scope_='mmdet',
        ann_file='/runs/data/objects/annotations/val.json',
        backend_args=None,
        data_prefix=dict(img='/runs/data/objects/val'),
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
        test_mode=True,
        type='cmt_dense.CocoDataset'),
    drop_last=False,
    num_workers=0,
    persistent_workers=False,
    sampler=dict(_scope_='mmdet', shuffle=False, type='DefaultSampler'))
val_evaluator = dict(
    ann_file='/runs/data/objects/annotations/val.json',
    images='/runs/data/objects/val',
    metric='bbox',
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
work_dir = '/runs/anchors/run'
