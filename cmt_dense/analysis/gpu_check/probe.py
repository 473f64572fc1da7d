"""Measures the steps of a real training, and stops it once, as a scheduler would."""

import json
import math
import signal
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from mmengine.device import get_device
from mmengine.hooks import Hook
from torch.profiler import DeviceType, ProfilerActivity, profile

from cmt_dense.analysis.speed.memory import PeakMemory

_WAITS = ("cudaStreamSynchronize", "cudaEventSynchronize", "cudaDeviceSynchronize")


class StepProbe(Hook):
    """A hook that skips `warm_up` steps, times `timed` more, and then profiles `traced` more.

    Profiling comes last, because it slows the steps.
    """

    def __init__(self, warm_up: int, timed: int, traced: int) -> None:
        self.warm_up = warm_up
        self.timed = timed
        self.traced = traced

    def before_train(self, runner: Any) -> None:
        self.device = get_device()
        self.first = runner.iter
        self.memory = PeakMemory(self.device)
        self.figures: dict[str, Any] = {"workers": runner.train_dataloader.num_workers}
        self.peak = 0.0
        kinds = [ProfilerActivity.CPU]
        if self.device == "cuda":
            kinds.append(ProfilerActivity.CUDA)
        self.trace = profile(activities=kinds)

    def after_train_iter(self, runner: Any, *args: Any, **kwargs: Any) -> None:
        # Read the peak at every step, since mmengine's logging resets it.
        self.peak = max(self.peak, self.memory.peak_megabytes() or 0)
        done = runner.iter + 1 - self.first - self.warm_up
        if done == 0:
            self.began = self._now()
        elif done == self.timed:
            self.figures["step_seconds"] = (self._now() - self.began) / self.timed
            self.figures["peak_megabytes"] = self.peak
            self.figures["loss"] = runner.message_hub.get_scalar("train/loss").current()
            self._write(runner)
            self.trace.start()
        elif done == self.timed + self.traced:
            self._now()
            self.trace.stop()
            self._read_trace()
            self._write(runner)
            if self.first == 0:
                signal.raise_signal(signal.SIGTERM)

    def _now(self) -> float:
        torch.get_device_module(self.device).synchronize()
        return time.perf_counter()

    def _read_trace(self) -> None:
        events = self.trace.events() or []
        kind = DeviceType.CUDA if self.device == "cuda" else DeviceType.CPU
        work = [e.time_range for e in events if e.device_type == kind and not e.is_user_annotation]
        if work:  # some machines allow no tracing of the GPU
            # Tracing slows the host and not the kernels, so the share is of an untraced step.
            seconds = covered((span.start, span.end) for span in work) / 1e6 / self.traced
            self.figures["busy_share"] = min(1, seconds / self.figures["step_seconds"])
        if work and self.device == "cuda":
            self.figures["waits"] = sum(event.name in _WAITS for event in events) // self.traced

    def _write(self, runner: Any) -> None:
        name = "resumed.json" if self.first else "started.json"
        Path(runner.work_dir, name).write_text(json.dumps(self.figures))


def covered(spans: Iterable[tuple[float, float]]) -> float:
    """Returns the length of the union of (start, end) spans."""
    total = 0.0
    reached = -math.inf
    for start, end in sorted(spans):
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total
