"""Finds the ids that the data's own labels give to the images to predict on."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path

from cmt_dense.data.discovery import OBJECTS
from cmt_dense.data.files import DataSource
from cmt_dense.data.labels.objects import CocoFile
from cmt_dense.data.names import WHOLE
from cmt_dense.data.split import ObjectSplit
from cmt_dense.errors import UserError
from cmt_dense.media.images import read_header
from cmt_dense.runs.record import RunRecord
from cmt_dense.structures import Identities, Known


def identify(
    record: RunRecord,
    own: Sequence[ObjectSplit],
    classes: Sequence[str],
    files: Sequence[Path],
    data: Path | None,
) -> Identities:
    """Returns the ids from the split that lists the most of `files`, since splits may reuse ids.

    `own` are the splits that the config reads, for a run that had no --data.
    """
    recorded = record.category_ids
    best: tuple[Known, CocoFile] | None = None
    for known, coco in _candidates(data or record.data, own, files, data is not None):
        if best is None or len(known) > len(best[0]):
            best = known, coco
        if len(known) == len(files):
            break
    if best is None or (recorded and not best[0] and data is None):
        return Identities(recorded or range(1, len(classes) + 1))
    known, coco = best
    spare = count(max(coco.category_ids.values(), default=0) + 1)
    ids = [next(spare) if (n := coco.id_of(name)) is None else n for name in classes]
    taken = (image["id"] for image in coco.images if known and isinstance(image["id"], int))
    return Identities(ids, known, coco.path, count(max(taken, default=0) + 1))


def _candidates(
    folder: DataSource | Path | None,
    splits: Sequence[ObjectSplit],
    files: Sequence[Path],
    must_read: bool,
) -> Iterator[tuple[Known, CocoFile]]:
    try:
        if folder:
            found = OBJECTS.find(folder)
            splits = [found[name] for name in ("val", WHOLE, "test", "train") if name in found]
        real = {file.resolve(): file for file in files}
        has_matched = False
        for split in splits:  # reading a split is slow, so skip those that cannot match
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
        if must_read:  # the run's own data may be gone, and prediction does not need it
            raise


def _copies(coco: CocoFile, files: Sequence[Path]) -> Known:
    """Matches files to listed images by size and by name, where the name is unique in both."""
    names = [image["file_name"].replace("\\", "/").rpartition("/")[2] for image in coco.images]
    listed = dict(zip(names, coco.images, strict=True))
    uses = Counter(names)
    uses.update(file.name for file in files)
    known = {}
    for file in (file for file in files if file.name in listed and uses[file.name] == 2):
        with suppress(UserError):  # an unreadable file is reported when it is predicted on
            header = read_header(file)
            image = listed[file.name]
            if (image["width"], image["height"]) in (header.stored, header.displayed):
                known[file] = image
    return known
