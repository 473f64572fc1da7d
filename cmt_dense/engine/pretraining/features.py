"""Has the teacher look at each image once, and stores the image with what it saw."""

import hashlib
import json
import random
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path

import cv2
import numpy as np
from mmengine import dist

from cmt_dense.console import progress, warn
from cmt_dense.data.checks.bands import measure_pixels
from cmt_dense.data.datasets.views import INDEX_FILE
from cmt_dense.data.files import IMAGE_SUFFIXES, VIDEO_SUFFIXES, files_under, is_image
from cmt_dense.data.media.images import read_pages
from cmt_dense.data.media.pixels import PixelRule, as_picture
from cmt_dense.data.media.video import read_frames
from cmt_dense.data.problems import Problem, summarise
from cmt_dense.engine.pretraining.teacher import Teacher
from cmt_dense.errors import UserError
from cmt_dense.writing import replacing, write_atomically, writing_to

_TEACHER_SIDE, _STORED_SIDE = 336, 512
_SECONDS_BETWEEN_FRAMES = 1


def list_media(paths: Sequence[Path]) -> list[Path]:
    """Shuffled, so that a part of them is a fair sample."""
    files: list[Path] = []
    for path in paths:
        if not path.exists():
            raise UserError(f"{path}: no such file or folder")
        found = files_under(path, IMAGE_SUFFIXES | VIDEO_SUFFIXES) if path.is_dir() else [path]
        if not found:
            raise UserError(f"{path}: holds no images or videos")
        files += (file.resolve() for file in found)
    return random.Random(0).sample(sorted({*files}), len({*files}))


def store_features(
    files: Sequence[Path], folder: Path, name: str, load: Callable[[], Teacher], until: float
) -> None:
    """The processes share the work, which ends early at the time `until`. What is stored stays."""
    (rank, size), teacher = dist.get_dist_info(), cache(load)
    rule = measure_pixels(list(filter(is_image, files)), thoroughly=False)
    stored, problems, share = list[str](), [], files[rank::size]
    with (
        writing_to(folder),
        progress("Teacher", len(share), "file", disable=rank > 0) as bar,
    ):
        folder.mkdir(parents=True, exist_ok=True)
        for file in share:
            if stored and time.monotonic() > until:
                problems.append(Problem("Files that the teacher had no time for", str(file)))
                continue
            try:
                for number, image in enumerate(_images(file, rule)):
                    key = (name, file, file.stat().st_size, file.stat().st_mtime_ns, number, rule)
                    path = folder / f"{hashlib.sha256(ascii(key).encode()).hexdigest()[:32]}.npz"
                    if not path.is_file():
                        _store(path, image, teacher)
                    stored.append(path.name)
                    if time.monotonic() > until:
                        break
            except _Unreadable as error:
                problems.append(Problem("Files that cannot be read, left out", str(error)))
            bar.update()
        everyones = dist.all_gather_object((stored, problems))
        if not (names := sorted(each for listed, _ in everyones for each in listed)):
            raise UserError(problems[0].message if problems else f"{files[0]}: cannot be read")
        if rank == 0:
            if problems := [each for _, listed in everyones for each in listed]:
                warn(summarise(problems))
            with np.load(folder / names[0]) as first:
                index = {"teacher": name, "width": len(first["features"]), "files": names}
            write_atomically(folder / INDEX_FILE, json.dumps(index))
    dist.barrier()


class _Unreadable(Exception):
    """Of one file, where any other error ends the command."""


def _images(file: Path, rule: PixelRule) -> Iterator[np.ndarray]:
    try:
        if is_image(file):
            yield from (as_picture(rule.apply(x, file)) for x in read_pages(file, None, rule.count))
            return
        due = 0.0
        for frame, moment in read_frames(file):
            if moment.start >= due:
                due = moment.start + _SECONDS_BETWEEN_FRAMES
                yield frame
    except UserError as error:
        raise _Unreadable(str(error)) from None


def _store(path: Path, image: np.ndarray, teacher: Callable[[], Teacher]) -> None:
    if (shrink := _STORED_SIDE / max(image.shape[:2])) < 1:
        size = [max(1, round(side * shrink)) for side in image.shape[1::-1]]
        image = cv2.resize(image, size, interpolation=cv2.INTER_AREA)
    features = teacher().features(image, _TEACHER_SIDE)
    with replacing(path) as partial, partial.open("wb") as file:
        np.savez(file, image=image, features=features)
