"""`cmt-dense compare`: scores several runs, and says which differences are more than chance."""

import hashlib
import json
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cmt_dense.analysis.cost import config_cost
from cmt_dense.compat.checkpoint import read_checkpoint
from cmt_dense.console import warn
from cmt_dense.errors import UserError
from cmt_dense.evaluation.comparison import (
    PLOT,
    TABLE,
    VALUES,
    Compared,
    Comparison,
    Score,
    plot_comparison,
)
from cmt_dense.evaluation.evaluator import Evaluator
from cmt_dense.evaluation.scorer import Judge, Scorer
from cmt_dense.files import replacing_own
from cmt_dense.inference.model import TrainedModel
from cmt_dense.options.commands import CompareOptions
from cmt_dense.options.wording import takes
from cmt_dense.runner.logs import LibraryWarnings
from cmt_dense.runs.config_tree import dicts_in, type_name

_MOST_ROUNDS, _AMPLE_SECONDS = 25, 10  # of timing

RESAMPLINGS = 1000
_ENDS = (2.5, 97.5)

# Told in a row of their own already, or changed by the data and the length of the run.
_FOLLOWING = ("num_classes", "in_channels", "scale", "crop_size", "lr", "arch", "init_cfg")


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
        exams = [Evaluator(str(path), options) for path in options.paths]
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


def _common_judge(exams: Sequence[Evaluator]) -> Judge[Any, Any]:
    first = exams[0]
    for exam in exams:
        if exam.task.labels is not first.task.labels:
            raise UserError(
                f"{exam.name} is a {exam.task.noun} and {first.name} a {first.task.noun}, so they "
                "have no score in common"
            )
    is_alike = all(exam.task is first.task for exam in exams)
    return first.task.judge if is_alike else first.task.judge.coarser()


def _scored(exam: Evaluator, judge: Judge[Any, Any]) -> _Scored:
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
    exam: Evaluator, name: str, latency: float, own: _Scored, first: _Scored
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
        training_seconds=training_seconds(exam.trained),
    )


def _latencies(exams: Sequence[Evaluator]) -> list[float]:
    """The models take turns, so that a change in the machine's load meets them all."""
    rounds: list[list[float]] = []
    while len(rounds) < _MOST_ROUNDS and np.sum(rounds) < _AMPLE_SECONDS:
        place = len(rounds) / _MOST_ROUNDS
        rounds.append([exam.seconds_for(int(place * len(exam))) for exam in exams])
    return np.median(rounds, axis=0).tolist()


def _names(exams: Sequence[Evaluator]) -> list[str]:
    """The fewest of their last folders that tell them apart."""
    paths = [Path(exam.name).absolute().parts for exam in exams]
    depths = (
        n for n in range(1, max(map(len, paths))) if len({p[-n:] for p in paths}) == len({*paths})
    )
    depth = next(depths, 0)
    return [Path(*parts[-depth:]).as_posix() for parts in paths]


def _differences(exams: Sequence[Evaluator]) -> dict[str, list[Any]]:
    """Two configs differ in too much to list, and their names say it."""
    found = differing([main_settings(exam.trained) for exam in exams])
    if "config" in found or any(exam.trained.info.file for exam in exams):
        return found
    return found | differing([other_settings(exam.trained) for exam in exams])


def _warnings(exams: Sequence[Evaluator], scored: Sequence[_Scored]) -> Iterator[str]:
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


def resampled(score: Scorer, identities: list[str]) -> np.ndarray:
    """[resamplings, figures]. Runs on the same images get the same draws, in whatever order.

    So what the images' own difficulty adds to both scores cancels in their difference.
    """
    order = np.argsort(identities, kind="stable")
    generator = np.random.default_rng([int(identities[n][:8], 16) for n in order])
    draws = (generator.integers(len(order), size=len(order)) for _ in range(RESAMPLINGS))
    return np.array([score(np.bincount(order[x], minlength=len(order)) * 1.0) for x in draws])


def interval(samples: np.ndarray) -> tuple[float, float]:
    """Of 95%. A draw that holds none of a class says nothing about it."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        low, high = np.nanpercentile(samples, _ENDS)
    return float(low), float(high)


def main_settings(trained: TrainedModel) -> dict[str, Any]:
    """A model file knows only its config, variant and image size."""
    cfg, record, size = trained.cfg, trained.setup.record, trained.task.image_size(trained.cfg)
    backbone = cfg.model.get("backbone", {})
    name = backbone.get("arch") or backbone.get("model_name") or type_name(backbone)
    settings = {"config": trained.recipe, "backbone": name}
    settings |= {"image size": size and "{} by {}".format(*size), "tile": record.tile}
    if trained.info.file is not None:
        return settings
    cfg = (trained.info.setup or trained.setup).cfg
    backbone = cfg.model.get("backbone", {})
    starts = [part.get("checkpoint") for part in dicts_in(backbone)]
    if source := backbone.get("pretrained"):
        starts.append("its own weights" if source is True else source)
    optimizer = (cfg.get("optim_wrapper") or {}).get("optimizer", {})
    return settings | {
        "started from": cfg.get("load_from") or next(filter(None, starts), "scratch"),
        "data": record.data and " + ".join(map(str, record.data.paths)),
        "training images": record.run_size and record.run_size["images"],
        "steps": trained.info.meta.get("iter", 0) - trained.info.progress.get("left_out", 0),
        "batch": (cfg.get("train_dataloader") or {}).get("batch_size"),
        "optimizer": type_name(optimizer),
        "learning rate": optimizer.get("lr"),
        "seed": trained.info.meta.get("seed"),
    }


def other_settings(trained: TrainedModel) -> dict[str, Any]:
    """Of the model, the optimizer and the augmentation, by their keys for --cfg-options."""
    cfg = trained.cfg
    steps: list[Any] = next(
        (x["pipeline"] for x in dicts_in(cfg.get("train_dataloader")) if "pipeline" in x), []
    )
    parts = {"model": cfg.model, "optim_wrapper": cfg.get("optim_wrapper") or {}}
    parts |= {type_name(step): step for step in steps}
    return {k: v for k, v in _leaves(parts) if not {*k.split(".")} & {*_FOLLOWING}}


def differing(settings: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    keys = dict.fromkeys(key for each in settings for key in each)
    rows = {key: [each.get(key) for each in settings] for key in keys}
    return {key: row for key, row in rows.items() if len({*map(repr, row)}) > 1}


def training_seconds(trained: TrainedModel) -> float | None:
    """The whole command's under --max-time, and else that of its steps."""
    if seconds := trained.info.progress.get("seconds"):
        return seconds
    hub = read_checkpoint(trained.checkpoint).get("message_hub") or {}
    times = hub.get("log_scalars", {}).get("train/time")
    return None if times is None else float(times.data[0].sum())


def _leaves(node: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in node.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", list(value) if isinstance(value, tuple) else value
