"""Reads a camera or a network stream, always giving its newest frame."""

import math
import re
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from threading import Condition, Thread
from typing import Any

import numpy as np

from cmt_dense.console import warn
from cmt_dense.errors import UserError
from cmt_dense.media.header import Moment

_SCHEMES = ("rtsp", "rtsps", "rtmp", "rtmps", "http", "https", "srt", "tcp", "udp")
# Without "file", so that a playlist from the network cannot name this machine's files.
_PROTOCOLS = ",".join([*_SCHEMES, "rtp", "tls", "crypto", "httpproxy"])
_CAMERA = re.compile(r"(\d+)|/dev/video(\d+)|camera:(.+)")
_TIMEOUTS = (10, 5)  # seconds: to open, and for each read
_PAUSES = (0.5, 5)  # the first and the longest, in seconds, before it is opened again
_POLL = 0.05  # seconds
_IN_BURSTS = ("hls", "dash")  # these deliver seconds of frames at once
_MOST_EARLY = 1  # second; a larger jump in the timestamps is no reason to wait


def is_stream(given: object) -> bool:
    """Whether an input names a stream or a camera. A file or a folder of that name wins."""
    if type(given) is int:
        return True
    if not isinstance(given, str):
        return False
    if re.match(r"[A-Za-z]\w+://", given):
        return True
    return bool(_CAMERA.fullmatch(given)) and not (Path(given).is_file() or Path(given).is_dir())


class Stream:
    """A live source. It runs until `stop` is called or `deadline` has passed.

    An address of a video or an image that has an end gives every frame, and then ends.
    """

    def __init__(self, address: str | int) -> None:
        self._address = str(address)
        scheme, is_url, rest = self._address.partition("://")
        self._camera = None if is_url else _CAMERA.fullmatch(self._address)
        if self._camera:
            self.name = f"camera:{next(filter(None, self._camera.groups()))}"
        else:
            # The name goes into files and messages, and cameras take passwords even in the path.
            host = re.fullmatch(r"(?:[^/?#]*@)?([^/?#@]*)(?:[/?#][^@]*)?", rest)
            self.name = f"{scheme}://{host[1] if host else 'stream'}"
            if scheme.lower() not in _SCHEMES:
                raise UserError(f"{self.name}: a stream must be one of {', '.join(_SCHEMES)}")
        self.deadline = math.inf  # on time.monotonic()
        self.drops = 0
        self._is_stopped = False
        self._arrival = Condition()
        self._newest: tuple[Any, float, int] | None = None  # a frame, its time and its number

    def stop(self) -> None:
        """Ends `frames` soon. A signal's handler may call it."""
        self._is_stopped = True

    def frames(self) -> Iterator[tuple[np.ndarray, Moment]]:
        import av

        from cmt_dense.media import video

        try:
            stream = self._opened()
            file = stream.container
            if file.duration or re.search("_pipe|image2", file.format.name):
                with file:
                    for frame in video.every_frame(stream, self.name):
                        if self._is_over():
                            return
                        yield frame
                return
        except av.FFmpegError as error:
            # Not chained, since PyAV's own message has the whole address.
            raise UserError(f"{self.name}: cannot be read ({error.strerror})") from None
        length = 1 / video.frame_rate(stream)
        reader = Thread(target=self._read, args=(stream,), daemon=True)
        reader.start()
        try:
            last = -1
            origin = None
            while newest := self._next(reader):
                frame, arrived, number = newest
                origin = arrived if origin is None else origin
                moment = Moment(arrived - origin, length, number - last - 1)
                last = number
                yield video.upright(frame, video.display_matrix(frame)), moment
        finally:
            self.stop()
            reader.join(sum(_TIMEOUTS))

    def _is_over(self) -> bool:
        return self._is_stopped or time.monotonic() >= self.deadline

    def _next(self, reader: Thread) -> tuple[Any, float, int] | None:
        with self._arrival:
            while not self._is_over():
                if newest := self._newest:
                    self._newest = None
                    return newest
                if not reader.is_alive() and not self._is_over():
                    raise UserError(f"{self.name}: its reader has failed")
                self._arrival.wait(_POLL)
        return None

    def _opened(self) -> Any:
        import ssl

        import av

        if self._camera:
            file = av.open(**_camera_settings(self.name.removeprefix("camera:")))
        else:
            options = {"protocol_whitelist": _PROTOCOLS, "rtsp_flags": "prefer_tcp"}
            options["tls_verify"] = "1"  # FFmpeg would take any certificate
            if trusted := ssl.get_default_verify_paths().cafile:
                options["ca_file"] = trusted
            file = av.open(self._address, options=options, timeout=_TIMEOUTS)
        if not file.streams.video:
            file.close()
            raise UserError(f"{self.name}: has no pictures")
        return file.streams.best("video")

    def _read(self, stream: Any) -> None:
        """Decodes every frame, since later ones depend on it, but keeps only the newest."""
        import av

        number = 0
        pause = _PAUSES[0]
        while not self._is_over():
            reason = "it ended"
            try:
                stream = stream or self._opened()
                with stream.container:
                    for frame in self._decoded(stream):
                        with self._arrival:
                            self._newest = frame, time.monotonic(), number
                            self._arrival.notify()
                        number += 1
                        pause = _PAUSES[0]
            except (av.FFmpegError, UserError) as error:
                reason = getattr(error, "strerror", "it has no pictures")
            if pause == _PAUSES[0] and not self._is_over():
                self.drops += 1
                warn(f"{self.name}: has dropped ({reason}), so it is opened again until it is back")
            stream = None
            self._wait_until(time.monotonic() + pause)
            pause = min(2 * pause, _PAUSES[1])

    def _decoded(self, stream: Any) -> Iterator[Any]:
        import av

        is_paced = stream.container.format.name in _IN_BURSTS
        lead = math.inf  # the clock, less the frames' own time
        for packet in stream.container.demux(stream):
            if self._is_over():
                return
            with suppress(
                av.InvalidDataError
            ):  # packets were lost, and the next key frame mends it
                for frame in packet.decode():
                    if is_paced and frame.time is not None:
                        now = time.monotonic()
                        if abs(lead + frame.time - now) > _MOST_EARLY:
                            lead = now - frame.time
                        self._wait_until(lead + frame.time)
                    yield frame

    def _wait_until(self, moment: float) -> None:
        while not self._is_over() and (left := moment - time.monotonic()) > 0:
            time.sleep(min(left, _POLL))


def _camera_settings(name: str) -> dict[str, Any]:
    system: str = sys.platform
    if system == "darwin":
        return {"file": f"{name}:none", "format": "avfoundation", "options": {"framerate": "30"}}
    if system == "win32":
        if name.isdecimal():
            raise UserError(f"camera:{name}: on Windows, name the camera, as in camera:NAME")
        return {"file": f"video={name}", "format": "dshow"}
    return {"file": f"/dev/video{name}" if name.isdecimal() else name, "format": "v4l2"}
