"""The backbone against what the authors' own model computes."""

import pytest
import torch

from cmt_dense import CMT
from cmt_dense.analysis.speed.naive import NaiveCMT
from tests import published
from tests.helpers import using_kernels

PARAMETERS = {"ti": 7_736_546, "xs": 13_429_888, "s": 24_315_960, "b": 43_651_996}


@pytest.mark.parametrize("arch", PARAMETERS)
def test_parameter_count(arch):
    assert sum(p.numel() for p in CMT(arch).parameters()) == PARAMETERS[arch]


@pytest.mark.parametrize("case", ["native", "grid", "flat"])
@pytest.mark.parametrize("arch", PARAMETERS)
def test_outputs_match_the_published_model(arch, case):
    checkpoint = published.save("weights.pth", published.weights(arch))
    backbone = CMT(
        arch,
        bias_resize="flat" if case == "flat" else "grid",
        init_cfg=dict(type="Pretrained", checkpoint=checkpoint),
    ).eval()
    backbone.init_weights()
    expected = published.OUTPUTS[arch][case]
    image = published.noise("image", [1, 3, *expected["size"]])

    with torch.no_grad():
        found = [backbone(image)]
    if arch in ("ti", "xs"):  # the larger ones would add time, and no other path
        with using_kernels("off"):
            found.append(backbone(image))
            with torch.no_grad():
                found += [backbone(image), NaiveCMT(backbone)(image)]
    for maps in found:
        for level, stage in zip(maps, expected["stages"], strict=True):
            assert list(level.shape) == stage["shape"]
            error = (published.recorded_values(level) - torch.tensor(stage["values"])).abs().max()
            assert error < 2e-4 * stage["std"]
