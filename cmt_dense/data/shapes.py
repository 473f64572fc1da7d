"""Generates the demo's data: shapes of random size, angle and colour on cluttered backgrounds."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

# The distance of each corner from the centre, in order around the shape.
_OUTLINES = {"circle": [1.0] * 32, "star": [1.0, 0.45] * 5, "triangle": [1.0] * 3}
_RADII = (0.12, 0.22)  # as shares of the image's side
MASK_CLASSES = ("background", *_OUTLINES)


def write_shapes(folder: Path, train: int, val: int, side: int, seed: int = 0) -> None:
    """Writes a COCO-format folder, with boxes and polygons. The splits share no image."""
    random = np.random.default_rng(seed)
    (folder / "annotations").mkdir(parents=True, exist_ok=True)
    categories = [{"id": number, "name": name} for number, name in enumerate(_OUTLINES, 1)]
    for split, count in (("train", train), ("val", val)):
        (folder / split).mkdir(exist_ok=True)
        images = []
        annotations: list[dict[str, Any]] = []
        for image_id in range(1, count + 1):
            picture, objects = _draw_scene(random, side)
            name = f"{image_id:04}.png"
            picture.save(folder / split / name)
            images.append({"id": image_id, "file_name": name, "width": side, "height": side})
            for shape in objects:
                annotations.append({"id": len(annotations) + 1, "image_id": image_id, **shape})
        document = {"images": images, "annotations": annotations, "categories": categories}
        (folder / "annotations" / f"{split}.json").write_text(json.dumps(document))


def write_shape_masks(folder: Path, train: int, val: int, side: int, seed: int = 0) -> None:
    """Writes the images of `write_shapes`, each with a mask whose values index `MASK_CLASSES`."""
    random = np.random.default_rng(seed)
    for split, count in (("train", train), ("val", val)):
        for number in range(1, count + 1):
            picture, objects = _draw_scene(random, side)
            mask = Image.new("L", picture.size)
            for shape in objects:
                _fill(mask, shape["segmentation"][0], shape["category_id"])
            for kind, image in (("images", picture), ("masks", mask)):
                (folder / kind / split).mkdir(parents=True, exist_ok=True)
                image.save(folder / kind / split / f"{number:04}.png")


def _fill(image: Image.Image, polygon: list[float], ink: int | tuple[int, ...]) -> None:
    # Whole coordinates are pixel centres in Pillow, but pixel corners in COCO.
    ImageDraw.Draw(image).polygon([value - 0.5 for value in polygon], ink)


def _draw_scene(random: np.random.Generator, side: int) -> tuple[Image.Image, list[dict[str, Any]]]:
    blotches = random.integers(0, 110, (6, 6, 3), dtype=np.uint8)
    picture = Image.fromarray(blotches).resize((side, side), Image.Resampling.BICUBIC)
    objects = []
    placed: list[tuple[np.ndarray, float]] = []
    for _ in range(random.integers(4, 12)):
        radius = side * random.uniform(*_RADII)
        centre = random.uniform(radius, side - radius, 2)
        if any(np.linalg.norm(centre - other) < radius + reach for other, reach in placed):
            continue
        placed.append((centre, radius))
        label = int(random.integers(len(_OUTLINES)))
        reaches = radius * np.array(list(_OUTLINES.values())[label])
        turn = 2 * np.pi / len(reaches)
        angles = random.uniform(0, 2 * np.pi) + turn * np.arange(len(reaches))
        points = (centre + (reaches * [np.cos(angles), np.sin(angles)]).T).round(2)
        _fill(picture, points.ravel().tolist(), tuple(random.integers(120, 256, 3).tolist()))
        objects.append(
            {
                "category_id": label + 1,
                "bbox": [*points.min(axis=0).tolist(), *np.ptp(points, axis=0).round(2).tolist()],
                "segmentation": [points.ravel().tolist()],
                "area": round(float(reaches @ np.roll(reaches, 1) * np.sin(turn) / 2), 2),
                "iscrowd": 0,
            }
        )
    return picture, objects
