"""One object for each task, which holds all that differs between tasks."""

from mmengine.config import Config

from cmt_dense.tasks.base import AnyTask
from cmt_dense.tasks.base import Task as Task
from cmt_dense.tasks.classes import Classifying
from cmt_dense.tasks.objects import Detecting, SegmentingInstances
from cmt_dense.tasks.semantic import Segmenting

# A config does the first that claims it. Of two tasks with the same labels, the later gives less.
TASKS: list[AnyTask] = [Classifying(), Segmenting(), SegmentingInstances(), Detecting()]


def task_of(cfg: Config) -> AnyTask:
    model = cfg.model.get("module", cfg.model)  # as --tta wraps it
    return next(task for task in TASKS if task.claims(cfg, model))


def task_named(name: object) -> AnyTask | None:
    """For a name that a file has stored."""
    return next((task for task in TASKS if task.name == name), None)
