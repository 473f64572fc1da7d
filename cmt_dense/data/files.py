"""Lists, finds and reads the files of a data set, within stated limits."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from typing import NamedTuple, TypeVar

from cmt_dense.console import progress
from cmt_dense.data.cache import once, reading_once
from cmt_dense.data.names import folded
from cmt_dense.data.problems import Problem
from cmt_dense.errors import UserError
from cmt_dense.files import MARKED_FILES, OutputFolder
from cmt_dense.run_files import RUN_FILE, RUN_FILES, is_log_folder, is_work_dir

# The largest public COCO-format files, such as Objects365's, have a few GiB.
MAX_COCO_BYTES = 8 * 2**30
MAX_TEXT_BYTES = 256 * 2**20  # one image's labels, or a list of images or classes
IMAGE_SUFFIXES = {
    *(".avif", ".bmp", ".heic", ".heif", ".jfif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")
}
VIDEO_SUFFIXES = {".avi", ".gif", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".webm", ".wmv"}
UNREAD_IMAGE_SUFFIXES = {
    *(".arw", ".cr2", ".cr3", ".czi", ".dcm", ".dng", ".exr", ".fits", ".jp2", ".jxl", ".nd2"),
    *(".ndpi", ".nef", ".nii", ".npy", ".pgm", ".ppm", ".psd", ".raw", ".svs", ".tga"),
}
_NOT_DATA = ("__MACOSX", "work_dirs")

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_THREADS = 8
_QUEUED = 512


def is_data(name: str) -> bool:
    """Whether a name may be data: it is not hidden, or left by an archiver or by cmt-dense."""
    return not name.startswith(".") and name not in _NOT_DATA


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def walk(
    folder: Path, closed: dict[Path, str] | None = None, with_predicted_masks: bool = False
) -> Iterator[tuple[Path, list[Path]]]:
    """Yields each folder with its files, in order, without the files that cmt-dense wrote.

    Args:
        closed: Receives each folder that cannot be listed, with the reason.
        with_predicted_masks: Keeps `folder`'s own masks/, which a user may mean to train on.
    """

    def visit(
        here: Path, above: tuple[str, ...], ours: set[str]
    ) -> Iterator[tuple[Path, list[Path]]]:
        real = os.path.realpath(here)
        if real in above:  # a link leads back up
            return
        try:
            with os.scandir(here) as listed:
                is_folder = {entry.name: entry.is_dir() for entry in listed}
        except OSError as error:
            if closed is not None:
                closed[here] = f"the folder cannot be opened ({error.strerror})"
            return
        ours = ours | _own_outputs(here, is_folder.keys())
        if with_predicted_masks and not above:
            ours = {name for name in ours if not name.startswith("masks/")}
        ours_inside = defaultdict(set)
        for name in ours:
            first, _, rest = name.partition("/")
            ours_inside[first].add(rest)
        names = [name for name in sorted(is_folder) if is_data(name) and name not in ours]
        files = [here / name for name in names if not is_folder[name]]
        subfolders = (name for name in names if is_folder[name])
        below: Iterable[tuple[Path, list[Path]]] = chain.from_iterable(
            visit(here / name, (*above, real), ours_inside[name]) for name in subfolders
        )
        if ours and above and not files:
            below = list(below)
            if not any(found for _, found in below):  # only our outputs: not a class or a split
                return
        yield here, files
        yield from below

    return visit(folder, (), set())


def _own_outputs(folder: Path, names: Set[str]) -> set[str]:
    """Returns what cmt-dense wrote into a folder with these entries, as relative paths."""
    ours = set(OutputFolder(folder).own_files() if names & MARKED_FILES else ())
    ours.update(name for name in names if is_log_folder(folder, name))
    if RUN_FILE in names and is_work_dir(folder):
        ours.update(RUN_FILES)
    return ours


def files_under(folder: Path, suffixes: Collection[str]) -> list[Path]:
    """Returns the files with these suffixes, sorted. A folder linked to twice counts once."""

    def listed() -> list[Path]:
        folders: dict[str, list[Path]] = {}
        for parent, files in walk(folder):
            folders.setdefault(os.path.realpath(parent), files)
        return sorted(f for fs in folders.values() for f in fs if f.suffix.lower() in suffixes)

    return once(("files", folder, frozenset(suffixes)), listed)


def existing(path: Path) -> Path | None:
    """Returns `path` as it is spelled on disk, ignoring case, or None if it does not exist."""
    if os.path.exists(path):  # noqa: PTH110 (Path.exists raises on an overlong name)
        return path
    if path.parent == path or (parent := existing(path.parent)) is None:
        return None

    def spellings() -> dict[str, Path]:
        is_open = parent.is_dir() and os.access(parent, os.R_OK)
        return {folded(each.name): each for each in parent.iterdir()} if is_open else {}

    return once(("spellings", parent), spellings).get(folded(path.name))


def tails(name: str) -> list[str]:
    """Returns a path and its ever shorter endings: "a/b/c", "b/c" and "c"."""
    parts = [part for part in name.replace("\\", "/").split("/") if part not in ("", ".", "..")]
    return ["/".join(parts[start:]) for start in range(len(parts))]


def locate(names: Sequence[str], folder: Path) -> list[Path | None]:
    """Returns the image in `folder` for each name, or None where it is missing.

    The end of a path is enough to match, since labelling tools record another machine's paths.
    """
    with reading_once():
        return [_located(name, folder) for name in names]


def _located(name: str, folder: Path) -> Path | None:
    path = folder / name
    exists = os.path.isfile(path)  # noqa: PTH113
    if exists and not Path(name).is_absolute():
        return path
    index, folders = once(("index", folder), lambda: _index(folder))
    for tail in tails(folded(name)):
        if tail in index:
            return index[tail]
        # If its folder exists, a file of the same name in another folder is a different image.
        if tail.rpartition("/")[0] in folders:
            break
    return path if exists else None


def _index(folder: Path) -> tuple[dict[str, Path], set[str]]:
    images = files_under(folder, IMAGE_SUFFIXES)
    index = {folded(image.relative_to(folder).as_posix()): image for image in images}
    # Some tools leave the suffix out, which will do unless two images then have one name.
    stems = Counter(name.rpartition(".")[0] for name in index)
    bare = {s: image for name, image in index.items() if stems[s := name.rpartition(".")[0]] == 1}
    return bare | index, {name.rpartition("/")[0] for name in index}


def read_bytes(path: Path, limit: int = MAX_TEXT_BYTES) -> bytes:
    try:
        if (size := path.stat().st_size) > limit:
            raise UserError(
                f"{path}: has {size / 2**20:,.0f} MiB, over the limit of {limit / 2**20:,.0f} MiB "
                "for such a file"
            )
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from error


def read_text(path: Path) -> str:
    try:
        return read_bytes(path).decode("utf-8-sig")
    except UnicodeError as error:
        raise UserError(f"{path}: not UTF-8 text. Save it as UTF-8") from error


def read_lines(path: Path) -> list[str]:
    return [line.strip() for line in read_text(path).splitlines()]


def each(
    read: Callable[[Item], Result], items: Sequence[Item], title: str
) -> Iterator[tuple[Item, Result | UserError]]:
    """Reads the items in threads, and yields each with its result or with its `UserError`."""

    def attempt(item: Item) -> Result | UserError:
        try:
            return read(item)
        except UserError as error:
            return UserError(str(error))  # without the traceback, which holds the pixels

    pool = ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1))
    try:
        with progress(title, len(items), "file", delay=3) as bar:
            for start in range(0, len(items), _QUEUED):
                chunk = items[start : start + _QUEUED]
                for item, result in zip(chunk, pool.map(attempt, chunk), strict=True):
                    bar.update()
                    yield item, result
    finally:
        pool.shutdown(cancel_futures=True)


class DataSource(NamedTuple):
    """What the flags say about where the data is, and how to read it."""

    paths: tuple[Path, ...]
    format: str | None = None
    classes: tuple[str, ...] = ()  # for objects whose labels only number them
    unlabelled: str | None = None  # "empty" or "skip": what an image without a label file means

    def __str__(self) -> str:
        return " + ".join(map(str, self.paths))


class Unused(NamedTuple):
    """A file, or a folder, that was passed over."""

    path: Path
    reason: str

    @property
    def problem(self) -> Problem:
        noun = "Images" if is_image(self.path) else "Other files"
        return Problem(f"{noun} that are not used", f"{self.path}: {self.reason}")


def why_unreadable(file: Path) -> str | None:
    """Returns the reason if `file` is an image in an unsupported format, or else None."""
    if file.suffix.lower() in UNREAD_IMAGE_SUFFIXES:
        return f"{file.suffix} images are not read. Save it as TIFF, PNG or JPEG"
    return None
