"""Writes files so that nothing is lost, and says why a place cannot be written."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile

from cmt_dense.errors import UserError

PARTIAL = ".partial"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives the path to write, and moves that into place once it is safely on the disk."""
    partial = path.with_name(path.name + PARTIAL)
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


@contextmanager
def writing_to(
    place: object, remedy: str = "", fault: str = "cannot write there"
) -> Iterator[None]:
    """Blames the system's errors inside the block on `place`."""
    try:
        yield
    except OSError as error:
        message = f"{place}: {fault} ({error.strerror or error})"
        raise UserError(f"{message}. {remedy}" if remedy else message) from error


def require_writable(folder: Path, fault: str, remedy: str = "") -> None:
    """Makes the folder, and tries it: permission bits do not tell of a read-only mount."""
    with writing_to(folder, remedy, fault):
        folder.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=folder).close()
