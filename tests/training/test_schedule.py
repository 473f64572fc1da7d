import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from mmengine.registry import PARAM_SCHEDULERS

from cmt_dense import UserError
from cmt_dense.tasks.setup import load_config
from cmt_dense.training.schedule import fit_schedule

ONE_X = load_config("retinanet_cmt_s_coco").param_scheduler


def rates(schedulers, epochs, steps):
    """The rate at each step, from a base rate of 1, as mmengine's loop would set it."""
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    defaults = dict(optimizer=optimizer, epoch_length=steps)
    built = [PARAM_SCHEDULERS.build(dict(s), default_args=defaults) for s in schedulers]
    result = []
    for step in range(1, epochs * steps + 1):
        result.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        for scheduler in built:
            if not scheduler.by_epoch or step % steps == 0:
                scheduler.step()
    return result


def test_the_full_recipe_on_full_data_is_untouched():
    assert fit_schedule(ONE_X, 12, 12, 7330) == ONE_X


@pytest.mark.parametrize(
    ("epochs", "warm_up", "decays"), [(24, 1000, [16 * 7330, 22 * 7330]), (1, 42, [4887, 6719])]
)
def test_warm_up_and_decay_move_with_the_epochs(epochs, warm_up, decays):
    ramp, decay = fit_schedule(ONE_X, 12, epochs, 7330)
    assert (ramp["end"], decay["milestones"], decay["by_epoch"]) == (warm_up, decays, False)


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(epochs=st.integers(1, 30), steps=st.integers(1, 40))
def test_any_run_reaches_the_full_rate_and_then_decays(epochs, steps):
    curve = rates(fit_schedule(ONE_X, 12, epochs, steps), epochs, steps)
    assert max(curve) == pytest.approx(1)
    if len(curve) >= 24:
        assert curve[len(curve) // 10] == pytest.approx(1)
        assert curve[int(0.8 * len(curve))] == pytest.approx(0.1)
        assert curve[-1] == pytest.approx(0.01)


def test_a_cosine_that_follows_the_warm_up_still_does():
    schedule = [
        dict(type="LinearLR", start_factor=0.1, by_epoch=False, end=200),
        dict(type="CosineAnnealingLR", by_epoch=False, begin=200, end=1000, T_max=800),
    ]
    curve = rates(fit_schedule(schedule, 10, 2, 100), 2, 100)
    assert [curve[step] for step in (0, 20, 110, 199)] == pytest.approx([0.1, 1, 0.5, 0], abs=1e-3)


def test_a_schedule_that_cannot_stretch_is_refused():
    with pytest.raises(UserError, match="cannot fit a ExponentialLR"):
        fit_schedule([dict(type="ExponentialLR", gamma=0.9)], 10, 20, 100)
