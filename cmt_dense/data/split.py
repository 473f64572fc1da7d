"""One split of a data set, which joins batches of any format."""

import hashlib
import os
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

import numpy as np

from cmt_dense.data.cache import once
from cmt_dense.data.files import MAX_COCO_BYTES, locate, read_bytes
from cmt_dense.data.formats import CLASS_FORMATS, MASK_FORMATS, OBJECT_FORMATS, coco, voc, yolo
from cmt_dense.data.formats.base import Format, Listing, Place
from cmt_dense.data.formats.class_folders import Example
from cmt_dense.data.formats.mask_folders import Pair
from cmt_dense.data.holdout import Holdout
from cmt_dense.data.labels.class_table import find_table
from cmt_dense.data.labels.named_masks import DrawnMask, TabledMask
from cmt_dense.data.labels.objects import UNLABELLED, CocoFile
from cmt_dense.data.names import WHOLE, common_spellings, folded
from cmt_dense.data.problems import MISSING, Problem, require_none_fatal
from cmt_dense.errors import UserError
from cmt_dense.structures import Record

_TWICE = "Images that two batches label, of which the first is read"
_NAMELESS = "Batches that only number their classes, which cannot be matched by name"

Subset = Mapping[str, Any] | None  # what `Split.subset` returns
Entry = TypeVar("Entry", Pair, Example)


@dataclass(frozen=True)
class Batch:
    """One set of labels in one format. A split consists of one or more batches."""

    format: Format
    place: Place
    holdout: Holdout | None = None
    side: str | None = None  # "train" or "val": the side of the holdout to read
    names: tuple[str, ...] = ()  # from --classes, for labels that only number their classes
    by_name: bool = False  # match its masks to classes by its own class table, not by value
    skips_unlabelled: bool = False  # from --unlabelled skip
    # The search sets the fields below. A batch restored from a config has the defaults.
    split: str = field(default=WHOLE, compare=False)
    export: Path | None = field(default=None, compare=False)  # shared by an export's splits
    root: Path | None = field(default=None, compare=False)  # the path of --data that holds it

    def __str__(self) -> str:
        part = self.side or self.place.part
        return f"{self.place.path} ({part})" if part else str(self.place.path)

    def parse(self) -> Any:
        """Returns all of the batch's labels, including both sides of any holdout."""
        return self.format.parse(self.place)

    def has(self, image: Path) -> bool:
        return self.holdout is None or self.holdout.side_of(image) == self.side

    def subset(self) -> dict[str, Any]:
        """Returns what a config must hold, besides the place, to read this batch again."""
        values: dict[str, Any] = {} if self.format.is_implied else {"format": self.format.name}
        values |= {"names": self.names} if self.names else {}
        values |= {"by_name": True} if self.by_name else {}
        values |= {"skips_unlabelled": True} if self.skips_unlabelled else {}
        if self.holdout is None:
            return values
        return {**values, "side": self.side, "holdout": self.holdout.to_config()}

    def to_config(self) -> dict[str, Any]:
        path, part, images = self.place
        place = {"path": str(path), "part": part, "images": str(images)}
        return {**place, **self.subset(), "format": self.format.name}

    @classmethod
    def stored(cls, place: Place, subset: Mapping[str, Any], implied: str = "") -> Self:
        name = subset.get("format", implied)
        formats: list[Format] = [*OBJECT_FORMATS, *MASK_FORMATS, *CLASS_FORMATS]
        if (found := next((each for each in formats if each.name == name), None)) is None:
            raise UserError(f"{place.path}: is in the format {name}, which needs a newer cmt-dense")
        holdout = Holdout.from_config(subset.get("holdout"))
        return cls(
            found,
            place,
            holdout,
            subset.get("side"),
            tuple(subset.get("names", ())),
            "by_name" in subset,
            "skips_unlabelled" in subset,
        )

    @classmethod
    def from_config(cls, values: Mapping[str, Any]) -> Self:
        place = Place(Path(values["path"]), values["part"], Path(values["images"]))
        return cls.stored(place, values)


def merge_objects(parts: Sequence[tuple[CocoFile, Path]], path: Path, folder: Path) -> CocoFile:
    """Merges (labels, image folder) pairs into one file, with image names relative to `folder`."""
    spellings = common_spellings(list(part.category_ids) for part, _ in parts)
    ids = {name: n for n, name in enumerate(dict.fromkeys(spellings.values()), 1)}
    sources = tuple(source for part, _ in parts for source in part.sources)
    merged = CocoFile(path, [], [], ids, [], sources)
    owners = _owners(parts)
    for number, (part, images) in enumerate(parts):
        merged.problems.extend(part.problems)
        if part.is_nameless() and not all(other.is_nameless() for other, _ in parts):
            message = f"{part.path}: add a classes.txt, or name them in order with --classes"
            merged.problems.append(Problem(_NAMELESS, message, fatal=True))
        classes = {key: ids[spellings[name]] for name, key in part.category_ids.items()}
        used = {each["image_id"] for each in part.annotations}
        kept = {}
        files = locate([image["file_name"] for image in part.images], images)
        for image, file in zip(part.images, files, strict=True):
            if file is None:
                message = f"{part.path}: lists {image['file_name']}, which is not in {images}"
                merged.problems.append(Problem(MISSING, message, fatal=True))
            elif owners[file] == number:
                kept[image["id"]] = len(merged.images) + 1
                name = Path(os.path.relpath(file, folder)).as_posix()
                merged.images.append({**image, "id": kept[image["id"]], "file_name": name})
            elif image["id"] in used:
                merged.problems.append(Problem(_TWICE, f"{file}: {part.path} is passed over"))
        for each in (each for each in part.annotations if each["image_id"] in kept):
            keys = {"image_id": kept[each["image_id"]], "category_id": classes[each["category_id"]]}
            merged.annotations.append({**each, **keys, "id": len(merged.annotations) + 1})
    return merged


def _owners(parts: Sequence[tuple[CocoFile, Path]]) -> dict[Path | None, int]:
    """Maps each image to the first part that has objects for it, or else the first to list it."""
    listing: dict[Path | None, int] = {}
    labelling: dict[Path | None, int] = {}
    for number, (part, images) in enumerate(parts):
        used = {each["image_id"] for each in part.annotations}
        files = locate([image["file_name"] for image in part.images], images)
        for image, file in zip(part.images, files, strict=True):
            (labelling if image["id"] in used else listing).setdefault(file, number)
    return listing | labelling


def merge_listings(parts: Sequence[Listing[Any]]) -> Listing[Any]:
    folders = ({e.folder: 0 for e in part.items if isinstance(e, Example)} for part in parts)
    spellings = common_spellings(map(list, folders))
    items = dict[Path, Pair | Example]()
    problems = [problem for part in parts for problem in part.problems]
    for each in (each for part in parts for each in part.items):
        each = each._replace(folder=spellings[each.folder]) if isinstance(each, Example) else each
        if items.setdefault(each.image, each) is not each:
            problems.append(Problem(_TWICE, str(each.image)))
    return Listing(list(items.values()), problems, tuple(s for part in parts for s in part.sources))


def with_own_table(listing: Listing[Pair], folder: Path) -> Listing[Pair]:
    """Attaches the class table in `folder`, if there is one, to each mask of the listing."""
    if not (table := folder.is_dir() and find_table(folder)):
        return listing
    classes = tuple(table.names)
    pairs = [
        Pair(i, TabledMask(m, classes, table) if isinstance(m, Path) else m)
        for i, m in listing.items
    ]
    return replace(listing, items=pairs)


@dataclass(frozen=True)
class Split(ABC):
    batches: tuple[Batch, ...]

    def __str__(self) -> str:
        more = " + …" if len(self.batches) > 3 else ""
        return " + ".join(map(str, self.batches[:3])) + more

    @property
    def path(self) -> Path:
        """The path of the labels or, for several batches, the folder that holds them all."""
        return Path(os.path.commonpath([batch.place.path for batch in self.batches]))

    @property
    def images(self) -> Path:
        """The folder that the file names in the labels are relative to."""
        return Path(os.path.commonpath([batch.place.images for batch in self.batches]) or ".")

    @property
    def name(self) -> str:
        first = self.batches[0]
        return first.side or first.place.part or first.split

    @property
    def holdouts(self) -> list[Holdout]:
        return [batch.holdout for batch in self.batches if batch.holdout]

    @abstractmethod
    def parse(self) -> CocoFile | Listing[Any]:
        """Returns the labels, with their problems listed for the caller to report."""

    @abstractmethod
    def files(self, labelled: bool = False) -> list[Path]:
        """Returns the images. With `labelled`, returns only those that have labels."""

    @abstractmethod
    def sources(self) -> list[Path]:
        """Returns the label files."""

    @abstractmethod
    def digests(self) -> dict[Path, str]:
        """Returns for each image a digest of its labels, which changes if a person edits them."""

    @abstractmethod
    def classes_by_file(self) -> dict[Path, set[str]]:
        """Returns each image's classes, as far as they are known without decoding a mask."""

    @abstractmethod
    def unlabelled(self) -> list[Path]:
        """Returns the images that may be empty, or that nobody may have labelled yet."""

    def subset(self) -> dict[str, Any]:
        """Returns what a config must hold, besides the paths, to read this split again."""
        return {"batches": [batch.to_config() for batch in self.batches]}

    @classmethod
    def _stored(cls, implied: Format, place: Place, subset: Mapping[str, Any]) -> Self:
        if "batches" in subset:
            return cls(tuple(map(Batch.from_config, subset["batches"])))
        return cls((Batch.stored(place, subset, implied.name),))


class ObjectSplit(Split):
    """A split whose labels are boxes, with or without masks."""

    @classmethod
    def from_config(cls, ann_file: str, images: str, subset: Subset) -> Self:
        place = Place(Path(ann_file), (subset or {}).get("part"), Path(images))
        implied = coco if place.part is None else voc if place.path.is_dir() else yolo
        return cls._stored(implied.FORMAT, place, subset or {})

    def subset(self) -> dict[str, Any]:
        first, *others = self.batches
        part = {} if first.place.part is None else {"part": first.place.part}
        return super().subset() if others else part | first.subset()

    def parse(self) -> CocoFile:
        return once(self, self._parse)

    def _parse(self) -> CocoFile:
        parts = [(_objects_of(batch), batch.place.images) for batch in self.batches]
        return merge_objects(parts, self.path, self.images) if len(parts) > 1 else parts[0][0]

    def read(self, masks: bool = False) -> CocoFile:
        """Returns the labels, or raises if they have a fatal problem.

        With `masks`, an object that has no mask gets its box as one.
        """
        objects = self.parse()
        require_none_fatal(objects.problems)
        return objects.with_masks() if masks else objects

    def files_of(self, objects: CocoFile) -> list[Path | None]:
        return locate([image["file_name"] for image in objects.images], self.images)

    def files(self, labelled: bool = False) -> list[Path]:
        objects = self.parse()
        used = {annotation["image_id"] for annotation in objects.annotations}
        # A missing image stays in the list, so that the checks can report it.
        return [
            file or self.images / image["file_name"]
            for image, file in zip(objects.images, self.files_of(objects), strict=True)
            if not labelled or image["id"] in used
        ]

    def sources(self) -> list[Path]:
        return list(self.parse().sources)

    def digests(self) -> dict[Path, str]:
        return {
            file: _digest((name, each["bbox"], each.get("segmentation")) for name, each in objects)
            for file, objects in self._objects_by_file().items()
        }

    def classes_by_file(self) -> dict[Path, set[str]]:
        return {file: {x[0] for x in objects} for file, objects in self._objects_by_file().items()}

    def unlabelled(self) -> list[Path]:
        pairs = zip(self.parse().images, self.files(), strict=True)
        return [file for image, file in pairs if UNLABELLED in image]

    def _objects_by_file(self) -> dict[Path, list[tuple[str, Record]]]:
        coco = self.parse()
        names = {key: name for name, key in coco.category_ids.items()}
        by_image = defaultdict(list)
        for each in coco.annotations:
            by_image[each["image_id"]].append((names[each["category_id"]], each))
        return {f: by_image[x["id"]] for x, f in zip(coco.images, self.files(), strict=True)}


def _digest(shapes: Iterable[tuple[str, Sequence[float], Any]]) -> str:
    """Digests names, boxes and masks to the pixel, since formats round them differently."""

    def whole(values: Any) -> list[int]:
        return np.floor(np.round(values, 2)).astype(int).tolist()

    rows = (
        (folded(name), whole(box), mask if isinstance(mask, dict) else list(map(whole, mask or ())))
        for name, box, mask in shapes
    )
    return hashlib.sha256(ascii(sorted(map(ascii, rows))).encode()).hexdigest()


def _objects_of(batch: Batch) -> CocoFile:
    whole: CocoFile = batch.parse()
    if batch.names and whole.is_nameless():
        if (most := max(whole.category_ids.values())) >= len(batch.names):
            raise UserError(
                f"{whole.path}: has class {most}, and --classes names {len(batch.names)}"
            )
        whole = replace(whole, category_ids={name: n for n, name in enumerate(batch.names)})
    if batch.skips_unlabelled:
        whole = whole.only(
            {x["file_name"] for x in whole.images if UNLABELLED not in x}.__contains__
        )
    if batch.holdout is None:
        return whole
    folder = batch.place.images
    is_grouped = batch.holdout.group is not None
    names = [image["file_name"] for image in whole.images]
    files = dict(zip(names, locate(names, folder), strict=True)) if is_grouped else {}
    return whole.only(lambda name: batch.has(files.get(name) or folder / name))


class ListedSplit(Split, Generic[Entry]):
    """A split whose images each have one label: a mask, or a class."""

    @classmethod
    def from_config(
        cls, implied: Format, data_root: str, split: str, subset: Subset = None, **_: Any
    ) -> Self:
        """Rebuilds a split from the fields of a data set's config."""
        return cls._stored(implied, Place(Path(data_root), split, Path(data_root)), subset or {})

    def fields(self) -> dict[str, Any]:
        """Returns the config fields from which `from_config` rebuilds this split."""
        first, *others = self.batches
        if others or not first.format.is_implied:
            return {"data_root": str(self.images), "split": self.name, "subset": self.subset()}
        subset = {"subset": first.subset()} if first.subset() else {}
        return {"data_root": str(self.path), "split": first.place.part, **subset}

    def parse(self) -> Listing[Entry]:
        return once(self, self._parse)

    def _parse(self) -> Listing[Entry]:
        parts: list[Listing[Any]] = []
        for batch in self.batches:
            whole = (
                with_own_table(batch.parse(), batch.place.path) if batch.by_name else batch.parse()
            )
            skipped = set(whole.unlabelled if batch.skips_unlabelled else ())
            items = [x for x in whole.items if batch.has(x.image) and x.image not in skipped]
            parts.append(replace(whole, items=items))
        return merge_listings(parts) if len(parts) > 1 else parts[0]

    def read(self) -> list[Entry]:
        listing = self.parse()
        require_none_fatal(listing.problems)
        if not listing.items:
            raise UserError(f"{self.path}: holds no images for {self.name}")
        return listing.items

    def whole(self) -> list[Entry]:
        """Returns all entries, including both sides of any holdout."""
        batches = (replace(batch, holdout=None, side=None) for batch in self.batches)
        return type(self)(tuple(batches)).parse().items

    def files(self, labelled: bool = False) -> list[Path]:
        return [each.image for each in self.parse().items]

    def sources(self) -> list[Path]:
        return [*self.parse().sources, *_mask_files(self.parse().items)]

    def digests(self) -> dict[Path, str]:
        return {each.image: _digest_of_entry(each) for each in self.parse().items}

    def classes_by_file(self) -> dict[Path, set[str]]:
        items: list[Any] = self.parse().items
        return {x.image: {x.folder} for x in items if isinstance(x, Example)}

    def unlabelled(self) -> list[Path]:
        own = set(self.files())
        return [x for batch in self.batches for x in batch.parse().unlabelled if x in own]


def _digest_of_entry(entry: Pair | Example) -> str:
    if not isinstance(entry, Pair):
        return folded(entry.folder)
    if isinstance(mask := entry.mask, DrawnMask):
        shapes = (shape for shape in mask.shapes if shape.number < len(mask.classes))
        return _digest((mask.classes[number], box, outline) for number, box, outline in shapes)
    return hashlib.sha256(read_bytes(Path(str(mask)), MAX_COCO_BYTES)).hexdigest()


def _mask_files(items: Sequence[object]) -> list[Path]:
    return [Path(str(each.mask)) for each in items if isinstance(each, Pair)]
