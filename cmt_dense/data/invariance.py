"""Finds the augmentations that would change what a data set's labels mean.

A mirror turns a b into a d, whatever the classes are called. So small classifiers learn to tell
two classes apart, each from one cue such as shape or place. If one can on the data as it is,
and none can once it is augmented, the augmentation destroys the difference between those classes.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache
from itertools import combinations
from typing import NamedTuple, Self

import cv2
import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import ndtri

from cmt_dense.data.files import each
from cmt_dense.data.problems import printable
from cmt_dense.errors import UserError
from cmt_dense.media.images import read_image
from cmt_dense.media.pixels import PixelRule, as_picture
from cmt_dense.structures import Sample

# The axes (x, y) that each of mmcv's directions reverses.
FLIPS = {"horizontal": (-1, 1), "vertical": (1, -1), "diagonal": (-1, -1)}
# The cue that each changes. Where two spoil a pair of classes together, the later one is left out.
_AT_STAKE = {"scale": "size", "position": "place", "colour": "colour"}
AUGMENTATIONS = (*FLIPS, *_AT_STAKE)

Cues = dict[str, np.ndarray]  # each as [things, features]
Box = tuple[float, float, float, float]  # x, y, width, height


class _Limits(NamedTuple):
    """When an augmentation counts as destroying the one cue that tells two classes apart."""

    before: float
    after: float
    others: float


_SIDE = 32
_VIEWS = (1.15, 3.0)  # the sides of a thing's two crops, in lengths of its box
_THINGS = 2000  # for all classes together, within these limits for each
_PER_CLASS = (12, 60)
_MOST_IMAGES = 3000
_MOST_MASKS = 200
_MOST_PIXELS = 2e9  # which take some seconds to decode
_MASK_COST = 8
_FEWEST = 4  # things of a class, which is also the number of folds
_NEIGHBOURS = 2  # the likest classes that each is compared with
_RIDGE = 0.1
_FALSE_ALARMS = 0.05
_LOOKS = ("shape", "pattern")
_ONE_SIDED = 0.9  # of the things of a class
_MANY_CLASSES = 0.25
# AUCs. Losing crops or scales costs more than losing a flip, so those need clearer evidence.
_FLIP_LIMITS = _Limits(before=0.85, after=0.4, others=0.8)
_OTHER_LIMITS = _Limits(before=0.98, after=0.9, others=0.75)
_SWAPPED = 0.3  # a flip that takes a pair's looks below this is unsafe, whatever else differs
_OPPOSITES = {
    0: ("left right", "l r", "west east", "cw ccw", "clockwise counterclockwise"),
    1: ("up down", "upper lower", "top bottom", "north south", "cw ccw"),
}


class Things(NamedTuple):
    """Labelled things, in the order of their images' names."""

    labels: np.ndarray
    crops: np.ndarray  # [things, views, side, side, 3]
    places: np.ndarray  # of their centres, from -0.5 to 0.5 of the image
    sizes: np.ndarray  # the logarithms of width and height, relative to the image's longer side

    @classmethod
    def of(cls, samples: Sequence[Sample], classes: int, rule: PixelRule) -> Self:
        quota = int(np.clip(_THINGS // max(1, classes), *_PER_CLASS))
        chosen = sorted(_chosen(samples, quota), key=lambda pair: pair[0].image)
        read = each(lambda pair: _cut(*pair, rule), chosen, "Trying augmentations")
        rows = [row for _, found in read if not isinstance(found, UserError) for row in found]
        return cls(*(np.array([row[n] for row in rows]) for n in range(4)))

    def augmented(self, name: str) -> Self:
        # Each has its own seed, so that those tried on top of each other vary independently.
        random = np.random.default_rng(AUGMENTATIONS.index(name))
        count = len(self.labels)
        if name in FLIPS:
            x, y = FLIPS[name]
            return self._replace(crops=self.crops[:, :, ::y, ::x], places=self.places * (x, y))
        if name == "scale":
            # The sharpness of a crop would give its size away.
            pairs = zip(self.crops, random.uniform(0.1, 1.5, count), strict=True)
            blurred = [[cv2.GaussianBlur(x, (0, 0), blur) for x in views] for views, blur in pairs]
            sizes = self.sizes + random.normal(0, 0.4, (count, 1))
            return self._replace(crops=np.array(blurred), sizes=sizes)
        if name == "position":
            # Surroundings that reach the image's edge would give the place away.
            reach = abs(self.places) + _VIEWS[-1] / 2 * np.exp(self.sizes)
            outer = np.flatnonzero(reach.max(axis=1) > 0.5)
            crops = self.crops.copy()
            crops[outer, -1] = crops[random.permutation(outer), -1]
            return self._replace(crops=crops, places=random.uniform(-0.5, 0.5, (count, 2)))
        gains = random.uniform(0.75, 1.25, (count, 1, 1, 1, 1))
        gains = gains * random.uniform(0.95, 1.05, (count, 1, 1, 1, 3))
        shifts = random.uniform(-20, 20, (count, 1, 1, 1, 1))
        return self._replace(crops=(self.crops * gains + shifts).clip(0, 255).astype(np.uint8))

    def cues(self) -> Cues:
        cues = {"place": self.places, "size": self.sizes.mean(axis=1, keepdims=True)}
        cues["aspect"] = np.diff(self.sizes)
        middle = self.crops[:, 0, _SIDE // 4 : -_SIDE // 4, _SIDE // 4 : -_SIDE // 4]
        cues["colour"] = np.c_[middle.mean(axis=(1, 2)), middle.std(axis=(1, 2))]
        for view, name in enumerate(("shape", "surroundings")):
            cues[name] = _gradient_histograms(self.crops[:, view])
        grey = _pooled(self.crops[:, 0].mean(axis=3, dtype=np.float32), 2).reshape(len(middle), -1)
        cues["pattern"] = _unit(grey - grey.mean(axis=1, keepdims=True))
        return cues


def unsafe_augmentations(
    samples: Sequence[Sample], classes: Sequence[str], rule: PixelRule, asked: Collection[str]
) -> dict[str, str]:
    """Returns the `asked` augmentations that the data cannot take, each with the reason."""
    things = Things.of(samples, len(classes), rule)
    counts = Counter(things.labels.tolist())
    rows = {n: np.flatnonzero(things.labels == n) for n in sorted(counts) if counts[n] >= _FEWEST}
    plain = things.cues() if rows else {}
    found = {}
    for name in (name for name in AUGMENTATIONS if name in asked):
        is_flip = name in FLIPS
        if is_flip and (pair := _named_as_opposites(classes, FLIPS[name])):
            found[name] = "they would turn {} into {}".format(*pair)
        elif is_flip and not rows:
            found[name] = "there are too few labels to show that they are safe"
        elif rows:
            augmented = things.augmented(name)
            changed = augmented.cues()
            if confused := _confused(plain, changed, rows, name):
                first, second = (classes[label] for label in confused)
                found[name] = f"they would make {first} look like {second}"
            elif is_flip and (sided := _one_sided(plain, changed, rows)):
                found[name] = f"{classes[sided[0]]} faces the same way in nearly every image"
            elif not is_flip:
                things = augmented  # the next one cannot count on a cue that this one has changed
    return {name: printable(reason) for name, reason in found.items()}


def _chosen(
    samples: Sequence[Sample], quota: int
) -> Iterator[tuple[Sample, list[tuple[int, Box]]]]:
    """Yields samples with some of their things, until each class has its quota."""
    random = np.random.default_rng(0)
    counts = Counter[int]()
    per_image = max(3, 2 * quota // max(1, len(samples)))
    taken = pixels = 0
    for sample in (samples[n] for n in random.permutation(len(samples))):
        things = []
        for label, boxes in _things_in(sample).items():
            order = random.permutation(len(boxes))[: min(per_image, quota - counts[label])]
            things += [(label, boxes[n]) for n in order]
            counts[label] += len(order)
        if things or sample.has_mask:  # a mask has been read, whether or not it is used
            taken += 1
            pixels += math.prod(sample.size) * (_MASK_COST if sample.has_mask else 1)
        if things:
            yield sample, things
        if taken >= (_MOST_MASKS if sample.has_mask else _MOST_IMAGES) or pixels > _MOST_PIXELS:
            return


def _things_in(sample: Sample) -> dict[int, list[Box]]:
    """Returns the boxes of each class. An image's own label gets an empty box."""
    found = defaultdict(list)
    if sample.label is not None:
        return {sample.label: [(0, 0, 0, 0)]}
    if not sample.has_mask:
        for thing in (thing for thing in sample.objects() if not thing["iscrowd"]):
            found[thing["category_id"]].append(thing["bbox"])
        return found
    mask = sample.mask()
    for label in (n for n in np.unique(mask.labels).tolist() if n < len(mask.classes)):
        regions = cv2.connectedComponentsWithStats((mask.labels == label).view(np.uint8))[2][1:]
        found[label] = regions[regions[:, 4] >= regions[:, 4].max() / 4, :4].tolist()
    return found


def _cut(sample: Sample, things: Sequence[tuple[int, Box]], rule: PixelRule) -> list[tuple]:
    image = as_picture(read_image(sample.image, sample.size, rule))
    whole = np.array(image.shape[1::-1])
    if any(sample.size) and tuple(whole) != sample.size:  # which the checks report
        return []
    rows = []
    for label, box in things:
        corner, sides = np.reshape(box if any(box) else _subject(image), (2, 2))
        centre = corner + sides / 2
        crops = [_crop(image, centre, np.maximum(sides, 2) * view) for view in _VIEWS]
        if not any(box):
            crops[-1] = _crop(image, whole / 2, whole)
        rows.append((label, crops, centre / whole - 0.5, np.log(sides / whole.max())))
    return rows


def _subject(image: np.ndarray) -> Box:
    """Returns the box around an image's strongest edges, so that where they lie does not matter."""
    small = cv2.resize(image, (4 * _SIDE,) * 2, interpolation=cv2.INTER_AREA).astype(np.float32)
    energy = np.square(np.gradient(cv2.blur(small, (3, 3)), axis=(0, 1))).sum(axis=(0, 3))
    energy = energy * (energy > energy.max() / 10) + 1e-9
    ends = [np.cumsum(energy.sum(axis=n)) / energy.sum() for n in (0, 1)]
    first, last = np.transpose([np.searchsorted(shares, (0.02, 0.98)) for shares in ends])
    scale = np.divide(image.shape[1::-1], 4 * _SIDE)
    return *(first * scale), *((last - first + 1) * scale)


def _crop(image: np.ndarray, centre: np.ndarray, sides: np.ndarray) -> np.ndarray:
    fine = 2 * _SIDE  # then halved, which takes the edge off the aliasing
    steps = sides / fine
    left, top = start = np.maximum(centre - sides / 2 - 1, 0).astype(int)
    right, bottom = np.ceil(centre + sides / 2 + 1).astype(int)
    image = image[top:bottom, left:right]  # OpenCV cannot warp a huge one
    matrix = np.c_[np.diag(steps), centre - start - sides / 2 + steps / 2 - 0.5]
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    crop = cv2.warpAffine(image, matrix, (fine, fine), None, flags, cv2.BORDER_REFLECT)
    return cv2.resize(crop, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA)


def _gradient_histograms(crops: np.ndarray, bins: int = 8, cell: int = 8) -> np.ndarray:
    """Returns histograms of oriented gradients, which ignore the sign of the contrast."""
    down, across = np.gradient(crops.astype(np.float32), axis=(1, 2))
    # Squaring doubles the angle, so that opposite gradients and the bands add up.
    doubled = np.square(across + 1j * down).sum(axis=3)
    strength = np.sqrt(abs(doubled))
    angle = np.angle(doubled)
    centres = np.linspace(0, 2 * np.pi, bins, endpoint=False, dtype=np.float32)
    maps = [_pooled(strength * np.cos(angle - x).clip(0) ** 4, cell) for x in centres]
    return _unit(np.sqrt(np.stack(maps, axis=1).reshape(len(crops), -1)))


def _pooled(maps: np.ndarray, cell: int) -> np.ndarray:
    return maps.reshape(len(maps), _SIDE // cell, cell, _SIDE // cell, cell).mean(axis=(2, 4))


def _unit(rows: np.ndarray) -> np.ndarray:
    return rows / (np.linalg.norm(rows, axis=1, keepdims=True) + 1e-6)


def _confused(
    plain: Cues, changed: Cues, rows: Mapping[int, np.ndarray], augmentation: str
) -> tuple[int, int] | None:
    """Returns two classes that can be told apart in `plain`, and not in `changed`."""
    is_flip = augmentation in FLIPS
    limits = _FLIP_LIMITS if is_flip else _OTHER_LIMITS
    pairs = _likest_pairs(plain, changed, rows)
    found = []
    for pair in pairs:
        first, second = (rows[label] for label in pair)
        separation = cache(lambda cue: _separation(plain[cue], changed[cue], first, second))  # noqa: B023
        # With few things and many pairs, some cue tells two classes apart by luck.
        spread = np.sqrt((len(first) + len(second) + 1) / (12 * len(first) * len(second)))
        luck = 0.5 - spread * ndtri(_FALSE_ALARMS / len(pairs) / len(plain))
        for cue in (*_LOOKS, "surroundings", "place") if is_flip else [_AT_STAKE[augmentation]]:
            before, after = separation(cue)
            if before < np.clip(luck, limits.before, 1) or after > limits.after:
                continue
            others = (separation(other)[1] for other in plain if other != cue)
            if (is_flip and cue in _LOOKS and after <= _SWAPPED) or max(others) <= limits.others:
                found.append((after, pair))
    return min(found)[1] if found else None


def _likest_pairs(plain: Cues, changed: Cues, rows: Mapping[int, np.ndarray]) -> list:
    """Pairs each class with those that it looks most like after the change."""
    labels = list(rows)
    if len(labels) <= 2 * _NEIGHBOURS + 2:
        return list(combinations(labels, 2))

    def means(cues: Cues) -> np.ndarray:
        looks = np.c_[cues["shape"], cues["surroundings"], cues["pattern"] / 2]
        return np.array([looks[own].mean(axis=0) for own in rows.values()])

    distances = cdist(means(changed), means(plain), "sqeuclidean")
    np.fill_diagonal(distances, np.inf)
    nearest = distances.argsort(axis=1)[:, :_NEIGHBOURS]
    return sorted(
        {(labels[min(a, b)], labels[max(a, b)]) for a, bs in enumerate(nearest) for b in bs}
    )


def _separation(
    plain: np.ndarray, changed: np.ndarray, first: np.ndarray, second: np.ndarray
) -> list[float]:
    """Learns a cue from `plain`, and returns its AUC on other things, plain and changed."""
    rows = np.concatenate([first, second])
    signs = np.repeat([1, -1], [len(first), len(second)])
    folds = np.concatenate([_folds(len(first)), _folds(len(second))])
    aucs = []
    for scores in _held_out(plain[rows], signs, folds, changed[rows]):
        gaps = np.subtract.outer(scores[signs > 0], scores[signs < 0]).round(6)
        aucs.append(float(np.sign(gaps).mean() + 1) / 2)
    return aucs


def _one_sided(plain: Cues, flipped: Cues, rows: Mapping[int, np.ndarray]) -> list[int]:
    """Returns the classes that can be told from their flipped copies, if many of them can.

    Such copies may be what the data leaves unlabelled, as a d is in a set that marks each b.
    """
    sided = []
    for label, own in rows.items():
        signs = np.repeat([1, -1], len(own))
        folds = np.tile(_folds(len(own)), 2)
        features = np.concatenate(
            [np.hstack([x[c][own] for c in _LOOKS]) for x in (plain, flipped)]
        )
        right = (_held_out(features, signs, folds)[0][: len(own)] > 0.1).mean()
        if right >= _ONE_SIDED and len(own) >= 2 * _FEWEST:
            sided.append(label)
    return sided if len(sided) >= _MANY_CLASSES * len(rows) else []


def _folds(count: int) -> np.ndarray:
    """Keeps neighbours in one fold, since images with like names often show the same thing."""
    return np.arange(count) * _FEWEST // count


def _held_out(
    features: np.ndarray, targets: np.ndarray, folds: np.ndarray, *others: np.ndarray
) -> np.ndarray:
    """Predicts each row of `features`, and of `others`, by kernel ridge on the other folds."""
    distances = np.array([cdist(each, features, "sqeuclidean") for each in (features, *others)])
    kernels = np.exp(-distances / (distances[0].mean() + 1e-6)) + 1
    scores = np.zeros(kernels.shape[:2])
    for is_held in (folds == fold for fold in range(_FEWEST)):
        known = kernels[0][~is_held][:, ~is_held]
        weights = np.linalg.solve(known + _RIDGE * np.eye(len(known)), targets[~is_held])
        scores[:, is_held] = kernels[:, is_held][..., ~is_held] @ weights
    return scores


def _named_as_opposites(classes: Sequence[str], flip: tuple[int, int]) -> tuple[str, str] | None:
    """Returns two classes whose names differ only as left does from right, along a flipped axis."""
    spaced = (re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower() for name in classes)
    names = dict(zip((tuple(re.findall(r"[^\W_]+", x)) for x in spaced), classes, strict=True))
    pairs = (pair.split() for axis in (0, 1) if flip[axis] < 0 for pair in _OPPOSITES[axis])
    for one, other in pairs:
        for words, name in names.items():
            twin = tuple(other if word == one else word for word in words)
            if twin != words and twin in names:
                return name, names[twin]
    return None
