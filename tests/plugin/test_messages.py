"""What a swap gets wrong is said as the model is built, whichever script builds it."""

import copy
import re

import pytest
from mmdet.registry import MODELS as DETECTORS
from mmengine.config import Config
from mmengine.registry import DefaultScope
from mmseg.registry import MODELS as SEGMENTORS
from torch import nn

from cmt_dense import CMT, UserError
from tests import published
from tests.helpers import TINY, WIDTHS
from tests.plugin.stock import SWAPS, swapped

URL = "https://github.com/ggjy/CMT.pytorch/releases/download/release-v1/cmt_tiny.pth"
RIGHT = "mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375], bgr_to_rgb=True"


def build(base, changes, arch=TINY, **overrides):
    cfg = Config.fromfile(swapped(base, changes, arch))
    cfg.merge_from_dict({f"model.{key}": value for key, value in overrides.items()})
    scope = base.partition("::")[0]
    with DefaultScope.overwrite_default_scope(scope):
        return (DETECTORS if scope == "mmdet" else SEGMENTORS).build(cfg.model)


def settings_in(message):
    pairs = re.findall(r"model\.([\w.]+)=(\[.*?\]|\(.*?\)|\d+)", message)
    return {key: Config.fromstring(f"x = {value}", ".py").x for key, value in pairs}


@pytest.mark.parametrize("name", sorted({*SWAPS} - {"cascade_mask_rcnn", "atss", "gfl"}))
def test_following_the_messages_gives_the_right_widths(name):
    base, right = SWAPS[name]
    followed = {}
    for _ in right.keys() - {"backbone"}:  # one message for each part
        with pytest.raises(UserError, match=re.escape(f"CMT gives widths {WIDTHS}")) as error:
            build(base, {}, **followed)
        followed |= settings_in(str(error.value))
    assert followed == {f"{part}.{k}": v for part in right for k, v in right[part].items()}


def test_each_head_of_a_list_is_checked():
    head = dict(type="FCNHead", channels=4, num_classes=2, in_index=1)
    heads = [dict(head, in_channels=12), dict(head, in_channels=5)]
    with pytest.raises(UserError, match=r"auxiliary_head\[1\].in_channels=12, not 5"):
        build(*SWAPS["segformer"], auxiliary_head=heads)


def test_a_level_that_the_backbone_does_not_give():
    with pytest.raises(UserError, match="in_index is 3, but the levels are 0 to 1"):
        build(*SWAPS["pspnet"], **{"backbone.out_indices": (2, 3)})


def test_a_model_of_the_users_own_is_left_alone():
    from mmdet.models import FPN

    model = nn.Module()
    model.backbone = CMT(TINY)
    model.neck = FPN([8, 8], 8, 2)
    assert list(dict(model.named_children())) == ["backbone", "neck"]


def pretrained(name, checkpoint, **overrides):
    base, _ = SWAPS[name]
    widths = [46, 92, 184, 368]
    changes = {"decode_head" if name == "segformer" else "neck": dict(in_channels=widths)}
    if name == "rtmdet":
        changes = dict(backbone=dict(out_indices=(1, 2, 3)), neck=dict(in_channels=widths[1:]))
    init_cfg = dict(type="Pretrained", checkpoint=checkpoint)
    return build(base, changes, "ti", **{"backbone.init_cfg": init_cfg}, **overrides).backbone


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("fcos", {}),
        ("rtmdet", {}),
        ("segformer", {"data_preprocessor.bgr_to_rgb": False}),
        ("atss", {"data_preprocessor.mean": None, "data_preprocessor.std": None}),
    ],
)
def test_other_normalization_is_refused_with_the_right_one(name, overrides):
    backbone = pretrained(name, published.save("ti.pth", published.weights("ti")), **overrides)
    with pytest.raises(UserError, match=rf"ti\.pth: .*{re.escape(RIGHT)}"):
        copy.deepcopy(backbone).init_weights()


def test_it_is_refused_before_the_download(monkeypatch):
    monkeypatch.setattr("cmt_dense.models.weights.read_checkpoint", pytest.fail)
    with pytest.raises(UserError, match=re.escape(RIGHT)):
        pretrained("fcos", URL).init_weights()


@pytest.mark.parametrize(
    ("name", "overrides"),
    [("atss", {}), ("segformer", {}), ("fcos", {"backbone.check_normalization": False})],
)
def test_the_right_normalization_or_a_waiver_loads(name, overrides):
    state = published.weights("ti")
    backbone = pretrained(name, published.save("ti.pth", state), **overrides)
    backbone.init_weights()
    assert backbone.stem.conv1.weight.equal(state["stem_conv1.weight"])


def test_mmsegs_pretrained_names_our_weights_or_is_reported(monkeypatch):
    assert build(*SWAPS["pspnet"], pretrained="a.pth").backbone.init_cfg["checkpoint"] == "a.pth"
    said = []
    monkeypatch.setattr(
        "cmt_dense.models.backbone.cmt.print_log", lambda t, *_, **__: said.append(t)
    )
    assert build(*SWAPS["pspnet"]).backbone.init_cfg is None
    assert "random weights" in said[0]
    assert "resnet50_v1c" in said[0]
