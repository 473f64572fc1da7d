"""The CSV files of `predict --format`, and the order in which to label the images."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pycocotools import mask as rle

from cmt_dense.viz.spreadsheets import write_csv

OBJECTS_FILE, RANKING_FILE = "objects.csv", "to_label.csv"
_ORIGIN = ("image_id", "file_name", "frame")

Row = Mapping[str, Any]


def ranking(images: Iterable[Row]) -> list[dict[str, Any]]:
    """Those with an `uncertainty`, the greatest first."""
    rated = (image for image in images if image.get("uncertainty") is not None)
    keys = ("file_name", "frame", "uncertainty")
    ranked = sorted(rated, key=lambda image: -image["uncertainty"])
    rounded = ({**image, "uncertainty": round(image["uncertainty"], 4)} for image in ranked)
    return [{key: image[key] for key in keys if key in image} for image in rounded]


def write_ranking(path: Path, ranked: Iterable[Row]) -> None:
    rows = ([n, x["file_name"], x.get("frame"), x["uncertainty"]] for n, x in enumerate(ranked, 1))
    write_csv(path, ["rank", "file_name", "frame", "uncertainty"], rows)


def write_tallies(path: Path, images: Iterable[Row], classes: Sequence[str]) -> None:
    """A row for each image, and a column for each class."""
    origin = [*_ORIGIN, "seconds"]
    rows = (
        [x["id"], *map(x.get, origin[1:]), *(x["tally"].get(name, 0) for name in classes)]
        for x in images
    )
    write_csv(path, [*origin, *(f"{n} (class)" if n in origin else n for n in classes)], rows)


def write_objects(path: Path, results: Path, names: Mapping[int, str], threshold: float) -> None:
    """From predictions.json, which has a line for each object."""

    def rows() -> Iterator[list[Any]]:
        with results.open("rb") as file:
            for row in (json.loads(line.rstrip(b",\n")) for line in file if line.startswith(b"{")):
                if row["score"] >= threshold:
                    (x, y, width, height), mask = row["bbox"], row.get("segmentation")
                    area = float(rle.area(mask)) if mask else width * height
                    sizes = (round(value, 1) for value in (x, y, x + width, y + height, area))
                    name, score = names[row["category_id"]], round(row["score"], 4)
                    yield [*map(row.get, _ORIGIN), name, score, *sizes]

    write_csv(path, [*_ORIGIN, "class", "score", "xmin", "ymin", "xmax", "ymax", "area"], rows())
