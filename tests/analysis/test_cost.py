import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from cmt_dense import CMT
from cmt_dense.analysis.cost import BLOCK_PARTS, build, config_cost, model_cost
from cmt_dense.analysis.speed.naive import NaiveCMT
from cmt_dense.tasks.setup import load_config
from tests.helpers import TINY, cli


@pytest.mark.parametrize(
    ("arch", "size", "gmac"),
    [("ti", (160, 160), 0.63), ("s", (224, 224), 4.0), ("s", (1344, 800), 162)],
)
def test_backbone_macs_match_the_published_counts(arch, size, gmac):
    # The counts at the native size include the classifier, which adds 1 to 2%.
    assert backbone_cost(CMT(arch), size).macs / 1e9 == pytest.approx(gmac, rel=0.025)


def test_attention_is_counted_by_the_papers_formula():
    keys = 25 * 42
    stages = zip((3, 3, 16, 3), (64, 128, 256, 512), (8, 4, 2, 1), strict=True)
    expected = sum(depth * 2 * (keys * k**2) * keys * width for depth, width, k in stages)
    assert backbone_cost(CMT("s"), (1344, 800)).attention_macs == expected


@pytest.mark.parametrize(
    ("name", "millions", "gmac"), [("retinanet", 34.0, 231), ("mask_rcnn", 44.5, 249)]
)
def test_detectors_are_near_the_papers_figures_without_attention(name, millions, gmac):
    cost = model_cost(build(load_config(f"{name}_cmt_s_coco")), (1280, 800)).total
    assert cost.parameters / 1e6 == pytest.approx(millions, rel=0.02)
    assert (cost.macs - cost.attention_macs) / 1e9 == pytest.approx(gmac, rel=0.03)


def test_the_classifier_has_the_checkpoints_parameters_and_the_papers_macs():
    total = config_cost("classifier_cmt_xs_imagenet").total
    assert total.parameters == 15_247_208
    assert total.macs / 1e9 == pytest.approx(1.53, rel=0.02)


def test_the_count_is_that_of_pytorchs_counter_on_the_naive_form():
    backbone, counter = CMT(TINY).eval(), FlopCounterMode(display=False)
    with counter:
        NaiveCMT(backbone)(torch.zeros(1, 3, 96, 160))
    assert 2 * backbone_cost(backbone, (160, 96)).macs == counter.get_total_flops()


def test_a_block_of_cmt_s_costs_what_the_papers_formula_says():
    breakdown = config_cost("s", (512, 512))
    assert breakdown.total.macs / 1e9 == pytest.approx(24.7, abs=0.05)
    for block, depth in zip(breakdown.blocks, (3, 3, 16, 3), strict=True):
        assert block.macs == block.paper_macs + block.positions * block.width * (
            block.reduction > 1
        )
        parts = (breakdown.of(f"stage {block.stage}", part).macs for part in BLOCK_PARTS)
        assert sum(parts) == depth * block.macs


def test_fused_attention_is_counted_in_other_models_too():
    class Attention(torch.nn.Module):
        def forward(self, x):
            return torch.nn.functional.scaled_dot_product_attention(x, x, x)

    assert model_cost(Attention(), (8, 10)).total.attention_macs == 2 * 3 * 10 * 10 * 8


@pytest.mark.parametrize("config", ["dilated_r18_small", "dilated_transposed_cmt_s_cityscapes"])
def test_the_command_prints_any_configs_parts(config, capsys):
    assert cli("analyze", "cost", config) == 0
    printed = capsys.readouterr().out
    assert "decode_head" in printed
    assert ("IRFFN" in printed) == ("slides" in printed) == ("cmt" in config)


def backbone_cost(backbone, size):
    return model_cost(backbone, size).total
