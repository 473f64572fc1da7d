"""Brings arrays, tensors and Pillow images into the form that a file is read into."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from torch import Tensor

from cmt_dense.data.media.header import MAX_PIXELS
from cmt_dense.data.media.images import read_header
from cmt_dense.data.media.pixels import PixelRule
from cmt_dense.errors import UserError


def as_array(pixels: Any, name: str, rule: PixelRule) -> np.ndarray:
    """[height, width, bands]."""
    if isinstance(pixels, Tensor):
        pixels = _from_tensor(pixels, name, rule)
    if isinstance(pixels, Image.Image):
        pixels = _from_pillow(pixels, name, rule)
    if not isinstance(pixels, np.ndarray):
        raise UserError(
            f"{name}: is of type {type(pixels).__name__}, not a path, array, tensor or image"
        )
    shape, pixels = pixels.shape, pixels[..., None] if pixels.ndim == 2 else pixels
    if pixels.ndim != 3 or not _fits(pixels.shape[2], rule) or not pixels.size:
        wanted = (
            f"[height, width, {rule.file_bands}]"
            if rule.bands
            else "[height, width] or [height, width, RGB]"
        )
        raise UserError(f"{name}: has the shape {shape}, not {wanted}")
    if pixels.dtype.kind not in "uif":
        raise UserError(f"{name}: holds {pixels.dtype}, not uint8 or uint16")
    if shape[0] * shape[1] > MAX_PIXELS:
        raise UserError(f"{name}: is over the limit of {MAX_PIXELS:,} pixels")
    return pixels


def _fits(bands: int, rule: PixelRule) -> bool:
    return not rule.fault(bands) if rule.bands else bands in (1, 3, 4)


def _from_pillow(image: Image.Image, name: str, rule: PixelRule) -> np.ndarray:
    is_deep, file = image.mode.startswith(("I", "F")), Path(getattr(image, "filename", "") or "")
    was_deep = any(
        ";16" in str(tile[3])
        for tile in getattr(image, "tile", ())
        if image.format in ("PNG", "TIFF")
    )
    if not is_deep and (was_deep or (file.is_file() and read_header(file).is_deep)):
        raise UserError(
            f"{name}: Pillow keeps only the high byte of 16-bit colour. Pass the file's path"
        )
    upright = ImageOps.exif_transpose(image)
    has_bands = rule.count == len(image.getbands()) and image.mode in ("L", "LA", "RGBA")
    return np.asarray(upright if is_deep or has_bands else upright.convert("RGB"))


def _from_tensor(pixels: Tensor, name: str, rule: PixelRule) -> np.ndarray:
    """Channels come first. Floats run from 0 to 1, unless the model has its own range."""
    if not (pixels.ndim == 2 or (pixels.ndim == 3 and _fits(len(pixels), rule))):
        first = rule.file_bands if rule.bands else "RGB"
        raise UserError(
            f"{name}: a tensor must be [{first}, height, width], not {list(pixels.shape)}"
        )
    pixels = pixels.detach().cpu()
    pixels = pixels.float() if pixels.is_floating_point() else pixels
    if pixels.is_floating_point() and not rule.ranges:
        pixels = (pixels * 255).round()
        if not ((pixels >= 0) & (pixels <= 255)).all():
            raise UserError(
                f"{name}: a float tensor must hold values from 0 to 1. Do not normalise it, since "
                "the model does that"
            )
        pixels = pixels.byte()
    return (pixels.permute(1, 2, 0) if pixels.ndim == 3 else pixels).numpy()
