"""The core data types: a labelled image, each task's prediction, object masks and tiles."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from PIL import Image
from pycocotools import mask as rle

from cmt_dense.errors import UserError
from cmt_dense.media.header import Size
from cmt_dense.media.masks import IGNORED
from cmt_dense.media.pixels import as_picture
from cmt_dense.viz.drawing import Box, colour_of, draw_boxes, draw_labels, with_legend

Record = dict[str, Any]  # an image, an object or a result, as COCO's files have them

COCO_MOST_OBJECTS = 100  # the most detections per image that COCO's AP counts
USUAL_THRESHOLD = 0.3  # mmdet's, for a model that has none of its own
LEAST_THRESHOLD = 0.05  # a lower score is no sign of an object, whatever did best on validation
_FAINT = 0.1  # `uncertainty` skips lower confidences, which are so many that they would add up
_SIDES = (640, 4096)  # the least and most of a picture's longer side
_MOST_CAPTIONS = 200
_PIXELS_PER_CAPTION = 5000  # with denser objects, a legend replaces the captions
_WHOLE_LEGEND = 20  # with more classes, the legend names only those in the picture
_MASK_OPACITY = 0.4


def compressed(mask: Any, size: Sequence[int] = ()) -> Any:
    """Converts any RLE, or polygons in an image of this (width, height), to compressed RLE."""
    if isinstance(mask, list):
        return rle.merge(rle.frPyObjects(mask, *size[::-1]))
    return rle.frPyObjects(mask, *mask["size"]) if isinstance(mask["counts"], list) else mask


class Patch(NamedTuple):
    """An object's mask, cropped to its bounding box so that a large image costs no more memory."""

    left: int
    top: int
    runs: dict[str, Any]  # COCO's RLE of the mask's bounding box alone

    @classmethod
    def of(cls, bitmap: np.ndarray, left: int = 0, top: int = 0) -> Self:
        rows, columns = np.flatnonzero(bitmap.any(axis=1)), np.flatnonzero(bitmap.any(axis=0))
        y, bottom, x, right = (*rows[[0, -1]], *columns[[0, -1]]) if len(rows) else (0, 0, 0, 0)
        inside = np.asfortranarray(bitmap[y : bottom + 1, x : right + 1], np.uint8)
        return cls(left + int(x), top + int(y), rle.encode(inside))

    @classmethod
    def from_coco(cls, mask: Any, size: Size) -> Self:
        """Converts COCO's polygons or RLE without rasterizing the image, which may be huge."""
        if not isinstance(mask, list):
            return cls._from_runs(_run_lengths(mask["counts"]), mask["size"][0])
        polygons = [np.reshape(polygon, (-1, 2)) for polygon in mask]
        points = np.concatenate(polygons)
        start = np.clip(np.floor(points.min(axis=0)) - 1, 0, np.subtract(size, 1)).astype(int)
        end = np.clip(np.ceil(points.max(axis=0)) + 1, start + 1, size).astype(int)
        moved = [(polygon - start).ravel().tolist() for polygon in polygons]
        return cls.of(rle.decode(compressed(moved, (end - start).tolist())), *start.tolist())

    @classmethod
    def _from_runs(cls, runs: Sequence[int], height: int) -> Self:
        """Converts run lengths, which go down each column in turn and begin with background."""
        if len(runs) < 2:
            return cls.of(np.zeros((1, 1), bool))
        left, above = divmod(runs[0], height)
        kept = [above, *runs[1 : len(runs) // 2 * 2]]
        flat = np.repeat(np.arange(len(kept)) % 2 == 1, kept)
        columns = np.pad(flat, (0, -len(flat) % height or height)).reshape(-1, height)
        return cls.of(columns.T, left, 0)

    @classmethod
    def joined(cls, patches: Sequence["Patch"]) -> Self:
        boxes = np.array([patch.box for patch in patches])
        box = (*boxes[:, :2].min(axis=0).tolist(), *boxes[:, 2:].max(axis=0).tolist())
        bitmap = np.zeros((box[3] - box[1], box[2] - box[0]), bool)
        for patch in patches:
            bitmap |= patch.within(box)
        return cls.of(bitmap, *box[:2])

    @property
    def bitmap(self) -> np.ndarray:
        """The mask as booleans over its own bounding box."""
        return rle.decode(self.runs).astype(bool)

    @property
    def box(self) -> tuple[int, int, int, int]:
        height, width = self.runs["size"]
        return self.left, self.top, self.left + width, self.top + height

    def within(self, box: Sequence[int]) -> np.ndarray:
        """Returns the mask as booleans over any (left, top, right, bottom) box of the image."""
        canvas = np.zeros((box[3] - box[1], box[2] - box[0]), bool)
        left, top = np.maximum(box[:2], self.box[:2])
        right, bottom = np.minimum(box[2:], self.box[2:])
        if left < right and top < bottom:
            part = self.bitmap[top - self.top : bottom - self.top]
            part = part[:, left - self.left : right - self.left]
            canvas[top - box[1] : bottom - box[1], left - box[0] : right - box[0]] = part
        return canvas

    def moved(self, x: int, y: int) -> Self:
        return self._replace(left=self.left + x, top=self.top + y)

    def scaled(self, x: float, y: float) -> Self:
        left, top = int(self.left * x), int(self.top * y)
        size = (max(1, round(self.box[2] * x) - left), max(1, round(self.box[3] * y) - top))
        levels = Image.fromarray(self.bitmap.astype(np.uint8) * 255)
        covered = np.asarray(levels.resize(size, Image.Resampling.BILINEAR))
        # By the highest level, so that a mask that becomes thinner than a pixel still shows.
        return self.of(covered > covered.max() // 2, left, top)

    def to_coco(self, size: Size) -> dict[str, Any]:
        """Returns COCO's RLE over the whole image, without rasterizing that image."""
        width, height = size
        padded = np.pad(self.bitmap, ((1, 1), (0, 0)))
        columns, rows = np.nonzero((padded[1:] != padded[:-1]).T)
        edges, uses = np.unique(
            (columns + self.left) * height + rows + self.top, return_counts=True
        )
        # A run that goes on at the top of the next column has no edge there.
        edges = edges[(uses == 1) & (edges < width * height)]
        counts = np.diff([0, *edges, width * height]).tolist()
        runs = rle.frPyObjects({"size": [height, width], "counts": counts}, height, width)
        return {"size": [height, width], "counts": runs["counts"].decode()}


def _run_lengths(counts: Sequence[int] | str | bytes) -> Sequence[int]:
    """Decodes the `counts` of an RLE into run lengths.

    COCO packs each run into letters of five bits, as a difference from the run before last.
    """
    if not isinstance(counts, str | bytes):
        return counts
    runs = list[int]()
    value = 0
    shift = 0
    for letter in counts.encode() if isinstance(counts, str) else counts:
        has_more, bits = divmod(letter - ord("0"), 32)
        value = value + (bits << shift)
        shift = shift + 5
        if not has_more:
            value -= (bits >= 16) << shift
            runs.append(value + (runs[-2] if len(runs) > 2 else 0))
            value = shift = 0
    return runs


class Tile(NamedTuple):
    """A window of a large image that is predicted on its own."""

    box: tuple[int, int, int, int]  # left, top, right, bottom
    core: tuple[float, float, float, float]  # the region that is nearest to this tile's centre
    overlap: tuple[float, float]  # the least overlap with its neighbours, in x and y

    def crop(self, image: np.ndarray) -> np.ndarray:
        return image[self.box[1] : self.box[3], self.box[0] : self.box[2]]


@dataclass(frozen=True, eq=False)
class Detections:
    """The objects in an image, at any score. Pictures show those that reach `threshold`."""

    size: Size
    classes: Sequence[str]
    boxes: np.ndarray  # [objects, (left, top, right, bottom)], in the image's pixels
    labels: np.ndarray  # indices into `classes`
    scores: np.ndarray | None  # None for labelled objects
    patches: Sequence[Patch] | None = None
    mask_scores: np.ndarray | None = None  # only from models that score masks separately
    threshold: float = 0
    track_ids: np.ndarray | None = None  # from 1, with -1 for an object that is in no track

    @classmethod
    def of(cls, instances: Any, size: Size, classes: Sequence[str]) -> Self:
        """Converts mmdet's `pred_instances` or `gt_instances`, or a dict of their fields."""
        if instances is None or "labels" not in instances:
            return cls(size, classes, np.empty((0, 4)), np.empty(0, int), None)

        def floats(name: str) -> Any:
            values = instances.get(name)
            values = getattr(values, "tensor", values)  # of mmdet's box types
            return None if values is None else values.cpu().double().numpy()

        masks = instances.get("masks")
        patches = None
        if isinstance(masks, list):
            patches = [Patch.from_coco(mask, size) for mask in masks]
        elif masks is not None:
            bitmaps = masks.to_ndarray() if hasattr(masks, "to_ndarray") else masks.cpu().numpy()
            patches = [Patch.of(bitmap) for bitmap in bitmaps]
        labels = instances["labels"].long().cpu().numpy()
        return cls(
            size,
            classes,
            floats("bboxes"),
            labels,
            floats("scores"),
            patches,
            floats("mask_scores"),
        )

    @classmethod
    def of_records(
        cls, objects: Sequence[Record], size: Size, classes: Sequence[str], with_masks: bool
    ) -> Self:
        """Converts a sample's labelled objects."""
        boxes = np.array([each["bbox"] for each in objects], float).reshape(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        labels = np.array([each["category_id"] for each in objects], int)
        patches = None
        if with_masks:
            patches = [Patch.from_coco(each["segmentation"], size) for each in objects]
        return cls(size, classes, boxes, labels, None, patches)

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def names(self) -> list[str]:
        return [self.classes[label] for label in self.labels]

    def mask(self, index: int) -> np.ndarray:
        """Returns one object's mask, as booleans over the whole image."""
        if self.patches is None:
            raise ValueError("this model finds boxes, and no masks")
        return self.patches[index].within((0, 0, *self.size))

    def confident(self, threshold: float | None = None) -> Self:
        """Returns the objects that score `threshold` or more, highest score first.

        By default it uses `self.threshold`, as pictures do.
        """
        if self.scores is None:
            return self
        order = np.argsort(-self.scores, kind="stable")
        return self.only(
            order[self.scores[order] >= (self.threshold if threshold is None else threshold)]
        )

    def shown(self) -> Self:
        """Returns the `confident` objects, and those of lower scores that continue a track."""
        if self.scores is None or self.track_ids is None:
            return self.confident()
        return self.only(
            np.flatnonzero((self.scores >= self.threshold) | (self.track_ids > 0))
        ).confident(0)

    def only(self, rows: np.ndarray) -> Self:
        fields = ("boxes", "labels", "scores", "mask_scores", "track_ids")
        arrays = {f: getattr(self, f)[rows] for f in fields if getattr(self, f) is not None}
        patches = None if self.patches is None else [self.patches[row] for row in rows]
        return replace(self, patches=patches, **arrays)

    def rows(self, category_ids: Sequence[int]) -> Iterator[dict[str, Any]]:
        """Yields each object in COCO's results format."""
        assert self.scores is not None
        columns = self.boxes.tolist(), self.labels.tolist(), self.scores.tolist()
        for n, ((left, top, right, bottom), label, score) in enumerate(zip(*columns, strict=True)):
            row: dict[str, Any] = {
                "category_id": category_ids[label],
                "bbox": [left, top, right - left, bottom - top],
                "score": score,
            }
            if self.patches is not None:
                row["segmentation"] = self.patches[n].to_coco(self.size)
            if self.mask_scores is not None:
                row["mask_score"] = float(self.mask_scores[n])
            if self.track_ids is not None:
                row["track_id"] = int(self.track_ids[n]) if self.track_ids[n] > 0 else None
            yield row

    def tally(self) -> dict[str, float]:
        """Returns how many objects of each class score `threshold` or more."""
        return dict(Counter(self.confident().names))

    def at_threshold(self, threshold: float) -> Self:
        return replace(self, threshold=threshold)

    def confidence(self, leniency: float = 1) -> np.ndarray:
        """Rescales the scores so that `threshold` maps to 0.5, to make detectors comparable."""
        assert self.scores is not None
        cubes = self.scores**3
        return cubes / (cubes + (max(self.threshold, LEAST_THRESHOLD) / leniency) ** 3)

    def uncertainty(self) -> float:
        """Returns the total entropy, in bits, of whether each detection is an object."""
        confidence = self.confidence()
        chances = confidence[(confidence >= _FAINT) & (confidence < 1)]
        return float(sum((-each * np.log2(each)).sum() for each in (chances, 1 - chances)))

    def to_supervision(self, threshold: float | None = None) -> Any:
        """Returns the `confident` objects as the supervision package's `Detections`."""
        if not find_spec("supervision"):
            raise UserError(
                "to_supervision needs supervision. Install it with: pip install supervision"
            )
        import supervision

        sure = self.confident(threshold)
        masks = None
        if sure.patches is not None:
            masks = np.array(list(map(sure.mask, range(len(sure)))), bool)
            masks = masks.reshape(len(sure), *self.size[::-1])
        return supervision.Detections(
            xyxy=sure.boxes.astype(np.float32),
            mask=masks,
            confidence=None if sure.scores is None else sure.scores.astype(np.float32),
            class_id=sure.labels.astype(int),
            tracker_id=sure.track_ids,
            data={"class_name": np.array(sure.names, str)},
        )

    def resized(self, size: Size) -> Self:
        x, y = size[0] / self.size[0], size[1] / self.size[1]
        patches = None if self.patches is None else [p.scaled(x, y) for p in self.patches]
        return replace(self, size=size, boxes=self.boxes * [x, y, x, y], patches=patches)

    def draw(self, image: np.ndarray, side: int | None = None) -> Image.Image:
        """Draws the objects on the RGB `image`, scaled so that its longer side is `side`."""
        picture = backdrop(image, side)
        shown = self.shown().resized(picture.size)
        for patch, label in zip(shown.patches or (), shown.labels, strict=False):
            cover = Image.fromarray((patch.bitmap * 255 * _MASK_OPACITY).astype(np.uint8))
            picture.paste(colour_of(label), patch.box, cover)
        room = min(_MOST_CAPTIONS, picture.width * picture.height / _PIXELS_PER_CAPTION)
        is_crowded = len(shown) > room
        boxes = []
        for row in reversed(range(len(shown))):  # so that the highest score is drawn on top
            (left, top, right, bottom) = shown.boxes[row]
            label = int(shown.labels[row])
            score = "" if shown.scores is None else f" {shown.scores[row]:.2f}"
            caption = "" if is_crowded else self.classes[label] + score
            if shown.track_ids is not None and shown.track_ids[row] > 0:
                caption = f"#{shown.track_ids[row]} {caption}"
            boxes.append(Box((left, top, right - left, bottom - top), label, caption))
        picture = draw_boxes(picture, boxes)
        if not is_crowded:
            return picture
        counts = enumerate(np.bincount(shown.labels))
        return with_legend(
            picture, {n: f"{self.classes[n]}: {count}" for n, count in counts if count}
        )


@dataclass(frozen=True, eq=False)
class Segmentation:
    """A class for each pixel."""

    classes: Sequence[str]
    labels: np.ndarray  # [height, width], of indices into `classes`
    certainty: np.ndarray | None = None  # each label's probability; kept for tiles alone
    confidence: np.ndarray | None = None  # the same on a coarse grid; an ONNX file gives none

    def tally(self) -> dict[str, float]:
        """Returns each class's share of the pixels."""
        areas = sum(np.bincount(row, minlength=len(self.classes)) for row in self.labels)
        return _by_name(self.classes, areas / self.labels.size)

    def at_threshold(self, threshold: float) -> Self:
        """Returns itself, since a threshold hides no part of a segmentation."""
        return self

    def shown(self) -> Self:
        return self

    def rows(self, category_ids: Sequence[int]) -> Iterator[dict[str, Any]]:
        """Yields the mask of each class that is present, in COCO's results format for stuff."""
        labels = np.asfortranarray(self.labels)
        for label in np.unique(labels).tolist():
            runs = rle.encode((labels == label).view(np.uint8))
            mask = {"size": runs["size"], "counts": runs["counts"].decode()}
            yield {"category_id": category_ids[label], "segmentation": mask}

    def uncertainty(self) -> float | None:
        """Returns the share of the pixels that the model itself expects to have wrong."""
        return None if self.confidence is None else 1 - float(self.confidence.mean())

    def draw(self, image: np.ndarray, side: int | None = None) -> Image.Image:
        picture = self.paint(image, side)
        return with_legend(picture, self.legend())

    def paint(self, image: np.ndarray, side: int | None = None) -> Image.Image:
        """Draws the labels on the image, as `draw` does, but without the legend."""
        picture = backdrop(image, side)
        labels = resized_labels(self.labels, picture.size)
        return draw_labels(picture, labels, ignored=-1 if len(self.classes) > IGNORED else IGNORED)

    def legend(self, *others: "Segmentation") -> dict[int, str]:
        names = dict(enumerate(self.classes))
        if len(names) <= _WHOLE_LEGEND:
            return names
        shown = {int(label) for each in (self, *others) for label in np.unique(each.labels)}
        return {label: name for label, name in names.items() if label in shown}


@dataclass(frozen=True, eq=False)
class Classification:
    """Each class's probability for a whole image. `name` and `label` give the likeliest class."""

    classes: Sequence[str]
    scores: np.ndarray  # each class's probability

    @property
    def label(self) -> int:
        return int(self.scores.argmax())

    @property
    def name(self) -> str:
        return self.classes[self.label]

    def top(self, count: int = 5) -> list[int]:
        """Returns the `count` likeliest labels, the likeliest first."""
        return np.argsort(-self.scores, kind="stable")[:count].tolist()

    def tally(self) -> dict[str, float]:
        """Returns each class's probability, by name."""
        return _by_name(self.classes, self.scores)

    def at_threshold(self, threshold: float) -> Self:
        """Returns itself, since a threshold hides no part of a classification."""
        return self

    def shown(self) -> Self:
        return self

    def uncertainty(self) -> float:
        """Returns one minus the margin between the two highest probabilities."""
        return 1 - float(np.ptp(np.sort(np.append(self.scores, 0))[-2:]))

    def rows(self, category_ids: Sequence[int]) -> Iterator[dict[str, Any]]:
        """Yields the image's single row of predictions.json."""
        top = [
            {
                "category_id": category_ids[n],
                "name": self.classes[n],
                "score": float(self.scores[n]),
            }
            for n in self.top()
        ]
        yield {**top[0], "top": top}

    def draw(self, image: np.ndarray, side: int | None = None) -> Image.Image:
        likeliest = {n: f"{self.classes[n]} {self.scores[n]:.0%}" for n in self.top(3)}
        return with_legend(backdrop(image, side or _SIDES[0]), likeliest)


Prediction = Detections | Segmentation | Classification


def _no_mask() -> Segmentation:
    raise ValueError("this sample has no mask")


@dataclass(frozen=True)
class Sample:
    """One image with its labels, whatever format they came from.

    Objects and masks are functions, so that a whole data set of samples fits in memory.
    """

    image: Path
    size: Size  # the size it was labelled at, which can overrule an EXIF rotation
    # As COCO has them, with `category_id` as an index into the classes.
    objects: Callable[[], list[Record]] = list
    mask: Callable[[], Segmentation] = _no_mask
    label: int | None = None  # the class of the whole image
    stem: str | None = None  # the name for a copy of the image, if it must differ
    index: int | None = None  # its place in a data set that has no files, such as CIFAR

    @property
    def has_mask(self) -> bool:
        return self.mask is not _no_mask


Known = dict[Path, dict[str, Any]]  # each input's record in an annotation file


@dataclass
class Identities:
    """The category ids and the image ids under which predictions are written."""

    category_ids: Sequence[int]  # by label
    known: Known = field(default_factory=dict)
    annotations: Path | None = None  # where the known images are listed
    unused_ids: Iterator[int] = field(default_factory=lambda: count(1))

    def labelled_size(self, path: Path | None) -> Size | None:
        record = self.known.get(path) if path else None
        return (record["width"], record["height"]) if record else None

    def image(self, path: Path | None, name: str) -> dict[str, Any]:
        """Returns an image's `id` and `file_name`. An unknown image gets a new id on each call."""
        record = self.known.get(path, {}) if path else {}
        if "id" in record:
            return {"id": record["id"], "file_name": record["file_name"]}
        return {"id": next(self.unused_ids), "file_name": name}


def _by_name(classes: Sequence[str], shares: Any) -> dict[str, float]:
    rounded = (round(float(share), 6) for share in shares)
    return {name: share for name, share in zip(classes, rounded, strict=False) if share}


def backdrop(image: np.ndarray, side: int | None = None) -> Image.Image:
    """Returns the image as a picture to draw on, with `side` as its longer side."""
    longer = max(image.shape[:2])
    ratio = (side or min(max(longer, _SIDES[0]), _SIDES[1])) / longer
    width, height = (max(1, round(length * ratio)) for length in image.shape[1::-1])
    step = max(1, int(0.5 / ratio))  # Pillow would first copy a huge image whole
    method = Image.Resampling.BOX if ratio < 1 else Image.Resampling.BICUBIC
    return Image.fromarray(as_picture(image[::step, ::step])).resize((width, height), method)


def resized_labels(labels: np.ndarray, size: Size) -> np.ndarray:
    rows, columns = (
        ((np.arange(new) + 0.5) * old / new).astype(int)
        for old, new in zip(labels.shape, size[::-1], strict=True)
    )
    return labels[np.ix_(rows, columns)]
