# Learns instance masks from a few hundred images, from scratch, on a CPU. Pass --data DIR.
_base_ = "rtmdet_cmt_n_small.py"

del _base_.model.bbox_head.exp_on_reg
model = dict(
    bbox_head=dict(
        type="cmt_dense.SampledMaskHead",
        loss_mask=dict(type="DiceLoss", loss_weight=2.0, eps=5e-6),
    ),
    test_cfg=dict(score_thr=0.05, mask_thr_binary=0.5),
)

_base_.train_dataloader.dataset.pipeline[1].with_mask = True
val_evaluator = test_evaluator = dict(metric=["bbox", "segm"])
