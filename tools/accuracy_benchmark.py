"""Trains cmt-dense and its peers for the same time on the same cores, and scores them alike.

    python tools/accuracy_benchmark.py aquarium bccd --time 8m --out race --ultralytics PYTHON

It runs on Linux. docs/benchmark.md has the method. Repeat a command to continue it.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from io import BytesIO
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

import cv2
import numpy as np
import torch
from PIL import Image

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from cmt_dense.errors import UserError
from cmt_dense.files import write_atomically
from cmt_dense.inference.onnx_model import open_session
from cmt_dense.kernels.calling import has_fast_bfloat16
from cmt_dense.options.declaring import for_argparse
from cmt_dense.options.values import count, duration, positive_int
from tools import accuracy_report
from tools.accuracy_data import Data, prepared

_TIMM = "mobilenetv4_conv_small.e2400_r224_in1k"
_OUR_FLAGS = {
    accuracy_report.OURS: (),
    "ours-scratch": ("--pretrained", "none"),
    "timm": ("--backbone", _TIMM),
}
_YOLOS = ("yolo-scratch", "yolo-coco")
_PEER_SCRIPT = Path(__file__).with_name("ultralytics_contender.py")
_COMMON_SIDE = 640
_TIMED_IMAGES = 8
_ROUNDS = 5
_PADDING = 114


@dataclass(frozen=True)
class Trial:
    """One training. Each step runs in a process of its own, and only if its result is missing."""

    data: Data
    contender: str
    seconds: int
    size: int | None
    seed: int
    options: argparse.Namespace

    @property
    def folder(self) -> Path:
        size = f"_at_{self.size}" if self.size else ""
        return self.data.folder / f"{self.contender}{size}_{self.seconds}s_seed_{self.seed}"

    def minutes(self) -> float:
        """Trains, and returns how long that took, from the start of the process to its end."""
        if not (record := self.folder / "minutes.json").exists():
            shutil.rmtree(self.folder, ignore_errors=True)  # a cut run cannot be timed
            self.folder.mkdir()
            started = time.monotonic()
            self._train()
            write_atomically(record, json.dumps((time.monotonic() - started) / 60))
        return json.loads(record.read_bytes())

    def scores(self, split: str) -> dict[str, float]:
        name = split + Path(self.data.PREDICTIONS).suffix
        return self.data.scores(split, self._made(name, lambda path: self._predict(split, path)))

    def onnx_file(self, side: int | None) -> Path:
        """Exports the model for a square of `side`, or else for the size that it was trained at."""
        return self._made(f"{side or 'own'}.onnx", lambda file: self._export(side, file))

    def _made(self, name: str, make: Callable[[Path], None]) -> Path:
        if not (file := self.folder / name).exists():
            make(partial := file.with_stem(f"partial_{file.stem}"))
            partial.rename(file)
        return file

    def _train(self) -> None:
        flags = "--max-time", self.seconds, "--seed", self.seed, *_OUR_FLAGS[self.contender]
        places = "--data", self.data.ours, "--work-dir", self.folder / "run"
        self._run("train", *places, *flags, "--device", self.options.device)

    def _predict(self, split: str, file: Path) -> None:
        flags = "--out", (out := self.folder / f"predict_{split}"), "--no-pictures"
        self._run("predict", self.folder / "run", self.data.images(split), *flags)
        (out / self.data.PREDICTIONS).rename(file)

    def _export(self, side: int | None, file: Path) -> None:
        size = ("--image-size", side, side) if side else ()
        self._run("export", self.folder / "run", "--out", file, *size)

    def _program(self) -> list[Any]:
        return [sys.executable, "-m", "cmt_dense"]

    def _run(self, *words: object) -> None:
        threads = {"OMP_NUM_THREADS": str(len(self.options.cores))}
        with (log := self.folder / "log.txt").open("ab") as output:
            command = list(map(str, [*self._program(), *words]))
            if subprocess.call(command, stdout=output, stderr=output, env=os.environ | threads):
                raise UserError(f"{log}: {self.contender} failed to {words[0]}. This file says why")


class YoloTrial(Trial):
    def _train(self) -> None:
        flags: list[Any] = ["--seconds", self.seconds, "--seed", self.seed, "--size", self.size]
        flags += ["--weights", self.options.yolo_weights] if self.contender == "yolo-coco" else []
        self._run("train", "--yolo", self.data.yolo, "--task", self.data.task, *flags)

    def _predict(self, split: str, file: Path) -> None:
        inputs = "--truth", self.data.truth(split), "--images", self.data.images(split)
        self._run("predict", *inputs, "--size", self.size, "--file", file)

    def _export(self, side: int | None, file: Path) -> None:
        self._run("export", "--size", side or self.size, "--file", file)

    def _program(self) -> list[Any]:
        flags = "--out", self.folder, "--device", self.options.device
        return [self.options.ultralytics, _PEER_SCRIPT, *flags]


def detector_in(file: Path) -> Callable[[bytes], Any]:
    """Returns a function from an image file's bytes to the model's answer, on one thread."""
    session = open_session(file.read_bytes(), threads=1)
    (entry,) = session.get_inputs()

    def detect(contents: bytes) -> Any:
        image = np.asarray(Image.open(BytesIO(contents)))
        if len(entry.shape) == 4:  # Ultralytics leaves the resizing to the caller
            side = entry.shape[2]
            factor = side / max(image.shape[:2])
            fitted = cv2.resize(image, None, fx=factor, fy=factor)
            square = np.full((side, side, 3), _PADDING, np.uint8)
            square[: fitted.shape[0], : fitted.shape[1]] = fitted
            image = cv2.dnn.blobFromImage(square, 1 / 255)
        return session.run(None, {entry.name: image})

    return detect


def latencies(trials: Sequence[Trial], side: int | None) -> list[float]:
    """Returns the milliseconds for an image of each of one data set's trials, which take turns."""
    images = []
    for file in sorted(trials[0].data.images("val").iterdir())[:_TIMED_IMAGES]:
        image = Image.open(file).convert("RGB")
        (image.resize((side, side)) if side else image).save(jpeg := BytesIO(), "JPEG")
        images.append(jpeg.getvalue())
    detectors = [detector_in(trial.onnx_file(side)) for trial in trials]
    rounds: list[list[float]] = [[] for _ in trials]
    for _ in range(_ROUNDS):
        for detect, times in zip(detectors, rounds, strict=True):
            started = time.perf_counter()
            for contents in images:
                detect(contents)
            times.append(1e3 * (time.perf_counter() - started) / len(images))
    return list(map(median, rounds))


def hardware(options: argparse.Namespace) -> str:
    """Names what the trainings run on. Trials compare only where this is the same."""
    cores = "1 core" if len(options.cores) == 1 else f"{len(options.cores)} cores"
    features = torch.backends.cpu.get_cpu_capability() + ", bfloat16" * has_fast_bfloat16()
    cpu = f"{cores} of {torch.cpu.get_capabilities()['cpu_name']} ({features})"
    if options.device.startswith("cuda") and torch.cuda.is_available():
        return f"{torch.cuda.get_device_name(options.device)} and {cpu}"
    return cpu


def trials_on(data: Data, options: argparse.Namespace) -> Iterator[Trial]:
    for seconds, contender, seed in product(options.time, options.contenders, options.seeds):
        if contender in _YOLOS:
            for size in options.yolo_sizes:
                yield YoloTrial(data, contender, round(seconds), size, seed, options)
        else:
            yield Trial(data, contender, round(seconds), None, seed, options)


def measure(data: Data, options: argparse.Namespace) -> list[dict[str, Any]]:
    trials = list(trials_on(data, options))
    results = []
    for trial in trials:
        result = {name: getattr(trial, name) for name in ("contender", "seconds", "size", "seed")}
        result |= {"data": data.name, "hardware": hardware(options), "minutes": trial.minutes()}
        result["scores"] = {split: trial.scores(split) for split in {"val", options.split}}
        metric, score = next(iter(result["scores"]["val"].items()))
        print(f"{data.name}/{trial.folder.name}: {metric} {score:.3f} on val")
        results.append(result)
    for name, side in (("latency", None), ("latency_at_640", _COMMON_SIDE)):
        for result, milliseconds in zip(results, latencies(trials, side), strict=True):
            result[name] = milliseconds
    return results


def benchmark(options: argparse.Namespace) -> str:
    sets = [prepared(source, options.out) for source in options.data]
    for data, source in zip(sets, options.data, strict=True):
        if not data.truth(options.split).exists():
            raise UserError(f"{source}: has no {options.split} split")
    results = [result for data in sets for result in measure(data, options)]
    rows = accuracy_report.best_rows(results)
    table = accuracy_report.tables(rows, options.split)
    write_atomically(options.out / "results.json", json.dumps(results, indent=1))
    write_atomically(options.out / "results.md", table)
    write_atomically(options.out / "results.png", accuracy_report.plot(rows, options.split))
    return table


def _claim(options: argparse.Namespace) -> None:
    """Makes sure that --out is new, or holds trials that ran under the same conditions."""
    record = options.out / "conditions.json"
    known = {}
    if record.exists():
        known = json.loads(record.read_bytes())
    elif options.out.exists() and any(options.out.iterdir()):
        raise UserError(f"--out {options.out}: must be a new or empty folder")
    conditions = {"--device": options.device, "the hardware": hardware(options)}
    conditions |= {f"the data set {source.name}": str(source) for source in options.data}
    conditions |= {"--yolo-weights": str(options.yolo_weights)} if options.yolo_weights else {}
    for name, value in conditions.items():
        if known.get(name, value) != value:
            raise UserError(f"--out {options.out}: {name} was {known[name]}. Name another folder")
    options.out.mkdir(parents=True, exist_ok=True)
    write_atomically(record, json.dumps(known | conditions))


def _absolute(word: str) -> Path:
    return Path(word).absolute()  # not resolved: a virtualenv's Python is a link that must stay one


def parse(words: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    seconds, number, side = for_argparse(duration), for_argparse(count), for_argparse(positive_int)
    add("data", nargs="+", type=_absolute, help="folders of boxes, outlines or label masks")
    add("--out", type=_absolute, required=True, help="a new folder, or one to continue")
    add("--time", nargs="+", type=seconds, default=[480], help="of a training; by default, 8m")
    add("--seeds", nargs="+", type=number, default=[0, 1], help="by default, 0 1")
    add("--cores", nargs="+", type=number, default=[min(os.sched_getaffinity(0))], help="their ids")
    add("--device", default="cpu", help="for training; by default, cpu")
    add("--split", choices=["val", "test"], default="val", help="to report; by default, val")
    add("--contenders", nargs="+", choices=[*_OUR_FLAGS, *_YOLOS], default=[*_OUR_FLAGS, *_YOLOS])
    add("--ultralytics", type=_absolute, metavar="PYTHON", help="of the environment that has it")
    add("--yolo-weights", type=_absolute, metavar="FILE", help="COCO weights, for yolo-coco")
    add("--yolo-sizes", nargs="+", type=side, default=[224, 320, 448, 640], help="to try")
    options = parser.parse_args(words)
    needs = {
        "--ultralytics": (options.ultralytics, _YOLOS),
        "--yolo-weights": (options.yolo_weights, _YOLOS[1:]),
    }
    for flag, (file, users) in needs.items():
        if (named := [each for each in users if each in options.contenders]) and not file:
            parser.error(f"{named[0]} needs {flag}. Pass it, or choose other --contenders")
        if file and not file.is_file():
            parser.error(f"{flag} {file}: no such file")
    if len({source.name for source in options.data}) < len(options.data):
        parser.error("the data sets' folders must have different names")
    if not set(options.cores) <= (usable := os.sched_getaffinity(0)):
        parser.error(f"--cores: this process may use only {sorted(usable)}")
    return options


def main(words: Sequence[str] | None = None) -> None:
    options = parse(words)
    os.sched_setaffinity(0, options.cores)
    try:
        _claim(options)
        print(benchmark(options))
    except UserError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
