"""Records what the installed release makes of the first release's runs and data.

    python tests/released/pin.py tests/released/<commit>/pinned.json

test_pinned.py calls the same functions, and compares their results with that file.
"""

import json
import os
import re
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from mmengine.runner import CheckpointLoader

import cmt_dense

FIRST_RELEASE = Path(__file__).resolve().with_name("e833143")
WIDTHS = [6, 12, 16, 16]
ARCH = dict(stem_width=4, widths=WIDTHS, depths=[1] * 4, ffn_ratio=2, native_size=64, _delete_=True)
# Each task's data, its recipe, and the part that reads the backbone's maps.
TASKS = {
    "detection": ("objects", "light_det_cmt_n_small", dict(neck=dict(in_channels=WIDTHS[1:]))),
    "instance": ("objects", "light_ins_cmt_n_small", dict(neck=dict(in_channels=WIDTHS[1:]))),
    "semantic": ("masks", "light_seg_cmt_n_small", dict(decode_head=dict(in_channels=WIDTHS))),
    "classification": ("classes", "classifier_cmt_ti_small", dict(head=dict(in_channels=16))),
}


def seeded_weights(task, release):
    """The norm of each convolution's weights, after a few steps from a fixed seed."""
    data, recipe, parts = TASKS[task]
    config = Path("tiny.py")
    config.write_text(
        f"_base_ = __import__('cmt_dense').config({recipe!r})\n"
        f"model = {dict(parts, backbone=dict(arch=ARCH))}\n"
    )
    flags = dict(image_size=64, epochs=2, batch_size=4, seed=0)
    cmt_dense.train(config, data=release / "data" / data, work_dir="seeded", **flags)
    weights = CheckpointLoader.load_checkpoint("seeded/epoch_2.pth")["state_dict"]
    return {name: tensor.norm().item() for name, tensor in weights.items() if tensor.dim() == 4}


def evaluation(task, release):
    """Every figure of `test`, and the cells of its report's tables."""
    metrics = cmt_dense.evaluate(release / task / "run", work_dir="tested")
    page = Path("tested/report.html").read_text(encoding="utf-8")
    cells = [re.sub("<.*?>", "", cell).strip() for cell in re.findall("<td.*?</td>", page, re.S)]
    return {"metrics": metrics, "cells": [cell for cell in cells if str(release) not in cell]}


def inspection(task, release):
    """The scores and intervals of `compare`, and the surest suspects of `review`."""
    run = release / task / "run"
    (compared,) = cmt_dense.compare([run], out="compared").runs
    scores = {"": compared.score, **compared.by_class}
    suspects = cmt_dense.review(run, out="reviewed").suspects[:5]
    return {
        "scores": {name: [score.value, *score.interval] for name, score in scores.items()},
        "suspects": [[row["file_name"], row["kind"], row["score"]] for row in suspects],
    }


def check_report(task, release):
    report = cmt_dense.check(release / "data" / TASKS[task][0], task=task)
    text = json.dumps({"text": report.text(), **report.to_json()})
    return json.loads(text.replace(str(release), ""))


RESULTS = (seeded_weights, evaluation, inspection, check_report)

if __name__ == "__main__":
    out, pinned = Path(sys.argv[1]).resolve(), {}
    for task in TASKS:
        with TemporaryDirectory() as folder:
            os.chdir(folder)
            release = shutil.copytree(FIRST_RELEASE, Path("release").resolve())
            pinned[task] = {result.__name__: result(task, release) for result in RESULTS}
            os.chdir(out.parent)
    out.write_text(json.dumps(pinned, indent=1) + "\n")
