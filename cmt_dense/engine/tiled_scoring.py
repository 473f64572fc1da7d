"""Scores a model that was trained with --tile on whole images, as `predict` would see them."""

from typing import Any

from mmengine.dataset import Compose
from mmengine.hooks import Hook
from mmengine.model import is_model_wrapper

from cmt_dense.data.datasets.load_image import image_of
from cmt_dense.data.media.header import Size
from cmt_dense.tasks.forward import Forward
from cmt_dense.tasks.tiling import Predict, Tiling


class _Record:
    """Hides a data set's record from the loader, which would take its lists apart."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.values = values


class TiledScoringHook(Hook):
    """The loader hands over records alone, so that one huge image is in memory at a time.

    `phase` is "val" or "test". `predict` stands in for the model.
    """

    def __init__(self, size: Size, phase: str, predict: Predict | None = None) -> None:
        self.size, self.phase, self.predict = size, phase, predict

    def before_train(self, runner: Any) -> None:
        model = runner.model.module if is_model_wrapper(runner.model) else runner.model
        dataset = getattr(runner, f"{self.phase}_dataloader").dataset
        dataset.pipeline = Compose([_Record])
        forward = Forward(runner.cfg, model, model.test_step)
        forward.classes, task = tuple(dataset.metainfo["classes"]), forward.task
        tiling = Tiling.like_training(forward, self.size)

        def score(record: dict[str, Any]) -> Any:
            found = tiling.predict(task, self.predict or forward.predict, image_of(record))
            return task.tiled_sample(record, found)

        setattr(runner.model, f"{self.phase}_step", lambda batch: [score(r.values) for r in batch])

    before_test = before_train
