"""Records how far a prediction has come, so that the same command goes on from there."""

import hashlib
import json
import os
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile, is_zipfile

import numpy as np

from cmt_dense.errors import UserError
from cmt_dense.inference.sources import Source
from cmt_dense.structures import Patch, Prediction
from cmt_dense.tasks import task_named

INDEX_FILE, RESULTS_FILE = "index.json", "predictions.json"
MARK = "cmt-dense predict"
UNFINISHED = ".cmt-dense-unfinished"  # a folder, which goes once a prediction has ended
_ENTRIES_FILE = "written.jsonl"
_SAME_MOMENT_SECONDS = 2


class Entry(NamedTuple):
    """A source that is done."""

    key: str | None
    images: list[dict[str, Any]]
    errors: list[str]
    rows_end: int  # in bytes


class Journal:
    """`job` stands for all that the results depend on, besides the sources."""

    def __init__(self, ledger: "Ledger", job: Any) -> None:
        self.entries: list[Entry] = []
        self._ledger, self._job = ledger, job
        self._file, self._rows = ledger.scratch / "done.jsonl", ledger.scratch / "rows.part"

    def key_of(self, source: Source, identity: Any) -> str | None:
        """None for pixels in memory, which a later call cannot be told to repeat."""
        if source.path is None or not source.path.is_file():
            return None
        status = source.path.stat()
        facts = (source.path, source.name, source.stem, source.labelled, identity)
        return digest_of(self._job, *facts, status.st_size, status.st_mtime_ns, status.st_mode)

    def take_up(self, keys: Iterable[str | None]) -> None:
        """Keeps the entries for as long as they match `keys`, and their files are intact."""
        self._rows.touch()
        size = self._rows.stat().st_size
        for key, line in zip(keys, read_lines(self._file), strict=False):
            entry = Entry(*line)
            names = files_named_in(entry.images)
            is_intact = entry.rows_end <= size and all(map(self._ledger.owns, names))
            if key is None or entry.key != key or not is_intact:
                break
            self.entries.append(entry)
        kept = self._file.with_suffix(".part")
        kept.write_text("".join(f"\n{json.dumps(entry)}" for entry in self.entries))
        kept.replace(self._file)
        with self._rows.open("rb+") as rows:
            rows.truncate(self._rows_end)

    def add_rows(self, rows: Iterable[dict[str, Any]]) -> None:
        """To a file, since a long video's would not fit in memory."""
        with self._rows.open("ab") as file:
            for row in rows:
                file.write(f"{',' * bool(file.tell())}\n{json.dumps(row)}".encode())

    def add(self, key: str | None, images: list[dict[str, Any]], errors: list[str]) -> None:
        entry = Entry(key, images, errors, self._rows.stat().st_size)
        append_line(self._file, entry)
        self.entries.append(entry)
        shutil.rmtree(self._ledger.scratch / str(key), ignore_errors=True)

    def copy_rows(self, target: Path) -> None:
        """Those of the sources that are done, as a JSON list."""
        with self._rows.open("rb") as rows, target.open("wb") as file:
            file.write(b"[")
            shutil.copyfileobj(rows, file)
            file.seek(1 + self._rows_end)
            file.write(b"\n]\n")
            file.truncate()

    def recall(self, key: str, frame: int, kind: type, classes: Sequence[str]) -> Prediction | None:
        """A video's file cannot be added to, so it is drawn again from predictions kept here."""
        path = self._ledger.scratch / key / f"{frame}.npz"
        with suppress(OSError, ValueError, EOFError, BadZipFile), path.open("rb") as file:
            return kind(classes=classes, **_unpacked(dict(np.load(file))))
        return None

    def keep(self, key: str, frame: int, prediction: Prediction) -> None:
        path = self._ledger.scratch / key / f"{frame}.npz"
        if not is_zipfile(path):
            path.parent.mkdir(exist_ok=True)
            np.savez_compressed(path, **_packed(prediction))

    @property
    def _rows_end(self) -> int:
        return self.entries[-1].rows_end if self.entries else 0


def digest_of(*facts: Any) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]


def _packed(prediction: Prediction) -> dict[str, Any]:
    fields = {k: v for k, v in vars(prediction).items() if k != "classes" and v is not None}
    if "patches" in fields:
        listed = [(*p[:2], p.runs["size"], p.runs["counts"].decode()) for p in fields["patches"]]
        fields["patches"] = json.dumps(listed)
    return fields


def _unpacked(fields: dict[str, Any]) -> dict[str, Any]:
    if "patches" in fields:
        fields["patches"] = [
            Patch(left, top, {"size": size, "counts": counts.encode()})
            for left, top, size, counts in json.loads(fields["patches"].item())
        ]
    if "size" in fields:
        fields.update(size=tuple(fields["size"].tolist()), threshold=fields["threshold"].item())
    return fields


# Knows which files of a folder `predict` wrote, so that it replaces no others.
#
# A file counts only while it holds what was written: a mask that someone has corrected is theirs.


class Ledger:
    """index.json lists the files of a finished prediction. Until then, each gets a line."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.scratch = folder, folder / UNFINISHED
        self._digests: dict[str, set[str]] = defaultdict(set)
        self._current: dict[str, str] = {}
        for name, digest in (*_listed_in_index(folder), *read_lines(self.scratch / _ENTRIES_FILE)):
            self._digests[name].add(digest)

    def has_written_in(self, subfolder: str) -> bool:
        return any(name.startswith(f"{subfolder}/") for name in self._digests)

    def owns(self, name: str) -> bool:
        if name == INDEX_FILE:
            return _is_marked(self.folder / name)
        if name in self._digests and (digest := _digest(self.folder / name)) in self._digests[name]:
            self._current[name] = digest
            return True
        return False

    def require_replaceable(self, name: str) -> None:
        if os.path.lexists(self.folder / name) and not self.owns(name):
            origin = "has changed since predict wrote it" if name in self._digests else None
            raise UserError(
                f"{self.folder / name}: {origin or 'is there already, and not from predict'}. "
                "Pass another --out"
            )

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Gives the path to write, and moves that into place once it is whole."""
        path = self.folder / name
        partial = self.scratch / f"partial{path.suffix}"
        yield partial
        self.require_replaceable(name)
        digest = _digest(partial)
        if name != INDEX_FILE:  # noted first, so that no moment leaves a file of ours unclaimed
            append_line(self.scratch / _ENTRIES_FILE, [name, digest])
            self._digests[name].add(digest)
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.replace(path)
        if name != INDEX_FILE:
            self._current[name] = digest

    def files(self) -> dict[str, str]:
        """The digest of each file that is still as this or an earlier prediction wrote it."""
        names = (name for name in sorted(self._digests) if name in self._current or self.owns(name))
        return {name: self._current[name] for name in names}


def files_named_in(images: Iterable[Mapping[str, Any]]) -> set[str]:
    """`images` are rows of the index."""
    return {image[kind] for image in images for kind in ("mask", "picture") if image.get(kind)}


def append_line(path: Path, value: Any) -> None:
    # The line break comes first, to end a line that a kill has cut short.
    with path.open("a", encoding="utf-8") as file:
        file.write(f"\n{json.dumps(value)}")


def read_lines(path: Path) -> Iterator[Any]:
    with suppress(OSError), path.open("rb") as file:
        for line in file:
            with suppress(ValueError):
                yield json.loads(line)


def _listed_in_index(folder: Path) -> list[tuple[str, str]]:
    if not _is_marked(path := folder / INDEX_FILE):
        return []
    try:
        index = json.loads(path.read_bytes())
        if "files" in index:
            return list(index["files"].items())
        names = files_named_in(index["images"])
        if (task := task_named(index["task"])) and not task.writes_masks:
            names.add(RESULTS_FILE)
    except (ValueError, LookupError):
        return []
    # An older index has no digests. It was written last, so a newer file has been edited.
    latest = path.stat().st_mtime + _SAME_MOMENT_SECONDS
    present = (name for name in names if (folder / name).is_file())
    return [(n, _digest(folder / n)) for n in present if (folder / n).stat().st_mtime <= latest]


def _is_marked(index: Path) -> bool:
    try:
        with index.open("rb") as file:
            return f'"made_by": "{MARK}"'.encode() in file.read(100)
    except OSError:
        return False


def _digest(path: Path) -> str:
    if not path.is_file():
        return ""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
