"""--backbone puts a timm model under our necks and heads."""

import shlex
import shutil

import pytest
import torch

import cmt_dense
from cmt_dense.models.timm_models import Teacher
from cmt_dense.runs.allowed import first_unlisted
from tests.helpers import cli, configured, last_weights, save_timm_model

timm = pytest.importorskip("timm", reason="needs the pretrain extra")


@pytest.mark.parametrize(
    ("data", "name"),
    [("shapes", "test_resnet"), ("masks", "test_convnext"), ("cells", "test_efficientnet")],
)
def test_it_starts_from_its_weights_and_then_needs_them_no_more(data, name, request, capsys):
    data, source = request.getfixturevalue(data), save_timm_model(name, "fetched")
    theirs = timm.create_model(source, pretrained=True, features_only=True).state_dict()
    flags = ("--backbone", source, "--epochs", 1, "--lr", 1e-12, "--work-dir", "run")
    assert cli("train", "--data", data, *flags) == 0
    lines = capsys.readouterr().out.splitlines()
    assert source in shlex.split(lines[lines.index("This is the same as:") + 1])
    first = next(iter(theirs))
    torch.testing.assert_close(last_weights("run")[f"backbone.body.{first}"], theirs[first])

    shutil.rmtree("fetched")
    model = cmt_dense.export("run", "model.safetensors")
    assert cmt_dense.export(model, "model.onnx").agreement.holds
    assert cli("predict", "model.safetensors", next(data.rglob("*.png"))) == 0


@pytest.mark.parametrize(
    "name", ["mobilenetv4_conv_small", "pvt_v2_b0", "swin_tiny_patch4_window7_224"]
)
def test_any_pyramid_gives_cmts_strides_at_any_size(name):
    backbone = cmt_dense.TimmBackbone(name, strides=(8, 16, 32), in_channels=5)
    maps = backbone(torch.randn(2, 5, 70, 100))
    assert [level.shape[2:] for level in maps] == [(9, 13), (5, 7), (3, 4)]
    assert tuple(level.shape[1] for level in maps) == backbone.out_channels


def test_images_are_normalised_as_its_weights_need(shapes):
    cfg = configured("light_det_cmt_micro", data=shapes, backbone="mobilenetv4_conv_small_050").cfg
    assert cfg.model.data_preprocessor.mean == cfg.model.data_preprocessor.std == [127.5] * 3
    assert not cfg.model.neck.get("init_cfg")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--backbone", "test_vit"], "gives no map at stride 8"),
        (["--backbone", "no_such_net"], "--backbone no_such_net: cannot be loaded"),
        (["--backbone", "test_resnet", "--arch", "n"], "leave out --arch"),
    ],
)
def test_a_backbone_that_cannot_serve_is_named(flags, message, shapes, capsys):
    assert cli("train", "--data", shapes, *flags) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("name", ["hf-hub:someone/model", "local-dir:/somewhere"])
def test_a_stored_model_cannot_name_a_place_to_fetch_from(name):
    assert first_unlisted({"type": "cmt_dense.TimmBackbone", "model_name": name})
    with pytest.raises(cmt_dense.UserError, match="timm's own names"):
        cmt_dense.TimmBackbone(name)


@pytest.mark.full
@pytest.mark.parametrize("name", ["hiera_tiny_224", "maxvit_pico_rw_256"])
def test_a_teacher_that_takes_only_its_own_size(name):
    teacher = Teacher(save_timm_model(name, "teacher"), (8, 16, 32))
    maps = teacher(torch.zeros(1, 3, 128, 160), [(16, 20), (8, 10), (4, 5)])
    assert [tuple(each.shape[1:]) for each in maps] == list(
        zip(teacher.widths, (16, 8, 4), (20, 10, 5), strict=True)
    )
