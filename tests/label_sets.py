"""Writes a made-up data set as each labelling tool would, from its maker's description."""

import csv
import io
import json
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote
from xml.sax.saxutils import escape, quoteattr

import numpy as np
from PIL import Image

from cmt_dense.data.discovery import OBJECTS
from cmt_dense.data.files import DataSource
from tests.exports import write


class Shot(NamedTuple):
    name: str
    size: tuple[int, int] = (160, 120)
    objects: tuple = (("thing", (40, 50, 80, 20)),)  # each a class, and a box as COCO has it

    @property
    def stem(self):
        return Path(self.name).stem


def shots(count, start=0, name="s{}.png", **fields):
    return [Shot(name.format(number), **fields) for number in range(start, start + count)]


def photograph(folder, listed):
    """No two look alike, in any folder."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    for shot in listed:
        path = Path(folder, shot.name)
        noise = np.random.default_rng(list(str(path).encode())).integers(
            0, 256, (4, 4, 3), np.uint8
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(noise).resize(shot.size, Image.Resampling.NEAREST).save(path)


def corners(box):
    x, y, width, height = box
    return x, y, x + width, y + height


def polygon(box):
    left, top, right, bottom = corners(box)
    return [[left, top], [right, top], [right, bottom], [left, bottom]]


def classes_of(listed):
    return sorted({name for shot in listed for name, _ in shot.objects})


# Each takes the images' folder, the labels' folder or file, the shots, and all the classes.


def coco(images, labels, listed, classes, polygons=False):
    rows = [
        dict(image_id=number, category_id=classes.index(name) + 5, bbox=list(box))
        | (dict(segmentation=[np.ravel(polygon(box)).tolist()]) if polygons else {})
        for number, shot in enumerate(listed)
        for name, box in shot.objects
    ]
    document = dict(
        images=[
            dict(id=n, file_name=s.name, width=s.size[0], height=s.size[1])
            for n, s in enumerate(listed)
        ],
        categories=[dict(id=n + 5, name=name) for n, name in enumerate(classes)],
        annotations=rows,
    )
    write(f"{labels}.json", json.dumps(document))


def cvat(images, labels, listed, classes):
    text = "<annotations><version>1.1</version><meta><task><labels>"
    text += "".join(f"<label><name>{escape(name)}</name></label>" for name in classes)
    text += "</labels></task></meta>"
    for shot in listed:
        text += '<image name={} width="{}" height="{}">'.format(quoteattr(shot.name), *shot.size)
        for name, box in shot.objects:
            text += '<box label={} xtl="{}" ytl="{}" xbr="{}" ybr="{}"/>'.format(
                quoteattr(name), *corners(box)
            )
        text += "</image>"
    write(f"{labels}.xml", text + "</annotations>")


def studio_task(shot, values, **facts):
    sizes = dict(original_width=shot.size[0], original_height=shot.size[1])
    results = [dict(type=kind, value=value, **sizes) for kind, value in values]
    image = f"/data/upload/3/0a1b2c3d-{quote(shot.name)}"
    return dict(annotations=[dict(result=results, **facts)], data=dict(image=image))


def label_studio(images, labels, listed, classes):
    def value(shot, name, box):
        percent = (np.multiply(box, 100) / (shot.size * 2)).tolist()
        keys = ("x", "y", "width", "height")
        return "rectanglelabels", dict(zip(keys, percent, strict=True), rectanglelabels=[name])

    tasks = [studio_task(shot, [value(shot, *each) for each in shot.objects]) for shot in listed]
    write(f"{labels}.json", json.dumps(tasks))


def table(heading, row, separator=",", decimals="."):
    def write_table(images, labels, listed, classes):
        writer = csv.writer(text := io.StringIO(), delimiter=separator)
        writer.writerow(heading.split())
        for shot in listed:
            for name, box in shot.objects:
                cells = row(shot, name, box)
                writer.writerow(
                    [str(x).replace(".", decimals) if isinstance(x, float) else x for x in cells]
                )
            writer.writerows([] if shot.objects else [row(shot, "", (0,) * 4)[:1]])
        write(f"{labels}.csv", text.getvalue())

    return write_table


def yolo(images, labels, listed, classes, polygons=False):
    for shot in listed:
        lines = []
        for name, (x, y, width, height) in shot.objects:
            points = (
                polygon((x, y, width, height))
                if polygons
                else [[x + width / 2, y + height / 2], [width, height]]
            )
            values = " ".join(map(str, np.divide(points, shot.size).ravel()))
            lines.append(f"{classes.index(name)} {values}\n")
        write(Path(labels, f"{shot.stem}.txt"), "".join(lines))


def voc(images, labels, listed, classes):
    box = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
    for shot in listed:
        objects = (
            f"<object><name>{escape(n)}</name>{box.format(*corners(b))}</object>"
            for n, b in shot.objects
        )
        write(Path(labels, f"{shot.stem}.xml"), f"<annotation>{''.join(objects)}</annotation>")


def labelme_file(labels, shot, shapes, **fields):
    sizes = dict(imageWidth=shot.size[0], imageHeight=shot.size[1])
    document = dict(version="5.5", shapes=shapes, imagePath=f"..\\img\\{shot.name}", **sizes)
    write(Path(labels, f"{shot.stem}.json"), json.dumps(document | fields))


def labelme(images, labels, listed, classes):
    for shot in listed:
        labelme_file(
            labels, shot, [dict(label=name, points=polygon(box)) for name, box in shot.objects]
        )


def kitti(images, labels, listed, classes):
    for shot in listed:
        lines = (
            "{} 0.00 0 -1.57 {} {} {} {} 1 1 1 0 0 0 0\n".format(n, *corners(b))
            for n, b in shot.objects
        )
        write(Path(labels, f"{shot.stem}.txt"), "".join(lines))


ONE_FILE = dict(
    coco=coco,
    cvat=cvat,
    label_studio=label_studio,
    tensorflow_csv=table(
        "filename width height class xmin ymin xmax ymax",
        lambda s, n, b: [s.name, *s.size, n, *corners(b)],
    ),
    german_csv=table("Image Label X Y W H", lambda s, n, b: [s.name, n, *map(float, b)], ";", ","),
    centred_tsv=table(
        "image_id class_name x_center y_center width height",
        lambda s, n, b: [
            s.stem,
            n,
            *(np.array([b[0] + b[2] / 2, b[1] + b[3] / 2, *b[2:]]) / (s.size * 2)).tolist(),
        ],
        "\t",
    ),
)
PER_IMAGE = dict(yolo=yolo, voc=voc, labelme=labelme, kitti=kitti)
WRITERS = ONE_FILE | PER_IMAGE
# The images' folder, the labels' folder, and the stem of a single label file.
LAYOUTS = dict(
    beside=("{split}", "{split}", "{split}/_annotations"),
    by_kind=("images/{split}", "labels/{split}", "annotations/{split}"),
    by_split=("{split}/images", "{split}/labels", "{split}/labels"),
    capitals=("Export/Images/{split}", "Export/Labels/{split}", "Export/Annotations/{split}"),
)


def write_set(root, splits, form="coco", layout="beside", classes=None, **options):
    """`splits` is a list of shots, or a dict of them by the name of each split's folder."""
    splits = splits if isinstance(splits, dict) else {"": splits}
    classes = classes or classes_of([shot for listed in splits.values() for shot in listed])
    for split, listed in splits.items():
        images, folder, file = (Path(root, p.format(split=split or ".")) for p in LAYOUTS[layout])
        file = file if split or "{split}" not in Path(LAYOUTS[layout][2]).name else file / "all"
        photograph(images, listed)
        WRITERS[form](images, file if form in ONE_FILE else folder, listed, classes, **options)
    if form == "yolo":
        write(Path(root, "classes.txt"), "\n".join(classes))
    return Path(root)


def read_back(*paths, **flags):
    """By split and image: its named boxes, in order."""
    found = {}
    for name, split in OBJECTS.find(DataSource(tuple(map(Path, paths)), **flags)).items():
        objects = split.read()
        names = {key: label for label, key in objects.category_ids.items()}
        for image, file in zip(objects.images, split.files(), strict=True):
            rows = (a for a in objects.annotations if a["image_id"] == image["id"])
            boxes = [(names[a["category_id"]], tuple(round(v, 2) for v in a["bbox"])) for a in rows]
            found.setdefault(name, {})[file.name] = boxes
    return found


def expected(splits):
    return {
        name: {shot.name: list(shot.objects) for shot in listed} for name, listed in splits.items()
    }


def messages(report, fatal=None):
    return "\n".join(f"{p.kind}: {p.message}" for p in report.problems if fatal in (None, p.fatal))
