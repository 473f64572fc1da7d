"""The checks that `check` reports, and that `train` and `test` run first."""

from collections.abc import Mapping
from pathlib import Path

from cmt_dense.data.class_folder import ClassSplit, in_label_order
from cmt_dense.data.image_check import leaks, scan_images, size_problems
from cmt_dense.data.images import Size
from cmt_dense.data.mask_folder import MaskSplit
from cmt_dense.data.mask_labels import Labels
from cmt_dense.data.mask_survey import Survey, survey
from cmt_dense.data.problems import Problem
from cmt_dense.data.split import Split

Sizes = dict[Path, Size]  # each image, with the size that it was labelled at
_UNSEEN = ("Classes with no image in train, which cannot be learned", "Classes that train lacks")


def check_objects(splits: Mapping[str, Split], images: bool = True) -> list[Problem]:
    """All but the annotations' own flaws, which `Split.parse` lists."""
    problems: list[Problem] = []
    sizes: dict[str, Sizes] = {}
    classes = {}
    for name, split in splits.items():
        coco, sizes[name] = split.parse(), {}
        problems += [problem for problem in coco.problems if problem.fatal]
        for image, file in zip(coco.images, split.files_of(coco), strict=True):
            if file is None:
                message = f"{coco.path}: lists {image['file_name']}, which is not in {split.images}"
                problems.append(Problem("Missing images", message, fatal=True))
                continue
            if file in sizes[name]:
                problems.append(Problem("Images listed twice", f"{coco.path}: {file}"))
            sizes[name][file] = (image["width"], image["height"])
        classes[name] = coco.labelled_classes()
        if name != "test" and not classes[name] and not any(p.fatal for p in problems):
            message = f"{coco.path}: its {name} split has no objects"
            problems.append(Problem("Splits without objects", message, fatal=True))
    if "train" in splits and "val" in splits:
        for name, other, kind in (
            ("val", "train", "Classes with no object in train, which cannot be learned"),
            ("train", "val", "Classes with no object in val, which are left out of the score"),
        ):
            lacking = (each for each in classes[name] if each not in classes[other])
            problems += [Problem(kind, f"{splits[other].annotations}: {each}") for each in lacking]
    return problems + (_check_images(sizes) if images else [])


def check_masks(
    splits: Mapping[str, MaskSplit], labels: Labels | None, images: bool = True
) -> list[Problem]:
    problems: list[Problem] = []
    sizes: dict[str, Sizes] = {}
    surveys = {}
    for name, split in splits.items():
        pairs, unpaired = split.parse()
        problems += unpaired
        if images:
            found = surveys[name] = survey(pairs)
            sizes[name] = {i: found.masks[mask].size for i, mask in pairs if mask in found.masks}
    whole = Survey.joined(surveys.values())
    problems += whole.problems
    if labels is not None:
        problems += labels.faults(whole.counts(labels.as_colours))
        if not problems and surveys.keys() >= {"train", "val"}:
            problems += _absent_classes(splits["train"].folder, surveys, labels)
    return problems + _check_images(sizes)


def check_classes(splits: Mapping[str, ClassSplit], images: bool = True) -> list[Problem]:
    problems: list[Problem] = []
    files, held = {}, {}
    for name, split in splits.items():
        examples, flaws = split.parse()
        problems += flaws
        files[name], held[name] = [each.image for each in examples], in_label_order(examples)
    if "train" in splits:
        root, known = splits["train"].folder, splits["train"].folders()
        if len(known) < 2:
            message = f"{root}: has one class, {known[0]}, and a classifier needs two"
            problems.append(Problem("Too few classes", message, fatal=True))
        for name in held:
            for each in sorted({*held[name]} - {*held["train"]}):
                message = f"{root}: {each} has images in {name}, but none in train"
                is_fatal = name == "val" and each not in known
                problems.append(Problem(_UNSEEN[is_fatal], message, is_fatal))
        kind = "Classes with no image in val, which are left out of the score"
        lacking = sorted({*held["train"]} - {*held.get("val", known)})
        problems += [Problem(kind, f"{root}: {each}") for each in lacking]
    if images:
        scans, unreadable = scan_images(file for listed in files.values() for file in listed)
        problems += unreadable
        for name in files.keys() - {"train"}:
            problems += leaks(files.get("train", []), files[name], scans)
    return problems


def _absent_classes(folder: Path, surveys: Mapping[str, Survey], labels: Labels) -> list[Problem]:
    names = dict(zip(labels.values, labels.classes, strict=True))
    held = {
        split: [
            names[value] for value in surveys[split].values(labels.as_colours) if value in names
        ]
        for split in ("train", "val")
    }
    problems = [
        Problem(
            "Splits of fewer than two classes, on which a score means nothing",
            f"{folder}: its {split} masks hold no class but {(held[split] or ['the ignored'])[0]}",
            fatal=split == "train",
        )
        for split in held
        if len(held[split]) < 2
    ]
    kind = "Classes with no pixel in train, which cannot be learned"
    unseen = (name for name in held["val"] if name not in held["train"])
    return problems + [Problem(kind, f"{folder}: {name}") for name in unseen]


def _check_images(sizes: Mapping[str, Sizes]) -> list[Problem]:
    scans, problems = scan_images(file for files in sizes.values() for file in files)
    for name, files in sizes.items():
        problems += size_problems(files, scans)
        if name != "train" and "train" in sizes:
            problems += leaks(list(sizes["train"]), list(files), scans)
    return problems
