"""Reads and writes video, a frame at a time, with OpenCV's FFmpeg."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageOps

from cmt_dense.errors import UserError

VIDEO_SUFFIXES = {".avi", ".gif", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".webm", ".wmv"}
_USUAL_RATE = 25
_ENOUGH_FRAMES = 0.9  # of those that the header announces, which some formats only estimate


def count_frames(path: Path) -> int:
    with _capture(path) as video:
        return max(1, int(video.get(cv2.CAP_PROP_FRAME_COUNT)))


def frame_rate(path: Path) -> float:
    with _capture(path) as video:
        rate = video.get(cv2.CAP_PROP_FPS)
    return round(rate, 2) if 0 < rate < 600 else _USUAL_RATE


def read_frames(path: Path) -> Iterator[np.ndarray]:
    """As RGB, and upright. Of a damaged video, those that can be read come before the error."""
    count = 0
    with _capture(path) as video:
        video.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
        announced = int(video.get(cv2.CAP_PROP_FRAME_COUNT))
        while (frame := video.read()[1]) is not None:
            count += 1
            yield cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)
    if not count:
        raise UserError(f"{path}: not a readable video")
    if count < _ENOUGH_FRAMES * announced - 1:
        raise UserError(
            f"{path}: damaged or truncated; it ends after {count} of {announced} frames"
        )


class VideoWriter:
    """An MP4 file of the first picture's size."""

    def __init__(self, path: Path, rate: float) -> None:
        self.path, self.rate = path, rate
        self._file: cv2.VideoWriter | None = None

    def write(self, picture: Image.Image) -> None:
        if self._file is None:
            self._size = (picture.width + picture.width % 2, picture.height + picture.height % 2)
            codec = cv2.VideoWriter.fourcc(*"mp4v")
            self._file = cv2.VideoWriter(str(self.path.absolute()), codec, self.rate, self._size)
            if not self._file.isOpened():
                raise UserError(f"{self.path}: OpenCV cannot write a video there")
        frame = ImageOps.pad(picture, self._size, color="white", centering=(0, 0))
        self._file.write(cv2.cvtColor(np.asarray(frame), cv2.COLOR_RGB2BGR))

    def close(self) -> None:
        if self._file is not None:
            self._file.release()


@contextmanager
def _capture(path: Path) -> Iterator[cv2.VideoCapture]:
    video = cv2.VideoCapture(str(path.absolute()), cv2.CAP_FFMPEG)
    try:
        yield video
    finally:
        video.release()
