"""Lists, finds and reads the files of a data set, within stated limits."""

import os
import re
import unicodedata
from collections.abc import Collection, Sequence
from pathlib import Path

from cmt_dense.errors import UserError

# The largest public COCO-format files, such as Objects365's, have a few GiB.
MAX_COCO_BYTES = 8 * 2**30
MAX_TEXT_BYTES = 256 * 2**20  # one image's labels, or a list of images or classes
IMAGE_SUFFIXES = {".bmp", ".jfif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
WHOLE = "all"  # the one split of an export that has none
SPLIT_NAMES = {
    "train": ("train", "training"),
    "val": ("val", "validation", "valid"),
    "test": ("test", "testing"),
}
_NOT_DATA = (".", "__MACOSX", "work_dirs")


def split_named_in(text: str) -> str | None:
    """Gives "val" for "instances_valid2017", and None if the words name no split, or several."""
    words = set(re.findall("[a-z]+", text.lower()))
    named = [split for split, names in SPLIT_NAMES.items() if words.intersection(names)]
    return named[0] if len(named) == 1 else None


def is_data(name: str) -> bool:
    """False for hidden files, and for what archivers and our own commands leave in a folder."""
    return not name.startswith(_NOT_DATA)


def files_under(folder: Path, suffixes: Collection[str]) -> list[Path]:
    found, visited = [], set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        real = os.path.realpath(parent)
        folders[:] = [] if real in visited else sorted(filter(is_data, folders))
        if real not in visited:
            paths = (Path(parent, name) for name in names if is_data(name))
            found += [path for path in paths if path.suffix.lower() in suffixes]
        visited.add(real)
    return sorted(found)


def folded(name: str) -> str:
    """One spelling for names that Windows or macOS would take as the same."""
    return unicodedata.normalize("NFC", name).casefold()


def class_name(name: object) -> str:
    """One spelling for names that look the same, so that splits and files agree on a class."""
    return " ".join(unicodedata.normalize("NFC", str(name)).split())


def tails(name: str) -> list[str]:
    """A path, then with ever more of its leading folders cut off."""
    parts = [part for part in name.replace("\\", "/").split("/") if part not in ("", ".", "..")]
    return ["/".join(parts[start:]) for start in range(len(parts))]


def locate(names: Sequence[str], folder: Path) -> list[Path | None]:
    """The image of each name. Labelling tools often record the paths of another machine."""
    index: dict[str, Path] | None = None
    found: list[Path | None] = []
    for name in names:
        path = folder / name
        exists = os.path.isfile(path)  # noqa: PTH113 (Path.is_file raises on an overlong name)
        if exists and not Path(name).is_absolute():
            found.append(path)
            continue
        if index is None:
            images = files_under(folder, IMAGE_SUFFIXES)
            index = {folded(image.relative_to(folder).as_posix()): image for image in images}
        matches = (index[tail] for tail in tails(folded(name)) if tail in index)
        found.append(next(matches, path if exists else None))
    return found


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


def read_lines(path: Path) -> list[str]:
    try:
        return [line.strip() for line in read_bytes(path).decode("utf-8-sig").splitlines()]
    except UnicodeError as error:
        raise UserError(f"{path}: not UTF-8 text. Save it as UTF-8") from error


def split_folders(
    root: Path, patterns: tuple[str, ...], among: set[Path] | None = None
) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for folder in (path for pattern in patterns for path in sorted(root.glob(pattern))):
        parts = folder.relative_to(root).parts
        split = split_named_in("/".join(parts))
        is_wanted = folder.is_dir() if among is None else folder in among
        if split and is_wanted and all(map(is_data, parts)):
            found.setdefault(split, folder)
    return found
