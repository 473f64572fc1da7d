"""Reads one split of a detection data set, whatever its format."""

import gc
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from cmt_dense.data.coco_file import CocoFile, from_document, read_json
from cmt_dense.data.files import locate
from cmt_dense.data.holdout import Holdout
from cmt_dense.data.once import once
from cmt_dense.data.problems import require_none_fatal
from cmt_dense.data.voc import read_voc
from cmt_dense.data.yolo import read_yolo


@dataclass(frozen=True)
class Split:
    annotations: Path  # a COCO file, YOLO's data.yaml or list of names, or a VOC folder
    images: Path  # what the file names are relative to
    part: str | None = None  # which of the images, for YOLO and VOC
    holdout: Holdout | None = None
    side: str | None = None  # of the holdout

    @property
    def format(self) -> str:
        if self.part is None:
            return "COCO"
        return "Pascal VOC" if self.annotations.is_dir() else "YOLO"

    def subset(self) -> dict[str, Any] | None:
        """What a data set and a metric need, besides their `ann_file`, to read this split."""
        values = {"part": self.part, "side": self.side}
        if self.holdout is not None:
            return {**values, "holdout": self.holdout.to_config()}
        return None if self.part is None else {"part": self.part}

    @classmethod
    def from_config(cls, ann_file: str, images: str, subset: Mapping[str, Any] | None) -> Self:
        subset = subset or {}
        holdout = Holdout.from_config(subset.get("holdout"))
        return cls(Path(ann_file), Path(images), subset.get("part"), holdout, subset.get("side"))

    def parse(self) -> CocoFile:
        """With its faults listed, for the caller to report."""
        whole = once((self.annotations, self.part), self._parse_whole)
        if (holdout := self.holdout) is None:
            return whole
        return whole.only(lambda name: holdout.side_of(name) == self.side)

    def read(self, masks: bool = False) -> CocoFile:
        """Free of faults. With `masks`, every annotation returned has one."""
        coco = self.parse()
        require_none_fatal(coco.problems)
        return coco.with_masks() if masks else coco

    def files_of(self, coco: CocoFile) -> list[Path | None]:
        return locate([image["file_name"] for image in coco.images], self.images)

    def _parse_whole(self) -> CocoFile:
        with _no_collection():
            if self.part is None:
                return from_document(self.annotations, read_json(self.annotations))
            reader = read_voc if self.annotations.is_dir() else read_yolo
            return reader(self.annotations, self.part)


@contextmanager
def _no_collection() -> Iterator[None]:
    """Annotations hold no cycles, and searching millions of them for some doubles the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
