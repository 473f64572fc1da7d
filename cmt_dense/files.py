"""Writes files so that nothing is lost, and says why a place cannot be written."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

from cmt_dense.errors import UserError

PARTIAL = ".partial"
_MANIFEST = ".cmt-dense-wrote.json"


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


def require_new_folder(out: Path, inputs: Iterable[Path]) -> None:
    """For a data set that is made of `inputs`."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"--out {out}: is there already. Name a new or empty folder")
    for path in (path for path in inputs if out.resolve().is_relative_to(path.resolve())):
        raise UserError(f"--out {out}: lies inside {path}, which would then hold its images twice")


@contextmanager
def appearing_whole(out: Path) -> Iterator[Path]:
    """Gives a folder to fill, which then becomes `out`."""
    with writing_to(f"--out {out}"):
        (real := out.resolve()).parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=f".{real.name}-", dir=real.parent) as scratch:
            (folder := Path(scratch, "data")).mkdir()
            yield folder
            folder.replace(real)


@contextmanager
def replacing_own(out: Path, names: Sequence[str]) -> Iterator[Path]:
    """Gives a folder in which to write `names`, which then move into `out`.

    There they replace only what this wrote before, and nobody has changed since.
    """
    written: dict[str, str] = {}
    with suppress(OSError, ValueError):
        written = json.loads((out / _MANIFEST).read_bytes())

    def require_own() -> None:
        for name in (name for name in names if os.path.lexists(out / name)):
            if written.get(name) != _digest(out / name):
                cause = (
                    "has changed since it was written" if name in written else "is there already"
                )
                raise UserError(f"{out / name}: {cause}. Move it, or pass another --out")

    with writing_to(f"--out {out}"):
        require_own()
        out.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".unfinished-", dir=out) as scratch:
            yield Path(scratch)
            require_own()
            for name in names:
                if (out / name).is_dir():
                    shutil.rmtree(out / name)
                written[name] = _digest(Path(scratch, name).replace(out / name))
                write_atomically(out / _MANIFEST, json.dumps(written))


def _digest(path: Path) -> str:
    """Of a file, or of a folder's files, without those that a file browser leaves."""
    digest = hashlib.sha256()
    for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
        if file.is_file() and file.name not in (".DS_Store", "Thumbs.db"):
            digest.update(file.read_bytes())
    return digest.hexdigest()
