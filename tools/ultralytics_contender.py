"""Trains, runs and exports an Ultralytics model, for accuracy_benchmark.py.

It runs in Ultralytics' own environment. That package is under the AGPL, and is no dependency of
ours.
"""

import argparse
import json
import os
import shutil
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from PIL import Image
from pycocotools import mask as rle

# These let a short run on a CPU take many steps. Left to itself, Ultralytics may choose an
# optimizer that is ten times as slow there.
_SETTINGS = dict(batch=8, nbs=8, warmup_epochs=1, close_mosaic=2, cache=True, optimizer="AdamW")
_FROM_SCRATCH = "yolo26n"
_SUFFIXES = {"detection": "", "instance": "-seg", "semantic": "-sem"}  # of a model's name
# The last layer that gives YOLOv5n each of the other tasks: its inputs, repeats, type and options.
_V5_HEADS = {
    "instance": [[17, 20, 23], 1, "Segment", ["nc", 32, 256]],
    "semantic": [[17, 20], 1, "SemanticSegment", ["nc"]],
}
_OLD_MODEL = "models.yolo."  # what a file of the separate YOLOv5 repository pickles
_OLD_HEAD = "model.24."


class _StandIn(torch.nn.Module):
    def __init__(self, *_: Any) -> None:
        super().__init__()

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):  # any other is NumPy's, and holds no weights
            super().__setstate__(state)


def old_yolov5_tensors(file: Path) -> dict[str, torch.Tensor] | None:
    """Returns the backbone and neck in a file of the YOLOv5 repository, or None for another file.

    Every class in the pickle stands for an empty module, so none of its code runs.
    """
    names = torch.serialization.get_unsafe_globals_in_checkpoint(file)
    if not any(name.startswith(_OLD_MODEL) for name in names):
        return None
    stand_ins: Any = [(type("StandIn", (_StandIn,), {}), name) for name in names]
    with torch.serialization.safe_globals(stand_ins):
        state = torch.load(file, "cpu", weights_only=True)["model"].state_dict()
    return {name: x.float() for name, x in state.items() if not name.startswith(_OLD_HEAD)}


def starting_model(options: argparse.Namespace) -> Any:
    from ultralytics import YOLO

    if options.weights is None:
        return YOLO(f"{_FROM_SCRATCH}{_SUFFIXES[options.task]}.yaml")
    if (tensors := old_yolov5_tensors(options.weights)) is None:
        return YOLO(options.weights)
    model = YOLO("yolov5n.yaml")
    if options.task in _V5_HEADS:
        layout = model.model.yaml
        layout["head"][-1] = _V5_HEADS[options.task]
        file = options.out / f"yolov5n{_SUFFIXES[options.task]}.yaml"
        file.write_text(yaml.safe_dump(layout), "utf-8")
        model = YOLO(file)

    def load(trainer: Any) -> None:
        for each in (trainer.model, trainer.ema.ema):
            if unknown := each.load_state_dict(tensors, strict=False).unexpected_keys:
                raise ValueError(f"{options.weights}: is not YOLOv5n, which has no {unknown[0]}")

    model.add_callback("on_train_start", load)
    return model


def train(options: argparse.Namespace) -> None:
    description = options.yolo / "data.yaml"
    if options.task == "semantic":
        names = (options.yolo / "class_names.txt").read_text("utf-8").splitlines()
        facts = dict(train="images/train", val="images/val", masks_dir="masks", names=names)
        description.write_text(yaml.safe_dump(facts), "utf-8")
    classes = len(yaml.safe_load(description.read_bytes())["names"])
    model = starting_model(options)
    # Ultralytics would use one thread fewer than the machine has cores.
    threads = len(os.sched_getaffinity(0))
    model.add_callback("on_train_start", lambda _: torch.set_num_threads(threads))
    model.train(
        data=description,
        time=options.seconds / 3600,
        imgsz=options.size,
        seed=options.seed,
        device=options.device,
        project=options.out,
        name="run",
        lr0=0.01 / (4 + classes),  # its own rule for AdamW
        warmup_bias_lr=0.0,  # likewise
        val=False,
        plots=False,
        **_SETTINGS,
    )


def predict(options: argparse.Namespace) -> None:
    (_write_masks if options.truth.is_dir() else _write_objects)(options)


def _write_masks(options: argparse.Namespace) -> None:
    model = _trained(options)
    options.file.mkdir(exist_ok=True)
    for image in options.images.iterdir():
        (found,) = model(image, verbose=False, imgsz=options.size, device=options.device)
        labels = np.asarray(found.semantic_mask.data.cpu(), np.uint8)
        Image.fromarray(labels).save(options.file / f"{image.stem}.png")


def _write_objects(options: argparse.Namespace) -> None:
    """Writes COCO results, with the settings that Ultralytics' own scoring uses."""
    from ultralytics.utils import nms

    # Its `predict` keeps only a box's best class, which can leave a rare class with an AP of 0.
    nms.non_max_suppression = partial(nms.non_max_suppression, multi_label=True)
    truth = json.loads(options.truth.read_bytes())
    categories = [each["id"] for each in truth["categories"]]
    model = _trained(options)
    settings = dict(conf=0.001, imgsz=options.size, device=options.device, retina_masks=True)
    rows = []
    for image in truth["images"]:
        (found,) = model(options.images / image["file_name"], verbose=False, **settings)
        for number, (left, top, right, bottom, score, label) in enumerate(
            found.boxes.data.tolist()
        ):
            row = {"image_id": image["id"], "category_id": categories[int(label)], "score": score}
            row["bbox"] = [left, top, right - left, bottom - top]
            if found.masks is not None:
                code = rle.encode(np.asfortranarray(found.masks.data[number].cpu(), np.uint8))
                row["segmentation"] = code | {"counts": code["counts"].decode()}
            rows.append(row)
    options.file.write_text(json.dumps(rows), "utf-8")


def export(options: argparse.Namespace) -> None:
    model = _trained(options)
    # A model that was trained to need no NMS is faster without it.
    needs_nms = model.task != "semantic" and not hasattr(model.model.model[-1], "one2one_cv2")
    shutil.move(model.export(format="onnx", imgsz=options.size, nms=needs_nms), options.file)


def _trained(options: argparse.Namespace) -> Any:
    from ultralytics import YOLO

    return YOLO(options.out / "run" / "weights" / "last.pt")


def main() -> None:
    steps = {step.__name__: step for step in (train, predict, export)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("step", choices=steps)
    for name in ("out", "yolo", "weights", "truth", "images", "file"):
        parser.add_argument(f"--{name}", type=Path)
    for name in ("size", "seed", "seconds"):
        parser.add_argument(f"--{name}", type=int)
    parser.add_argument("--device")
    parser.add_argument("--task", choices=_SUFFIXES)
    options = parser.parse_args()

    # Keep it offline, and away from the user's own settings.
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", ORT_DISABLE_TELEMETRY="1")
    os.environ["YOLO_CONFIG_DIR"] = str(options.out)
    import ultralytics.data.utils

    ultralytics.settings.update(sync=False)
    ultralytics.data.utils.check_font = lambda *_: None  # it downloads one, for plots
    steps[options.step](options)


if __name__ == "__main__":
    main()
