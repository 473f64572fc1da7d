"""Runs the parts within one time limit, and keeps the report up to date after each."""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from cmt_dense.analysis.gpu_check import parts
from cmt_dense.analysis.gpu_check.parts import Bench, Failed

_CLOSING_SECONDS = 10


class Part(NamedTuple):
    title: str
    run: Callable[[Bench], Iterator[str]]
    least_share: float  # the fraction of the time limit that earlier parts must leave for it


PARTS = (
    Part("Machine", parts.machine, 0),
    Part("Training retinanet_cmt_s_coco with --amp", parts.detector, 0),
    Part("Training transposed_cmt_s_ade20k with --amp", parts.segmenter, 0.2),
    Part("Benchmark of inference", partial(parts.benchmark, mode="inference"), 0.1),
    Part("Benchmark of training", partial(parts.benchmark, mode="train"), 0.1),
    Part("CUDA tests", parts.cuda_tests, 0.3),
)


def check(
    device: str, out: Path, seconds: float, checkout: Path, chosen: Sequence[Part] = PARTS
) -> bool:
    """Runs the parts and writes their report to `out`. Returns whether every part passed."""
    end = time.monotonic() + seconds - _CLOSING_SECONDS
    sections = []
    passed = 0
    with TemporaryDirectory() as folder:
        bench = Bench(device, Path(folder), checkout)
        for number, part in enumerate(chosen, 1):
            began = time.monotonic()
            lines = []
            verdict = "passed"
            bench.deadline = end - seconds * sum(later.least_share for later in chosen[number:])
            try:
                for line in part.run(bench):
                    lines.append(line)
                passed += 1
            except Exception as error:  # whatever it is, it belongs in the report
                lines.append(str(error) if isinstance(error, Failed) else repr(error))
                verdict = "FAILED"
            text = _without_paths("\n".join(lines), bench)
            heading = f"## {part.title}: {verdict}, in {time.monotonic() - began:.0f} s"
            sections.append(f"{heading}\n\n{_fenced(text)}\n")
            print(sections[-1], flush=True)
            title = f"# GPU check: {passed} of {len(chosen)} parts passed\n"
            if device == "cpu":
                title += "\nThis was a trial on the CPU, at a small size. It tested no GPU.\n"
            out.write_text("\n".join([title, *sections]), encoding="utf-8")
            if verdict == "FAILED" and "finds no CUDA device" in text:
                break
    return passed == len(chosen)


def _without_paths(text: str, bench: Bench) -> str:
    """Removes local paths from `text`, so that the report can be posted in public."""
    for path, name in ((bench.folder, "<temp>"), (bench.checkout, "."), (Path.home(), "~")):
        text = text.replace(f"{path}/", f"{name}/")
    return text


def _fenced(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"
