"""Writes scenes as the two labelling tools that have a format of their own keep them."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import quote
from xml.etree.ElementTree import Element, ElementTree, SubElement, indent

import numpy as np

from cmt_dense.data.converting.files import copied, write_text
from cmt_dense.data.converting.outlines import outline
from cmt_dense.data.converting.scene import Lost, Scene, Scenes
from cmt_dense.data.formats.label_studio import MODEL_VERSION
from cmt_dense.data.labels.annotations import Record

_CONTROLS = {"rectanglelabels": "RectangleLabels", "polygonlabels": "PolygonLabels"}
_NO_CROWDS = "{} cannot mark a crowd or a region to ignore, so those are left out"


def labelme(out: Path, classes: Sequence[str], scenes: Scenes, lost: Lost) -> None:
    for _, scene, file in copied(scenes, out.joinpath):
        shapes: list[Record] = []
        for number, each in enumerate(_single(scene, "labelme", lost)):
            (x, y, width, height), mask = each["bbox"], each.get("segmentation")
            parts = [[part] for part in mask] if isinstance(mask, list) else [mask] * bool(mask)
            drawn = [("polygon", outline(part, scene.size).tolist()) for part in parts]
            for kind, points in drawn or [("rectangle", [[x, y], [x + width, y + height]])]:
                group = number if len(drawn) > 1 else None
                shape = {"label": classes[each["category_id"]], "points": points}
                shapes.append(shape | {"group_id": group, "shape_type": kind, "flags": {}})
        document: Record = {
            "version": "5.0.0",
            "flags": {},
            "shapes": shapes,
            "imagePath": file.name,
        }
        document |= {"imageData": None, "imageHeight": scene.size[1], "imageWidth": scene.size[0]}
        write_text(file.with_suffix(".json"), json.dumps(document, indent=1))
    write_text(out / "classes.txt", "\n".join(classes) + "\n")


def label_studio(out: Path, classes: Sequence[str], scenes: Scenes, lost: Lost) -> None:
    """A model's objects go in as predictions, so that their tasks are still to be done."""
    tasks: dict[str, list[Record]] = {split: [] for split in scenes}
    kinds = set[str]()
    for split, scene, file in copied(scenes, out.joinpath):
        results = list(_results(scene, classes, lost))
        kinds.update(result["type"] for result in results)
        task = {"data": {"image": f"/data/local-files/?d={quote(f'{split}/{file.name}')}"}}
        predicted = [{"model_version": MODEL_VERSION, "result": results}]
        tasks[split].append(task | {"predictions": predicted})
    for split, listed in tasks.items():
        write_text(out / f"{split}.json", json.dumps(listed, indent=1))
    SubElement(view := Element("View"), "Image", name="image", value="$image")
    for kind in sorted(kinds) or _CONTROLS:
        control = SubElement(view, _CONTROLS[kind], name=kind, toName="image")
        for name in classes:
            SubElement(control, "Label", value=name)
    indent(view)
    ElementTree(view).write(out / "labeling_config.txt", "utf-8")


def _results(scene: Scene, classes: Sequence[str], lost: Lost) -> Iterator[Record]:
    percent = 100 / np.array(scene.size)
    for number, each in enumerate(_single(scene, "Label Studio", lost)):
        if mask := each.get("segmentation"):
            kind, value = (
                "polygonlabels",
                {"points": (outline(mask, scene.size) * percent).clip(0, 100).tolist()},
            )
        else:
            sides = (np.reshape(each["bbox"], (2, 2)) * percent).clip(0, 100).ravel().tolist()
            kind, value = (
                "rectanglelabels",
                dict(zip(("x", "y", "width", "height"), sides, strict=True)),
            )
        yield {
            "id": f"object{number}",
            "type": kind,
            "from_name": kind,
            "to_name": "image",
            "original_width": scene.size[0],
            "original_height": scene.size[1],
            "value": value | {kind: [classes[each["category_id"]]]},
            **({"score": round(each["score"], 4)} if "score" in each else {}),
        }


def _single(scene: Scene, tool: str, lost: Lost) -> list[Record]:
    objects = scene.objects()
    lost[_NO_CROWDS.format(tool)] += sum(each["iscrowd"] for each in objects)
    return [each for each in objects if not each["iscrowd"]]
