"""The demos: each task's small recipe on generated shapes, and pictures of what it finds."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import count, islice
from pathlib import Path
from typing import Any

from cmt_dense.data.shapes import MASK_CLASSES, write_shape_masks, write_shapes
from cmt_dense.engine.config_tree import load_config
from cmt_dense.engine.demo_pictures import label_pictures, object_pictures
from cmt_dense.engine.devices import device_for_run
from cmt_dense.engine.training import TrainOptions, train
from cmt_dense.errors import UserError
from cmt_dense.viz.boxes import contact_sheet
from cmt_dense.viz.masks import with_legend

_SIDE = 96
_SHOWN = 12


@dataclass(frozen=True)
class Demo:
    config: str
    sheet: str
    train_images: int
    epochs: int
    batch_size: int = 8
    val_images: int = 100
    cfg_options: Mapping[str, Any] = field(default_factory=dict)


DEMOS = {
    "detection": Demo("retinanet_cmt_ti_small", "detections.png", train_images=1200, epochs=4),
    "instance": Demo(
        "mask_rcnn_cmt_ti_small",
        "instances.png",
        train_images=1600,
        epochs=2,
        batch_size=4,
        cfg_options={"optim_wrapper.optimizer.lr": 1e-3, "model.train_cfg.rcnn.sampler.num": 32},
    ),
    "semantic": Demo("transposed_cmt_ti_small", "labels.png", train_images=1200, epochs=2),
}


def run_demo(
    folder: Path | None = None, task: str = "detection", device: str | None = None
) -> tuple[Path, dict[str, Any]]:
    """Returns the work directory and the figures on images that training never saw."""
    demo, is_semantic = DEMOS[task], task == "semantic"
    folder = folder or _unused_folder()
    data, results = folder / "data", folder.resolve() / "val"
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder}: not an empty folder. Pass another --work-dir")
    device = str(device_for_run(device, load_config(demo.config), "none"))  # before any writing
    write = write_shape_masks if is_semantic else write_shapes
    write(data, demo.train_images, demo.val_images, _SIDE)
    output = "val_evaluator.output_dir" if is_semantic else "val_evaluator.outfile_prefix"
    options = TrainOptions(
        work_dir=folder,
        data=data,
        classes=MASK_CLASSES if is_semantic else None,
        epochs=demo.epochs,
        batch_size=demo.batch_size,
        image_size=(_SIDE, _SIDE),
        seed=0,
        device=device,
        cfg_options={**demo.cfg_options, output: str(results)},
    )
    metrics = train(demo.config, options).metrics
    _save_pictures(folder, task)
    return folder, metrics


def _unused_folder() -> Path:
    names = (f"demo_{number}" if number > 1 else "demo" for number in count(1))
    return next(path for name in names if not (path := Path("work_dirs", name)).exists())


def _save_pictures(folder: Path, task: str) -> None:
    if task == "semantic":
        drawn = label_pictures(folder / "data", folder / "val")
    else:
        masks = folder / "val.segm.json" if task == "instance" else None
        drawn = object_pictures(folder / "data", folder / "val.bbox.json", masks)
    pictures = dict(islice(drawn, _SHOWN))
    (folder / "pictures").mkdir()
    for name, picture in pictures.items():
        picture.save(folder / "pictures" / name)
    if task == "semantic":
        names = dict(enumerate(MASK_CLASSES[1:], 1))
        sheet = with_legend(contact_sheet(list(pictures.values()), columns=3), names)
    else:
        sheet = contact_sheet(list(pictures.values()), columns=4)
    sheet.save(folder / DEMOS[task].sheet)
