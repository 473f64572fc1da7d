"""Reads and writes video, a frame at a time, with PyAV."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace
from PIL import Image, ImageOps

from cmt_dense.errors import UserError
from cmt_dense.media.header import Moment

_USUAL_RATE = 25
_ENOUGH = 0.9  # of the length that the header announces, which some formats only estimate
_TICK = Fraction(1, 90_000)  # of a second, as MPEG counts
# VP9, because the free builds of browsers lack H.264.
_CODEC = "libvpx-vp9"
_SETTINGS = {"crf": "24", "b": "0", "deadline": "realtime", "cpu-used": "7"}
_IN_FRAGMENTS = {
    "movflags": "empty_moov+default_base_moof+skip_trailer",
    "frag_duration": "2000000",  # microseconds
    "flush_packets": "1",
}
_BT601 = 6  # the matrix by which FFmpeg converts. Untagged, a browser would guess it from the size


def count_frames(path: Path) -> int:
    """Estimates the number of frames from the header."""
    try:
        with _opened(path) as stream:
            return max(1, round(_seconds(stream) * frame_rate(stream)) or stream.frames)
    except UserError:  # it is reported when the frames are read
        return 1


def read_frames(path: Path) -> Iterator[tuple[np.ndarray, Moment]]:
    """Yields each frame, upright and in RGB. A damaged video raises after its readable frames."""
    with _opened(path) as stream:
        yield from every_frame(stream, path)


def every_frame(stream: Any, name: object) -> Iterator[tuple[np.ndarray, Moment]]:
    """Does what `read_frames` does, for an open video stream that has an end."""
    count = 0
    end = 0.0
    origin = None
    matrix = np.eye(2)
    announced = _seconds(stream)
    step = 1 / frame_rate(stream)
    for frame in stream.container.decode(stream):
        origin = (frame.time or 0) if origin is None else origin
        start = end if frame.time is None else frame.time - origin
        length = float(frame.duration * frame.time_base) if frame.duration else step
        matrix = matrix if count else display_matrix(frame)
        count = count + 1
        end = start + length
        yield upright(frame, matrix), Moment(start, length)
    if not count:
        raise UserError(f"{name}: not a readable video")
    if count != stream.frames and end + step < _ENOUGH * announced:
        raise UserError(
            f"{name}: damaged or truncated; it ends after {end:.1f} of {announced:.1f} seconds"
        )


def count_seconds(path: Path) -> int:
    """Returns the length in seconds, rounded up, from the header or else by counting packets."""
    with _opened(path) as stream:
        seconds = _seconds(stream)
        if not seconds:
            seconds = sum(1 for _ in stream.container.demux(stream)) / frame_rate(stream)
    return max(1, math.ceil(seconds))


def read_frame(path: Path, second: float) -> np.ndarray:
    """Returns the first frame from `second` on, or else the last one, upright and in RGB."""
    with _opened(path) as stream:
        due = (stream.start_time or 0) + round(second / stream.time_base)
        frame = None
        if second:
            stream.container.seek(due, stream=stream)
        for frame in stream.container.decode(stream):
            if frame.pts is None or frame.pts >= due:
                break
        if frame is None:
            raise UserError(f"{path}: damaged or truncated; it has no frame at {second:g} seconds")
        return upright(frame, display_matrix(frame))


class VideoWriter:
    """Writes an MP4 file, whose size is that of the first picture.

    One that `is_live` is written in fragments, so it plays while it grows, and after a crash.
    """

    def __init__(self, path: Path, is_live: bool = False) -> None:
        layout = _IN_FRAGMENTS if is_live else {"movflags": "faststart"}
        self._file = av.open(f"file:{path}", "w", "mp4", layout)
        self._settings = _SETTINGS | ({"lag-in-frames": "0"} if is_live else {})
        self._stream: Any = None
        self._lengths: dict[int, int] = {}
        self._latest = -1

    def write(self, picture: Image.Image, moment: Moment) -> None:
        if self._stream is None:
            rate = Fraction(1 / moment.length).limit_denominator(1001)
            stream: Any = self._file.add_stream(_CODEC, rate, self._settings)
            self._stream = stream
            stream.width, stream.height = (side + side % 2 for side in picture.size)
            stream.pix_fmt = "yuv420p"
            stream.time_base = _TICK
            codec = stream.codec_context
            codec.time_base = _TICK
            codec.colorspace = _BT601
            codec.color_range = ColorRange.MPEG
        size = (self._stream.width, self._stream.height)
        padded = ImageOps.pad(picture, size, color="white", centering=(0, 0))
        frame = av.VideoFrame.from_ndarray(np.asarray(padded), "rgb24")
        frame = frame.reformat(format="yuv420p", dst_colorspace=Colorspace.ITU601)
        self._latest = max(round(moment.start / _TICK), self._latest + 1)
        frame.pts = self._latest
        frame.time_base = _TICK
        self._lengths[self._latest] = round(moment.length / _TICK)
        self._encode(frame)

    def close(self) -> None:
        with self._file:
            if self._stream is not None:
                self._encode(None)

    def _encode(self, frame: av.VideoFrame | None) -> None:
        for packet in self._stream.encode(frame):
            packet.duration = self._lengths.pop(packet.pts, 0)  # or the last frame would have none
            self._file.mux(packet)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        # A playlist under a video's name must not make FFmpeg fetch what it lists.
        with av.open(f"file:{path}", options={"protocol_whitelist": "file"}) as file:
            if not file.streams.video:
                raise UserError(f"{path}: not a readable video (it has no pictures)")
            yield file.streams.best("video")
    except av.FFmpegError as error:
        raise UserError(f"{path}: not a readable video, or damaged ({error.strerror})") from error


def display_matrix(frame: Any) -> np.ndarray:
    """Returns the matrix that turns or mirrors a stored (x, y) into the displayed one."""
    held = frame.side_data.get("DISPLAYMATRIX")
    return np.eye(2) if held is None else np.frombuffer(bytes(held), np.int32).reshape(3, 3)[:2, :2]


def upright(frame: Any, matrix: np.ndarray) -> np.ndarray:
    pixels = frame.to_ndarray(format="rgb24")
    (a, b), (c, d) = matrix
    if abs(b) > abs(a):
        pixels, a, d = pixels.swapaxes(0, 1), c, b
    return np.ascontiguousarray(pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1])


def _seconds(stream: Any) -> float:
    if stream.duration:
        return float(stream.duration * stream.time_base)
    is_alone = len(stream.container.streams) == 1  # the sound may run on
    return (stream.container.duration or 0) / av.time_base if is_alone else 0


def frame_rate(stream: Any) -> float:
    return float(stream.average_rate or stream.guessed_rate or _USUAL_RATE)
