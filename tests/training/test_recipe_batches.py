"""A benchmark's steps on any number of processes, and the estimate of their time."""

from collections import Counter

import pytest
from torch.utils.data import BatchSampler

from cmt_dense.runner import batches, hooks
from cmt_dense.runner.hooks import describe_pace
from tests.helpers import quick_train, tiny_config


@pytest.mark.parametrize("processes", [1, 2, 3, 8])
def test_each_step_weighs_the_same_images_alike(processes, monkeypatch):
    steps = [Counter(), Counter(), Counter()]
    for rank in range(processes):
        monkeypatch.setattr(batches, "get_rank", lambda rank=rank: rank)
        monkeypatch.setattr(batches, "get_world_size", lambda: processes)
        own = batches.RecipeBatches(BatchSampler(range(37), 2, drop_last=False), 8)
        assert len(own) == 3
        assert len(own.devices) == -(-8 // processes)
        for step, indices in zip(steps, own, strict=True):
            for place, index in enumerate(indices):
                step[index] += own.weights[place // 2] / processes / 2
    last = [*range(32, 37), 36, *range(10)]
    for step, expected in zip(steps, [range(16), range(16, 32), last], strict=True):
        assert dict(+step) == pytest.approx({i: n / 16 for i, n in Counter(expected).items()})


def test_the_estimate_waits_for_a_steady_pace():
    ends = [0, 9, 12, 14, 16, 18, 20, 22]
    assert describe_pace(ends[:6], 1000) is None
    assert describe_pace([0, 60], 1000) is None
    assert describe_pace(ends, 0) is None
    assert "At 2.00 s a step, the rest takes about 33 minutes" in describe_pace(ends, 1000)
    assert "about 2.0 days" in describe_pace(ends, 87_960)


def test_a_run_prints_one_estimate(shapes, monkeypatch, capsys):
    monkeypatch.setattr(hooks, "_TIMED_SECONDS", 0)
    assert quick_train(tiny_config("."), shapes, "run", "--batch-size", 2) == 0
    assert capsys.readouterr().out.count("the rest takes about") == 1
