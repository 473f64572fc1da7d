"""`cmt-dense compare`: scores several runs, and says which differences are more than chance."""

import hashlib
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cmt_dense.analysis.cost.counting import config_cost
from cmt_dense.console import warn
from cmt_dense.engine.loop.logs import LibraryWarnings
from cmt_dense.errors import UserError
from cmt_dense.flags.calling import takes
from cmt_dense.flags.commands import CompareOptions
from cmt_dense.inspection import settings
from cmt_dense.inspection.comparison import PLOT, TABLE, VALUES, Compared, Comparison, Score
from cmt_dense.inspection.examination import Examination
from cmt_dense.inspection.plot import plot_comparison
from cmt_dense.inspection.resampling import interval, resampled
from cmt_dense.tasks.judging import Judge
from cmt_dense.writing import replacing_own

_MOST_ROUNDS, _AMPLE_SECONDS = 25, 10  # of timing


class _Scored(NamedTuple):
    """By figure: the headline, under None, and then each class."""

    values: dict[str | None, float]
    samples: dict[str | None, np.ndarray]
    images: list[str]  # digests, sorted
    labels: list[str]


@takes(CompareOptions)
def compare(options: CompareOptions) -> Comparison:
    """Compares runs with the first, as `cmt-dense compare` does. The keywords are its flags.

    `runs` is a list of what `train` returned, work directories, checkpoints or .safetensors files.
    """
    with LibraryWarnings():
        exams = [Examination(str(path), options) for path in options.paths]
        judge, folder = _common_judge(exams), Path(options.out or "work_dirs/compare")
        for text in dict.fromkeys(text for exam in exams for text in exam.warnings):
            warn(text)
        with replacing_own(folder, (PLOT, TABLE, VALUES)) as scratch:
            scored = [_scored(exam, judge) for exam in exams]
            parts = zip(exams, _names(exams), _latencies(exams), scored, strict=True)
            runs = [_described(*each, scored[0]) for each in parts]
            found = Comparison(
                folder,
                judge.title,
                judge.digits,
                runs,
                _differences(exams),
                list(_warnings(exams, scored)),
            )
            (scratch / PLOT).write_bytes(plot_comparison(found))
            (scratch / TABLE).write_bytes(found.text().encode(errors="backslashreplace"))
            document = {k: v for k, v in asdict(found).items() if k not in ("folder", "digits")}
            (scratch / VALUES).write_text(json.dumps(document, indent=1, default=str))
    return found


def _common_judge(exams: Sequence[Examination]) -> Judge[Any, Any]:
    first = exams[0]
    for exam in exams:
        if exam.task.labels is not first.task.labels:
            raise UserError(
                f"{exam.name} is a {exam.task.noun} and {first.name} a {first.task.noun}, so they "
                "have no score in common"
            )
    is_alike = all(exam.task is first.task for exam in exams)
    return first.task.judge if is_alike else first.task.judge.coarser()


def _scored(exam: Examination, judge: Judge[Any, Any]) -> _Scored:
    images, labels = [_digest(file.read_bytes()) for file in exam.files], []

    def pairs() -> Iterator[tuple[Any, Any]]:
        for image, (truth, found) in zip(images, exam.pairs(), strict=True):
            labels.append(_digest(ascii((image, judge.essence(truth))).encode()))
            yield truth, found

    score, keys = judge.scorer(pairs(), exam.classes), [None, *exam.classes]
    values = dict(zip(keys, score(np.ones(len(exam))).tolist(), strict=True))
    if math.isnan(values[None]):
        raise UserError(f"{exam.split}: has no labels of {exam.name}'s classes to score")
    samples = dict(zip(keys, resampled(score, images).T, strict=True))
    values = {key: value for key, value in values.items() if not math.isnan(value)}
    return _Scored(values, samples, sorted(images), sorted(labels))


def _described(
    exam: Examination, name: str, latency: float, own: _Scored, first: _Scored
) -> Compared:
    def score(key: str | None) -> Score:
        alone = own.values[key], interval(own.samples[key])
        if own is first or key not in first.values:
            return Score(*alone)
        spread = interval(own.samples[key] - first.samples[key])
        return Score(*alone, own.values[key] - first.values[key], spread)

    try:
        macs = config_cost(exam.name).total.macs
    except UserError:  # a model that cannot be counted is still compared
        macs = None
    return Compared(
        name=name,
        images=len(exam),
        score=score(None),
        by_class={key: score(key) for key in own.values if key is not None},
        parameters=exam.trained.parameter_count,
        macs=macs,
        latency=latency,
        device=str(exam.trained.device),
        training_seconds=settings.training_seconds(exam.trained),
    )


def _latencies(exams: Sequence[Examination]) -> list[float]:
    """The models take turns, so that a change in the machine's load meets them all."""
    rounds: list[list[float]] = []
    while len(rounds) < _MOST_ROUNDS and np.sum(rounds) < _AMPLE_SECONDS:
        place = len(rounds) / _MOST_ROUNDS
        rounds.append([exam.seconds_for(int(place * len(exam))) for exam in exams])
    return np.median(rounds, axis=0).tolist()


def _names(exams: Sequence[Examination]) -> list[str]:
    """The fewest of their last folders that tell them apart."""
    paths = [Path(exam.name).absolute().parts for exam in exams]
    depths = (
        n for n in range(1, max(map(len, paths))) if len({p[-n:] for p in paths}) == len({*paths})
    )
    depth = next(depths, 0)
    return [Path(*parts[-depth:]).as_posix() for parts in paths]


def _differences(exams: Sequence[Examination]) -> dict[str, list[Any]]:
    """Two configs differ in too much to list, and their names say it."""
    found = settings.differing([settings.main_settings(exam.trained) for exam in exams])
    if "config" in found or any(exam.trained.info.file for exam in exams):
        return found
    return found | settings.differing([settings.other_settings(exam.trained) for exam in exams])


def _warnings(exams: Sequence[Examination], scored: Sequence[_Scored]) -> Iterator[str]:
    for exam, own in zip(exams, scored, strict=True):
        if own.labels != scored[0].labels:
            same = "the images are the same, and their labels or classes are not"
            cause = (
                same if own.images == scored[0].images else f"{exam.split}, and {exams[0].split}"
            )
            yield (
                f"{exam.name} and {exams[0].name} were scored on different data ({cause}), so the "
                "difference says little. Pass --data DIR to score them all on one set"
            )
        if exam.seen:
            share = f"{exam.seen:,} of the {len(exam):,}"
            yield f"{exam.name} was trained on {share} images that score it, which flatters it"


def _digest(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()
