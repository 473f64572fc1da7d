"""Defines one `Task` object for each task, which holds all that differs between tasks."""

from mmengine.config import Config

from cmt_dense.tasks.base import AnyTask
from cmt_dense.tasks.base import Task as Task
from cmt_dense.tasks.classes import Classifying
from cmt_dense.tasks.objects import Detecting, SegmentingInstances
from cmt_dense.tasks.semantic import Segmenting

# The order matters: a config belongs to the first task that claims it, and of two tasks that read
# the same labels, the simpler one comes later.
TASKS: list[AnyTask] = [Classifying(), Segmenting(), SegmentingInstances(), Detecting()]


def task_of(cfg: Config) -> AnyTask:
    model = cfg.model.get("module", cfg.model)  # as --tta wraps it
    return next(task for task in TASKS if task.claims(cfg, model))


def task_named(name: object) -> AnyTask | None:
    """Returns the task with this name, as a file stores it, or None if there is none."""
    return next((task for task in TASKS if task.name == name), None)
