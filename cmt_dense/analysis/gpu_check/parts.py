"""The parts of the GPU check. Each yields its lines of the report, and then raises if it failed."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from PIL import Image

from cmt_dense.data.shapes import write_shape_masks, write_shapes

_COCO_CLASSES = 80
_ADE_CLASSES = 150
_BATCH = 2  # the configs' own batch size
_VAL_IMAGES = 2
_LAST_LINES = 25
_OUTPUT = "output.txt"  # holds the output of the latest command
_MACHINE = """
import platform, sys, cv2, torch, torchvision, cmt_dense
print(f"cmt-dense {cmt_dense.__version__}, Python {platform.python_version()}")
print(platform.platform())
print(f"torch {torch.__version__}, torchvision {torchvision.__version__}, OpenCV {cv2.__version__}")
print(f"CUDA {torch.version.cuda}, {torch.get_num_threads()} CPU thread(s)")
for number in range(torch.cuda.device_count()):
    card = torch.cuda.get_device_properties(number)
    size = card.total_memory / 2**30
    print(f"GPU {number}: {card.name}, {size:.0f} GiB, capability {card.major}.{card.minor}")
if sys.argv[1] == "cuda" and not torch.cuda.is_available():
    sys.exit("PyTorch finds no CUDA device. To try the check without one, pass --device cpu")
"""
_WEIGHTS = "import sys, torch, cmt_dense; torch.save(cmt_dense.CMT('s').state_dict(), sys.argv[1])"


class Failed(Exception):
    """A command failed. The message is the end of its output."""


@dataclass
class Bench:
    """Runs the check's commands on one device, in a scratch folder and before a deadline.

    On a CPU everything is small, since the aim there is only to see each part run.
    """

    device: str
    folder: Path
    checkout: Path
    deadline: float = 0  # of the part that is running

    def python(self, *arguments: object, statuses: tuple[int, ...] = (0,)) -> str:
        words = [sys.executable, *map(str, arguments)]
        paths = os.pathsep.join(filter(None, [str(self.checkout), os.environ.get("PYTHONPATH")]))
        with (self.folder / _OUTPUT).open("w+", encoding="utf-8", errors="replace") as output:
            process = subprocess.Popen(
                words,
                stdout=output,
                stderr=subprocess.STDOUT,
                cwd=self.folder,
                env=os.environ | {"PYTHONPATH": paths, "PYTHONUNBUFFERED": "1"},
                start_new_session=True,
            )
            try:
                status = process.wait(max(0, self.deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                status = None
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # with its workers
                process.wait()
            output.seek(0)
            text = output.read()
        if status not in statuses:
            cause = "Stopped at its time limit" if status is None else f"Exit status {status}"
            raise Failed("\n".join([*text.splitlines()[-_LAST_LINES:], cause]))
        return text

    def command(self, *arguments: object, statuses: tuple[int, ...] = (0,)) -> str:
        return self.python(
            "-m", "cmt_dense", *arguments, "--device", self.device, statuses=statuses
        )

    @property
    def windows(self) -> dict[str, int]:
        """The numbers of steps to warm up, time and trace, each time that a training starts."""
        if self.device == "cpu":
            return {"warm_up": 1, "timed": 1, "traced": 1}
        return {"warm_up": 10, "timed": 20, "traced": 3}

    @property
    def images(self) -> int:
        return _BATCH * (2 * sum(self.windows.values()) + 1)


def machine(bench: Bench) -> Iterator[str]:
    yield bench.python("-c", _MACHINE, bench.device).strip()


def detector(bench: Bench) -> Iterator[str]:
    data = bench.folder / "objects"
    height = 400
    write_shapes(data, bench.images, _VAL_IMAGES, height)
    # Make the images as wide as the config allows, and give the data as many classes as COCO.
    for file in (data / "annotations").iterdir():
        labels = json.loads(file.read_text())
        for row in labels["images"]:
            row["width"] = height * 1333 // 800
            with Image.open(path := data / file.stem / row["file_name"]) as image:
                image.crop((0, 0, row["width"], height)).save(path, compress_level=1)
        unused = range(len(labels["categories"]) + 1, _COCO_CLASSES + 1)
        labels["categories"] += [{"id": number, "name": str(number)} for number in unused]
        file.write_text(json.dumps(labels))
    yield from training(bench, "retinanet_cmt_s_coco", "--data", data)


def segmenter(bench: Bench) -> Iterator[str]:
    write_shape_masks(data := bench.folder / "masks", bench.images, _VAL_IMAGES, 512)
    yield from training(bench, "transposed_cmt_s_ade20k", "--data", data, "--classes", _ADE_CLASSES)


def benchmark(bench: Bench, mode: str) -> Iterator[str]:
    flags: list[object] = ["--image-size", 96, 64, "--amp", "bf16", "--repeats", 1]
    rivals = ["pvtv2-b2"]
    if bench.device == "cuda":
        amp = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
        flags = ["--image-size", 1344, 800, "--batch-size", _BATCH, "--amp", amp, "--repeats", 10]
        rivals.append("swin-t")
    text = bench.command("benchmark", "--mode", mode, *flags, "--against", *rivals)
    yield from (line for line in text.splitlines() if line.startswith(("Backbones", "+", "|")))


def cuda_tests(bench: Bench) -> Iterator[str]:
    flags = ["-m", "cuda", "-q", "-rfE", "--tb=line", "--disable-warnings"]
    text = bench.python("-m", "pytest", bench.checkout / "tests", *flags, "-p", "no:cacheprovider")
    yield text.strip().splitlines()[-1]


def training(bench: Bench, config: str | Path, *data: object) -> Iterator[str]:
    # With starting weights, the config's BatchNorms behave as they do for a user.
    if not (weights := bench.folder / "weights.pth").exists():
        bench.python("-c", _WEIGHTS, weights)
    run = bench.folder / Path(config).stem
    probe = {"type": f"{__package__}.probe.StepProbe", **bench.windows}
    flags = ["--pretrained", weights, "--epochs", 1, "--amp", "--seed", 0, "--work-dir", run]
    if bench.device == "cpu":
        flags += ["--image-size", 96, 64]
    flags += ["--cfg-options", *(f"default_hooks.probe.{k}={v}" for k, v in probe.items())]
    starts = {
        "started": ([config, *data, *flags], 128 + signal.SIGTERM),
        "resumed": ([run, "--resume"], 0),
    }
    for name, (arguments, status) in starts.items():
        try:
            bench.command("train", *arguments, statuses=(status,))
        finally:
            if (figures := run / f"{name}.json").exists():
                yield f"{name}: {_described(json.loads(figures.read_text()), bench.device)}"


def _described(figures: dict[str, float], device: str) -> str:
    share = figures.get("busy_share")
    busy = "for an unknown share" if share is None else f"{share:.0%}"
    waits = f", {figures['waits']} waits for it a step" if "waits" in figures else ""
    return (
        f"{figures['step_seconds']:.3f} s a step of {_BATCH} images, "
        f"peak {figures['peak_megabytes']:,.0f} MB, {device} busy {busy} of the time{waits}, "
        f"{figures['workers']} data workers, loss {figures['loss']:.3g}"
    )
