"""Measures how far a process's memory rises above where it stood."""

import re
import sys
from pathlib import Path

import torch


class PeakMemory:
    """Tracks the peak since its creation: resident memory on a CPU (Linux), tensors on CUDA."""

    def __init__(self, device: str) -> None:
        self.device = device
        if device == "cuda":
            torch.cuda.reset_peak_memory_stats()
        elif sys.platform == "linux":
            Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        self._start = self._peak_bytes()

    def extra_megabytes(self) -> float | None:
        peak = self._peak_bytes()
        return None if peak is None or self._start is None else max(0, peak - self._start) / 1e6

    def peak_megabytes(self) -> float | None:
        peak = self._peak_bytes()
        return None if peak is None else peak / 1e6

    def _peak_bytes(self) -> int | None:
        if self.device == "cuda":
            return torch.cuda.max_memory_allocated()
        if sys.platform != "linux":
            return None
        (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
        return 1024 * int(kibibytes)
