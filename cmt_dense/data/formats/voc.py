"""Pascal VOC's format: an XML file of boxes for each image."""

import re
from pathlib import Path
from xml.etree.ElementTree import Element

from cmt_dense.data.files import MAX_TEXT_BYTES
from cmt_dense.data.formats.base import Format, PerImage, image_of, read_xml
from cmt_dense.data.formats.unsupported import format_of
from cmt_dense.data.labels.collector import Collector, box_around, is_set, turned_box
from cmt_dense.data.names import folded
from cmt_dense.data.tree import Tree
from cmt_dense.files import head


def _is_voc(tree: Tree, file: Path) -> bool:
    start = head(file)
    if re.search(r"<annotation[\s>/]", start):
        return "<bndbox" in start or not format_of(file)
    return not re.search(r"<\w", start) and folded(file.stem) in tree.images  # emptied, or damaged


def _add(collector: Collector, file: Path, tree: Tree) -> None:
    root = read_xml(file, MAX_TEXT_BYTES)
    size = root.findtext("size/width"), root.findtext("size/height")
    collector.add_image(image_of(file, tree, root.findtext("filename", "")), size)
    for position, element in enumerate(root.findall("object"), 1):
        with collector.reading_object(f"{file}: object {position}"):
            if not (name := element.findtext("name", "").strip()):
                raise ValueError("has no <name>")
            # Like COCO's crowds, these are neither trained on nor counted as missed.
            is_difficult = element.findtext("difficult", "").strip().lower() in ("1", "true")
            collector.add(name, box=_box(element), is_crowd=is_difficult, extras=_extras(element))


def _extras(element: Element) -> dict[str, object]:
    texts = {tag: element.findtext(tag, "") for tag in ("pose", "truncated", "occluded")}
    for each in element.findall("attributes/attribute"):
        texts[each.findtext("name", "")] = each.findtext("value", "")
    return {name: is_set(text) for name, text in texts.items()} | {"part": element.findall("part")}


def _box(element: Element) -> list[float]:
    texts = [element.findtext(f"bndbox/{tag}", "") for tag in ("xmin", "ymin", "xmax", "ymax")]
    # CVAT exports the unrotated box, with its rotation as an attribute.
    angle = element.findtext("attributes/attribute[name='rotation']/value") or 0
    try:
        left, top, right, bottom = map(float, texts)
        return box_around(turned_box(left, top, right, bottom, float(angle)))
    except ValueError:
        raise ValueError(f"has the <bndbox> {texts}, not four numbers") from None


_FILES = PerImage(".xml", _is_voc, _add)
FORMAT = Format("Pascal VOC", "voc", _FILES.find, _FILES.read, has_masks=False)
