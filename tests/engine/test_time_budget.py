import pytest

from cmt_dense.engine.time_budget import TimeBudget


def simulate(steps, seconds, step_seconds):
    """The time at the end of the last evaluation, and the place in the schedule of each step."""
    now, step, taken = [20.0], 0, []
    budget = TimeBudget(seconds, 0, lambda: now[0])
    budget.evaluation_seconds = 30
    while step < steps:
        taken.append(step)
        step += 1 + budget.steps_to_skip(steps - step)
        now[0] += step_seconds(now[0])
    assert step == steps
    return now[0] + 30, taken


@pytest.mark.parametrize(
    "step_seconds",
    [lambda now: 1, lambda now: 1 + 3 * (now > 300), lambda now: 4 - 3 * (now > 300)],
    ids=["steady", "slowing", "quickening"],
)
@pytest.mark.parametrize("steps", [1000, 160_000])
def test_the_schedule_fills_the_budget_and_is_followed_to_its_end(steps, step_seconds):
    end, taken = simulate(steps, 600, step_seconds)
    assert 570 < end <= 600
    assert taken[-1] > 0.9 * steps


def test_a_schedule_that_fits_is_left_whole():
    assert simulate(400, 600, lambda now: 1)[1] == list(range(400))


def test_a_budget_already_spent_takes_one_step():
    assert simulate(400, 10, lambda now: 1)[1] == [0]
