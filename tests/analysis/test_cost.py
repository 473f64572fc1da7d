import pytest

from cmt_dense import CMT
from cmt_dense.analysis.cost import backbone_cost, detector_cost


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
    cost = detector_cost(f"{name}_cmt_s_coco")
    assert cost.parameters / 1e6 == pytest.approx(millions, rel=0.02)
    assert (cost.macs - cost.attention_macs) / 1e9 == pytest.approx(gmac, rel=0.03)
