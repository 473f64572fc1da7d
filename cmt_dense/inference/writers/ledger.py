"""Knows which files of a folder `predict` wrote, so that it replaces no others.

A file counts only while it holds what was written: a mask that someone has corrected is theirs.
"""

import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from cmt_dense.errors import UserError
from cmt_dense.tasks import task_named

INDEX_FILE, RESULTS_FILE = "index.json", "predictions.json"
MARK = "cmt-dense predict"
UNFINISHED = ".cmt-dense-unfinished"  # a folder, which goes once a prediction has ended
_ENTRIES_FILE = "written.jsonl"
_SAME_MOMENT_SECONDS = 2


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
