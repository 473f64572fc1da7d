"""Writes samples in each label format, and counts what that format cannot hold."""

import json
import re
import shutil
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from io import BytesIO
from pathlib import Path
from typing import Any
from urllib.parse import quote
from xml.etree.ElementTree import Element, ElementTree, SubElement, indent

import cv2
import numpy as np
import tifffile
import yaml
from PIL import Image, ImageColor
from scipy.spatial import KDTree

from cmt_dense.console import progress
from cmt_dense.data.formats.label_studio import MODEL_VERSION
from cmt_dense.data.names import folded
from cmt_dense.media.header import Size
from cmt_dense.media.images import embedded_image, read_header, read_pages
from cmt_dense.structures import Patch, Record, Sample
from cmt_dense.viz.drawing import colour_of

Lost = Counter[str]

_SLACK = 0.015  # how far a polygon may stray from a mask's edge, as a share of the mask's side
_TOLERANCES = (0.6, 2)  # the lower and upper limit of that distance, in pixels

_CONTROLS = {"rectanglelabels": "RectangleLabels", "polygonlabels": "PolygonLabels"}
_NO_CROWDS = "{} cannot mark a crowd or a region to ignore, so those are left out"

_NOT_XML = re.compile("[\\x00-\\x1f\\ud800-\\udfff\\ufffe\\uffff]")
_COCO_FIELDS = ("bbox", "segmentation", "area", "iscrowd")


SamplesBySplit = dict[str, list[Sample]]


def outline(mask: Any, size: Size) -> np.ndarray:
    """Returns a mask as one polygon of shape [points, 2]. Zero-width seams join parts and holes."""
    if isinstance(mask, list):
        rings = [np.reshape(polygon, (-1, 2)).astype(float) for polygon in mask]
    else:
        rings = _traced(Patch.from_coco(mask, size))
    return _joined(rings)


def polygons(patch: Patch) -> list[list[float]]:
    """Returns a polygon for each part, with its holes joined in and few enough points to edit."""
    tolerance = np.clip(_SLACK * np.sqrt(patch.bitmap.sum()), *_TOLERANCES)
    contours, tree = _contours(patch, cv2.RETR_CCOMP)
    parts: dict[int, list[np.ndarray]] = {}
    for number, contour in enumerate(contours):
        ring = (cv2.approxPolyDP(contour, 2 * tolerance, True)[:, 0] - 1.5) / 2 + patch[:2]
        parent = int(tree[0, number, 3])
        if len(ring) > 2 and (parent < 0 or parent in parts):
            parts.setdefault(number if parent < 0 else parent, []).append(ring)
    return [_joined(rings).ravel().tolist() for rings in parts.values()]


def _joined(rings: list[np.ndarray]) -> np.ndarray:
    """Joins each ring to the nearest of those before it, in rounds that double their number."""
    if len(rings) < 2:
        return rings[0] if rings else np.empty((0, 2))
    # Shuffled, so that every round has rings all over the mask and the seams stay short.
    rings = [
        rings[0],
        *(rings[n + 1] for n in np.random.default_rng(0).permutation(len(rings) - 1)),
    ]
    seams: dict[int, list[tuple[int, int]]] = defaultdict(list)  # from a ring's point, to a ring
    done = 1
    while done < len(rings):
        tree = KDTree(np.concatenate(rings[:done]))
        starts = np.cumsum([0, *map(len, rings[:done])])
        for number in range(done, min(2 * done, len(rings))):
            distances, nearest = map(np.asarray, tree.query(rings[number]))
            first = int(np.argmin(distances))
            owner = int(np.searchsorted(starts, nearest[first], side="right")) - 1
            seams[owner].append((nearest[first] - starts[owner], number))
            rings[number] = np.roll(rings[number], -first, axis=0)
        done *= 2

    def pieces(number: int) -> Iterator[np.ndarray]:
        start = 0
        for point, other in sorted(seams[number]):
            yield rings[number][start : point + 1]
            yield from pieces(other)
            yield rings[other][:1]
            start = point
        yield rings[number][start:]

    return np.concatenate(list(pieces(0)))


def _traced(patch: Patch) -> list[np.ndarray]:
    """Returns the contours of a mask, traced along the edges of its pixels."""
    rings = []
    for contour in _contours(patch, cv2.RETR_LIST)[0]:
        corners = (contour[:, 0] - 1) // 2 + patch[:2]
        rings.append(corners[(corners != np.roll(corners, 1, axis=0)).any(axis=1)].astype(float))
    return [ring for ring in rings if len(ring) > 2]


def _contours(patch: Patch, mode: int) -> Any:
    """Finds the contours at double size, since OpenCV traces pixel centres and not edges."""
    doubled = np.pad(patch.bitmap.repeat(2, axis=0).repeat(2, axis=1), 2).astype(np.uint8)
    return cv2.findContours(doubled, mode, cv2.CHAIN_APPROX_SIMPLE)


def copied(
    samples: SamplesBySplit, folder: Callable[[str], Path]
) -> Iterator[tuple[str, Sample, Path]]:
    """Copies each sample's image into `folder(split)`, and yields the split, sample and copy."""
    with progress("Converting", sum(map(len, samples.values())), "image", delay=3) as bar:
        for split, sample, stem in with_stems(samples):
            folder(split).mkdir(parents=True, exist_ok=True)
            yield split, sample, _copy(sample, folder(split), stem)
            bar.update()


def with_stems(samples: SamplesBySplit) -> Iterator[tuple[str, Sample, str]]:
    """Yields each split and sample, with the stem that the sample's files are written under."""
    taken: set[str] = set()
    for split, sample in ((split, each) for split, listed in samples.items() for each in listed):
        # Stems must be unique: label files are named by them, and batches may repeat them.
        stem = (sample.stem or sample.image.stem).strip()
        number = 1
        while folded(name := stem if number == 1 else f"{stem}_{number}") in taken:
            number += 1
        taken.add(folded(name))
        yield split, sample, name


def _copy(sample: Sample, folder: Path, stem: str) -> Path:
    if read_header(sample.image).was_labelled_as_stored(sample.size):
        # Drop the EXIF rotation: the labels ignore it, but other programs would apply it.
        return save_pixels(next(read_pages(sample.image, sample.size)), folder, stem)
    if held := embedded_image(sample.image):
        kind = str(Image.open(BytesIO(held)).format).lower()
        (path := folder / f"{stem}.{kind}").write_bytes(held)
        return path
    return Path(shutil.copyfile(sample.image, folder / f"{stem}{sample.image.suffix}"))


def save_pixels(pixels: np.ndarray, folder: Path, stem: str, rgb_suffix: str = ".png") -> Path:
    """Saves 8-bit RGB with `rgb_suffix`, and any other pixels as a TIFF. Returns the path."""
    if pixels.dtype == np.uint8 and pixels.shape[2] == 3:
        Image.fromarray(pixels).save(path := folder / f"{stem}{rgb_suffix}", quality=95)
    else:
        path = folder / f"{stem}.tif"
        tifffile.imwrite(path, pixels.squeeze(), photometric="minisblack", planarconfig="contig")
    return path


def write_text(path: Path, text: str) -> None:
    """Writes a text file. It need not be atomic, since the whole output folder appears at once."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")


def labelme(out: Path, classes: Sequence[str], samples: SamplesBySplit, lost: Lost) -> None:
    for _, sample, file in copied(samples, out.joinpath):
        shapes: list[Record] = []
        for number, each in enumerate(_without_crowds(sample, "labelme", lost)):
            (x, y, width, height) = each["bbox"]
            mask = each.get("segmentation")
            parts: list[Any] = []
            if isinstance(mask, list):
                parts = [[part] for part in mask]
            elif mask:
                parts = [mask]
            drawn = [("polygon", outline(part, sample.size).tolist()) for part in parts]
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
        document |= {"imageData": None, "imageHeight": sample.size[1], "imageWidth": sample.size[0]}
        write_text(file.with_suffix(".json"), json.dumps(document, indent=1))
    write_text(out / "classes.txt", "\n".join(classes) + "\n")


def label_studio(out: Path, classes: Sequence[str], samples: SamplesBySplit, lost: Lost) -> None:
    """Writes Label Studio tasks. The objects go in as predictions, so the tasks stay open."""
    tasks: dict[str, list[Record]] = {split: [] for split in samples}
    kinds = set[str]()
    classes = _fit_for_xml(classes, lost)
    for split, sample, file in copied(samples, out.joinpath):
        results = list(_results(sample, classes, lost))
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


def _results(sample: Sample, classes: Sequence[str], lost: Lost) -> Iterator[Record]:
    percent = 100 / np.array(sample.size)
    for number, each in enumerate(_without_crowds(sample, "Label Studio", lost)):
        if mask := each.get("segmentation"):
            kind = "polygonlabels"
            value = {"points": (outline(mask, sample.size) * percent).clip(0, 100).tolist()}
        else:
            sides = (np.reshape(each["bbox"], (2, 2)) * percent).clip(0, 100).ravel().tolist()
            kind = "rectanglelabels"
            value = dict(zip(("x", "y", "width", "height"), sides, strict=True))
        yield {
            "id": f"object{number}",
            "type": kind,
            "from_name": kind,
            "to_name": "image",
            "original_width": sample.size[0],
            "original_height": sample.size[1],
            "value": value | {kind: [classes[each["category_id"]]]},
            **({"score": round(each["score"], 4)} if "score" in each else {}),
        }


def _without_crowds(sample: Sample, tool: str, lost: Lost) -> list[Record]:
    objects = sample.objects()
    lost[_NO_CROWDS.format(tool)] += sum(each["iscrowd"] for each in objects)
    return [each for each in objects if not each["iscrowd"]]


def _coco(out: Path, classes: Sequence[str], samples: SamplesBySplit, lost: Lost) -> None:
    categories = [{"id": number, "name": name} for number, name in enumerate(classes, 1)]
    lists: dict[str, tuple[list[Record], list[Record]]] = {split: ([], []) for split in samples}
    for split, sample, file in copied(samples, (out / "images").joinpath):
        (images, objects) = lists[split]
        (width, height) = sample.size
        images.append(
            {"id": len(images) + 1, "file_name": file.name, "width": width, "height": height}
        )
        for each in sample.objects():
            ids = {"image_id": len(images), "category_id": each["category_id"] + 1}
            objects.append(
                {"id": len(objects) + 1, **ids, **{k: each.get(k, []) for k in _COCO_FIELDS}}
            )
    for split, (images, objects) in lists.items():
        document = {"info": {}, "categories": categories, "images": images, "annotations": objects}
        write_text(out / "annotations" / f"instances_{split}.json", json.dumps(document))


def _yolo(out: Path, classes: Sequence[str], samples: SamplesBySplit, lost: Lost) -> None:
    # Ultralytics takes boxes or polygons, and no mix of them.
    everything = (
        each for listed in samples.values() for sample in listed for each in sample.objects()
    )
    before = lost.copy()
    has_masks = all(each.get("segmentation") for each in everything if not each["iscrowd"])
    lost.subtract(lost - before)  # the objects are read again below, so count their losses once
    for split, sample, file in copied(samples, (out / "images").joinpath):
        text = "".join(_yolo_lines(sample, has_masks, lost))
        write_text(out / "labels" / split / f"{file.stem}.txt", text)
    settings: Record = {split.replace("all", "train"): f"images/{split}" for split in samples}
    for key in ("train", "val"):  # Ultralytics insists on both
        settings.setdefault(key, next(iter(settings.values())))
    settings["names"] = dict(enumerate(classes))
    text = yaml.safe_dump(settings, allow_unicode=True, sort_keys=False)
    # As a key, CVAT would take the task for a split.
    write_text(out / "data.yaml", f"# task: {'segment' if has_masks else 'detect'}\n{text}")


def _yolo_lines(sample: Sample, has_masks: bool, lost: Lost) -> Iterator[str]:
    for each in sample.objects():
        mask = each.get("segmentation")
        (x, y, width, height) = each["bbox"]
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
            points = outline(mask, sample.size)
        values = (points / sample.size).clip(0, 1).ravel()
        yield f"{each['category_id']} {' '.join(f'{value:.7f}' for value in values)}\n"


def _voc(out: Path, classes: Sequence[str], samples: SamplesBySplit, lost: Lost) -> None:
    names: dict[str, list[str]] = {split: [] for split in samples}
    used = set()
    classes = _fit_for_xml(classes, lost)
    for split, sample, file in copied(samples, lambda _: out / "JPEGImages"):
        root = Element("annotation")
        _add(root, filename=file.name)
        _add(SubElement(root, "size"), width=sample.size[0], height=sample.size[1], depth=3)
        for each in sample.objects():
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
    # CVAT's importer would know only VOC's own twenty classes.
    colours = (",".join(map(str, ImageColor.getrgb(colour_of(n)))) for n in range(len(classes)))
    rows = (f"{name}:{colour}::\n" for name, colour in zip(classes, colours, strict=True))
    write_text(out / "labelmap.txt", "".join(rows))
    lost["VOC has no list of classes, so those without objects are left out"] += len(
        {*classes} - used
    )
    for split, stems in names.items():
        write_text(out / "ImageSets" / "Main" / f"{split}.txt", "\n".join(stems) + "\n")


def _masks(out: Path, classes: Sequence[str], samples: SamplesBySplit, lost: Lost) -> None:
    for split, sample, file in copied(samples, (out / "images").joinpath):
        mask = sample.mask()
        classes = mask.classes
        (out / "masks" / split).mkdir(parents=True, exist_ok=True)
        Image.fromarray(mask.labels).save(out / "masks" / split / f"{file.stem}.png")
    # Not a CSV, in which a spreadsheet would run a name that looks like a formula.
    write_text(out / "class_names.txt", "\n".join(classes) + "\n")


def _fit_for_xml(classes: Sequence[str], lost: Lost) -> list[str]:
    kind = "XML cannot hold control characters, so in these classes' names they became _"
    lost[kind] += sum(bool(_NOT_XML.search(name)) for name in classes)
    return [_NOT_XML.sub("_", name) for name in classes]


def _add(parent: Element, **children: object) -> None:
    for tag, value in children.items():
        SubElement(parent, tag).text = _NOT_XML.sub("_", str(value))


WRITERS: dict[str, Callable[[Path, Sequence[str], SamplesBySplit, Lost], None]] = {
    "coco": _coco,
    "yolo": _yolo,
    "voc": _voc,
    "labelme": labelme,
    "labelstudio": label_studio,
    "masks": _masks,
}
