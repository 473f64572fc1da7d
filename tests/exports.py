"""Writes a COCO-format folder again, as each labelling tool would export it."""

import json
import shutil
from pathlib import Path
from xml.sax.saxutils import escape

SPLITS = ("train", "val")
ROBOFLOW = {"train": "train", "val": "valid"}


def load(source, split):
    return json.loads(Path(source, "annotations", f"{split}.json").read_text())


def write(path, text):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")


def scenes(source, split):
    """Each image's file and record, and its objects with their class numbers and names."""
    document = load(source, split)
    classes = {c["id"]: (n, c["name"]) for n, c in enumerate(document["categories"])}
    for image in document["images"]:
        objects = [a for a in document["annotations"] if a["image_id"] == image["id"]]
        named = [(*classes[a["category_id"]], a) for a in objects]
        yield Path(source, split, image["file_name"]), image, named


def class_names(source):
    return [category["name"] for category in load(source, "train")["categories"]]


def coco(source, split, file, images, prefix=""):
    document = load(source, split)
    for image in document["images"]:
        image["file_name"] = prefix + image["file_name"]
    write(file, json.dumps(document))
    shutil.copytree(Path(source, split), images, dirs_exist_ok=True)


def yolo_labels(source, split, images, labels, polygons=False):
    shutil.copytree(Path(source, split), images, dirs_exist_ok=True)
    for file, image, objects in scenes(source, split):
        lines, size = [], (image["width"], image["height"])
        for number, _, each in objects:
            x, y, width, height = each["bbox"]
            box = [x + width / 2, y + height / 2, width, height]
            values = each["segmentation"][0] if polygons else box
            shares = (f"{value / size[n % 2]:.6f}" for n, value in enumerate(values))
            lines.append(f"{number} {' '.join(shares)}\n")
        write(Path(labels, f"{file.stem}.txt"), "".join(lines))


def voc_labels(source, split, images, labels, prefix=""):
    Path(images).mkdir(parents=True, exist_ok=True)
    for file, image, objects in scenes(source, split):
        shutil.copy(file, Path(images, prefix + file.name))
        text = f"<annotation>\n<filename>{file.name}</filename>\n<size>"
        text += f"<width>{image['width']}</width><height>{image['height']}</height></size>\n"
        for _, name, each in objects:
            x, y, width, height = each["bbox"]
            corners = dict(xmin=x, ymin=y, xmax=x + width, ymax=y + height)
            box = "".join(f"<{tag}>{value:g}</{tag}>" for tag, value in corners.items())
            text += f"<object><name>{escape(name)}</name><bndbox>{box}</bndbox></object>\n"
        write(Path(labels, f"{prefix}{file.stem}.xml"), text + "</annotation>\n")
        yield prefix + file.stem


def roboflow_coco(source, target):
    for split, name in ROBOFLOW.items():
        coco(source, split, target / name / "_annotations.coco.json", target / name)


def cvat_coco(source, target):
    for split, name in (("train", "Train"), ("val", "Validation")):
        coco(source, split, target / f"annotations/instances_{name}.json", target / "images" / name)


def fiftyone_coco(source, target):
    for split in SPLITS:
        coco(source, split, target / split / "labels.json", target / split / "data")


def foreign_paths_coco(source, target):
    for split in SPLITS:
        coco(source, split, target / f"{split}.json", target / split, "C:\\Users\\Zoë\\shots\\")


def ultralytics(source, target, polygons=False):
    for split in SPLITS:
        yolo_labels(source, split, target / "images" / split, target / "labels" / split, polygons)
    names = "".join(f"  {n}: {name}\n" for n, name in enumerate(class_names(source)))
    text = f"path: /content/elsewhere\ntrain: images/train\nval: images/val\ntest:\nnames:\n{names}"
    write(target / "data.yaml", text)


def ultralytics_polygons(source, target):
    ultralytics(source, target, polygons=True)


def roboflow_yolo(source, target):
    for split, name in ROBOFLOW.items():
        yolo_labels(source, split, target / name / "images", target / name / "labels")
    names = class_names(source)
    paths = "train: ../train/images\nval: ../valid/images\ntest: ../test/images\n"
    write(target / "data.yaml", f"{paths}\nnc: {len(names)}\nnames: {names}\n")


def listed_yolo(source, target):
    ultralytics(source, target)
    for split in SPLITS:
        files = sorted((target / "images" / split).iterdir())
        write(target / f"{split}.txt", "".join(f"data/images/{split}/{f.name}\n" for f in files))
    write(target / "data.yaml", f"train: train.txt\nval: val.txt\nnames: {class_names(source)}")


def voc_devkit(source, target):
    root = target / "VOCdevkit/VOC2012"
    for split in SPLITS:
        names = voc_labels(source, split, root / "JPEGImages", root / "Annotations", f"{split}_")
        write(root / f"ImageSets/Main/{split}.txt", "\n".join(names))
    shutil.copytree(root / "JPEGImages", root / "SegmentationClass")


def roboflow_voc(source, target):
    for split, name in ROBOFLOW.items():
        list(voc_labels(source, split, target / name, target / name))


def whole_coco(source, target):
    coco(source, "train", target / "result.json", target / "images", "images\\")


def whole_cvat(source, target):
    coco(source, "train", target / "annotations/instances_default.json", target / "images/default")


def whole_yolo(source, target):
    yolo_labels(source, "train", target / "images", target / "labels")
    write(target / "classes.txt", "\n".join(class_names(source)))
    write(target / "notes.json", '{"categories": [], "info": {}}')


def whole_voc(source, target):
    list(voc_labels(source, "train", target, target))


WITH_SPLITS = [
    roboflow_coco,
    cvat_coco,
    fiftyone_coco,
    foreign_paths_coco,
    ultralytics,
    ultralytics_polygons,
    roboflow_yolo,
    listed_yolo,
    voc_devkit,
    roboflow_voc,
]
WITHOUT_SPLITS = [whole_coco, whole_cvat, whole_yolo, whole_voc]
