"""Merges the predictions for overlapping tiles."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cmt_dense.media.header import Size
from cmt_dense.structures import Detections, Patch, Segmentation, Tile

_SAME = 0.5  # the least IoU, inside the tiles' overlap, of two detections of one object
_SLACK = 0.05  # of an object's size, by which it may pass a tile's edge and still count as inside

_COARSE_SIDE = 128


def merge_objects(views: Sequence[tuple[Tile, Detections]], size: Size) -> Detections:
    """Merges each tile's detections, given in the tile's own pixels, into the whole image's.

    Two tiles see the same pixels where they overlap. So two detections are one object if they agree
    there, however much of it lies outside: it may be larger than a tile.
    """
    found = _gathered(views, size)
    tile_of = np.repeat(np.arange(len(views)), [len(each) for _, each in views])
    frames, cores = (np.array([tile[n] for tile, _ in views])[tile_of] for n in (0, 1))
    assert found.scores is not None

    groups = {row: [row] for row in range(len(found))}
    for _, a, b in sorted(_links(found, [tile for tile, _ in views], tile_of), reverse=True):
        # Two detections from the same tile are never merged.
        if {*tile_of[groups[a]]}.isdisjoint(tile_of[groups[b]]):
            joined = groups[a] + groups[b]
            groups.update(dict.fromkeys(joined, joined))

    rows = []
    boxes = []
    patches = []
    for group in (np.array(group) for row, group in groups.items() if row == group[0]):
        pieces = found.boxes[group]
        union = np.concatenate([pieces[:, :2].min(axis=0), pieces[:, 2:].max(axis=0)])
        is_central = _holds(cores[group], _centres(pieces)) | _holds(cores[group], _centres(union))
        if not is_central.any():  # a tile with a better view saw nothing there
            continue
        inner = union + _SLACK * np.tile(union[2:] - union[:2], 2) * [1, 1, -1, -1]
        sees_all = _holds(frames[group], inner)
        row = group[np.lexsort((found.scores[group], is_central, sees_all))[-1]]
        rows.append(row)
        boxes.append(found.boxes[row] if sees_all.any() else union)
        if found.patches is not None:
            parts = [found.patches[each] for each in ([row] if sees_all.any() else group)]
            patches.append(Patch.joined(parts) if len(parts) > 1 else parts[0])
    merged = replace(found.only(np.array(rows, int)), boxes=np.reshape(boxes, (-1, 4)))
    return replace(merged, patches=None if found.patches is None else patches).confident(0)


def _gathered(views: Sequence[tuple[Tile, Detections]], size: Size) -> Detections:
    first = views[0][1]
    arrays: dict[str, Any] = {
        name: np.concatenate([getattr(each, name) for _, each in views])
        for name in ("labels", "scores", "mask_scores")
        if all(getattr(each, name) is not None for _, each in views)
    }
    boxes = np.concatenate([each.boxes + tile.box[:2] * 2 for tile, each in views])
    patches = [p.moved(*tile.box[:2]) for tile, each in views for p in each.patches or ()]
    has_masks = any(each.patches is not None for _, each in views)
    return Detections(size, first.classes, boxes, patches=patches if has_masks else None, **arrays)


def _links(
    found: Detections, tiles: Sequence[Tile], tile_of: np.ndarray
) -> Iterator[tuple[float, int, int]]:
    """Yields (strength, row, row) for each pair of detections that may be one object."""
    assert found.scores is not None
    frames = np.array([tile.box for tile in tiles])
    rows = np.split(np.arange(len(found)), np.searchsorted(tile_of, range(1, len(tiles))))
    for first, frame in enumerate(frames):
        overlaps = _intersection(frame, frames)
        for second in np.flatnonzero(_area(overlaps) > 0):
            if second <= first:
                continue
            shared = overlaps[second]
            ours, theirs = (_intersection(found.boxes[rows[n]], shared) for n in (first, second))
            common = _area(_intersection(ours[:, None], theirs))
            agreement = common / np.maximum(_area(ours)[:, None] + _area(theirs) - common, 1e-9)
            agreement *= found.labels[rows[first], None] == found.labels[rows[second]]
            for i, j in zip(*np.nonzero(agreement), strict=True):
                a = int(rows[first][i])
                b = int(rows[second][j])
                iou = agreement[i, j]
                # The boxes of a slanted object's pieces differ, where their masks agree.
                if iou < _SAME and found.patches is not None:
                    iou = _mask_iou(found.patches[a], found.patches[b], shared)
                if iou >= _SAME:
                    yield found.scores[a] * found.scores[b] * iou, a, b


def _mask_iou(first: Patch, second: Patch, region: np.ndarray) -> float:
    both = np.array([first.box, second.box])
    box = _intersection(np.concatenate([both[:, :2].min(axis=0), both[:, 2:].max(axis=0)]), region)
    if _area(box) == 0:
        return 0
    a = first.within(box.tolist())
    b = second.within(box.tolist())
    return (a & b).sum() / max(1, (a | b).sum())


def _intersection(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    corners = np.maximum(a[..., :2], b[..., :2]), np.minimum(a[..., 2:], b[..., 2:])
    return np.concatenate(corners, axis=-1)


def _area(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2:] - boxes[..., :2]).clip(0).prod(axis=-1)


def _centres(boxes: np.ndarray) -> np.ndarray:
    """Returns the centres of boxes, as boxes of zero size."""
    return np.tile((boxes[..., :2] + boxes[..., 2:]) / 2, 2)


def _holds(outer: np.ndarray, inner: np.ndarray) -> Any:
    return ((outer[..., :2] <= inner[..., :2]) & (inner[..., 2:] < outer[..., 2:])).all(axis=-1)


def join_labels(views: Iterable[tuple[Tile, Segmentation]], size: Size) -> Segmentation:
    """Merges tiles' label maps. A pixel goes to the tile that is most confident and most central.

    Averaging logits would need a float for each class and pixel.
    """
    labels = None
    claims = np.zeros(size[::-1], np.uint8)
    step = grid_step(size)
    is_rated = False
    coarse = np.zeros_like(claims[::step, ::step], np.float32)
    for tile, found in views:
        certainty = 1 if found.certainty is None else found.certainty  # an ONNX file gives none
        labels = np.zeros_like(claims, found.labels.dtype) if labels is None else labels
        claim = (1 + 254 * certainty * _inwardness(tile, size)).astype(np.uint8)
        np.copyto(tile.crop(labels), found.labels, where=(wins := claim > tile.crop(claims)))
        if found.certainty is not None:
            left, top, right, bottom = (-(-edge // step) for edge in tile.box)
            points = np.s_[-tile.box[1] % step :: step, -tile.box[0] % step :: step]
            is_rated = True
            np.copyto(coarse[top:bottom, left:right], found.certainty[points], where=wins[points])
        np.maximum(tile.crop(claims), claim, out=tile.crop(claims))
    assert labels is not None
    return Segmentation(found.classes, labels, confidence=coarse if is_rated else None)


def grid_step(sides: Sequence[int]) -> int:
    return -(-max(sides) // _COARSE_SIDE)


def _inwardness(tile: Tile, size: Size) -> np.ndarray:
    """Returns a weight per pixel of a tile, from 0 at a cut edge to 1 where the overlap ends."""
    ramps = []
    for axis in (1, 0):
        start, end = tile.box[axis::2]
        steps = np.arange(1, end - start + 1) / max(1, tile.overlap[axis])
        ramp = np.ones(end - start)
        if start > 0:
            ramp = np.minimum(ramp, steps)
        if end < size[axis]:
            ramp = np.minimum(ramp, steps[::-1])
        ramps.append(ramp.astype(np.float32))
    return np.outer(*ramps)
