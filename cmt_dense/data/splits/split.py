"""One split of a data set, whatever its format. Checks, data sets and metrics all read this."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

from cmt_dense.data.files import locate
from cmt_dense.data.formats import CLASS_FORMATS, MASK_FORMATS, OBJECT_FORMATS, coco, voc, yolo
from cmt_dense.data.formats.base import Format, Listing, Place
from cmt_dense.data.formats.class_folders import Example
from cmt_dense.data.formats.mask_folders import Pair
from cmt_dense.data.labels.objects import CocoFile
from cmt_dense.data.problems import require_none_fatal
from cmt_dense.data.splits.holdout import Holdout
from cmt_dense.errors import UserError

Subset = Mapping[str, Any] | None  # as `Split.subset` gives it
Labelled = TypeVar("Labelled", Pair, Example)


@dataclass(frozen=True)
class Split(ABC):
    format: Format
    path: Path  # this and the next two are the format's `Place`
    part: str | None
    images: Path
    holdout: Holdout | None = None
    side: str | None = None  # of the holdout

    def __str__(self) -> str:
        return f"{self.path} ({part})" if (part := self.side or self.part) else str(self.path)

    @abstractmethod
    def files(self, labelled: bool = False) -> list[Path]:
        """Its images, or only those that have labels."""

    def subset(self) -> dict[str, Any]:
        """What a config must hold, besides the paths, to read this split again."""
        named = {} if self.format.is_implied else {"format": self.format.name}
        if self.holdout is None:
            return named
        return {**named, "side": self.side, "holdout": self.holdout.to_config()}

    @classmethod
    def _stored(cls, implied: Format, place: Place, subset: Mapping[str, Any]) -> Self:
        formats: list[Format] = [*OBJECT_FORMATS, *MASK_FORMATS, *CLASS_FORMATS]
        known = {each.name: each for each in formats}
        if (name := subset.get("format", implied.name)) not in known:
            raise UserError(f"{place.path}: is in the format {name}, which needs a newer cmt-dense")
        holdout = Holdout.from_config(subset.get("holdout"))
        return cls(known[name], *place, holdout, subset.get("side"))

    def _has(self, name: str) -> bool:
        return self.holdout is None or self.holdout.side_of(name) == self.side


class ObjectSplit(Split):
    """Boxes, with or without masks."""

    @classmethod
    def from_config(cls, ann_file: str, images: str, subset: Subset) -> Self:
        place = Place(Path(ann_file), (subset or {}).get("part"), Path(images))
        implied = coco if place.part is None else voc if place.path.is_dir() else yolo
        return cls._stored(implied.FORMAT, place, subset or {})

    def subset(self) -> dict[str, Any]:
        return ({} if self.part is None else {"part": self.part}) | super().subset()

    def parse(self) -> CocoFile:
        """With its faults listed, for the caller to report."""
        whole = self.format.parse(self.path, self.part)
        return whole.only(self._has) if self.holdout else whole

    def read(self, masks: bool = False) -> CocoFile:
        """Free of faults. With `masks`, every annotation returned has one."""
        objects = self.parse()
        require_none_fatal(objects.problems)
        return objects.with_masks() if masks else objects

    def files_of(self, objects: CocoFile) -> list[Path | None]:
        return locate([image["file_name"] for image in objects.images], self.images)

    def files(self, labelled: bool = False) -> list[Path]:
        objects = self.parse()
        used = {annotation["image_id"] for annotation in objects.annotations}
        # A missing image keeps its place, and the checks then name it.
        return [
            file or self.images / image["file_name"]
            for image, file in zip(objects.images, self.files_of(objects), strict=True)
            if not labelled or image["id"] in used
        ]


class ListedSplit(Split, Generic[Labelled]):
    """Images that each have one label: a mask, or a class."""

    @classmethod
    def from_config(
        cls, implied: Format, data_root: str, split: str, subset: Subset = None, **_: Any
    ) -> Self:
        """From a data set's fields."""
        return cls._stored(implied, Place(Path(data_root), split, Path(data_root)), subset or {})

    def parse(self) -> Listing[Labelled]:
        listed, problems = self.format.parse(self.path, self.part)
        return [each for each in listed if self._has(each.image.name)], list(problems)

    def read(self) -> list[Labelled]:
        listed, problems = self.parse()
        require_none_fatal(problems)
        if not listed:
            raise UserError(f"{self.path}: holds no images for {self.side}")
        return listed

    def whole(self) -> list[Labelled]:
        """Both sides of any holdout."""
        return self.format.parse(self.path, self.part)[0]

    def files(self, labelled: bool = False) -> list[Path]:
        return [each.image for each in self.parse()[0]]
