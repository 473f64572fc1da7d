# The small recipe under mmdet's own RTMDet neck and head, for comparison. Pass --data DIR.
_base_ = "light_det_cmt_n_small.py"

layers = dict(norm_cfg=dict(type="BN"), act_cfg=dict(type="SiLU", inplace=True))
model = dict(
    neck=dict(type="CSPNeXtPAFPN", num_csp_blocks=1, use_depthwise=True, **layers),
    bbox_head=dict(
        type="RTMDetSepBNHead",
        feat_channels=64,
        stacked_convs=1,
        anchor_generator=dict(type="MlvlPointGenerator", offset=0.5, strides=[8, 16, 32]),
        bbox_coder=dict(type="DistancePointBBoxCoder"),
        loss_cls=dict(type="QualityFocalLoss", use_sigmoid=True, beta=2.0),
        loss_bbox=dict(type="GIoULoss", loss_weight=2.0),
        with_objectness=False,
        exp_on_reg=True,
        share_conv=False,
        **layers,
    ),
    train_cfg=dict(
        assigner=dict(type="DynamicSoftLabelAssigner", topk=13), allowed_border=-1, pos_weight=-1
    ),
)
optim_wrapper = dict(paramwise_cfg=dict(custom_keys={"rtm_": dict(muon=False)}))
