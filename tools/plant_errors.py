"""Plants wrong labels in a copy of a COCO val split, and counts how many of them `review` finds."""

import argparse
import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
from pycocotools.mask import iou

import cmt_dense

KINDS = ("missing", "class", "box", "spurious")
_SHIFTS = (0.25, 0.5)  # of a box's side, along one axis, which leaves an IoU of 0.6 to 0.33
_CLEAR = 0.1  # the most IoU that a label on nothing has with a real one

Record = dict[str, Any]


def plant(
    document: Record, share: float, generator: np.random.Generator
) -> dict[str, list[Record]]:
    """Changes `document`, and returns the objects of each kind of error."""
    real = [each for each in document["annotations"] if min(each["bbox"][2:]) > 1]
    sizes = {image["id"]: (image["width"], image["height"]) for image in document["images"]}
    rows = generator.choice(len(real), (len(KINDS), round(share * len(real))), replace=False)
    planted = {kind: [real[n] for n in own] for kind, own in zip(KINDS, rows, strict=True)}
    planted["spurious"] = [dict(each, id=-n) for n, each in enumerate(planted["spurious"], 1)]
    for each in planted["spurious"]:
        others = [x["bbox"] for x in real if x["image_id"] == each["image_id"]]
        sides = each["bbox"][2:]
        corners = generator.random((200, 2)) * np.subtract(sizes[each["image_id"]], sides)
        boxes = [[*corner, *sides] for corner in corners.tolist()]
        crowding = iou(boxes, others, [0] * len(others)).max(axis=1)
        each["bbox"] = boxes[crowding.clip(min=_CLEAR).argmin()]
    for each in planted["class"]:
        classes = {x["category_id"] for x in real} - {each["category_id"]}
        each["category_id"] = int(generator.choice(sorted(classes)))
    for each in planted["box"]:
        axis = generator.integers(2)
        box = each["bbox"]
        shift = generator.uniform(*_SHIFTS) * box[axis + 2] * generator.choice([-1, 1])
        fits = 0 <= box[axis] + shift <= sizes[each["image_id"]][axis] - box[axis + 2]
        box[axis] += shift if fits else -shift
    document["annotations"] = [x for x in real if x not in planted["missing"]] + planted["spurious"]
    return planted


def is_among(error: Record, name: str, suspects: list[Record]) -> bool:
    own = [x for x in suspects if x["file_name"] == name]
    boxes = [[x["xmin"], x["ymin"], x["xmax"] - x["xmin"], x["ymax"] - x["ymin"]] for x in own]
    return bool(boxes) and iou(boxes, [error["bbox"]], [0]).max() >= 0.5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work_dir")
    parser.add_argument("data", type=Path, help="with annotations/val.json and val/")
    parser.add_argument("out", type=Path, help="a new folder")
    parser.add_argument("--share", type=float, default=0.05, help="of the objects, for each kind")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    document = json.loads((given.data / "annotations/val.json").read_bytes())
    planted = plant(document, given.share, np.random.default_rng(given.seed))
    shutil.copytree(given.data / "val", given.out / "data/val")
    (given.out / "data/annotations").mkdir()
    (given.out / "data/annotations/val.json").write_text(json.dumps(document))
    (given.out / "planted.json").write_text(json.dumps(planted))
    found = cmt_dense.review(given.work_dir, data=given.out / "data", out=given.out / "review")
    names = {image["id"]: image["file_name"] for image in document["images"]}
    for kind, errors in planted.items():
        top = [each for each in found.suspects if each["kind"] == kind][: 2 * len(errors)]
        count = sum(is_among(each, names[each["image_id"]], top) for each in errors)
        print(
            f"{kind}: {count} of {len(errors)} are among the first {2 * len(errors)} of that kind"
        )


if __name__ == "__main__":
    main()
