"""What every shipped config promises, and what the options do to a config."""

from pathlib import Path

import pytest
import torch
from mmdet.registry import MODELS
from mmdet.testing import demo_mm_inputs
from mmengine.config import Config
from mmengine.optim import build_optim_wrapper
from mmengine.registry import DefaultScope

from cmt_dense import UserError
from cmt_dense.engine import work_dir
from cmt_dense.engine.config_tree import dicts_in, load_config
from cmt_dense.engine.training import TrainOptions, configure
from cmt_dense.shipped import config_names

FILES = {"ti": "cmt_tiny.pth", "xs": "cmt_xs.pth", "s": "cmt_small.pth", "b": "cmt_base.pth"}


@pytest.mark.parametrize("name", config_names())
def test_a_shipped_config_takes_a_step(name, shapes):
    backbone = load_config(name).model.backbone
    assert f"_cmt_{backbone.arch}_" in name
    if name.endswith("_coco"):
        assert backbone.init_cfg.checkpoint.endswith(f"/{FILES[backbone.arch]}")
        assert backbone.norm_eval

    cfg = configure(name, TrainOptions(data=shapes, pretrained="none"))
    assert not cfg.model.backbone.norm_eval
    assert {part["num_classes"] for part in dicts_in(cfg.model) if "num_classes" in part} == {3}
    with DefaultScope.overwrite_default_scope("mmdet"):
        model = MODELS.build(cfg.model)
        model.init_weights()
        wrapper = build_optim_wrapper(model, cfg.optim_wrapper)
    batch = demo_mm_inputs(2, [[3, 64, 64]] * 2, num_items=[2, 1], num_classes=3, with_mask=True)
    table = model.backbone.stages[0].position_bias.table
    before = table.detach().clone()
    assert model.train_step(batch, wrapper)["loss"].isfinite()
    assert not torch.equal(table, before)

    groups = wrapper.optimizer.param_groups
    decay = {id(p): group["weight_decay"] for group in groups for p in group["params"]}
    assert len(groups) <= 3
    assert len(decay) == len(list(model.parameters()))
    assert decay[id(table)] == decay[id(model.backbone.stem.norm1.weight)] == 0
    assert decay[id(model.backbone.stem.conv1.weight)] > 0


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
    cfg = configure(name, TrainOptions(image_size=(200, 100)))
    steps = dicts_in([cfg.train_dataloader, cfg.val_dataloader, cfg.test_dataloader])
    assert {s[k] for s in steps for k in ("scale", "crop_size") if k in s} == {(200, 100)}


def test_batch_size_changes_the_rate_only_on_request():
    cfg = configure("retinanet_cmt_s_coco", TrainOptions(batch_size=4))
    assert (cfg.train_dataloader.batch_size, cfg.auto_scale_lr.enable) == (4, False)
    assert configure("retinanet_cmt_s_coco", TrainOptions(auto_scale_lr=True)).auto_scale_lr.enable


def test_a_stored_config_comes_back_exactly(tmp_path):
    values = dict(model=dict(size=(1, 2), levels=[(0, 1e8)], ids={1: "{{ fileDirname }}"}, no=None))
    work_dir.write_run_config(tmp_path, Config(values, cfg_text="\n", filename="source/name.py"))
    assert load_config(tmp_path).to_dict() == {**values, "work_dir": str(tmp_path)}


def test_a_newer_format_is_refused(tmp_path):
    Path("run.json").write_text('{"format": 2, "name": "a", "config": {}}')
    with pytest.raises(UserError, match="newer cmt-dense"):
        load_config(tmp_path)
