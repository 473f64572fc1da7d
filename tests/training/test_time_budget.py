import pytest

from cmt_dense.runner.time_budget import TimeBudget


def simulate(steps, seconds, step_seconds, evaluation_seconds=lambda now: 30):
    """The time at the end of the last evaluation, and the place in the schedule of each step."""
    now, step, taken = [20.0], 0, []
    budget = TimeBudget(seconds, 0, lambda: now[0])
    while step < steps:
        left_out = step - len(taken)
        if budget.should_time_evaluation(left_out):
            budget.time_evaluation(lambda: evaluation_seconds(now[0]))
        taken.append(step)
        step += budget.stride(step, left_out, steps)
        now[0] += step_seconds(now[0])
    assert step == steps
    return now[0] + evaluation_seconds(now[0]), taken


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


def test_a_busy_moment_at_the_start_does_not_cost_the_end_of_the_time():
    end, _ = simulate(1560, 900, lambda now: 12, lambda now: 300 if now < 60 else 40)
    assert 860 < end <= 900


def test_steps_left_out_on_a_busy_machine_are_made_up_once_it_is_free():
    end, taken = simulate(1560, 900, lambda now: 10 if now < 450 else 0.4)
    assert 870 < end <= 900
    assert len(taken) > len(set(taken))
    _, taken = simulate(1560, 900, lambda now: 10 if now < 450 else 0.01)
    assert len(taken) == 1560


def test_a_schedule_that_fits_is_left_whole():
    assert simulate(400, 600, lambda now: 1)[1] == list(range(400))


def test_a_budget_already_spent_takes_one_step():
    assert simulate(400, 10, lambda now: 1)[1] == [0]
