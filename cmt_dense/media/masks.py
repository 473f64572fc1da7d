"""Reads and writes masks, as indices or as colours. A colour is the number 0xRRGGBB."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from cmt_dense.errors import UserError
from cmt_dense.media.header import Size, is_tiff
from cmt_dense.media.images import opened, opened_tiff

WHITE = 0xFFFFFF
IGNORED = 255  # the label that mmseg's losses, padding and metrics skip
_MOST_COLOURS = 4096
_SMOOTHED_FROM = 16  # resizing blends lower labels into others that could be classes


class Contents(NamedTuple):
    """A mask's pixel count for each value. A form that the file cannot be read in is None."""

    size: Size
    indices: dict[int, int] | None
    colours: dict[int, int] | None
    palette: dict[int, int]  # the colour of each index in use
    solid: frozenset[int] = frozenset()  # the indices that fill 3×3 pixels somewhere
    named: dict[str | None, int] | None = None  # counts by class name; the key None means ignored


def read_mask(path: Path, as_colours: bool = False) -> np.ndarray:
    """Returns a value per pixel: a grey level of up to 16 bits, a palette index, or a colour."""
    with _opened(path) as file:
        _refuse_jpeg(file, path)
        if as_colours:
            return _packed(np.array(file.convert("RGB")))
        labels = _indices(file, path)
    if labels is None:
        raise UserError(f"{path}: holds colours, where the other masks hold indices")
    return labels


def read_contents(path: Path) -> Contents:
    with _opened(path) as file:
        _refuse_jpeg(file, path)
        labels = _indices(file, path)
        if labels is None:
            counted = file.convert("RGB").getcolors(_MOST_COLOURS)
            if counted is None:
                raise UserError(f"{path}: holds thousands of colours, as a photo does")
            colours = {int(_packed(np.array(colour))): count for count, colour in counted}
            return Contents(file.size, None, colours, {})
        counts = np.bincount(labels.ravel())
        indices = {int(value): int(counts[value]) for value in np.flatnonzero(counts)}
        solid = _solid(labels) if max(indices) >= _SMOOTHED_FROM else frozenset(indices)
        if labels.dtype != np.uint8 or file.mode == "1":
            return Contents(file.size, indices, None, {}, solid)
        listed = file.getpalette("RGB") or [level for level in range(256) for _ in "rgb"]
        table = _packed(np.resize(listed, (256, 3)))
        colours = dict.fromkeys(table[list(indices)].tolist(), 0)
        for index, count in indices.items():
            colours[int(table[index])] += count
        palette = {index: int(table[index]) for index in indices} if file.palette else {}
        return Contents(file.size, indices, colours, palette, solid)


def write_mask(path: Path, numbers: np.ndarray, metainfo: Mapping[str, Any]) -> None:
    """Writes class numbers as a PNG, with the values that the data's own masks use for them."""
    plain = np.arange(len(metainfo["classes"])) + bool(metainfo.get("reduce_zero_label"))
    values = np.asarray(metainfo.get("mask_values", plain))
    if metainfo.get("mask_colours"):
        values = unpacked(values)
    else:
        values = values.astype(np.uint8 if values.max() < 256 else np.uint16)
    Image.fromarray(values[numbers]).save(path)


def unpacked(colours: np.ndarray) -> np.ndarray:
    return (colours[..., None] >> np.array([16, 8, 0])).astype(np.uint8)


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    if is_tiff(path):
        with opened_tiff(path, "mask") as tiff:
            if tiff.header.is_deep and tiff.header.bands == 1:  # of types that Pillow lacks
                labels = tiff.read()[..., 0]
                if not np.array_equal(whole := labels.astype(np.uint16), labels):
                    raise UserError(f"{path}: labels must be integers from 0 to {2**16 - 1}")
                yield Image.fromarray(whole)
                return
    with opened(path, "mask") as file:
        yield file


def _solid(labels: np.ndarray) -> frozenset[int]:
    import cv2  # the small install has none, and checks no masks

    labels = labels.astype(np.uint16)
    block = np.ones((3, 3), np.uint8)
    inner = labels[cv2.erode(labels, block) == cv2.dilate(labels, block)]
    return frozenset(np.flatnonzero(np.bincount(inner)).tolist())


def _packed(rgb: np.ndarray) -> np.ndarray:
    return rgb[..., 0].astype(np.int32) << 16 | rgb[..., 1].astype(np.int32) << 8 | rgb[..., 2]


def _refuse_jpeg(file: Image.Image, path: Path) -> None:
    if file.format == "JPEG":
        values = np.unique(np.array(file))
        more = ", …" if len(values) > 8 else ""
        raise UserError(
            f"{path}: a JPEG, whose compression invents labels; this one holds {len(values)} "
            f"values ({', '.join(map(str, values[:8]))}{more}). "
            "Export the masks again, as PNG"
        )


def _indices(file: Image.Image, path: Path) -> np.ndarray | None:
    labels = np.array(file)
    if labels.ndim == 3:
        if file.mode.startswith("RGB") and (labels[..., :3] != labels[..., :1]).any():
            return None
        labels = labels[..., 0]
    if labels.dtype == bool:
        return labels.astype(np.uint8)
    if labels.dtype.kind == "f" or labels.min() < 0 or labels.max() >= 2**16:
        raise UserError(f"{path}: labels must be integers from 0 to {2**16 - 1}")
    return labels
