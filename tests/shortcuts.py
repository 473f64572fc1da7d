"""Spares each of the suite's many trainings a second that no test of it looks at."""

from functools import partial

from cmt_dense.evaluation import compare
from cmt_dense.runner import hooks
from cmt_dense.runs import work_dir


def take():
    compare._AMPLE_SECONDS = 0.1  # of timing the models
    hooks.plot_training = lambda *curves: b""
    work_dir.literal = partial(work_dir.literal, formatted=False)
