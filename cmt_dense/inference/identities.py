"""Gives predictions the ids that the data's own labels use, so that they can be scored."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Any

from cmt_dense.data.coco_file import CocoFile
from cmt_dense.data.files import WHOLE
from cmt_dense.data.images import read_header
from cmt_dense.data.layout import find_splits
from cmt_dense.data.mask_folder import MaskSplit
from cmt_dense.data.split import Split
from cmt_dense.engine.data_checks import split_of
from cmt_dense.errors import UserError
from cmt_dense.inference.sources import Source
from cmt_dense.inference.trained import TrainedModel

Known = dict[Path, dict[str, Any]]  # each input's record in an annotation file


@dataclass
class Identities:
    category_ids: Sequence[int]  # by label
    known: Known = field(default_factory=dict)
    annotations: Path | None = None  # where the known images are listed
    unused_ids: Iterator[int] = field(default_factory=lambda: count(1))

    def labelled(self, source: Source) -> Source:
        record = self.known.get(source.path) if source.path else None
        return replace(source, labelled=(record["width"], record["height"])) if record else source

    def image(self, source: Source) -> dict[str, Any]:
        """Its `id` and `file_name`. Each call for an image outside the data takes a new id."""
        record = self.known.get(source.path, {}) if source.path else {}
        if "id" in record:
            return {"id": record["id"], "file_name": record["file_name"]}
        return {"id": next(self.unused_ids), "file_name": source.name}


def identify(trained: TrainedModel, sources: Sequence[Source], data: Path | None) -> Identities:
    """Splits may use the same ids for other things, so the one with the most inputs decides."""
    files = [source.path for source in sources if source.path and not source.is_video]
    if trained.task in ("semantic", "classification"):
        if data is not None:
            raise UserError("--data gives a detector's results their ids; this model needs none")
        return Identities(range(len(trained.classes)), _mask_sizes(trained, files))
    recorded = trained.setting("category_ids")
    best: tuple[Known, CocoFile] | None = None
    for known, coco in _candidates(trained, files, data):
        if best is None or len(known) > len(best[0]):
            best = known, coco
        if len(known) == len(files):
            break
    if best is None or (recorded and not best[0] and data is None):
        return Identities(recorded or range(1, len(trained.classes) + 1))
    known, coco = best
    spare = count(max(coco.category_ids.values(), default=0) + 1)
    ids = [next(spare) if (n := coco.id_of(name)) is None else n for name in trained.classes]
    taken = (image["id"] for image in coco.images if known and isinstance(image["id"], int))
    return Identities(ids, known, coco.path, count(max(taken, default=0) + 1))


def _candidates(
    trained: TrainedModel, files: Sequence[Path], data: Path | None
) -> Iterator[tuple[Known, CocoFile]]:
    try:
        splits, real = _splits(trained, data), {file.resolve(): file for file in files}
        has_matched = False
        for split in splits:  # a training set takes long to read, so only where it may match
            if any(file.is_relative_to(split.images.resolve()) for file in real):
                coco = split.read()
                rows = zip(coco.images, split.files_of(coco), strict=True)
                listed = {file.resolve(): image for image, file in rows if file}
                known = {real[file]: listed[file] for file in real.keys() & listed.keys()}
                has_matched |= bool(known)
                yield known, coco
        if splits and not has_matched:
            coco = splits[0].read()
            yield _copies(coco, files), coco
    except UserError:
        if data is not None:  # the run's own may be gone, and prediction does not need it
            raise


def _splits(trained: TrainedModel, data: Path | None) -> list[Split]:
    if folder := data or trained.setting("data_folder"):
        found = find_splits(Path(folder))
        return [found[name] for name in ("val", WHOLE, "test", "train") if name in found]
    own = (split_of(trained.cfg, phase) for phase in ("test", "train"))
    return [split for split in own if isinstance(split, Split)]


def _copies(coco: CocoFile, files: Sequence[Path]) -> Known:
    """The files that have the name and the size of one listed image."""
    names = [image["file_name"].replace("\\", "/").rpartition("/")[2] for image in coco.images]
    listed, uses = dict(zip(names, coco.images, strict=True)), Counter(names)
    uses.update(file.name for file in files)
    known = {}
    for file in (file for file in files if file.name in listed and uses[file.name] == 2):
        with suppress(UserError):  # reported when its turn comes
            header, image = read_header(file), listed[file.name]
            if (image["width"], image["height"]) in (header.stored, header.displayed):
                known[file] = image
    return known


def _mask_sizes(trained: TrainedModel, files: Sequence[Path]) -> Known:
    """A photo of the run's val split is turned as its mask says, as `test` turns it."""
    known, real = {}, {file.resolve(): file for file in files}
    with suppress(UserError):
        if isinstance(split := split_of(trained.cfg, "test"), MaskSplit):
            for image, mask in split.read():
                if file := real.get(image.resolve()):
                    width, height = read_header(mask).stored
                    known[file] = {"width": width, "height": height}
    return known
