"""`cmt-dense compare`: scores several runs, and says which differences are more than chance."""

import hashlib
import json
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cmt_dense.analysis.cost import config_cost
from cmt_dense.compat.checkpoint import read_checkpoint
from cmt_dense.console import LibraryWarnings, warn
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
from cmt_dense.evaluation.evaluator import SCORERS, Evaluator
from cmt_dense.evaluation.scorer import Scorer, WeightedScore
from cmt_dense.files import OutputFolder
from cmt_dense.inference.model import TrainedModel
from cmt_dense.options.commands import CompareOptions
from cmt_dense.options.wording import takes
from cmt_dense.runs.config_tree import dicts_in, type_name
from cmt_dense.tasks import TASKS
from cmt_dense.tasks.data import data_side

# Timing the latency ends at whichever of these comes first.
_MOST_ROUNDS = 25
_AMPLE_SECONDS = 10

RESAMPLINGS = 1000
_PERCENTILES = (2.5, 97.5)

# Config keys that have a row of their own already, or follow from the data and the run's length.
_UNLISTED_KEYS = ("num_classes", "in_channels", "scale", "crop_size", "lr", "arch", "init_cfg")


class _Scored(NamedTuple):
    """One run's scores and their bootstrap samples, by class name. None keys the overall score."""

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
        evaluators = [Evaluator(str(path), options) for path in options.paths]
        scorer_for = _common_scorer(evaluators)
        scorers = [scorer_for(evaluator.classes) for evaluator in evaluators]
        folder = Path(options.out or "work_dirs/compare")
        for text in dict.fromkeys(text for evaluator in evaluators for text in evaluator.warnings):
            warn(text)
        with OutputFolder(folder).staging(PLOT, TABLE, VALUES) as scratch:
            scored = list(map(_scored, evaluators, scorers))
            parts = zip(evaluators, _names(evaluators), _latencies(evaluators), scored, strict=True)
            runs = [_described(*each, scored[0]) for each in parts]
            found = Comparison(
                folder,
                scorers[0].title,
                scorers[0].digits,
                runs,
                _differences(evaluators),
                list(_warnings(evaluators, scored)),
            )
            (scratch / PLOT).write_bytes(plot_comparison(found))
            (scratch / TABLE).write_bytes(found.text().encode(errors="backslashreplace"))
            document = {k: v for k, v in asdict(found).items() if k not in ("folder", "digits")}
            (scratch / VALUES).write_text(json.dumps(document, indent=1, default=str))
    return found


def _common_scorer(evaluators: Sequence[Evaluator]) -> Callable[[Sequence[str]], Scorer[Any, Any]]:
    """Chooses the score that every model has: that of boxes, if only some of them give masks."""
    first = evaluators[0]
    for evaluator in evaluators:
        if data_side(evaluator.task).labels is not data_side(first.task).labels:
            raise UserError(
                f"{evaluator.name} is a {evaluator.task.noun} and {first.name} a "
                f"{first.task.noun}, so they have no score in common"
            )
    simplest = max((evaluator.task for evaluator in evaluators), key=TASKS.index)
    return SCORERS[simplest.name]


def _scored(evaluator: Evaluator, scorer: Scorer[Any, Any]) -> _Scored:
    images = [_digest(file.read_bytes()) for file in evaluator.files]
    labels = []
    for image, (sample, found) in zip(images, evaluator.pairs(), strict=True):
        labels.append(_digest(ascii((image, scorer.labels_key(sample))).encode()))
        scorer.add(sample, found)
    score = scorer.weighted_score()
    keys = [None, *evaluator.classes]
    values = dict(zip(keys, score(np.ones(len(evaluator))).tolist(), strict=True))
    if math.isnan(values[None]):
        raise UserError(f"{evaluator.split}: has no labels of {evaluator.name}'s classes to score")
    samples = dict(zip(keys, resampled(score, images).T, strict=True))
    values = {key: value for key, value in values.items() if not math.isnan(value)}
    return _Scored(values, samples, sorted(images), sorted(labels))


def _described(
    evaluator: Evaluator, name: str, latency: float, own: _Scored, first: _Scored
) -> Compared:
    def score(key: str | None) -> Score:
        alone = own.values[key], interval(own.samples[key])
        if own is first or key not in first.values:
            return Score(*alone)
        spread = interval(own.samples[key] - first.samples[key])
        return Score(*alone, own.values[key] - first.values[key], spread)

    try:
        macs = config_cost(evaluator.name).total.macs
    except UserError:  # a model that cannot be counted is still compared
        macs = None
    return Compared(
        name=name,
        images=len(evaluator),
        score=score(None),
        by_class={key: score(key) for key in own.values if key is not None},
        parameters=evaluator.trained.parameter_count,
        macs=macs,
        latency=latency,
        device=str(evaluator.trained.device),
        training_seconds=training_seconds(evaluator.trained),
    )


def _latencies(evaluators: Sequence[Evaluator]) -> list[float]:
    """Returns each model's median latency. They take turns, so a change in load affects all."""
    rounds: list[list[float]] = []
    while len(rounds) < _MOST_ROUNDS and np.sum(rounds) < _AMPLE_SECONDS:
        place = len(rounds) / _MOST_ROUNDS
        rounds.append(
            [evaluator.seconds_for(int(place * len(evaluator))) for evaluator in evaluators]
        )
    return np.median(rounds, axis=0).tolist()


def _names(evaluators: Sequence[Evaluator]) -> list[str]:
    """Returns a name for each run: the shortest ending of its path that tells the runs apart."""
    paths = [Path(evaluator.name).absolute().parts for evaluator in evaluators]
    depths = (
        n for n in range(1, max(map(len, paths))) if len({p[-n:] for p in paths}) == len({*paths})
    )
    depth = next(depths, 0)
    return [Path(*parts[-depth:]).as_posix() for parts in paths]


def _differences(evaluators: Sequence[Evaluator]) -> dict[str, list[Any]]:
    """Returns the settings that differ between the runs.

    Runs of different configs differ in too much to list, so only their main settings are compared.
    """
    found = differing([main_settings(evaluator.trained) for evaluator in evaluators])
    if "config" in found or any(evaluator.trained.facts.is_exported for evaluator in evaluators):
        return found
    return found | differing([other_settings(evaluator.trained) for evaluator in evaluators])


def _warnings(evaluators: Sequence[Evaluator], scored: Sequence[_Scored]) -> Iterator[str]:
    for evaluator, own in zip(evaluators, scored, strict=True):
        if own.labels != scored[0].labels:
            same = "the images are the same, and their labels or classes are not"
            cause = (
                same
                if own.images == scored[0].images
                else f"{evaluator.split}, and {evaluators[0].split}"
            )
            yield (
                f"{evaluator.name} and {evaluators[0].name} were scored on different data "
                f"({cause}), so the difference says little. "
                "Pass --data DIR to score them all on one set"
            )
        if evaluator.seen:
            yield (
                f"{evaluator.name} was trained on {evaluator.seen:,} of the {len(evaluator):,} "
                "images that score it, which flatters it"
            )


def _digest(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()


def resampled(score: WeightedScore, identities: list[str]) -> np.ndarray:
    """Returns bootstrap samples of the score, as [resamplings, figures].

    Runs on the same images get the same draws, whatever the images' order. So the effect of the
    images' own difficulty cancels in the difference between two runs.
    """
    order = np.argsort(identities, kind="stable")
    generator = np.random.default_rng([int(identities[n][:8], 16) for n in order])
    draws = (generator.integers(len(order), size=len(order)) for _ in range(RESAMPLINGS))
    return np.array([score(np.bincount(order[x], minlength=len(order)) * 1.0) for x in draws])


def interval(samples: np.ndarray) -> tuple[float, float]:
    """Returns the 95% interval of the samples, ignoring the NaNs of draws that lack the class."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        low, high = np.nanpercentile(samples, _PERCENTILES)
    return float(low), float(high)


def main_settings(trained: TrainedModel) -> dict[str, Any]:
    """Returns a run's main settings. A model file has only its config, backbone and sizes."""
    cfg = trained.cfg
    record = trained.setup.record
    size = trained.task.image_size(trained.cfg)
    backbone = cfg.model.get("backbone", {})
    name = backbone.get("arch") or backbone.get("model_name") or type_name(backbone)
    settings = {"config": trained.recipe, "backbone": name}
    settings |= {"image size": size and "{} by {}".format(*size), "tile": record.tile}
    if trained.facts.is_exported:
        return settings
    cfg = trained.facts.cfg or trained.cfg
    backbone = cfg.model.get("backbone", {})
    starts = [part.get("checkpoint") for part in dicts_in(backbone)]
    if source := backbone.get("pretrained"):
        starts.append("its own weights" if source is True else source)
    optimizer = (cfg.get("optim_wrapper") or {}).get("optimizer", {})
    batch = (cfg.get("train_dataloader") or {}).get("batch_size")
    processes = record.run_size["processes"] if record.run_size else 1
    return settings | {
        "started from": cfg.get("load_from") or next(filter(None, starts), "scratch"),
        "data": record.data and " + ".join(map(str, record.data.paths)),
        "training images": record.run_size and record.run_size["images"],
        "steps": trained.facts.meta.get("iter", 0) - trained.facts.progress.get("left_out", 0),
        "batch": batch and batch * record.batches_per_step(processes),
        "optimizer": type_name(optimizer),
        "learning rate": optimizer.get("lr"),
        "seed": trained.facts.meta.get("seed"),
    }


def other_settings(trained: TrainedModel) -> dict[str, Any]:
    """Returns the model's, optimizer's and augmentation's settings, by their dotted keys."""
    cfg = trained.cfg
    steps: list[Any] = next(
        (x["pipeline"] for x in dicts_in(cfg.get("train_dataloader")) if "pipeline" in x), []
    )
    parts = {"model": cfg.model, "optim_wrapper": cfg.get("optim_wrapper") or {}}
    parts |= {type_name(step): step for step in steps}
    return {k: v for k, v in _leaves(parts) if not {*k.split(".")} & {*_UNLISTED_KEYS}}


def differing(settings: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    keys = dict.fromkeys(key for each in settings for key in each)
    rows = {key: [each.get(key) for each in settings] for key in keys}
    return {key: row for key, row in rows.items() if len({*map(repr, row)}) > 1}


def training_seconds(trained: TrainedModel) -> float | None:
    """Returns the training time: the whole command's under --max-time, or else the steps' total."""
    if seconds := trained.facts.progress.get("seconds"):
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
