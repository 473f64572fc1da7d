"""`cmt-dense review`: ranks a split's labels by how surely a model disagrees with them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from cmt_dense.console import LibraryWarnings, progress, warn
from cmt_dense.evaluation.evaluator import SCORERS, Evaluator
from cmt_dense.evaluation.scorer import KINDS, Scorer, Suspect
from cmt_dense.files import OutputFolder
from cmt_dense.options.commands import ReviewOptions
from cmt_dense.options.wording import takes
from cmt_dense.runs import work_dir
from cmt_dense.structures import Sample, backdrop
from cmt_dense.tasks.base import WEAK
from cmt_dense.tasks.data.lineage import knows_its_images
from cmt_dense.viz.pages import rendered
from cmt_dense.viz.tables import write_csv

PAGE = "review.html"
SUSPECTS = "suspects.csv"
IMAGES = "images.csv"
CROPS = "crops"
_LEAST_SCORE = 0.15
_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_COLUMNS = ["rank", "file_name", "kind", "score", "rank_in_kind", "labelled", "predicted"]
_COLUMNS += [*_CORNERS, *(f"predicted_{name}" for name in _CORNERS)]

_SIDE = 224
_LEAST_VIEW = 48
_CONTEXT = 1.8
_LABEL, _MODEL = "#22FFF0", "#FF8A00"  # the colours in the page's legend
_REGION_OPACITY = 90

Row = dict[str, Any]


@dataclass(frozen=True, repr=False)
class Review:
    """What `review` found. `suspects` and `images` hold the rows of the two CSV files."""

    folder: Path
    suspects: list[Row]
    images: list[Row]
    warning: str | None = None  # given if the model is too weak to judge

    def __repr__(self) -> str:
        counts = Counter(row["kind"] for row in self.suspects if row["score"] >= 0.5)
        lines = [f"{len(self.suspects):,} suspects in {len(self.images):,} images"]
        if counts:
            lines[0] += ". These score 0.5 or more:"
        lines += [f"  {count:,} {kind}: {KINDS[kind].lower()}" for kind, count in counts.items()]
        lines += [f"Warning: {self.warning}"] if self.warning else []
        return "\n".join([*lines, f"Open {self.folder / PAGE}, or {self.folder / SUSPECTS}"])


@takes(ReviewOptions)
def review(options: ReviewOptions) -> Review:
    """Looks for wrong labels, as `cmt-dense review` does. The keywords are that command's flags.

    `model` is what `train` returned, a work directory, a checkpoint in one, or a .safetensors file.
    """
    model = Path(options.model)
    runs = filter(work_dir.holds_run, (model, model.parent))
    home = next(runs, Path("work_dirs", model.stem))
    folder = Path(options.out or home / "review")
    with LibraryWarnings():
        evaluator = Evaluator(str(options.model), options, options.checkpoint)
        notes = []
        for text in evaluator.warnings:
            warn(text)
        if evaluator.seen:
            notes.append(
                f"The model was trained on {evaluator.seen:,} of these {len(evaluator):,} "
                "images. It has learned their wrong labels too, so it will miss some of them"
            )
        elif not knows_its_images(evaluator.trained.facts):
            notes.append(
                f"{model.name} does not record its training images. If these are among them, "
                "it has learned their wrong labels too, and will miss some of them"
            )
        for text in notes:
            warn(text)
        output = OutputFolder(folder)
        old_crops = [f"{CROPS}/{file.name}" for file in folder.glob(f"{CROPS}/[0-9]*.jpg")]
        with output.staging(PAGE, SUSPECTS, IMAGES, *old_crops) as scratch:
            scorer = SCORERS[evaluator.task.name](evaluator.classes)
            by_image = enumerate(scorer.suspects(_scored(evaluator, scorer)))
            found = [(n, x) for n, listed in by_image for x in listed if x.score >= _LEAST_SCORE]
            if weakness := _weakness(scorer, evaluator, len(found)):
                notes.insert(0, weakness)
            found.sort(key=lambda pair: -pair[1].score)
            suspects = list(_suspect_rows(found, evaluator.names))
            images = _image_rows(suspects, evaluator.names)
            write_csv(scratch / SUSPECTS, _COLUMNS, (row.values() for row in suspects))
            write_csv(scratch / IMAGES, list(images[0]), (row.values() for row in images))
            _write_crops(scratch / CROPS, evaluator, found)
            (scratch / PAGE).write_bytes(_page(evaluator, suspects, notes))
            output.remove(*old_crops)
    return Review(folder, suspects, images, weakness)


def _scored(evaluator: Evaluator, scorer: Scorer[Any, Any]) -> Iterator[tuple[Sample, Any]]:
    for sample, found in evaluator.pairs():
        scorer.add(sample, found)
        yield sample, found


def _weakness(scorer: Scorer[Any, Any], evaluator: Evaluator, suspects: int) -> str | None:
    """Says so if the model is so often wrong that its disagreement means little."""
    score = scorer.weighted_score()(np.ones(len(scorer.rows)))[0]
    objects = sum(len(sample.objects()) for sample in evaluator.samples)
    if not (score < WEAK * scorer.best or 0 < objects < suspects):
        return None
    return (
        f"The model is too weak to judge these labels: its {scorer.title} on them is "
        f"{score:.{scorer.digits}f}. Most suspects are its own mistakes. Train it for longer"
    )


def _suspect_rows(found: Sequence[tuple[int, Suspect]], names: Sequence[str]) -> Iterator[Row]:
    ranks = Counter[str]()
    for rank, (image, suspect) in enumerate(found, 1):
        ranks[suspect.kind] += 1
        sides = suspect.labelled, suspect.predicted
        boxes = (next(filter(None, sides)).box, suspect.predicted and suspect.predicted.box)
        values = [rank, names[image], suspect.kind, round(float(suspect.score), 4)]
        values += [ranks[suspect.kind], *(side and side.name for side in sides)]
        values += [x and round(x, 1) for box in boxes for x in box or [None] * 4]
        yield dict(zip(_COLUMNS, values, strict=True))


def _image_rows(suspects: Sequence[Row], names: Sequence[str]) -> list[Row]:
    """Returns a row for every image, ranked by its highest-scoring suspect."""
    surest = {row["file_name"]: row for row in reversed(suspects)}
    counts = Counter(row["file_name"] for row in suspects)
    clean = {"score": 0, "kind": None}
    order = sorted(names, key=lambda name: -surest.get(name, clean)["score"])
    return [
        {"rank": rank, "file_name": name}
        | {key: surest.get(name, clean)[key] for key in ("kind", "score")}
        | {"suspects": counts[name]}
        for rank, name in enumerate(order, 1)
    ]


def _write_crops(folder: Path, evaluator: Evaluator, found: Sequence[tuple[int, Suspect]]) -> None:
    folder.mkdir()
    ranked = sorted(enumerate(found, 1), key=lambda each: each[1][0])
    with progress("Cropping", len(found), "suspect", delay=3) as bar:
        for index, group in groupby(ranked, lambda each: each[1][0]):
            image = evaluator.image(index)
            for rank, (_, suspect) in group:
                cropped(image, suspect).save(folder / f"{rank}.jpg", quality=85)
                bar.update()


def _page(evaluator: Evaluator, suspects: Sequence[Row], notes: Sequence[str]) -> bytes:
    facts = {
        "Model": evaluator.trained.checkpoint,
        "Data": str(evaluator.split),
        "Images": f"{len(evaluator):,}",
    }
    shown = ("file_name", "kind", "score", "labelled", "predicted")
    rows = [[row[key] for key in shown] for row in suspects]
    return rendered(
        "review.html.jinja", facts=facts, notes=notes, rows=rows, kinds=KINDS, crops=CROPS
    )


def cropped(image: np.ndarray, suspect: Suspect) -> Image.Image:
    sides = {_MODEL: suspect.predicted, _LABEL: suspect.labelled}
    boxes = {colour: np.reshape(x.box, (2, 2)) for colour, x in sides.items() if x and x.box}
    if not boxes:
        return backdrop(image, _SIDE)
    corners = np.concatenate(list(boxes.values()))
    whole = np.array(image.shape[1::-1])
    side = max(_LEAST_VIEW, _CONTEXT * np.ptp(corners, axis=0).max())
    size = np.minimum(whole, side).astype(int)
    centre = (corners.min(0) + corners.max(0)) / 2
    start = np.clip(centre - size / 2, 0, whole - size).astype(int)
    (left, top) = start
    (right, bottom) = start + size
    picture = backdrop(image[top:bottom, left:right], _SIDE)
    if suspect.region is not None:
        area = suspect.region.within((left, top, right, bottom)).astype(np.uint8) * _REGION_OPACITY
        picture.paste(_MODEL, mask=Image.fromarray(area).resize(picture.size))
    for colour, box in boxes.items():
        drawn = ((box - start) * picture.size / size).ravel().tolist()
        ImageDraw.Draw(picture).rectangle(drawn, outline=colour, width=4 if colour == _MODEL else 2)
    return picture
