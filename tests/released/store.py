"""Stores a tiny run of each task with the installed release, and what that release made of it.

    python tests/released/store.py /runs tests/released/<commit> [RUN ...]

A run records where it was written, so give a first folder that says nothing about your machine.
Each run is stopped a few steps before its end, in the middle of an epoch.
"""

import json
import os
import shutil
import signal
import sys
from copy import deepcopy
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from mmengine.hooks import ParamSchedulerHook
from mmengine.runner import CheckpointLoader
from PIL import Image

from cmt_dense.cli import main
from cmt_dense.data.shapes import write_shape_masks, write_shapes

STEPS_LEFT = 3
WIDTHS = [6, 12, 16, 16]
ARCH = dict(stem_width=4, widths=WIDTHS, depths=[1] * 4, ffn_ratio=2, native_size=64, _delete_=True)
NECK = dict(in_channels=WIDTHS, out_channels=16)
RUNS = {
    "detection": (
        "retinanet_cmt_ti_small",
        "objects",
        dict(
            neck=NECK,
            bbox_head=dict(in_channels=16, feat_channels=16, stacked_convs=1),
            test_cfg=dict(max_per_img=5),
        ),
    ),
    "instance": (
        "mask_rcnn_cmt_ti_small",
        "objects",
        dict(
            neck=NECK,
            rpn_head=dict(in_channels=16, feat_channels=16),
            roi_head=dict(
                bbox_roi_extractor=dict(out_channels=16),
                bbox_head=dict(in_channels=16, fc_out_channels=16),
                mask_roi_extractor=dict(out_channels=16),
                mask_head=dict(in_channels=16, conv_out_channels=16, num_convs=1),
            ),
            train_cfg=dict(rcnn=dict(sampler=dict(num=32))),
            test_cfg=dict(rcnn=dict(max_per_img=5)),
        ),
    ),
    "semantic": (
        "transposed_cmt_ti_small",
        "masks",
        dict(decode_head=dict(in_channels=WIDTHS, channels=16)),
    ),
    "classification": (
        "classifier_cmt_ti_small",
        "classes",
        dict(head=dict(in_channels=WIDTHS[-1], hidden_channels=16)),
    ),
    # The light detector, on 16-bit images that have no val split.
    "light": (
        "light_det_cmt_n_small",
        "deep",
        dict(
            neck=dict(in_channels=WIDTHS[1:], out_channels=16),
            bbox_head=dict(in_channels=16),
            test_cfg=dict(max_per_img=5),
        ),
    ),
}
# Its own anchors are far too large, so the run fits others.
RUNS["anchors"] = deepcopy(RUNS["detection"])
RUNS["anchors"][2]["bbox_head"]["anchor_generator"] = dict(octave_base_scale=40)
PREDICTED = {"deep": "images", "objects": "val", "masks": "images/val", "classes": "val"}


def cli(*arguments):
    return main([str(argument) for argument in arguments])


def weights_of(checkpoint):
    return CheckpointLoader.load_checkpoint(str(checkpoint))["state_dict"]


def movement(first, last):
    """How far each convolution's weights moved, which follows from the optimizer's state too."""
    before, after = weights_of(first), weights_of(last)
    names = [name for name, tensor in before.items() if tensor.dim() == 4]
    return {name: torch.dist(before[name], after[name]).item() for name in names}


def write_data(folder):
    write_shapes(folder / "objects", train=8, val=3, side=64)
    write_shape_masks(folder / "masks", train=8, val=3, side=64)
    for split in ("train", "val"):
        labels = json.loads((folder / f"objects/annotations/{split}.json").read_text())
        for row in labels["annotations"][:16]:
            left, top, width, height = row["bbox"]
            name = labels["categories"][row["category_id"] - 1]["name"]
            (folder / "classes" / split / name).mkdir(parents=True, exist_ok=True)
            with Image.open(folder / f"objects/{split}/{row['image_id']:04}.png") as image:
                cell = image.crop((left, top, left + width, top + height))
            cell.save(folder / "classes" / split / name / f"{row['id']}.png")


def write_deep_copy(objects, folder):
    """The training split alone, in a narrow range of 16-bit grey."""
    (folder / "images").mkdir(parents=True)
    shutil.copy(objects / "annotations/train.json", folder / "labels.json")
    for path in (objects / "train").iterdir():
        with Image.open(path) as image:
            grey = np.asarray(image.convert("L"), np.uint16)
        Image.fromarray(3000 + 8 * grey).save(folder / "images" / path.name)


def store(task, folder):
    base, data, model = RUNS[task]
    config, run, results = folder / "tiny.py", folder / task / "run", folder / task
    config.write_text(
        f"_base_ = __import__('cmt_dense').config({base!r})\n"
        f"model = {dict(model, backbone=dict(arch=ARCH))}\n"
        "optim_wrapper = dict(optimizer=dict(lr=5e-3))\n"
    )
    epochs, schedule = 500 if task == "semantic" else 150, ParamSchedulerHook.after_train_iter

    def stop_near_the_end(hook, runner, **step):
        schedule(hook, runner, **step)
        if runner.max_iters - runner.iter - 1 == STEPS_LEFT:
            os.kill(os.getpid(), signal.SIGTERM)

    flags = ["--data", folder / "data" / data, "--image-size", 64, 64, "--seed", 0]
    flags += ["--epochs", epochs, "--batch-size", 8 if data == "classes" else 4]
    with patch.object(ParamSchedulerHook, "after_train_iter", stop_near_the_end):
        assert cli("train", config, "--work-dir", run, *flags) == 143
    (stopped,) = run.glob("step_*.pth")
    for path in run.iterdir():  # logs describe the machine, and the rest would only take room
        if path.is_dir():
            shutil.rmtree(path)
        elif path.name.startswith(("epoch_", ".", "training.png")):
            path.unlink()

    images = folder / "data" / data / PREDICTED[data]
    assert cli("predict", run, images, "--out", results / "predicted", "--no-pictures") == 0
    figures, scratch = {}, folder / "scratch"
    for checkpoint in (stopped, run / "best.pth"):
        assert cli("test", checkpoint, "--work-dir", scratch) == 0
        figures[checkpoint.name] = json.loads((scratch / "metrics.json").read_text())
    assert cli("export", run, "--out", scratch / "model.onnx") == 0
    assert cli("test", run, "--onnx", scratch / "model.onnx", "--work-dir", scratch) == 0
    exported = json.loads((scratch / "metrics.json").read_text())
    if task == "light":
        shutil.copy(scratch / "model.onnx", results)
        assert cli("export", run, "--out", scratch / "model.safetensors") == 0
        shutil.copy(scratch / "model.safetensors", results)
    shutil.copytree(run, scratch / "run")
    assert cli("train", scratch / "run", "--resume") == 0
    resumed = {
        "figures": json.loads((scratch / "run/metrics.json").read_text()),
        "movement": movement(stopped, scratch / f"run/epoch_{epochs}.pth"),
    }
    shutil.rmtree(scratch)
    config.unlink()
    document = {"data": data, "images": PREDICTED[data], "tested": figures}
    document |= {"exported": exported, "resumed": resumed}
    (results / "results.json").write_text(json.dumps(document, indent=1) + "\n")


if __name__ == "__main__":
    neutral, target = map(Path, sys.argv[1:3])
    names = sys.argv[3:] or list(RUNS)
    neutral.mkdir()
    write_data(neutral / "data")
    write_deep_copy(neutral / "data/objects", neutral / "data/deep")
    for unused in PREDICTED.keys() - {RUNS[name][1] for name in names}:
        shutil.rmtree(neutral / "data" / unused)
    for name in names:
        store(name, neutral)
    shutil.copytree(neutral, target, dirs_exist_ok=True)
    shutil.rmtree(neutral)
