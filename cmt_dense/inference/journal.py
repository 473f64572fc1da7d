"""Records the progress of a prediction, so that the same command can resume it."""

import hashlib
import json
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile, is_zipfile

import numpy as np

from cmt_dense.files import OutputFolder, append_json_line, read_json_lines
from cmt_dense.inference.sources import Source
from cmt_dense.structures import Patch, Prediction

UNFINISHED = ".cmt-dense-unfinished"  # a scratch folder, removed when a prediction finishes


class Entry(NamedTuple):
    """The record of one finished source."""

    key: str | None
    images: list[dict[str, Any]]
    errors: list[str]
    rows_end: int  # the size of the rows file after this source, in bytes


class Journal:
    """The log of finished sources. `job` identifies all else that the results depend on."""

    def __init__(self, output: OutputFolder, job: Any) -> None:
        self.entries: list[Entry] = []
        self._output = output
        self._job = job
        self._scratch = output.path / UNFINISHED
        self._file = self._scratch / "done.jsonl"
        self._rows = self._scratch / "rows.part"

    def key_of(self, source: Source, identity: Any) -> str | None:
        """Returns a digest of the job and the source's file, or None if it has no file.

        Pixels in memory cannot be recognised in a later call, so they are never resumed.
        """
        if source.path is None or not source.path.is_file():
            return None
        status = source.path.stat()
        facts = (source.path, source.name, source.stem, source.labelled, identity)
        return digest_of(self._job, *facts, status.st_size, status.st_mtime_ns, status.st_mode)

    def take_up(self, keys: Iterable[str | None]) -> None:
        """Loads a stopped run's entries, up to the first with another key or a damaged file."""
        self._rows.touch()
        size = self._rows.stat().st_size
        for key, line in zip(keys, read_json_lines(self._file), strict=False):
            entry = Entry(*line)
            names = filter(
                None, (row.get(key) for row in entry.images for key in ("mask", "picture"))
            )
            is_intact = entry.rows_end <= size and all(map(self._output.owns, names))
            if key is None or entry.key != key or not is_intact:
                break
            self.entries.append(entry)
        kept = self._file.with_suffix(".part")
        kept.write_text("".join(f"\n{json.dumps(entry)}" for entry in self.entries))
        kept.replace(self._file)
        with self._rows.open("rb+") as rows:
            rows.truncate(self._rows_end)

    def add_rows(self, rows: Iterable[dict[str, Any]]) -> None:
        """Appends rows of predictions to a file, since a long video's would not fit in memory."""
        with self._rows.open("ab") as file:
            for row in rows:
                separator = "," if file.tell() else ""
                file.write(f"{separator}\n{json.dumps(row)}".encode())

    def add(self, key: str | None, images: list[dict[str, Any]], errors: list[str]) -> None:
        entry = Entry(key, images, errors, self._rows.stat().st_size)
        append_json_line(self._file, entry)
        self.entries.append(entry)
        shutil.rmtree(self._scratch / str(key), ignore_errors=True)

    def copy_rows(self, target: Path) -> None:
        """Writes the rows of the finished sources to `target`, as a JSON list."""
        with self._rows.open("rb") as rows, target.open("wb") as file:
            file.write(b"[")
            shutil.copyfileobj(rows, file)
            file.seek(1 + self._rows_end)
            file.write(b"\n]\n")
            file.truncate()

    def recall(self, key: str, frame: int, kind: type, classes: Sequence[str]) -> Prediction | None:
        """Returns the prediction that `keep` saved for a frame, or None if there is none.

        A video file cannot be appended to, so a resumed run draws it again from these.
        """
        path = self._scratch / key / f"{frame}.npz"
        with suppress(OSError, ValueError, EOFError, BadZipFile), path.open("rb") as file:
            return kind(classes=classes, **_unpacked(dict(np.load(file))))
        return None

    def keep(self, key: str, frame: int, prediction: Prediction) -> None:
        path = self._scratch / key / f"{frame}.npz"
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
