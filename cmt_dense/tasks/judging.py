"""What `review`, `compare` and the ranking of unlabelled images ask of a task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from cmt_dense.data.patch import Patch
from cmt_dense.data.predictions import Prediction

Truth = TypeVar("Truth")
Found = TypeVar("Found", bound=Prediction)
Box = tuple[float, float, float, float]  # left, top, right, bottom
# From the number of times that each image counts, to the headline figure and then each class's.
Scorer = Callable[[np.ndarray], np.ndarray]

KINDS = {
    "missing": "An object that has no label",
    "class": "A label of the wrong class",
    "box": "A badly placed box",
    "spurious": "A label on nothing",
    "region": "A wrong part of a mask",
}


class Side(NamedTuple):
    """What the labels, or the model, say about a place."""

    name: str
    box: Box | None = None


class Suspect(NamedTuple):
    kind: str  # one of KINDS
    score: float  # from 0 to 1: how surely the model disagrees
    labelled: Side | None
    predicted: Side | None
    region: Patch | None = None


class Judge(ABC, Generic[Truth, Found]):
    title: str  # of the figure that `scorer` gives
    digits = 2

    @abstractmethod
    def truth_in(self, record: Mapping[str, Any], classes: Sequence[str]) -> Truth:
        """From a data set's record."""

    @abstractmethod
    def essence(self, truth: Truth) -> object:
        """Its repr is the same for the same labels, whatever the order of the classes."""

    @abstractmethod
    def suspects(self, pairs: Iterable[tuple[Truth, Found]]) -> Iterator[list[Suspect]]:
        """Those of each image."""

    @abstractmethod
    def scorer(self, pairs: Iterable[tuple[Truth, Found]], classes: Sequence[str]) -> Scorer:
        """A class that cannot be scored gets NaN."""

    @abstractmethod
    def uncertainty(self, found: Found) -> float | None:
        """How much the model would learn from this image's labels, by its own doubt."""

    def coarser(self) -> "Judge[Truth, Found]":
        """The one for a comparison with models that give less, as boxes are less than masks."""
        return self


def with_mean(by_class: np.ndarray) -> np.ndarray:
    known = by_class[~np.isnan(by_class)]
    return np.append(known.mean() if len(known) else np.nan, by_class)


def ratios(parts: np.ndarray, wholes: np.ndarray) -> np.ndarray:
    return np.divide(parts, wholes, out=np.full(len(parts), np.nan), where=wholes > 0)
