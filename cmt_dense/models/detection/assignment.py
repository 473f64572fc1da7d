"""Label assignment: chooses the grid points ("places") that learn each object of a batch."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

_CENTRE_RADIUS = 3  # in strides; the distance cost grows tenfold with each further stride
_IOU_WEIGHT = 3
_TINY = 1e-7
_MOST_PAIRS = 2**24  # (object, place) pairs that are scored at once, to bound the memory


class Objects(NamedTuple):
    """The objects of all the images of a batch, concatenated."""

    boxes: Tensor
    labels: Tensor
    images: Tensor  # the index of each object's image

    @classmethod
    def joined(cls, boxes: Sequence[Tensor], labels: Sequence[Tensor]) -> Self:
        images = [torch.full_like(each, n) for n, each in enumerate(labels)]
        return cls(torch.cat([*boxes]), torch.cat([*labels]), torch.cat(images))


class Assignment(NamedTuple):
    """The places assigned to each object, as two tensors of shape [objects, most].

    The shapes do not depend on any tensor's values, so the CPU never waits for a GPU.
    """

    places: Tensor  # each object's best places, as indices into the flattened batch
    is_taken: Tensor  # whether the object won that place


@torch.no_grad()
def assign(priors: Tensor, boxes: Tensor, scores: Tensor, truth: Objects, most: int) -> Assignment:
    """Assigns each object the nearby places that already predict it best, by RTMDet's rule.

    It takes more of them as they get better, up to `most`. Unlike in mmdet's assigner, an object
    that falls between the grid's points gets a place too, and more classes cost no more time.
    `priors` are (x, y, stride, stride), and `scores` are [images, places, classes], from 0 to 1.
    """
    groups = zip(*(each.split(max(1, _MOST_PAIRS // len(priors))) for each in truth), strict=True)
    made = [_bids(priors, boxes, scores, Objects(*group), most) for group in groups]
    bids, places = (torch.cat(column) for column in zip(*made, strict=True))
    places = places + truth.images[:, None] * len(priors)

    def is_least(values: Tensor) -> Tensor:
        least = values.new_empty(len(boxes) * len(priors))
        least.scatter_reduce_(0, places.flatten(), values.flatten(), "amin", include_self=False)
        return values == least[places]

    wins = is_least(bids) & bids.isfinite()
    rows = torch.arange(len(bids), device=bids.device)[:, None]
    return Assignment(places, wins & is_least(rows.where(wins, len(rows))))  # a tie: first wins


def _bids(
    priors: Tensor, boxes: Tensor, scores: Tensor, truth: Objects, most: int
) -> tuple[Tensor, Tensor]:
    """Returns the costs and indices of each object's cheapest places.

    Places beyond the number that the object may take get an infinite cost.
    """
    overlaps, _ = overlaps_of(truth.boxes[:, None], boxes[truth.images])
    centres = (truth.boxes[:, :2] + truth.boxes[:, 2:]) / 2
    distances = torch.hypot(*(centres[:, n, None] - priors[:, n] for n in (0, 1))) / priors[:, 2]
    own = scores[truth.images, :, truth.labels].clamp(_TINY, 1 - _TINY)
    costs = (
        -(overlaps * own.log() + (1 - overlaps) * (-own).log1p()) * (overlaps - own).square()
        - _IOU_WEIGHT * (overlaps + _TINY).log()
        + 10 ** (distances - _CENTRE_RADIUS).clamp(max=8)
    )
    most = min(most, len(priors))
    counts = overlaps.topk(most).values.sum(dim=1, keepdim=True).floor().clamp(min=1)
    cheapest, places = costs.topk(most, largest=False)
    is_beyond = torch.arange(most, device=costs.device) >= counts
    return cheapest.masked_fill(is_beyond, torch.inf), places


def overlaps_of(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the IoU and the union area of two sets of boxes, which are broadcast together.

    mmdet's own function makes the CPU wait for a GPU.
    """
    starts = first[..., :2].maximum(second[..., :2])
    ends = first[..., 2:].minimum(second[..., 2:])
    shared = _area((ends - starts).clamp(min=0))
    areas = [_area(each[..., 2:] - each[..., :2]) for each in (first, second)]
    union = (areas[0] + areas[1] - shared).clamp(min=_TINY)
    return shared / union, union


def unfilled_share(first: Tensor, second: Tensor, union: Tensor) -> Tensor:
    """Returns the fraction of the enclosing box that neither box covers. GIoU is IoU minus this."""
    starts = first[..., :2].minimum(second[..., :2])
    ends = first[..., 2:].maximum(second[..., 2:])
    return 1 - union / _area(ends - starts).clamp(min=_TINY)


def _area(sides: Tensor) -> Tensor:
    return sides[..., 0] * sides[..., 1]


def covered(priors: Tensor, objects: Objects, images: int) -> Tensor:
    """Returns a mask [images, places] of the places that lie inside an object of their image."""
    x, y = priors[:, 0], priors[:, 1]
    left, top, right, bottom = objects.boxes.T[..., None]
    is_inside = (x >= left) & (x <= right) & (y >= top) & (y <= bottom)
    return x.new_zeros(images, len(x)).index_add(0, objects.images, is_inside.to(x.dtype)) > 0
