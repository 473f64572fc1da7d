"""What a work directory holds: the run's config, as data, and its checkpoints."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath

from filelock import FileLock, Timeout
from mmengine.config import Config
from mmengine.utils import import_modules_from_strings

from cmt_dense.engine.atomic import PARTIAL, replacing, write_atomically
from cmt_dense.engine.stored_config import dump_config, parse_config
from cmt_dense.errors import UserError

RUN_FILE = "run.json"
BEST_FILE = "best.pth"
_POINTER_FILE = "last_checkpoint"
_LOCK_FILE = ".lock"
_LOCK_WAIT_SECONDS = 6  # a killed run's data workers take up to five to follow it


def holds_run(folder: Path) -> bool:
    has_file = any((folder / name).is_file() for name in (_POINTER_FILE, BEST_FILE))
    return has_file or bool(_numbered_checkpoints(folder))


def last_checkpoint(folder: Path) -> Path:
    if (folder / _POINTER_FILE).is_file():
        # mmengine's tools expect an absolute path, which is stale once the folder is moved or
        # copied. A Windows path splits at either kind of slash.
        text = (folder / _POINTER_FILE).read_text(encoding="utf-8", errors="replace")
        if (path := folder / PureWindowsPath(text.strip()).name).is_file():
            return path
    # People copy some of a run's files and not others.
    if found := _numbered_checkpoints(folder):
        return found[-1]
    if (folder / BEST_FILE).is_file():
        return folder / BEST_FILE
    raise UserError(f"{folder}: holds no checkpoint of a run")


def point_to(checkpoint: Path) -> None:
    write_atomically(checkpoint.with_name(_POINTER_FILE), str(checkpoint.absolute()))


def create(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"{folder}: cannot be the work directory ({error.strerror})") from error


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Keeps a second training out. The system frees the lock if the process is killed."""
    create(folder)
    lock = FileLock(folder / _LOCK_FILE, timeout=_LOCK_WAIT_SECONDS)
    try:
        lock.acquire()
    except Timeout:
        raise UserError(f"{folder}: another training is running there") from None
    except NotImplementedError:
        pass  # some cluster file systems have no locks
    except PermissionError as error:
        raise UserError(f"{folder}: cannot be the work directory ({error.strerror})") from error
    try:
        for leftover in folder.glob(f"*{PARTIAL}"):
            leftover.unlink()
        yield
    finally:
        lock.release()


def write_run_config(folder: Path, cfg: Config) -> None:
    write_atomically(folder / RUN_FILE, dump_config(cfg, folder))
    # A copy for people and for OpenMMLab's own tools, unless it is the user's config itself.
    copy = folder / f"{Path(cfg.filename).stem}.py"
    is_users = copy.resolve() == Path(cfg.filename).resolve()
    if not is_users:
        with replacing(copy) as partial:
            partial.write_text(cfg.pretty_text, encoding="utf-8")


def read_run_config(folder: Path) -> Config:
    """Unlike the .py copy beside it, this is never executed and expands no `{{…}}`."""
    path = folder / RUN_FILE
    if not path.is_file():
        raise UserError(f"{folder}: not a work directory of cmt-dense; it has no {RUN_FILE}")
    cfg = parse_config(path.read_bytes(), path)
    try:
        import_modules_from_strings(**cfg.get("custom_imports") or {"imports": None})
    except ImportError as error:
        raise UserError(f"{path}: one of its custom_imports is missing ({error})") from error
    return cfg


def _numbered_checkpoints(folder: Path) -> list[Path]:
    """The newest comes last."""
    found = [p for p in folder.glob("*.pth") if re.fullmatch(r"(epoch|iter|step)_\d+", p.stem)]
    return sorted(found, key=lambda p: (p.stem.startswith("step"), int(p.stem.partition("_")[2])))
