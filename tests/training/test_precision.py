import pytest
import torch
from mmengine.optim import build_optim_wrapper

from cmt_dense.tasks.setup import load_config


@pytest.mark.parametrize("recipe", ["det_cmt_micro", "ins_cmt_micro", "seg_cmt_micro"])
@pytest.mark.parametrize(
    ("device", "has_bfloat16", "expected"),
    [("cpu", True, True), ("cpu", False, False), ("meta", True, False)],
)
def test_light_recipes_take_bfloat16_only_on_a_cpu_that_has_it(
    recipe, device, has_bfloat16, expected, monkeypatch
):
    monkeypatch.setattr("cmt_dense.training.precision.has_fast_bfloat16", lambda: has_bfloat16)
    model = torch.nn.ModuleDict({"backbone": torch.nn.Linear(4, 4, device=device)})
    wrapper = build_optim_wrapper(model, load_config(f"light_{recipe}").optim_wrapper)
    with wrapper.optim_context(model):
        assert torch.is_autocast_enabled("cpu") == expected
    assert not torch.is_autocast_enabled("cpu")
