"""Receptive fields and attention."""

from pathlib import Path

import numpy as np
import pytest
import torch
from mmdet.models.backbones import ResNet

from cmt_dense import CMT
from cmt_dense.analysis.attention_maps import attention_of, query_attention
from cmt_dense.analysis.receptive_field import compare_fields, effective_fields, smallest_square
from cmt_dense.analysis.subject import Subject
from tests.helpers import TINY, cli


def test_a_resnets_field_ends_where_theory_says_and_cmts_does_not():
    noise = list(np.random.default_rng(0).integers(0, 256, (2, 128, 128, 3), np.uint8))
    resnet = ResNet(18)
    resnet.eval()
    local, wide = (
        effective_fields(Subject(m), noise)["stage 1"] for m in (resnet, CMT(TINY).eval())
    )
    rows = np.flatnonzero(local.sum(axis=1))
    assert 64 - 21 <= rows[0] < 64 - 15 < 64 + 15 < rows[-1] <= 64 + 21  # 43 pixels on a side
    assert (wide > 0).all()


def test_the_smallest_square_is_found_wherever_it_lies():
    field = np.zeros((20, 30))
    field[2:5, 10:13], field[19, 29] = 1, 3
    assert smallest_square(field, 0.75) == (10, 2, 3)
    assert smallest_square(field, 1).side == 20


def test_fields_cover_stages_and_heads_and_say_which_weights_are_random(detector, shapes):
    found = compare_fields(
        detector, images=[shapes / "val"], resnet=18, attention_heads=True, samples=2
    )
    ours, theirs = found.models
    assert {"stage 1", "stage 4", "stage 4, head 8", "bbox_head /8"} <= ours.fields.keys()
    assert not ours.random
    assert {"stage 4", "bbox_head /8"} <= theirs.random
    assert "ResNet-18 has RANDOM weights" in found.table()


@pytest.mark.parametrize("first", [0, 1], ids=["four stages", "no blocks in the first"])
def test_attention_weights_are_those_that_the_model_uses(first):
    depths = (0,) * first + tuple(TINY["depths"][first:])
    backbone, images = CMT({**TINY, "depths": depths}).eval(), torch.randn(1, 3, 96, 160)
    for parameter in backbone.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    values, attended = [], []
    for stage in backbone.stages[first:]:
        lmhsa = stage.blocks[-1].lmhsa
        lmhsa.register_forward_pre_hook(
            lambda m, x: values.append(m.v(m.reduce(x[0])[0].permute(1, 2, 0)))
        )
        lmhsa.proj.register_forward_pre_hook(lambda _, x: attended.append(x[0][0]))
    maps = query_attention(backbone, images, (130, 40))
    strides = (4, 8, 16, 32)[first:]
    for weights, v, output, stride in zip(maps, values, attended, strides, strict=True):
        mixed = torch.einsum("hyx,yxhd->hd", weights, v.unflatten(2, (len(weights), -1)))
        torch.testing.assert_close(
            mixed.flatten(), output[40 // stride, 130 // stride], atol=1e-4, rtol=1e-4
        )


def test_keys_are_placed_in_the_images_own_pixels(detector):
    (first, *_) = attention_of(detector, np.zeros((200, 400, 3), np.uint8), (399, 0)).stages
    assert (first.x_edges.tolist(), first.y_edges.tolist()) == ([0, 200, 400], [0, 200])


@pytest.mark.parametrize("run", ["segmenter", "classifier"])
def test_the_commands_print_a_table_and_draw_a_picture(run, shapes, request, capsys):
    run, image = request.getfixturevalue(run), shapes / "val/0001.png"
    assert cli("analyze", "attention", run, image, "--out", "a.png") == 0
    assert (
        cli("analyze", "receptive-field", run, "--resnet", 18, "--samples", 2, "--out", "f.png")
        == 0
    )
    printed = capsys.readouterr().out
    assert "mean distance" in printed
    assert "50% / 90% / 99%" in printed
    assert all(Path(name).read_bytes().startswith(b"\x89PNG") for name in ("a.png", "f.png"))
    assert cli("analyze", "attention", run, image, "--pixel", 64, 0) == 2
    assert "outside the image" in capsys.readouterr().err
