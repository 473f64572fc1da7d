"""The demos, which train each task's recommended recipe on generated shapes and draw results."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cmt_dense.data.shapes import MASK_CLASSES, write_shape_masks, write_shapes
from cmt_dense.errors import UserError
from cmt_dense.inference.predictor import Predictor
from cmt_dense.media.images import read_image
from cmt_dense.runs import work_dir
from cmt_dense.runs.run import Run
from cmt_dense.tasks.building import device_for_run
from cmt_dense.tasks.setup import load_config
from cmt_dense.training.train import train
from cmt_dense.viz.drawing import contact_sheet

_SIDE = 128
_SHOWN = 12
_PICTURE_SIDE = 320


@dataclass(frozen=True)
class Demo:
    config: str
    sheet: str
    train_images: int = 600
    epochs: int = 4
    val_images: int = 100
    write: Callable[[Path, int, int, int], None] = write_shapes
    val_folder: str = "val"
    classes: Sequence[str] | None = None
    results: str = "val_evaluator.outfile_prefix"  # the config key for saving val predictions
    cfg_options: Mapping[str, Any] = field(default_factory=dict)


DEMOS = {
    "detection": Demo("light_det_cmt_micro", "detections.png"),
    "instance": Demo("light_ins_cmt_micro", "instances.png"),
    "semantic": Demo(
        "light_seg_cmt_micro",
        "labels.png",
        write=write_shape_masks,
        val_folder="images/val",
        classes=MASK_CLASSES,
        results="val_evaluator.output_dir",
    ),
}


def run_demo(folder: Path | None = None, task: str = "detection", device: str | None = None) -> Run:
    """Generates data, trains on it, and scores and draws images that training never saw."""
    demo = DEMOS[task]
    folder = folder or work_dir.unused(Path("work_dirs", "demo"))
    data = folder / "data"
    results = folder.resolve() / "val"
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder}: not an empty folder. Pass another --work-dir")
    device = str(device_for_run(device, load_config(demo.config), "none"))  # before any writing
    demo.write(data, demo.train_images, demo.val_images, _SIDE)
    run = train(
        demo.config,
        work_dir=folder,
        data=data,
        classes=demo.classes,
        epochs=demo.epochs,
        image_size=(_SIDE, _SIDE),
        seed=0,
        device=device,
        cfg_options={**demo.cfg_options, demo.results: str(results)},
    )
    _save_pictures(folder, demo, device)
    return run


def _save_pictures(folder: Path, demo: Demo, device: str) -> None:
    predictor = Predictor(folder, device=device)
    pictures = []
    (folder / "pictures").mkdir()
    for file in sorted((folder / "data" / demo.val_folder).iterdir())[:_SHOWN]:
        pictures.append(predictor(file).draw(read_image(file), _PICTURE_SIDE))
        pictures[-1].save(folder / "pictures" / file.name)
    contact_sheet(pictures, columns=4).save(folder / demo.sheet)
