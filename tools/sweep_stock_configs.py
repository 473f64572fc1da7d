"""Puts CMT into one ResNet config from every family of mmdet and mmseg, and tries it.

    python tools/sweep_stock_configs.py                # every family
    python tools/sweep_stock_configs.py mmdet::tood    # some of them

Each config goes the way that a user's would, on generated shapes. It takes one training step with
`--arch n --data`, is scored, is saved as a safetensors file, and predicts from that file.
"""

import argparse
import contextlib
import io
import json
import math
import multiprocessing
import re
import time
import traceback
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from mmengine.config import Config

import cmt_dense
from cmt_dense.compat.checkpoint import read_checkpoint
from cmt_dense.compat.configs import stock_config
from cmt_dense.data.shapes import write_shape_masks, write_shapes
from cmt_dense.errors import first_line
from cmt_dense.runs.config_tree import dicts_in, settings_in
from cmt_dense.tasks.image_size import resize_step

OTHER_INPUTS = {
    "video": "bytetrack deepsort mask2former_vis masktrack_rcnn ocsort qdtrack sort strongsort",
    "pairs of people": "reid",
    "text": "glip grounding_dino mm_grounding_dino san vpd",
    "proposals from another model": "fast_rcnn",
    "unlabelled images too": "soft_teacher",
}
NO_FAMILIES = ("_base_", "common", "misc")  # parts of configs, and wrappers around Detectron2
# Where the shortest name is a baseline without the family's own part, or is not a whole detector.
CHOSEN = {
    "mmdet::cascade_rpn": "cascade-rpn_faster-rcnn_r50-caffe_fpn_1x_coco",
    "mmdet::guided_anchoring": "ga-retinanet_r50_fpn_1x_coco",
    "mmdet::libra_rcnn": "libra-faster-rcnn_r50_fpn_1x_coco",
    "mmdet::nas_fpn": "retinanet_r50_nasfpn_crop640-50e_coco",
    "mmdet::simple_copy_paste": (
        "mask-rcnn_r50_fpn_rpn-2conv_4conv1fc_syncbn-all_32xb2-ssj-scp-90k_coco"
    ),
}
# The stock sizes are for GPUs. These only make the step cheap, or spare it CUDA or a download.
_CHEAPER = {
    r".*(rcnn|rcnn\.\d)\.sampler\.num": 16,
    r".*(rpn|rpn_proposal)\.max_per_img": 40,
    r".*rcnn\.max_per_img": 10,
    r".*train_cfg\.num_points": 100,
    r".*\.num_proposals": 10,
    r"model\.(num_queries|test_cfg\.max_per_img)": 100,
    r"model\.teacher_ckpt": None,
    r"train_dataloader\..*\.times": 1,
    r"optim_wrapper\.type": "OptimWrapper",
}
_CROWDED_SEED = 1
_DETECTED_SIZE = (160, 128)
_SEGMENTED_SIZE = (256, 64)


def families() -> Iterator[tuple[str, Path]]:
    """Yields each family's name, and its folder."""
    for package in ("mmdet", "mmseg"):
        root = stock_config(f"{package}::")
        assert root is not None
        for folder in sorted(root.iterdir()):
            if folder.is_dir() and folder.name not in NO_FAMILIES:
                yield f"{package}::{folder.name}", folder


def resnet_config(family: str, folder: Path) -> Path | None:
    """Returns the family's config for ResNet-50, or else for another ResNet."""
    if family in CHOSEN:
        return folder / f"{CHOSEN[family]}.py"
    files = sorted(folder.rglob("*.py"), key=lambda x: ("r50" not in x.name, len(x.name), x.name))
    for file in files:
        backbone = Config.fromfile(file).get("model", {}).get("backbone")
        if any(re.search(r"ResNet(V1.)?$", str(part.get("type"))) for part in dicts_in(backbone)):
            return file
    return None


def write_data(folder: Path) -> None:
    write_shapes(folder / "mmdet", train=2, val=1, side=128)
    write_shape_masks(folder / "mmseg", train=2, val=1, side=128)
    # CrowdDet takes a single class, and two or more objects in every image.
    write_shapes(folder / "crowd", train=2, val=1, side=128, seed=_CROWDED_SEED)
    for file in (folder / "crowd" / "annotations").iterdir():
        labels = json.loads(file.read_bytes())
        labels["categories"] = [{"id": 1, "name": "shape"}]
        labels["annotations"] = [each | {"category_id": 1} for each in labels["annotations"]]
        file.write_text(json.dumps(labels), encoding="utf-8")


def try_config(config: str, data: Path, out: Path) -> None:
    """Raises unless the config trains, scores, is saved and predicts with CMT."""
    is_detector = config.startswith("mmdet")
    data = data / ("crowd" if "crowddet" in config else "mmdet" if is_detector else "mmseg")
    stock = Config.fromfile(stock_config(config))
    cheaper = {
        place: value
        for place, _ in settings_in(stock.to_dict())
        for pattern, value in _CHEAPER.items()
        if re.fullmatch(pattern, place)
    }
    size = _DETECTED_SIZE if is_detector else _SEGMENTED_SIZE
    run = cmt_dense.train(
        config,
        arch="n",
        data=data,
        work_dir=out / "run",
        epochs=1,
        batch_size=2,
        image_size=size if resize_step(stock) else None,
        workers=0,
        seed=0,
        device="cpu",
        cfg_options=cheaper,
    )
    if not any(math.isfinite(figure) for figure in run.metrics.values()):
        raise AssertionError("it gave no score")
    states = read_checkpoint(run.checkpoint)["optimizer"]["state"].values()
    if not any(x["exp_avg"].shape == (8, 3, 3, 3) and x["exp_avg"].any() for x in states):
        raise AssertionError("no gradient reached CMT's first layer")
    model = cmt_dense.export(run, out / "model.safetensors")
    cmt_dense.Predictor(model, device="cpu")(min(data.rglob("*.png")))


def _outcome(config: str, data: Path, tries_onnx: bool, is_verbose: bool) -> dict[str, Any]:
    outcome: dict[str, Any] = {"config": config, "failure": None}
    printed = io.StringIO()
    with TemporaryDirectory() as folder:
        try:
            with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
                try_config(config, data, Path(folder))
                if tries_onnx:
                    outcome["onnx"] = _onnx_outcome(Path(folder))
        except Exception as error:
            outcome["failure"] = f"{type(error).__name__}: {first_line(error)}"
            if is_verbose:
                traceback.print_exc()
    return outcome


def _onnx_outcome(folder: Path) -> str:
    try:
        cmt_dense.export(folder / "run", folder / "model.onnx")
    except cmt_dense.UserError as error:
        return str(error).partition(": ")[2]
    return "exported"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("families", nargs="*", help="such as mmdet::tood; by default, all")
    parser.add_argument("--onnx", action="store_true", help="also say what ONNX export does")
    parser.add_argument("--verbose", action="store_true", help="print each failure's traceback")
    parser.add_argument("--out", type=Path, metavar="FILE.json", help="a new file for the outcomes")
    arguments = parser.parse_args()
    known = dict(families())
    if unknown := {*arguments.families} - {*known}:
        parser.error(f"no such family: {', '.join(sorted(unknown))}")
    if arguments.out and arguments.out.exists():
        parser.error(f"{arguments.out}: exists already")
    left_out = {name: why for why, names in OTHER_INPUTS.items() for name in names.split()}
    for module in ("mmdet.models", "mmseg.models", "mmdet.datasets", "mmseg.datasets"):
        import_module(module)  # once, before the processes fork
    outcomes = {}
    # A process for each config, so that none sees what another has changed.
    with (
        TemporaryDirectory() as data,
        multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool,
    ):
        write_data(Path(data))
        for family in arguments.families or known:
            if (why := left_out.get(known[family].name)) is not None:
                print(f"{family}: left out, since it needs {why}")
            elif (file := resnet_config(family, known[family])) is None:
                print(f"{family}: left out, since it has no ResNet config")
            else:
                config = f"{family}/{file.relative_to(known[family]).as_posix()}"
                started = time.monotonic()
                task = config, Path(data), arguments.onnx, arguments.verbose
                outcomes[family] = outcome = pool.apply(_outcome, task)
                onnx = f". ONNX: {outcome['onnx']}" if "onnx" in outcome else ""
                result = f"FAILS, {outcome['failure']}" if outcome["failure"] else f"works{onnx}"
                print(f"{config} ({time.monotonic() - started:.0f} s): {result}", flush=True)
    working = sum(outcome["failure"] is None for outcome in outcomes.values())
    print(f"{working} of {len(outcomes)} families work")
    if arguments.out:
        arguments.out.write_text(json.dumps(outcomes, indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
