import copy

import pytest
import torch
from torch.testing import assert_close

from cmt_dense import UserError
from tests.models.test_backbone import outputs_and_gradients, tiny

pytestmark = pytest.mark.usefixtures("plain")


@pytest.mark.parametrize("name", ["narrow-values", "keep-maps", "channels-last"])
def test_a_candidate_changes_what_is_stored_and_not_the_results(name, monkeypatch, device):
    monkeypatch.setattr("cmt_dense.models.backbone.recompute._SMALL_MAP", 0)
    backbone, results, layouts = tiny().to(device, torch.float64), [], []
    images = torch.randn(2, 3, 64, 96).to(device, torch.float64)
    for chosen in ("", name):
        monkeypatch.setenv("CMT_DENSE_CUDA", chosen)
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x, kept=kept: kept.append(x.shape) or x, lambda x: x
        ):
            results.append(outputs_and_gradients(copy.deepcopy(backbone), images))
        layouts.append((kept, results[-1][0][0].stride()))
    assert_close(*results, atol=1e-6, rtol=1e-6)
    assert layouts[0] != layouts[1]


def test_an_unknown_candidate_is_named(monkeypatch):
    monkeypatch.setenv("CMT_DENSE_CUDA", "keep-maps,tritton")
    with pytest.raises(UserError, match="and not 'tritton'"):
        tiny()(torch.zeros(1, 3, 32, 32))
