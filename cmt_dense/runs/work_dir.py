"""Creates and locks a work directory, and reads and writes the run's config in it."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, count
from pathlib import Path

from mmengine.config import Config

from cmt_dense.compat.configs import literal
from cmt_dense.errors import UserError
from cmt_dense.files import (
    OutputFolder,
    locked,
    remove_partial_files,
    require_writable,
    write_atomically,
)
from cmt_dense.run_files import (
    BEST_FILE,
    POINTER_FILE,
    RUN_FILE,
    RUN_FILES,
    is_work_dir,
    numbered_checkpoints,
)
from cmt_dense.runs.stored_config import dump_config, parse_config

_LOCK_WAIT_SECONDS = 6  # a killed run's data workers take up to five seconds to exit


def holds_run(folder: Path) -> bool:
    has_file = any((folder / name).is_file() for name in (POINTER_FILE, BEST_FILE))
    return has_file or bool(numbered_checkpoints(folder))


def point_to(checkpoint: Path) -> None:
    write_atomically(checkpoint.with_name(POINTER_FILE), str(checkpoint.absolute()))


def unused(folder: Path) -> Path:
    """Returns the first of folder, folder_2, folder_3, … that is missing or empty."""
    numbered = (folder.with_name(f"{folder.name}_{number}") for number in count(2))
    paths = chain([folder], numbered)
    return next(path for path in paths if not (path.is_file() or any(path.glob("*"))))


def create(folder: Path) -> None:
    require_writable(folder, "cannot be the work directory", "Pass another --work-dir")


def require_free(folder: Path) -> None:
    """Raises if a new run's files would replace a user's."""
    if not is_work_dir(folder):
        OutputFolder(folder, "--work-dir").require_replaceable(*RUN_FILES)


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Creates the work directory and locks it, so that no second training can use it."""
    require_free(folder)
    create(folder)
    with locked(folder, f"{folder}: another training is running there", _LOCK_WAIT_SECONDS):
        remove_partial_files(folder)
        yield


def write_run_config(folder: Path, cfg: Config) -> None:
    write_atomically(folder / RUN_FILE, dump_config(cfg, folder))
    # A copy for people and for OpenMMLab's own tools, unless a file of the user's has that name.
    output = OutputFolder(folder, "--work-dir")
    name = f"{Path(cfg.filename).stem}.py"
    if output.is_replaceable(name):
        output.write(name, literal(cfg).pretty_text)


def read_run_config(folder: Path) -> Config:
    """Reads run.json, which is data and is never executed. `vet` it before building from it."""
    path = folder / RUN_FILE
    if not path.is_file():
        raise UserError(f"{folder}: not a work directory of cmt-dense; it has no {RUN_FILE}")
    return parse_config(path.read_bytes(), path)
