"""The interface that a predictor needs of a model, whichever kind of file it came from."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from cmt_dense.postprocessing import Postprocessing
from cmt_dense.runs.record import Facts, RunRecord

Scale = tuple[float, float]


class Model(ABC):
    task: Postprocessing[Any]
    record: RunRecord
    facts: Facts
    metainfo: dict[str, Any]

    @property
    def checkpoint(self) -> str:
        return self.facts.source

    @property
    def threshold(self) -> float | None:
        """The least score worth showing, or None if the predictions have no such scores."""
        validated = self.facts.threshold
        return self.task.default_threshold if validated is None else validated

    @cached_property
    def classes(self) -> tuple[str, ...]:
        return tuple(map(str, self.metainfo["classes"]))

    @abstractmethod
    def predict(self, images: Sequence[np.ndarray], scale: Scale | None = None) -> list[Any]:
        """Returns a prediction for each image, at its own size. With a `scale`, they are tiles."""

    @abstractmethod
    def fingerprint(self) -> object:
        """Returns a value whose repr changes with anything that changes the predictions."""
