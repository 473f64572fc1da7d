"""What a predictor needs of a model, whichever kind of file it came from."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from cmt_dense.runs.record import Setup
from cmt_dense.tasks.base import AnyTask
from cmt_dense.tasks.forward import Scale


class Model(ABC):
    task: AnyTask
    setup: Setup
    checkpoint: str
    metainfo: dict[str, Any]
    validated_threshold: float | None

    @cached_property
    def classes(self) -> tuple[str, ...]:
        return tuple(map(str, self.metainfo["classes"]))

    @abstractmethod
    def predict(self, images: Sequence[np.ndarray], scale: Scale | None = None) -> list[Any]:
        """A prediction for each image, at the image's own size. A `scale` makes them tiles."""

    @abstractmethod
    def fingerprint(self) -> object:
        """Its repr changes with anything that changes the predictions."""
