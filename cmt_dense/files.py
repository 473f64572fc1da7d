"""Writes files atomically and never over a user's own, with small helpers for reading them."""

import hashlib
import json
import os
import re
import shutil
import signal
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path, PurePosixPath
from tempfile import TemporaryFile
from typing import Any
from uuid import uuid4

from cmt_dense.errors import Interrupted, UserError

MANIFEST = ".cmt-dense-files.jsonl"
PARTIAL = ".cmt-dense-partial-"  # begins the name of a file or folder that is being written
HEAD_BYTES = 2**14
_UNKNOWN_DIGEST = "unknown"
_LOCK_FILE = ".cmt-dense-lock"


class OutputFolder:
    """A folder that a user has pointed a command at. Every command writes through this class.

    A hidden manifest lists each file that cmt-dense wrote there, with its SHA-256. Only those files
    are ever replaced, and only while they are unchanged: a mask that someone corrected is theirs.
    Names are relative to the folder, with forward slashes.

    Args:
        path: The folder, which need not exist yet.
        flag: The option that chose it, for messages.
    """

    def __init__(self, path: str | os.PathLike[str], flag: str = "--out") -> None:
        self.path = Path(path)
        self.flag = flag
        self._has_manifest = False
        self._read_manifest()

    def owns(self, name: str) -> bool:
        """Whether the file exists, and holds what cmt-dense wrote."""
        return name in self._digests and digest_of_file(self.path / name) in self._digests[name]

    def own_files(self) -> list[str]:
        """Returns the files that cmt-dense wrote, and that nobody is known to have changed."""
        listed = self._digests.items()
        return [name for name, digests in listed if _UNKNOWN_DIGEST in digests or self.owns(name)]

    def listed_files(self) -> dict[str, str]:
        """Returns the last recorded digest of each file that still exists, without reading it."""
        return {
            name: digest
            for name, digest in sorted(self._latest.items())
            if (self.path / name).exists()
        }

    def is_replaceable(self, name: str) -> bool:
        if not os.path.lexists(self.path / name) or self.owns(name):
            return True
        self._read_manifest()  # another process of a distributed run may just have written it
        return self.owns(name)

    def require_replaceable(self, *names: str) -> None:
        """Raises if writing these files would replace a user's. Call it before any long work."""
        for name in names:
            if self.is_replaceable(name):
                continue
            cause = "is there already, and cmt-dense has no record of writing it"
            if self._digests.get(name, set()) - {_UNKNOWN_DIGEST}:
                cause = "has changed since cmt-dense wrote it"
            raise UserError(f"{self.path / name}: {cause}. Move it, or pass another {self.flag}")

    def write(self, name: str, contents: str | bytes) -> None:
        with self.writing(name) as partial:
            partial.write_bytes(contents.encode() if isinstance(contents, str) else contents)

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Yields a path to write to, and moves that file into place unless the block raises."""
        with writing_to(f"{self.flag} {self.path}"):
            self.require_replaceable(name)
            self.path.mkdir(parents=True, exist_ok=True)
            partial = _partial_in(self.path, PurePosixPath(name).suffix)
            try:
                partial.touch()  # a folder that cannot be written fails now, before the work
                yield partial
                self.require_replaceable(name)
                self._move_in(partial, name)
            finally:
                partial.unlink(missing_ok=True)

    @contextmanager
    def staging(self, *names: str) -> Iterator[Path]:
        """Yields a folder to fill, whose files all move in once the block has ended.

        `names` are the files that are expected, so that a refusal comes before the work.
        """
        self.require_replaceable(*names)
        with self._scratch() as scratch:
            yield scratch
            files = (file for file in sorted(scratch.rglob("*")) if file.is_file())
            staged = {file.relative_to(scratch).as_posix(): file for file in files}
            self.require_replaceable(*staged)
            for name, file in staged.items():
                self._move_in(file, name)

    def remove(self, *names: str) -> None:
        """Deletes those of the named files that cmt-dense wrote and nobody has changed."""
        for name in filter(self.owns, names):
            (self.path / name).unlink()

    def require_empty(self, inputs: Iterable[Path] = ()) -> None:
        """Raises unless a new data set, made from `inputs`, can go here."""
        if self.path.exists() and (not self.path.is_dir() or any(self.path.glob("[!.]*"))):
            raise UserError(
                f"{self.flag} {self.path}: is there already. Name a new or empty folder"
            )
        for path in inputs:
            if self.path.resolve().is_relative_to(path.resolve()):
                raise UserError(
                    f"{self.flag} {self.path}: lies inside {path}, which would then hold its "
                    "images twice"
                )

    @contextmanager
    def new_data_set(self) -> Iterator[Path]:
        """Yields a folder to fill, whose contents move in once the block has ended.

        A data set is the user's from then on, so the manifest does not list it.
        """
        self.require_empty()
        remove_partial_files(self.path)  # of a command that was killed
        with self._scratch() as scratch:
            yield scratch
            self.require_empty()
            for entry in scratch.iterdir():
                entry.rename(self.path / entry.name)

    def compact(self) -> None:
        """Drops the manifest's outdated lines. No other process may be writing here."""
        lines = map(_line, self.listed_files().items())
        write_atomically(self.path / MANIFEST, "".join(lines))

    @contextmanager
    def _scratch(self) -> Iterator[Path]:
        """Yields a hidden folder inside this one. If the block raises, nothing is left behind."""
        folders = (self.path, *self.path.parents)
        scratch = _partial_in(self.path)
        with writing_to(f"{self.flag} {self.path}"), _raising_on_sigterm():
            created = list(takewhile(lambda folder: not folder.exists(), folders))
            try:
                scratch.mkdir(parents=True)
                yield scratch
                created.clear()
            finally:
                shutil.rmtree(scratch, ignore_errors=True)
                for folder in created:
                    with suppress(OSError):  # it is not empty
                        folder.rmdir()

    def _move_in(self, file: Path, name: str) -> None:
        # The manifest comes first, so that a kill never leaves a file of ours unlisted.
        digest = digest_of_file(file)
        if not self._has_manifest:
            for entry in self._latest.items():
                append_json_line(self.path / MANIFEST, entry)
            self._has_manifest = True
        if self._latest.get(name) != digest:
            append_json_line(self.path / MANIFEST, [name, digest])
        self._digests[name].add(digest)
        self._latest[name] = digest
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        file.replace(self.path / name)

    def _read_manifest(self) -> None:
        self._has_manifest = os.path.lexists(self.path / MANIFEST)
        self._digests: dict[str, set[str]] = defaultdict(set)
        self._latest: dict[str, str] = {}
        entries = (
            read_json_lines(self.path / MANIFEST) if self._has_manifest else _recognised(self.path)
        )
        for entry in entries:
            match entry:
                case [str(name), str(digest)] if _stays_inside(name):
                    self._digests[name].add(digest)
                    self._latest[name] = digest


def _stays_inside(name: str) -> bool:
    return not re.search(r"^[/\\]|^\w:|(^|[/\\])\.\.([/\\]|$)", name)


# Release 0.1 wrote no manifest, and copying a folder often loses it. Each entry here is
# `name: (mark, pattern)`: if that file contains the mark, the files matching the pattern are ours.
_MARKS = {
    "index.json": ('"made_by": "cmt-dense predict"', r"index\.json"),
    "report.json": ('"intensity_ranges"', r"report\.(json|txt)|samples\.png"),
    "report.html": ("<title>Evaluation of ", r"report\.html|metrics\.json"),
    "review.html": ('content="cmt-dense review"', r"crops/\d+\.jpg"),
}
_OLD_MANIFEST = ".cmt-dense-wrote.json"  # `review` and `compare` used to write this
MARKED_FILES = frozenset([MANIFEST, _OLD_MANIFEST, *_MARKS])


def _recognised(folder: Path) -> Iterator[tuple[str, str]]:
    """Yields the name and the digest of each file of ours, in a folder without a manifest."""
    with suppress(OSError, ValueError, AttributeError):
        yield from json.loads((folder / _OLD_MANIFEST).read_bytes()).items()
    for marked, (mark, pattern) in _MARKS.items():
        if mark not in head(folder / marked):
            continue
        for file in (*folder.glob("*"), *folder.glob("crops/*")):
            name = file.relative_to(folder).as_posix()
            if re.fullmatch(pattern, name):
                yield name, digest_of_file(file)
        if marked == "index.json":
            with suppress(ValueError, LookupError, TypeError, AttributeError):
                yield from _listed_in_index(json.loads((folder / marked).read_bytes()))


def _listed_in_index(index: dict[str, Any]) -> Iterable[tuple[str, str]]:
    if "files" in index:
        return index["files"].items()
    names = (image.get(key) for image in index["images"] for key in ("mask", "picture"))
    return [(name, _UNKNOWN_DIGEST) for name in ("predictions.json", *names) if name]


@contextmanager
def _raising_on_sigterm() -> Iterator[None]:
    """Turns SIGTERM, which would end the process without cleaning up, into an exception."""

    def stop(number: int, frame: object) -> None:
        raise Interrupted("stopped by SIGTERM. Nothing was written", number)

    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to, and moves that file over `path` once it is safely on the disk.

    It is for a run's own files. Where a user chose the place, use `OutputFolder`.
    """
    partial = _partial_in(path.parent)
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, contents: str | bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(contents.encode() if isinstance(contents, str) else contents)


def _partial_in(folder: Path, suffix: str = "") -> Path:
    return folder / f"{PARTIAL}{uuid4().hex}{suffix}"


def remove_partial_files(folder: Path) -> None:
    """Deletes what a killed command left half written."""
    for path in folder.glob(f"{PARTIAL}*"):
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)


@contextmanager
def writing_to(
    place: object, remedy: str = "", fault: str = "cannot write there"
) -> Iterator[None]:
    """Turns the system's errors inside the block into a message about `place`."""
    try:
        yield
    except OSError as error:
        message = f"{place}: {fault} ({error.strerror or error})"
        raise UserError(f"{message}. {remedy}" if remedy else message) from error


def require_writable(folder: Path, fault: str, remedy: str = "") -> None:
    """Makes the folder and writes to it, since permission bits do not show a read-only mount."""
    with writing_to(folder, remedy, fault):
        folder.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=folder).close()


@contextmanager
def locked(folder: Path, refusal: str, wait: float) -> Iterator[None]:
    """Locks a folder, or raises `refusal` after `wait` seconds. A killed process frees the lock."""
    from filelock import FileLock, Timeout  # slow to import

    lock = FileLock(folder / _LOCK_FILE, timeout=wait)
    try:
        lock.acquire()
    except Timeout:
        raise UserError(refusal) from None
    except NotImplementedError:
        pass  # some cluster file systems have no locks
    try:
        yield
    finally:
        lock.release()


def append_json_line(path: Path, value: Any) -> None:
    """Adds a line to a file of JSON lines."""
    with path.open("a", encoding="utf-8") as file:
        file.write(_line(value))


def _line(value: Any) -> str:
    # The line break comes first, to end a line that a kill has cut short.
    return f"\n{json.dumps(value)}"


def read_json_lines(path: Path) -> Iterator[Any]:
    """Yields each whole line of a file of JSON lines. A missing file has none."""
    with suppress(OSError), path.open("rb") as file:
        for line in file:
            with suppress(ValueError):
                yield json.loads(line)


def digest_of_file(path: Path) -> str:
    """Returns the file's SHA-256, or an empty string if it is not a readable file."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
    return ""


def head(file: Path) -> str:
    """Returns the start of a file as text, to recognise its format by, or "" if unreadable."""
    with suppress(OSError), file.open("rb") as opened:
        start = opened.read(HEAD_BYTES)
        return start.decode(json.detect_encoding(start), "replace").lstrip()
    return ""
