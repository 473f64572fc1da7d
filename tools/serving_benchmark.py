"""Measures what `Predictor`, `serve` and a stream add to bare ONNX Runtime, on Linux.

    python tools/serving_benchmark.py model.onnx photos/

It needs only the small install, with its `serve` extra. Both sides get one thread.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from threading import Thread
from typing import Any

_BARE = """
import numpy, onnxruntime
from PIL import Image
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
def predict(file):
    return session.run(None, {"image": numpy.asarray(Image.open(file))})
"""
_OURS = """
import cmt_dense
predict = cmt_dense.Predictor(model, device="cpu")
"""
_SCRIPT = """
import sys, time
model, first, *others = sys.argv[1:]
{}
predict(first)
started = time.perf_counter()
for file in others:
    predict(file)
print((time.perf_counter() - started) / max(1, len(others)))
"""
_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "ORT_DISABLE_TELEMETRY": "1", "CMT_DENSE_TOKEN": ""}
# Or the bare side would lose time to page faults that a careful program avoids.
_KEEPING_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**30)}
_ROUNDS = 5
_IMAGES = 200
_CLIENTS = 16
_COUNTS = (2_000, 20_000)


def run(
    side: str, model: str, files: Sequence[Path], **variables: str
) -> tuple[float, float, float]:
    """Returns a process's CPU seconds, its peak megabytes, and its seconds for a further image."""
    command = [sys.executable, "-c", _SCRIPT.format(side), model, *map(str, files)]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, env=_environment(**variables))
    assert process.stdout is not None
    seconds = float(process.stdout.read())
    usage = os.wait4(process.pid, 0)[2]
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6, seconds


def _environment(**variables: str) -> dict[str, str]:
    return os.environ | _ENVIRONMENT | variables


@contextmanager
def started(*words: object, **variables: str) -> Iterator[tuple[int, str]]:
    """Starts a command of ours, and yields its process id and its first line."""
    command = [sys.executable, "-m", "cmt_dense", *map(str, words), "--device", "cpu"]
    environment = _environment(**variables)
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            assert process.stdout is not None
            yield process.pid, process.stdout.readline()
        finally:
            process.terminate()
            process.communicate()


def requests_a_second(announcement: str, bodies: Sequence[bytes], count: int) -> float:
    port = int(re.findall(r":(\d+)", announcement)[0])

    def ask(client: int) -> None:
        with closing(HTTPConnection("127.0.0.1", port)) as connection:
            for body in islice(cycle(bodies), client, count, _CLIENTS):
                connection.request("POST", "/predict", body)
                answer = connection.getresponse()
                if not isinstance(rows := json.load(answer), list):
                    raise RuntimeError(f"the server refused a request: {rows}")

    began = time.perf_counter()
    with ThreadPoolExecutor(_CLIENTS) as clients:
        list(clients.map(ask, range(_CLIENTS)))
    return count / (time.perf_counter() - began)


def own_megabytes(process: int) -> float:
    """Leaves out the libraries' pages, which the system may take back, and so hide a leak."""
    status = Path(f"/proc/{process}/status").read_text(encoding="utf-8")
    return int(re.findall(r"RssAnon:\s+(\d+)", status)[0]) * 1024 / 1e6


def memory_of_server(model: str, bodies: Sequence[bytes]) -> list[float]:
    with started("serve", model, "--port", 0) as (process, line):
        sizes = []
        for count in (_COUNTS[0], _COUNTS[1] - _COUNTS[0]):
            requests_a_second(line, bodies, count)
            sizes.append(own_megabytes(process))
        return sizes


def memory_of_stream(model: str, frame: bytes, rate: float, flags: Sequence[str]) -> list[float]:
    """Feeds `predict` a Motion JPEG stream, from a server on loopback."""

    class Camera(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.send_response(200)
            self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=x")
            self.end_headers()
            head = f"--x\r\nContent-Type: image/jpeg\r\nContent-Length: {len(frame)}\r\n\r\n"
            with suppress(OSError):
                while self.wfile.write(head.encode() + frame + b"\r\n"):
                    time.sleep(1 / rate)

        def log_message(self, *_: Any, **__: Any) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Camera) as camera, TemporaryDirectory() as out:
        Thread(target=camera.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{camera.server_port}"
        with started("predict", model, address, "--out", out, *flags) as (process, _):
            sizes = []
            done = 0
            with next(Path(out).glob("*/predictions.jsonl")).open("rb") as lines:
                for count in _COUNTS:
                    while (done := done + lines.read().count(b"\n")) < count:
                        time.sleep(0.5)
                    sizes.append(own_megabytes(process))
        camera.shutdown()
    return sizes


def report(what: str, ours: Sequence[float], base: Sequence[float]) -> None:
    ratios = [each / other for each, other in zip(ours, base, strict=True)]
    spread = f" ({min(ratios):.2f} to {max(ratios):.2f})" if len(ratios) > 1 else ""
    figures = f"{median(ours):.4g} over {median(base):.4g}"
    print(f"{what}: {figures} is {median(ratios):.2f}{spread}", flush=True)


def compare_speed(model: str, files: Sequence[Path], bodies: Sequence[bytes]) -> None:
    run(_OURS, model, files[:1])  # so that both find their files in the cache
    many = list(islice(cycle(files), 1 + _IMAGES))
    rounds = []
    with started("serve", model, "--port", 0, **_KEEPING_MEMORY) as (_, line):
        requests_a_second(line, bodies, _CLIENTS)
        for _ in range(_ROUNDS):
            first = (run(side, model, files[:1])[:2] for side in (_OURS, _BARE))
            ours, bare = (run(side, model, many, **_KEEPING_MEMORY)[2] for side in (_OURS, _BARE))
            served = requests_a_second(line, bodies, _IMAGES)
            rounds.append([*zip(*first, strict=True), (1e3 * ours, 1e3 * bare), (served, 1 / bare)])
    titles = ["CPU seconds to the first result", "Peak MB", "Milliseconds for a further image"]
    titles.append(f"Requests a second from {_CLIENTS} clients, over bare images a second")
    for title, pairs in zip(titles, zip(*rounds, strict=True), strict=True):
        report(title, *zip(*pairs, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a detector's ONNX file")
    parser.add_argument("images", type=Path, help="a folder of RGB .jpg files")
    parser.add_argument("--only", choices=["speed", "requests", "frames"], help="by default, all")
    parser.add_argument("--rate", type=float, default=100, help="the stream's frames a second")
    arguments, flags = parser.parse_known_args()  # the others go to `predict`, as --track does
    if not (files := sorted(arguments.images.glob("*.jpg"))[:_IMAGES]):
        parser.error(f"{arguments.images}: holds no .jpg file")
    bodies = [file.read_bytes() for file in files]
    title = f"MB after {_COUNTS[1]:,} {{}}, over that after {_COUNTS[0]:,}"
    if arguments.only in (None, "speed"):
        compare_speed(arguments.model, files, bodies)
    if arguments.only in (None, "requests"):
        before, after = memory_of_server(arguments.model, bodies)
        report(title.format("requests"), [after], [before])
    if arguments.only in (None, "frames"):
        before, after = memory_of_stream(arguments.model, bodies[0], arguments.rate, flags)
        report(title.format("frames"), [after], [before])


if __name__ == "__main__":
    main()
