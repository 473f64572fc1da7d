"""What every shipped config promises, and what the options do to a config."""

import re
from pathlib import Path

import pytest
import torch
from mmdet.registry import MODELS
from mmdet.testing import demo_mm_inputs
from mmengine.config import Config
from mmengine.optim import build_optim_wrapper
from mmengine.registry import DefaultScope

from cmt_dense import UserError
from cmt_dense.models import VARIANTS
from cmt_dense.runner.runner import build_runner
from cmt_dense.runs import work_dir
from cmt_dense.runs.config_tree import dicts_in, settings_in
from cmt_dense.shipped import config_names
from cmt_dense.tasks import task_of
from cmt_dense.tasks.setup import load_config
from tests.helpers import configured

FILES = {"ti": "cmt_tiny.pth", "xs": "cmt_xs.pth", "s": "cmt_small.pth", "b": "cmt_base.pth"}
PEERS = [name for name in config_names() if re.search("_(r50|swin_t|pvtv2_b2)_", name)]
DETECTORS = [
    name
    for name in config_names()
    if name not in PEERS
    and name.startswith(("retinanet", "mask_rcnn", "rtmdet", "light_det", "light_ins"))
]
CLASSIFIERS = [name for name in config_names() if name.startswith("classifier")]
SEGMENTERS = [name for name in config_names() if name not in DETECTORS + CLASSIFIERS + PEERS]


def larger_in_full(names):
    """These differ from the others only in the size of the backbone."""
    is_larger = re.compile("_cmt_(xs|b)_").search
    return [pytest.param(n, marks=pytest.mark.full) if is_larger(n) else n for n in names]


@pytest.mark.parametrize("name", larger_in_full(DETECTORS))
def test_a_shipped_detector_takes_a_step(name, shapes):
    backbone = load_config(name).model.backbone
    assert f"_cmt_{backbone.arch}_" in f"{name}_"
    if name.endswith("_coco"):
        assert backbone.init_cfg.checkpoint.endswith(f"/{FILES[backbone.arch]}")
        assert backbone.get("norm_eval") or name.startswith("rtmdet")  # whose batches are large

    cfg = configured(name, data=shapes, pretrained="none").cfg
    assert not cfg.model.backbone.get("norm_eval")
    assert {part["num_classes"] for part in dicts_in(cfg.model) if "num_classes" in part} == {3}
    with DefaultScope.overwrite_default_scope("mmdet"):
        model = MODELS.build(cfg.model)
        model.init_weights()
        wrapper = build_optim_wrapper(model, cfg.optim_wrapper)
    batch = demo_mm_inputs(
        2,
        [[3, 64, 64]] * 2,
        num_items=[2, 1],
        num_classes=3,
        with_mask=task_of(cfg).name == "instance",
    )
    table = model.backbone.stages[1].position_bias.table
    before = table.detach().clone()
    assert model.train_step(batch, wrapper)["loss"].isfinite()
    assert not torch.equal(table, before)

    groups = wrapper.optimizer.param_groups
    decay = {id(p): group["weight_decay"] for group in groups for p in group["params"]}
    assert len(groups) <= 5
    assert len(decay) == len(list(model.parameters()))
    assert decay[id(table)] == decay[id(model.backbone.stem.norm1.weight)] == 0
    assert decay[id(model.backbone.stem.conv1.weight)] > 0


@pytest.mark.parametrize("start", ["shipped", "none"])
def test_only_a_pretrained_backbone_learns_more_slowly_and_keeps_its_exemptions(start, shapes):
    cfg = configured("light_det_cmt_micro", data=shapes, pretrained=start).cfg
    with DefaultScope.overwrite_default_scope("mmdet"):
        model = MODELS.build(cfg.model)
        groups = build_optim_wrapper(model, cfg.optim_wrapper).optimizer.param_groups
    group_of = {parameter: group for group in groups for parameter in group["params"]}
    (slow,), (fast,) = (
        {group_of[parameter]["lr"] for parameter in part.parameters()}
        for part in (model.backbone.stages, model.bbox_head)
    )
    assert fast == cfg.optim_wrapper.optimizer.lr
    assert slow < fast if start == "shipped" else slow == fast
    stage = model.backbone.stages[1]
    assert group_of[stage.position_bias.table]["weight_decay"] == 0
    assert group_of[stage.blocks[0].irffn.project_norm.weight]["weight_decay"] == 0
    assert model.backbone.stem.conv1.weight.requires_grad == (start == "none")


@pytest.mark.parametrize("name", SEGMENTERS)
def test_a_shipped_segmenter_takes_a_step_on_one_image(name, masks):
    stock = load_config(name).model
    is_light = name.endswith(("_small", "_micro"))
    if not is_light:
        assert stock.backbone.init_cfg.checkpoint.endswith("/cmt_small.pth")
        assert stock.decode_head.num_classes == (150 if name.endswith("ade20k") else 19)

    size = (64, 64) if is_light else (128, 64)
    options = dict(data=masks, pretrained="none", image_size=size, batch_size=1)
    cfg = configured(name, **options).cfg
    cfg.train_dataloader.update(num_workers=0, persistent_workers=False)
    runner = build_runner(cfg)
    model, wrapper = runner.model, runner.build_optim_wrapper(cfg.optim_wrapper)
    before = model.decode_head.conv_seg.weight.detach().clone()
    assert model.train_step(next(iter(runner.train_dataloader)), wrapper)["loss"].isfinite()
    assert len(wrapper.optimizer.state) == len(list(model.parameters()))  # as DDP needs
    assert not torch.equal(before, model.decode_head.conv_seg.weight)

    sample = runner.test_dataloader.dataset[0]
    (result,) = model.eval().test_step({key: [value] for key, value in sample.items()})
    assert result.seg_logits.data.shape == (4, 64, 64)


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_a_shipped_classifier_takes_a_step(name, cells):
    stock = load_config(name)
    arch = stock.model.backbone.arch
    assert f"_cmt_{arch}_" in f"{name}_"
    if name.endswith("_imagenet"):
        assert stock.published_weights.endswith(f"/{FILES[arch]}")
        assert task_of(stock).image_size(stock) == (VARIANTS[arch].native_size,) * 2

    options = dict(data=cells, pretrained="none", image_size=(64, 64), batch_size=2)
    cfg = configured(name, **options).cfg
    cfg.train_dataloader.update(num_workers=0, persistent_workers=False)
    runner = build_runner(cfg)
    model, wrapper = runner.model, runner.build_optim_wrapper(cfg.optim_wrapper)
    before = model.head.fc.weight.detach().clone()
    assert model.train_step(next(iter(runner.train_dataloader)), wrapper)["loss"].isfinite()
    assert len(before) == 3
    assert not torch.equal(before, model.head.fc.weight)


def test_both_families_ship_in_every_variant():
    expected = {f"{family}_cmt_{a}_coco" for family in ("retinanet", "mask_rcnn") for a in FILES}
    assert expected <= set(config_names())


@pytest.mark.parametrize(
    "base",
    ["mmdet::retinanet/retinanet_r50_fpn_1x_coco.py", "mmseg::_base_/models/fpn_r50.py"],
)
def test_stock_bases_resolve(base):
    Path("mine.py").write_text(f"_base_ = {base!r}")
    assert load_config("mine.py").model.backbone.depth == 50


@pytest.mark.parametrize("name", ["retinanet_cmt_s_coco", "mask_rcnn_cmt_ti_small"])
def test_image_size_reaches_every_pipeline_once(name):
    cfg = configured(name, image_size=(200, 100)).cfg
    steps = dicts_in([cfg.train_dataloader, cfg.val_dataloader, cfg.test_dataloader])
    assert {s[k] for s in steps for k in ("scale", "crop_size") if k in s} == {(200, 100)}


def test_image_size_moves_a_segmenters_crops_and_windows_with_the_short_side():
    cfg = configured("dilated_transposed_cmt_s_cityscapes", image_size=(1024, 512)).cfg
    crops = [step["crop_size"] for step in dicts_in(cfg.train_dataloader) if "crop_size" in step]
    assert crops == [cfg.model.data_preprocessor.size] == [(256, 512)]
    assert cfg.model.test_cfg == dict(mode="slide", crop_size=(256, 512), stride=(170, 342))


def test_batch_size_turns_on_rate_scaling_only_on_request():
    cfg = configured("retinanet_cmt_s_coco", batch_size=4).cfg
    assert (cfg.train_dataloader.batch_size, cfg.auto_scale_lr.enable) == (4, False)
    assert cfg.optim_wrapper.optimizer.lr == 1e-4
    assert configured("retinanet_cmt_s_coco", auto_scale_lr=True).cfg.auto_scale_lr.enable


def test_a_stored_config_comes_back_exactly(tmp_path):
    values = dict(model=dict(size=(1, 2), levels=[(0, 1e8)], ids={1: "{{ fileDirname }}"}, no=None))
    work_dir.write_run_config(tmp_path, Config(values, cfg_text="\n", filename="source/name.py"))
    assert load_config(tmp_path).to_dict() == {**values, "work_dir": str(tmp_path)}


def test_a_newer_format_is_refused(tmp_path):
    Path("run.json").write_text('{"format": 2, "name": "a", "config": {}}')
    with pytest.raises(UserError, match="newer cmt-dense"):
        load_config(tmp_path)


@pytest.mark.parametrize("name", PEERS)
def test_a_comparison_differs_only_in_its_backbone_and_its_widths(name):
    peer, ours = (
        dict(settings_in(load_config(each).to_dict()))
        for each in (name, re.sub("r50|swin_t|pvtv2_b2", "cmt_s", name))
    )
    changed = {key for key in {*peer, *ours} if peer.get(key) != ours.get(key)}
    rest = {key for key in changed if not key.startswith(("model.backbone.", "peers."))}
    assert rest
    assert all(key.endswith((".in_channels", ".start_level")) for key in rest)


QUICK_PEERS = ("retinanet_swin_t_coco", "upernet_pvtv2_b2_ade20k")


@pytest.mark.parametrize(
    "name", [n if n in QUICK_PEERS else pytest.param(n, marks=pytest.mark.full) for n in PEERS]
)
def test_a_comparison_takes_a_step(name, shapes, masks):
    is_detector = name.endswith("coco")
    data, size = (shapes, (64, 64)) if is_detector else (masks, (256, 64))
    cfg = configured(name, data=data, pretrained="none", image_size=size, workers=0).cfg
    runner = build_runner(cfg)
    runner.model.init_weights()
    wrapper = runner.build_optim_wrapper(cfg.optim_wrapper)
    assert runner.model.train_step(next(iter(runner.train_dataloader)), wrapper)["loss"].isfinite()
    assert len(wrapper.optimizer.state) == len(list(runner.model.parameters()))  # as DDP needs


@pytest.mark.parametrize(
    ("flags", "keys"),
    [
        (dict(arch="micro"), 64),
        (dict(arch="ti"), None),
        (dict(arch="ti", cfg_options={"model.backbone.max_keys": 64}), 64),
    ],
)
def test_only_the_shipped_detector_pools_its_keys_unasked(shapes, flags, keys):
    cfg = configured("light_det_cmt_micro", data=shapes, **flags).cfg
    assert cfg.model.backbone.get("max_keys") == keys
