"""A config swapped by hand, and one from `with_cmt`, through OpenMMLab's own scripts."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from cmt_dense import with_cmt
from tests.helpers import contents
from tests.plugin.stock import SWAPS, swapped


def detection(shapes):
    metainfo = "metainfo.classes=[circle,star,triangle]"
    settings = ["model.bbox_head.num_classes=3", "train_cfg.max_epochs=1"]
    for phase, split in (("train", "train"), ("val", "val"), ("test", "val")):
        files = [f"data_root={shapes}", f"ann_file=annotations/{split}.json"]
        files += [f"data_prefix.img={split}", metainfo]
        files += [f"pipeline.{2 if phase == 'train' else 1}.scale=(64,64)"]
        settings += [f"{phase}_dataloader.dataset.{setting}" for setting in files]
    settings += [f"{p}_evaluator.ann_file={shapes}/annotations/val.json" for p in ("val", "test")]
    return "atss", [*settings, "model.test_cfg.score_thr=0"], "epoch_1.pth", "coco/bbox_mAP: "


def segmentation(masks):
    settings = ["train_cfg.max_iters=2", "train_cfg.val_interval=2"]
    settings += ["model.data_preprocessor.size=(64,64)"]
    for phase, split in (("train", "train"), ("val", "val"), ("test", "val")):
        files = [f"data_root={masks}", "img_suffix=.png", f"data_prefix.img_path=images/{split}"]
        files += [f"data_prefix.seg_map_path=masks/{split}"]
        files += [f"pipeline.{2 if phase == 'train' else 1}.scale=(32,32)"]
        settings += [f"{phase}_dataloader.dataset.{setting}" for setting in files]
    return "pspnet", settings, "iter_2.pth", "mIoU: "


def run(*command):
    # mim starts whichever python is first on the path.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return subprocess.run(
        list(map(str, command)), capture_output=True, text=True, env={**os.environ, "PATH": path}
    )


def script(library, name):
    return [sys.executable, Path(find_spec(library).origin).parent / ".mim/tools" / f"{name}.py"]


@pytest.mark.parametrize("launcher", ["script", "mim"])
@pytest.mark.parametrize("library", ["mmdet", "mmseg"])
def test_stock_train_and_test(library, launcher, shapes, masks):
    if launcher == "mim" and not shutil.which("mim"):
        pytest.skip("needs openmim")
    name, settings, checkpoint, figure = (
        detection(shapes) if library == "mmdet" else segmentation(masks)
    )
    config = swapped(*SWAPS[name])
    if library == "mmseg":
        with_cmt(SWAPS[name][0], "n").dump(config)
    key = "outfile_prefix" if library == "mmdet" else "output_dir"
    settings += [f"val_evaluator.{key}=trained/found", f"test_evaluator.{key}=tested/found"]
    flags = ["--work-dir", "run", "--cfg-options", *settings]
    if launcher == "mim":
        train = ["mim", "train", library, config, "--gpus", 0]
        test = ["mim", "test", library, config, "--checkpoint", f"run/{checkpoint}"]
    else:
        train = [*script(library, "train"), config]
        test = [*script(library, "test"), config, f"run/{checkpoint}"]
    figures = []
    for command in (train, test):
        done = run(*command, *flags)
        assert done.returncode == 0, done.stderr
        figures.append(float(done.stdout.rpartition(figure)[2].split()[0]))
    assert figures[0] == figures[1]
    trained, tested = ({p.name: b for p, b in contents(d).items()} for d in ("trained", "tested"))
    assert trained == tested != {}
    assert b"[]" not in trained.values()
