"""One split of a data set, whatever its formats. Checks, data sets and metrics all read this."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

from cmt_dense.data.files import locate
from cmt_dense.data.formats import coco, voc, yolo
from cmt_dense.data.formats.base import Format, Listing, Place
from cmt_dense.data.formats.class_folders import Example
from cmt_dense.data.formats.mask_folders import Pair
from cmt_dense.data.labels.objects import CocoFile
from cmt_dense.data.once import once
from cmt_dense.data.problems import require_none_fatal
from cmt_dense.data.splits.batch import Batch
from cmt_dense.data.splits.holdout import Holdout
from cmt_dense.data.splits.merging import merge_listings, merge_objects, with_own_table
from cmt_dense.errors import UserError

Subset = Mapping[str, Any] | None  # as `Split.subset` gives it
Labelled = TypeVar("Labelled", Pair, Example)


@dataclass(frozen=True)
class Split(ABC):
    batches: tuple[Batch, ...]

    def __str__(self) -> str:
        return " + ".join(map(str, self.batches[:3])) + " + …" * (len(self.batches) > 3)

    @property
    def path(self) -> Path:
        """Its labels, or the folder that holds them all."""
        return Path(os.path.commonpath([batch.place.path for batch in self.batches]))

    @property
    def images(self) -> Path:
        """What its labels' file names are relative to."""
        return Path(os.path.commonpath([batch.place.images for batch in self.batches]) or ".")

    @property
    def name(self) -> str:
        first = self.batches[0]
        return first.side or first.place.part or first.split

    @property
    def holdouts(self) -> list[Holdout]:
        return [batch.holdout for batch in self.batches if batch.holdout]

    @abstractmethod
    def files(self, labelled: bool = False) -> list[Path]:
        """Its images, or only those that have labels."""

    @abstractmethod
    def sources(self) -> list[Path]:
        """Its label files."""

    def subset(self) -> dict[str, Any]:
        """What a config must hold, besides the paths, to read this split again."""
        return {"batches": [batch.to_config() for batch in self.batches]}

    @classmethod
    def _stored(cls, implied: Format, place: Place, subset: Mapping[str, Any]) -> Self:
        if "batches" in subset:
            return cls(tuple(map(Batch.from_config, subset["batches"])))
        return cls((Batch.stored(place, subset, implied.name),))


class ObjectSplit(Split):
    """Boxes, with or without masks."""

    @classmethod
    def from_config(cls, ann_file: str, images: str, subset: Subset) -> Self:
        place = Place(Path(ann_file), (subset or {}).get("part"), Path(images))
        implied = coco if place.part is None else voc if place.path.is_dir() else yolo
        return cls._stored(implied.FORMAT, place, subset or {})

    def subset(self) -> dict[str, Any]:
        first, *others = self.batches
        part = {} if first.place.part is None else {"part": first.place.part}
        return super().subset() if others else part | first.subset()

    def parse(self) -> CocoFile:
        """With its faults listed, for the caller to report."""
        return once(self, self._parse)

    def _parse(self) -> CocoFile:
        parts = [(_objects_of(batch), batch.place.images) for batch in self.batches]
        return merge_objects(parts, self.path, self.images) if len(parts) > 1 else parts[0][0]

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

    def sources(self) -> list[Path]:
        return list(self.parse().sources)


def _objects_of(batch: Batch) -> CocoFile:
    whole: CocoFile = batch.parse()
    if batch.names and whole.is_nameless():
        if (most := max(whole.category_ids.values())) >= len(batch.names):
            raise UserError(
                f"{whole.path}: has class {most}, and --classes names {len(batch.names)}"
            )
        whole = replace(whole, category_ids={name: n for n, name in enumerate(batch.names)})
    if batch.holdout is None:
        return whole
    folder, is_grouped = batch.place.images, batch.holdout.group is not None
    names = [image["file_name"] for image in whole.images]
    files = dict(zip(names, locate(names, folder), strict=True)) if is_grouped else {}
    return whole.only(lambda name: batch.has(files.get(name) or folder / name))


class ListedSplit(Split, Generic[Labelled]):
    """Images that each have one label: a mask, or a class."""

    @classmethod
    def from_config(
        cls, implied: Format, data_root: str, split: str, subset: Subset = None, **_: Any
    ) -> Self:
        """From a data set's fields."""
        return cls._stored(implied, Place(Path(data_root), split, Path(data_root)), subset or {})

    def fields(self) -> dict[str, Any]:
        """For `from_config`."""
        first, *others = self.batches
        if others or not first.format.is_implied:
            return {"data_root": str(self.images), "split": self.name, "subset": self.subset()}
        subset = {"subset": first.subset()} if first.subset() else {}
        return {"data_root": str(self.path), "split": first.place.part, **subset}

    def parse(self) -> Listing[Labelled]:
        return once(self, self._parse)

    def _parse(self) -> Listing[Labelled]:
        parts: list[Listing[Any]] = []
        for batch in self.batches:
            whole = (
                with_own_table(batch.parse(), batch.place.path) if batch.by_name else batch.parse()
            )
            parts.append(replace(whole, items=[x for x in whole.items if batch.has(x.image)]))
        return merge_listings(parts) if len(parts) > 1 else parts[0]

    def read(self) -> list[Labelled]:
        listing = self.parse()
        require_none_fatal(listing.problems)
        if not listing.items:
            raise UserError(f"{self.path}: holds no images for {self.name}")
        return listing.items

    def whole(self) -> list[Labelled]:
        """Both sides of any holdout."""
        batches = (replace(batch, holdout=None, side=None) for batch in self.batches)
        return type(self)(tuple(batches)).parse().items

    def files(self, labelled: bool = False) -> list[Path]:
        return [each.image for each in self.parse().items]

    def sources(self) -> list[Path]:
        return [*self.parse().sources, *_mask_files(self.parse().items)]


def _mask_files(items: Sequence[object]) -> list[Path]:
    return [Path(str(each.mask)) for each in items if isinstance(each, Pair)]
