# Learns instance masks from a few hundred images, from scratch, on a CPU. Pass --data DIR.
_base_ = "light_det_cmt_n_small.py"

model = dict(
    bbox_head=dict(
        type="cmt_dense.LightMaskHead",
        mask_roi_extractor=dict(
            type="cmt_dense.Float32RoIExtractor",
            roi_layer=dict(type="RoIAlign", output_size=14, sampling_ratio=1),
            out_channels=64,
            featmap_strides=[8],
        ),
        mask_head=dict(
            type="FCNMaskHead",
            num_convs=3,
            in_channels=64,
            conv_out_channels=32,
            class_agnostic=True,
        ),
    ),
    test_cfg=dict(score_thr=0.03, mask_thr_binary=0.5),
)

_base_.train_dataloader.dataset.pipeline[1].with_mask = True
val_evaluator = test_evaluator = dict(metric=["bbox", "segm"])
optim_wrapper = dict(
    paramwise_cfg=dict(custom_keys={"upsample": dict(muon=False), "conv_logits": dict(muon=False)})
)
