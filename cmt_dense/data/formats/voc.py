"""Pascal VOC's format: an XML file of boxes for each image."""

from collections import defaultdict
from pathlib import Path
from xml.etree import ElementTree

from cmt_dense.data.files import (
    IMAGE_SUFFIXES,
    SPLIT_NAMES,
    WHOLE,
    class_name,
    files_under,
    folded,
    read_bytes,
    read_lines,
    split_folders,
    tails,
)
from cmt_dense.data.formats.base import Format, Place
from cmt_dense.data.labels.annotations import Record
from cmt_dense.data.labels.objects import UNUSABLE, CocoFile, from_document
from cmt_dense.data.media.images import read_header
from cmt_dense.data.problems import Problem, require_none_fatal
from cmt_dense.errors import UserError

_UNREADABLE = "Files that cannot be read"


def _find(root: Path) -> dict[str, Place]:
    if len(years := sorted(root.glob("VOC20??")) + sorted(root.glob("VOCdevkit/VOC20??"))) > 1:
        raise UserError(f"{root}: holds several sets. Name one, as in --data {years[0]}")
    root = years[0] if years else root
    lists = {
        split: file
        for split, names in SPLIT_NAMES.items()
        for name in (("trainval",) if split == "train" else ()) + names  # the last one wins
        if (file := root / "ImageSets/Main" / f"{name}.txt").is_file() and file.stat().st_size
    }
    if not (labels := files_under(root, {".xml"})):
        return {}
    holders = {parent for folder in {file.parent for file in labels} for parent in folder.parents}
    holders |= {file.parent for file in labels}
    parts = lists or split_folders(root, ("*", "*/*"), holders) or {WHOLE: root}
    return {
        split: Place(root, path.relative_to(root).as_posix(), root) for split, path in parts.items()
    }


def _read(root: Path, part: str) -> CocoFile:
    """`part`, under `root`, is a folder of XML files or a list of their names."""
    by_stem = defaultdict(list)
    for image in files_under(root, IMAGE_SUFFIXES):
        if not image.relative_to(root).parts[0].startswith("Segmentation"):
            by_stem[folded(image.stem)].append(image)

    images: list[Record] = []
    annotations: list[Record] = []
    problems = []
    for file in _xml_files(root, part):
        try:
            tree = _parse(file)
            image = _image_of(file, tree, by_stem)
            width, height = _size(tree) or read_header(image).displayed
        except UserError as error:
            problems.append(Problem(_UNREADABLE, str(error), fatal=True))
            continue
        name = image.relative_to(root).as_posix()
        images.append({"id": len(images) + 1, "file_name": name, "width": width, "height": height})
        for position, element in enumerate(tree.findall("object"), 1):
            origin = f"{file}: object {position}"
            try:
                annotations.append({**_object(element), "image_id": len(images), "origin": origin})
            except ValueError as fault:
                problems.append(Problem(UNUSABLE, f"{origin} {fault}", fatal=True))

    if part == "." and not problems:
        labelled = {root / image["file_name"] for image in images}
        problems += [
            Problem("Images without an XML file, left out", str(image))
            for namesakes in by_stem.values()
            for image in namesakes
            if image not in labelled
        ]
    ids = {name: key for key, name in enumerate(sorted({a["name"] for a in annotations}), 1)}
    for annotation in annotations:
        annotation["category_id"] = ids[annotation.pop("name")]
    if images and not ids:
        require_none_fatal(problems)
        raise UserError(f"{root / part}: its XML files hold no usable objects")
    categories = [{"id": key, "name": name} for name, key in ids.items()]
    document = {"images": images, "annotations": annotations, "categories": categories}
    return from_document(root / part, document, problems)


def _xml_files(root: Path, part: str) -> list[Path]:
    if (root / part).is_dir():
        return files_under(root / part, {".xml"})
    names = dict.fromkeys(filter(None, read_lines(root / part)))
    return [root / "Annotations" / f"{name}.xml" for name in names]


def _parse(file: Path) -> ElementTree.Element:
    contents = read_bytes(file)
    try:
        tree = ElementTree.fromstring(contents)
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise UserError(f"{file}: not readable as XML ({error})") from error
    if tree.tag != "annotation":
        raise UserError(f"{file}: not Pascal VOC, whose root is <annotation>, not <{tree.tag}>")
    return tree


def _image_of(file: Path, tree: ElementTree.Element, by_stem: dict[str, list[Path]]) -> Path:
    # The file's own name comes first: <filename> goes stale when people rename a pair.
    written = Path(*tails(tree.findtext("filename", "").strip())[-1:])
    found = by_stem.get(folded(file.stem)) or by_stem.get(folded(written.stem))
    if not found:
        raise UserError(f"{file}: has no image of its name")

    def nearness(image: Path) -> tuple[int, bool]:
        return len({*image.parent.parts} & {*file.parent.parts}), image.name == written.name

    first, *others = sorted(found, key=nearness, reverse=True)
    if others and nearness(others[0]) == nearness(first):
        raise UserError(f"{file}: could belong to {first} or to {others[0]}")
    return first


def _size(tree: ElementTree.Element) -> tuple[float, float] | None:
    """None where it is missing or 0, as labelImg sometimes writes it."""
    try:
        width, height = (float(tree.findtext(f"size/{side}", "")) for side in ("width", "height"))
    except ValueError:
        return None
    return (width, height) if min(width, height) > 0 else None


def _object(element: ElementTree.Element) -> Record:
    name = class_name(element.findtext("name", ""))
    texts = [element.findtext(f"bndbox/{tag}", "") for tag in ("xmin", "ymin", "xmax", "ymax")]
    if not name:
        raise ValueError("has no <name>")
    try:
        left, top, right, bottom = map(float, texts)
    except ValueError:
        raise ValueError(f"has the <bndbox> {texts}, not four numbers") from None
    return {
        "name": name,
        "bbox": [min(left, right), min(top, bottom), abs(right - left), abs(bottom - top)],
        # Like COCO's crowds, these are neither trained on nor counted as missed.
        "iscrowd": element.findtext("difficult", "").strip().lower() in ("1", "true"),
    }


FORMAT = Format("Pascal VOC", "VOC's XML", _find, _read, is_implied=True)
