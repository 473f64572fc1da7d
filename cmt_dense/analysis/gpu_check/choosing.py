"""Times each candidate for CUDA against the default, in turns, and names those worth having."""

import os
import statistics
import sys
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor

from cmt_dense.analysis.speed import contenders
from cmt_dense.analysis.speed.benchmark import timed
from cmt_dense.analysis.speed.contenders import Step
from cmt_dense.analysis.speed.settings import Settings
from cmt_dense.errors import first_line
from cmt_dense.kernels import candidates, library
from cmt_dense.training.optimizer import Muon

COMPILE = "--compile"
# The workloads that each candidate is timed on.
TRIALS = {
    "triton": ("inference", "train"),
    "narrow-values": ("inference", "train"),
    "keep-maps": ("train",),
    "channels-last": ("detector inference", "detector train"),
    "batched-muon": ("muon",),
    COMPILE: ("inference", "train"),  # last, as compiling may use up the time
}
_LEAST_GAIN = 0.02
_MOST_ERROR = 0.05  # relative to the norm of the default's results, under autocast
_WARM_UP = 2


class Timing(NamedTuple):
    ours: list[float]
    other: list[float]

    @property
    def ratio(self) -> float:
        return statistics.median(self.ours) / statistics.median(self.other)

    @property
    def gains(self) -> bool:
        """Whether ours is clearly faster: by the medians, and in at least three turns of four."""
        wins = sum(ours < other for ours, other in zip(self.ours, self.other, strict=True))
        return self.ratio < 1 - _LEAST_GAIN and 4 * wins >= 3 * len(self.ours)


class Chooser:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._model = cache(self._built)

    def report(self, names: Sequence[str] = (*TRIALS,)) -> Iterator[str]:
        """Yields the report's lines, repeating the choice so far in case the run is cut short."""
        chosen: list[str] = []
        for name in names:
            try:
                error = self._error(name)
                timings = {work: self._against(work, [name]) for work in TRIALS[name]}
            except Exception as failure:  # a candidate that cannot run has lost
                yield f"{name}: failed, with {type(failure).__name__}: {first_line(failure)[:200]}"
                continue
            ratios = ", ".join(f"{work} {timing.ratio:.2f}" for work, timing in timings.items())
            yield f"{name}: time over the default's: {ratios}; results differ by {error:.0e}"
            if is_worthwhile(error, list(timings.values())):
                chosen.append(name)
                yield f"  Chosen so far: {as_advice(chosen)}"
        for mode in ("inference", "train"):
            ratio = self._against(mode, chosen, "pvtv2-b2").ratio
            yield f"With {as_advice(chosen)}, {mode} takes {ratio:.2f} of tuned PVTv2-B2's time"

    def _settings_for(self, work: str) -> Settings:
        mode = "inference" if work.endswith("inference") else "train"
        return replace(self.settings, mode=mode, detector=work.startswith("detector"))

    def _built(self, name: str, work: str, is_compiled: bool) -> Any:
        model = contenders.build(name, self._settings_for(work)).to(self.settings.device)
        return model.compile_blocks() if is_compiled else model

    def _step(self, work: str, names: Sequence[str], model_name: str = "cmt") -> Step:
        model = self._model(model_name, work, COMPILE in names)
        step = contenders.step_of(model, self._settings_for(work))
        if work == "muon":
            step()  # for gradients
            step = Muon(model.parameters(), lr=1e-6).step
        return _with(names)(step)

    def _against(self, work: str, names: Sequence[str], other: str = "cmt") -> Timing:
        steps = self._step(work, names), self._step(work, [], other)
        turns = range(_WARM_UP + self.settings.repeats)
        seconds = [[timed(step, self.settings.device) for step in steps] for _ in turns]
        return Timing(*map(list, zip(*seconds[_WARM_UP:], strict=True)))

    def _error(self, name: str) -> float:
        """Returns the larger of the candidate's relative errors in the maps and the gradients."""
        model = self._model("cmt", "train", False)
        device = self.settings.device
        images = contenders.random_images(self.settings)

        def results(model: Any) -> list[Tensor]:
            with contenders.autocast(self.settings):
                maps = torch.cat([level.flatten().float() for level in model(images)])
            signs = torch.arange(len(maps), device=device).float().sin()
            gradients = torch.autograd.grad(maps, list(model.parameters()), signs / 100)
            return [maps.detach(), torch.cat([each.flatten() for each in gradients])]

        ours = deepcopy(model).compile_blocks() if name == COMPILE else model
        pairs = zip(_with([name])(results)(ours), _with([])(results)(model), strict=True)
        return torch.stack([(a - b).norm() / b.norm() for a, b in pairs]).max().item()


def is_worthwhile(error: float, timings: Sequence[Timing]) -> bool:
    is_harmless = all(timing.ratio < 1 + _LEAST_GAIN for timing in timings)
    return error < _MOST_ERROR and is_harmless and any(timing.gains for timing in timings)


def as_advice(names: Sequence[str]) -> str:
    words = []
    if joined := _joined(names):
        words.append(f"{candidates.VARIABLE}={joined}")
    if COMPILE in names:
        words.append(COMPILE)
    return " and ".join(words) or "the defaults"


def _joined(names: Sequence[str]) -> str:
    return ",".join(name for name in names if name != COMPILE)


def _with(names: Sequence[str]) -> Any:
    return patch.dict(os.environ, {candidates.VARIABLE: _joined(names)})


def main(device: str) -> None:
    settings = Settings(device=device, amp="fp16", batch_size=2, repeats=8)
    names = [*TRIALS]
    if device == "cpu":
        os.environ[library.VARIABLE] = "off"
        settings = Settings(arch="ti", image_size=(96, 64), repeats=1)
        names = [name for name in names if name not in ("triton", COMPILE)]
    for line in Chooser(settings).report(names):
        print(f"> {line}")


if __name__ == "__main__":
    main(sys.argv[1])
