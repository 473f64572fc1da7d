"""`with_cmt`, and `train --arch` on a config with another backbone."""

import runpy
from pathlib import Path

import pytest
import torch
from mmengine.config import Config
from mmengine.optim import build_optim_wrapper
from mmengine.registry import PARAM_SCHEDULERS

import cmt_dense
from cmt_dense import UserError, with_cmt
from cmt_dense.compat.configs import stock_config
from cmt_dense.models.normalization import PUBLISHED, Normalization
from cmt_dense.models.weights import PUBLISHED_FILES
from cmt_dense.tasks.building import build_model
from tests.helpers import ROOT, cli, configured

TOOD = "mmdet::tood/tood_r50_fpn_1x_coco.py"
PSPNET = "mmseg::pspnet/pspnet_r50-d8_4xb4-80k_ade20k-512x512.py"


def test_it_says_what_it_changes_and_changes_a_copy(capsys):
    stock = Config.fromfile(stock_config("mmdet::fcos/fcos_r50-caffe_fpn_gn-head_1x_coco.py"))
    before = stock.to_dict()
    cfg = with_cmt(stock, arch="ti")
    assert stock.to_dict() == before
    assert cfg.model.backbone.init_cfg.checkpoint == PUBLISHED_FILES["ti"]
    assert cfg.model.backbone.norm_eval
    assert Normalization.of(build_model(cfg).data_preprocessor) == PUBLISHED
    assert cfg.optim_wrapper.optimizer == dict(type="AdamW", lr=1e-4, weight_decay=0.05)
    assert "bias_lr_mult" not in cfg.optim_wrapper.paramwise_cfg
    assert cfg.optim_wrapper.clip_grad == stock.optim_wrapper.clip_grad
    assert cfg.param_scheduler == stock.param_scheduler  # it warms up already
    printed = capsys.readouterr().out
    for text in (
        "model.backbone: ResNet becomes CMT(arch='ti'",
        "model.neck.in_channels: [256, 512, 1024, 2048] becomes [46, 92, 184, 368]",
        "data_preprocessor: now has mean=[123.675",
        "SGD at 0.01 becomes AdamW at 0.0001",
    ):
        assert text in printed


@pytest.mark.parametrize(
    ("config", "stages", "strides"),
    [
        (PSPNET, (0, 1, 2, 3), [4, 8, 8, 8]),
        ("mmseg::fcn/fcn-d6_r50-d16_4xb2-40k_cityscapes-512x1024", (0, 1, 2, 3), [4, 8, 16, 16]),
        ("mmdet::faster_rcnn/faster-rcnn_r50-caffe-dc5_1x_coco.py", (3,), [16]),
        ("mmdet::yolo/yolov3_mobilenetv2_8xb24-320-300e_coco.py", (1, 2, 3), [8, 16, 32]),
        ("mmdet::rtmdet/rtmdet_tiny_8xb32-300e_coco.py", (1, 2, 3), [8, 16, 32]),
    ],
)
def test_cmt_gives_the_stock_strides_and_the_heads_take_its_maps(config, stages, strides):
    model = build_model(with_cmt(config, "n")).eval()
    assert (model.backbone.out_indices, model.backbone.feature_info.reduction()) == (
        stages,
        strides,
    )
    with torch.no_grad():
        features = model.extract_feat(torch.zeros(1, 3, 64, 64))
        heads = [part for name, part in model.named_children() if name.endswith("head")]
        for head in heads:
            rois = torch.tensor([[0.0, 1, 1, 30, 30]])
            assert len(
                head._bbox_forward(features, rois) if hasattr(head, "bbox_head") else head(features)
            )


def test_a_segmenters_rate_warms_up_and_then_falls():
    cfg = with_cmt(PSPNET, "n")
    assert cfg.model.pretrained is None
    assert cfg.model.backbone.norm_cfg.type == "SyncBN"
    wrapper = build_optim_wrapper(torch.nn.Linear(1, 1), cfg.optim_wrapper)
    schedulers = [PARAM_SCHEDULERS.build(dict(x, optimizer=wrapper)) for x in cfg.param_scheduler]
    rates = []
    wrapper.optimizer.step()
    for _ in range(3000):
        rates.append(wrapper.optimizer.param_groups[0]["lr"])
        for scheduler in schedulers:
            scheduler.step()
    # The stock floor, 1e-4, lies above AdamW's whole curve.
    assert rates[0] < 1e-7
    assert rates[1500] == pytest.approx(6e-5) == max(rates)
    assert rates[-1] < 0.99 * rates[1500]


def test_an_adamw_recipe_is_kept_and_the_bias_keeps_the_backbones_rate():
    cfg = with_cmt("mmdet::dino/dino-4scale_r50_8xb2-12e_coco.py", "n")
    assert cfg.optim_wrapper.optimizer == dict(type="AdamW", lr=1e-4, weight_decay=1e-4)
    assert cfg.optim_wrapper.paramwise_cfg.custom_keys.position_bias == dict(
        lr_mult=0.1, decay_mult=0
    )


def test_the_rate_follows_the_stock_batch_and_the_old_models_weights_go():
    cfg = with_cmt("mmdet::cityscapes/mask-rcnn_r50_fpn_1x_cityscapes.py", "n")
    assert cfg.benchmark == dict(classes=8, first="person")
    assert cfg.load_from is None
    cfg = with_cmt("mmdet::yolof/yolof_r50-c5_8xb8-1x_coco.py", "n")
    assert (cfg.auto_scale_lr.base_batch_size, cfg.optim_wrapper.optimizer.lr) == (64, 2e-4)


def test_options_reach_cmt_and_its_optimizer():
    changes = {"model.backbone.max_keys": 9, "optim_wrapper.optimizer.lr": 0.003}
    cfg = configured(TOOD, arch="n", cfg_options=changes).cfg
    assert (cfg.model.backbone.max_keys, cfg.optim_wrapper.optimizer.lr) == (9, 0.003)
    assert Path(cfg.work_dir).name == "tood_r50_fpn_1x_coco_cmt_n"


def test_a_config_with_cmt_gets_the_other_variant():
    cfg = with_cmt("retinanet_cmt_s_coco", "ti")
    assert cfg.model.neck.in_channels == [46, 92, 184, 368]
    assert cfg.model.backbone.init_cfg.checkpoint == PUBLISHED_FILES["ti"]


@pytest.mark.parametrize(
    ("config", "arch", "message"),
    [
        ("mmdet::tood/tood_r50_fpn_1x.py", "s", "The nearest are tood/tood_r50_fpn_1x_coco.py"),
        ("mmdet::faster_rcnn/faster-rcnn_r50-caffe_c4-1x_coco.py", "s", "shared_head, ResLayer"),
        ("mmdet::detectors/htc_r50-rfp_1x_coco.py", "s", r"strides \[1, 4, 8, 16, 32\]"),
        ("mmdet::qdtrack/qdtrack_faster-rcnn_r50_fpn_4e_base.py", "s", "no model.backbone"),
        (TOOD, "micro", "trained on images that .* is scored on"),
        (TOOD, "xl", "arch must be one of"),
    ],
)
def test_what_cannot_be_swapped_is_explained(config, arch, message):
    with pytest.raises(UserError, match=message):
        with_cmt(config, arch)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("crowddet/crowddet-rcnn_r50_fpn_8xb2-30e_crowdhuman.py", "finds a single class"),
        ("panoptic_fpn/panoptic-fpn_r50_fpn_1x_coco.py", "needs panoptic labels"),
        ("fast_rcnn/fast-rcnn_r50_fpn_1x_coco.py", "needs proposals"),
        ("lad/lad_r50-paa-r101_fpn_2xb8_coco_1x.py", "teacher knows other classes"),
    ],
)
def test_a_detector_that_the_data_cannot_serve_is_refused(config, message, shapes, capsys):
    assert cli("train", f"mmdet::{config}", "--data", shapes) == 2
    assert message in capsys.readouterr().err


def test_another_benchmarks_config_takes_the_data_and_loses_its_stuff(shapes, capsys):
    cfg = configured("mmdet::htc/htc_r50_fpn_1x_coco.py", data=shapes).cfg
    assert "semantic_head" not in cfg.model.roi_head
    assert "no labels for stuff" in capsys.readouterr().err
    cfg = configured("mmdet::pascal_voc/retinanet_r50_fpn_1x_voc0712.py", data=shapes).cfg
    assert (cfg.val_evaluator.type, cfg.model.bbox_head.num_classes) == ("cmt_dense.CocoMetric", 3)


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    tool = runpy.run_path(str(ROOT / "tools/sweep_stock_configs.py"))
    tool["write_data"](data := tmp_path_factory.mktemp("sweep"))
    return lambda config: tool["try_config"](config, data, Path())


@pytest.mark.parametrize(
    ("config", "in_the_way"),
    [
        (TOOD, r"TOOD's bbox_head \(TOODHead\)"),
        ("mmdet::reppoints/reppoints-moment_r50_fpn_1x_coco.py", r"bbox_head \(RepPointsHead\)"),
        ("mmdet::carafe/faster-rcnn_r50_fpn-carafe_1x_coco.py", r"neck.\S+ \(CARAFEPack\)"),
        ("mmseg::dmnet/dmnet_r50-d8_4xb4-80k_ade20k-512x512.py", r"decode_head \(DMHead\)"),
        (PSPNET, None),
        ("mmseg::sem_fpn/fpn_r50_4xb4-160k_ade20k-512x512.py", None),
    ],
)
def test_a_handful_of_the_sweep(sweep, config, in_the_way, capfd):
    sweep(config)
    if in_the_way is None:
        assert cmt_dense.export("run", "model.onnx").agreement.holds
    else:
        with pytest.raises(UserError, match=f"ONNX export cannot take .*{in_the_way}"):
            cmt_dense.export("run", "model.onnx")
    assert "aten::" not in capfd.readouterr().out  # PyTorch would print the whole graph


def test_a_mask_outside_the_image_is_empty():
    from mmdet.models.roi_heads.mask_heads import fcn_mask_head

    build_model(with_cmt("mmdet::solo/solo_r50_fpn_1x_coco.py", "n"))
    pasted, _ = fcn_mask_head._do_paste_mask(
        torch.ones(1, 1, 4, 4), torch.tensor([[2.0, 30, 6, 40]]), 8, 8, skip_empty=True
    )
    assert not pasted.any()
