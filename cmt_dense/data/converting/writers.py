"""Writes scenes in each format, and counts what that format cannot hold."""

import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement, indent

import numpy as np
import yaml
from PIL import Image

from cmt_dense.data.converting.files import copied, write_text
from cmt_dense.data.converting.for_tools import label_studio, labelme
from cmt_dense.data.converting.outlines import outline
from cmt_dense.data.converting.scene import Lost, Scene, Scenes
from cmt_dense.data.labels.annotations import Record

_COCO_FIELDS = ("bbox", "segmentation", "area", "iscrowd")


def _coco(out: Path, classes: Sequence[str], scenes: Scenes, lost: Lost) -> None:
    categories = [{"id": number, "name": name} for number, name in enumerate(classes, 1)]
    lists: dict[str, tuple[list[Record], list[Record]]] = {split: ([], []) for split in scenes}
    for split, scene, file in copied(scenes, out.joinpath):
        (images, objects), (width, height) = lists[split], scene.size
        images.append(
            {"id": len(images) + 1, "file_name": file.name, "width": width, "height": height}
        )
        for each in scene.objects():
            ids = {"image_id": len(images), "category_id": each["category_id"] + 1}
            objects.append(
                {"id": len(objects) + 1, **ids, **{k: each.get(k, []) for k in _COCO_FIELDS}}
            )
    for split, (images, objects) in lists.items():
        document = {"info": {}, "categories": categories, "images": images, "annotations": objects}
        write_text(out / "annotations" / f"{split}.json", json.dumps(document))


def _yolo(out: Path, classes: Sequence[str], scenes: Scenes, lost: Lost) -> None:
    # Ultralytics takes boxes or polygons, and no mix of them.
    everything = (
        each for listed in scenes.values() for scene in listed for each in scene.objects()
    )
    before = lost.copy()
    has_masks = all(each.get("segmentation") for each in everything if not each["iscrowd"])
    lost.subtract(lost - before)  # that look is not to be counted
    for split, scene, file in copied(scenes, (out / "images").joinpath):
        text = "".join(_yolo_lines(scene, has_masks, lost))
        write_text(out / "labels" / split / f"{file.stem}.txt", text)
    settings: Record = {split.replace("all", "train"): f"images/{split}" for split in scenes}
    settings |= {"task": "segment" if has_masks else "detect", "names": dict(enumerate(classes))}
    write_text(out / "data.yaml", yaml.safe_dump(settings, allow_unicode=True, sort_keys=False))


def _yolo_lines(scene: Scene, has_masks: bool, lost: Lost) -> Iterator[str]:
    for each in scene.objects():
        mask, (x, y, width, height) = each.get("segmentation"), each["bbox"]
        if each["iscrowd"]:
            lost["YOLO cannot mark a crowd or a region to ignore, so those are left out"] += 1
            continue
        if not has_masks:
            lost["YOLO cannot mix boxes and masks, so these masks became boxes"] += bool(mask)
            points = np.array([[x + width / 2, y + height / 2], [width, height]])
        else:
            is_one_polygon = isinstance(mask, list) and len(mask) == 1
            lost[
                "YOLO has one polygon to an object, so these were traced or joined"
            ] += not is_one_polygon
            points = outline(mask, scene.size)
        values = (points / scene.size).clip(0, 1).ravel()
        yield f"{each['category_id']} {' '.join(f'{value:.7f}' for value in values)}\n"


def _voc(out: Path, classes: Sequence[str], scenes: Scenes, lost: Lost) -> None:
    names: dict[str, list[str]] = {split: [] for split in scenes}
    used = set()
    for split, scene, file in copied(scenes, lambda _: out / "JPEGImages"):
        root = Element("annotation")
        _add(root, filename=file.name)
        _add(SubElement(root, "size"), width=scene.size[0], height=scene.size[1], depth=3)
        for each in scene.objects():
            lost["VOC cannot hold masks, so these became boxes"] += bool(each.get("segmentation"))
            lost["VOC has no crowds, so those are marked as difficult"] += each["iscrowd"]
            used.add(name := classes[each["category_id"]])
            _add(element := SubElement(root, "object"), name=name, difficult=each["iscrowd"])
            x, y, width, height = each["bbox"]
            corners = {"xmin": x, "ymin": y, "xmax": x + width, "ymax": y + height}
            _add(
                SubElement(element, "bndbox"),
                **{k: f"{round(v, 3):.9g}" for k, v in corners.items()},
            )
        indent(root)
        (out / "Annotations").mkdir(exist_ok=True)
        ElementTree(root).write(out / "Annotations" / f"{file.stem}.xml", "utf-8")
        names[split].append(file.stem)
    lost["VOC has no list of classes, so those without objects are left out"] += len(
        {*classes} - used
    )
    for split, stems in names.items():
        write_text(out / "ImageSets" / "Main" / f"{split}.txt", "\n".join(stems) + "\n")


def _masks(out: Path, classes: Sequence[str], scenes: Scenes, lost: Lost) -> None:
    for split, scene, file in copied(scenes, (out / "images").joinpath):
        classes, numbers = scene.mask()
        (out / "masks" / split).mkdir(parents=True, exist_ok=True)
        Image.fromarray(numbers).save(out / "masks" / split / f"{file.stem}.png")
    # Not a CSV, in which a spreadsheet would run a name that looks like a formula.
    write_text(out / "class_names.txt", "\n".join(classes) + "\n")


def _add(parent: Element, **children: object) -> None:
    for tag, value in children.items():
        SubElement(parent, tag).text = str(value)


WRITERS: dict[str, Callable[[Path, Sequence[str], Scenes, Lost], None]] = {
    "coco": _coco,
    "yolo": _yolo,
    "voc": _voc,
    "labelme": labelme,
    "labelstudio": label_studio,
    "masks": _masks,
}
