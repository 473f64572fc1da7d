"""Draws one suspect, with a little of its surroundings."""

import numpy as np
from PIL import Image, ImageDraw

from cmt_dense.data.predictions import backdrop
from cmt_dense.tasks.judging import Suspect

_SIDE, _LEAST_VIEW, _CONTEXT = 224, 48, 1.8
_LABEL, _MODEL = "#22FFF0", "#FF8A00"  # as the page's key has them
_REGION_OPACITY = 90


def cropped(image: np.ndarray, suspect: Suspect) -> Image.Image:
    sides = {_MODEL: suspect.predicted, _LABEL: suspect.labelled}
    boxes = {colour: np.reshape(x.box, (2, 2)) for colour, x in sides.items() if x and x.box}
    if not boxes:
        return backdrop(image, _SIDE)
    corners, whole = np.concatenate(list(boxes.values())), np.array(image.shape[1::-1])
    side = max(_LEAST_VIEW, _CONTEXT * np.ptp(corners, axis=0).max())
    size, centre = np.minimum(whole, side).astype(int), (corners.min(0) + corners.max(0)) / 2
    start = np.clip(centre - size / 2, 0, whole - size).astype(int)
    (left, top), (right, bottom) = start, start + size
    picture = backdrop(image[top:bottom, left:right], _SIDE)
    if suspect.region is not None:
        area = suspect.region.within((left, top, right, bottom)).astype(np.uint8) * _REGION_OPACITY
        picture.paste(_MODEL, mask=Image.fromarray(area).resize(picture.size))
    for colour, box in boxes.items():
        drawn = ((box - start) * picture.size / size).ravel().tolist()
        ImageDraw.Draw(picture).rectangle(drawn, outline=colour, width=4 if colour == _MODEL else 2)
    return picture
