"""--finetune, --accumulate, --max-time, --max-objects, and what a run leaves to look at."""

import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import cmt_dense
from cmt_dense.compat.checkpoint import read_checkpoint
from cmt_dense.data.shapes import write_shape_masks
from cmt_dense.models.backbone.stem import Stem
from cmt_dense.options.values import duration
from cmt_dense.run_files import last_checkpoint
from cmt_dense.runner import loops, time_budget
from cmt_dense.tasks import task_named
from cmt_dense.tasks.setup import load_config
from cmt_dense.viz.plots import plot_training
from tests import exports, published
from tests.helpers import (
    cli,
    edited_copy,
    last_weights,
    log_of,
    logged_steps,
    metrics_of,
    quick_train,
    read,
    tiny_config,
)

EVERY_STEP = "default_hooks = dict(logger=dict(interval=1))\n"
BY_STEPS = """
train_cfg = dict(_delete_=True, type="IterBasedTrainLoop", max_iters=80, val_interval=80)
train_dataloader = dict(sampler=dict(type="InfiniteSampler"))
param_scheduler = [dict(type="CosineAnnealingLR", by_epoch=False, end=80)]
default_hooks["checkpoint"] = dict(by_epoch=False, interval=20)
log_processor = dict(by_epoch=False)
"""
STILL = ("--cfg-options", "optim_wrapper.optimizer.lr=0")


def changed_layers(first, second):
    before, after = last_weights(first), last_weights(second)
    learned = (name for name in before if name.endswith(("weight", "bias", "table")))
    return {n.rpartition(".")[0] for n in learned if not torch.equal(before[n], after[n])}


def rename(document):
    document["categories"][0]["name"] = "ring"


def add_class(document):
    document["categories"].append({"id": 9, "name": "ring"})


@pytest.mark.parametrize(
    ("family", "edit", "fresh"),
    [
        ("detector", lambda document: None, set()),
        ("detector", rename, {"bbox_head.retina_cls"}),
        (
            "instance_segmenter",
            add_class,
            {"roi_head.bbox_head.fc_cls", "roi_head.mask_head.conv_logits"},
        ),
    ],
    ids=["the same classes", "as many others", "one more"],
)
def test_fine_tuning_a_detector_keeps_all_but_the_class_layers(
    family, edit, fresh, shapes, request
):
    first = request.getfixturevalue(family)
    config = first.with_name("tiny.py")
    data = edited_copy(shapes, "data", edit)
    assert quick_train(config, data, "second", "--finetune", first, "--seed", 5, *STILL) == 0
    assert changed_layers(first, "second") == fresh
    said = log_of("second").partition("Fine-tuning from")[2].splitlines()[0]
    assert all(layer in said for layer in fresh)
    assert ("start anew" in said) == bool(fresh)
    assert "too good" not in log_of("second")


def test_fine_tuning_a_segmenter_from_its_work_directory(masks, tmp_path):
    config = tiny_config(tmp_path, "dilated_cmt_ti_small")
    assert quick_train(config, masks, "first", "--classes", *"abcd") == 0
    for path in (shutil.copytree(masks, Path("data")) / "masks").rglob("*.png"):
        Image.open(path).point(lambda label: 255 * (label > 0)).save(path)
    flags = ("--data", "data", "--work-dir", "second", *STILL)
    assert cli("train", "first", "--finetune", "first/best.pth", *flags) == 0
    assert changed_layers("first", "second") == {"decode_head.conv_seg"}
    assert "these start anew: background, foreground" in log_of("second")


@pytest.mark.parametrize("flag", ["--finetune", "--cfg-options"])
def test_fine_tuning_never_starts_from_a_random_backbone(flag, shapes, tmp_path, capsys):
    published.save("classifier.pth", {"relative_pos_a": torch.zeros(1)})
    torch.save({"state_dict": {"backbone.conv1.weight": torch.zeros(1)}}, "resnet.pth")
    for name, message in (("classifier", "as --pretrained"), ("resnet", "the config's backbone")):
        value = f"{'load_from=' * (flag == '--cfg-options')}{name}.pth"
        assert quick_train(tiny_config(tmp_path), shapes, "run", flag, value) == 2
        assert message in capsys.readouterr().err


def test_a_batch_in_uneven_parts_takes_the_step_of_the_whole(masks, tmp_path, monkeypatch):
    # With nothing that depends on the batch as a whole, the two must agree.
    extra = """
model["backbone"]["norm_eval"] = True
model["decode_head"].update(norm_cfg=None, loss_decode=dict(type="CrossEntropyLoss"))
optim_wrapper = dict(_delete_=True, optimizer=dict(type="SGD", lr=0.1))
"""
    config = tiny_config(tmp_path, "transposed_cmt_ti_small", EVERY_STEP + extra)
    assert quick_train(config, masks, "whole") == 0
    sizes, forward = [], Stem.forward
    monkeypatch.setattr(Stem, "forward", lambda stem, x: sizes.append(len(x)) or forward(stem, x))
    assert quick_train(config, masks, "parts", "--accumulate", 3) == 0
    assert sizes[:6] == [2, 1, 1] * 2
    torch.testing.assert_close(last_weights("parts"), last_weights("whole"), atol=1e-4, rtol=1e-3)
    whole, parts = ([row["loss"] for row in logged_steps(run)] for run in ("whole", "parts"))
    assert parts == pytest.approx(whole, rel=1e-3)
    assert whole[0] > whole[1]


@pytest.mark.parametrize("recovers", [False, True])
def test_max_time_runs_the_whole_schedule_in_fewer_steps(recovers, shapes, monkeypatch, capsys):
    taken, learn = [], loops.ResumableLoop._learn

    def timed(loop, batch):
        taken.append(3 if recovers and len(taken) > 15 else 30)
        return learn(loop, batch)

    monkeypatch.setattr(loops.ResumableLoop, "_learn", timed)
    monkeypatch.setattr(time_budget.TimeBudget, "spent", property(lambda _: sum(taken)))
    config = tiny_config(".", extra=EVERY_STEP)
    assert quick_train(config, shapes, "run", "--max-time", "10m", epochs=40) == 0
    assert 560 < sum(taken) <= 600
    rates = [row["lr"] for row in logged_steps("run")]
    assert (len(taken) > len(rates)) == recovers  # some were made up, with the schedule held
    assert max(rates) > 9e-4
    assert rates[-1] < 5e-5
    assert read_checkpoint("run/epoch_40.pth")["meta"]["iter"] == 80
    assert "coco/bbox_mAP" in metrics_of("run")

    warning = f"To keep to --max-time, {80 - len(taken)} of 80 steps were left out"
    assert f"WARNING - {warning}" in log_of("run")
    assert f"Warning: {warning}" in capsys.readouterr().out.rpartition("COCO box mAP")[2]
    assert cli("test", "run") == 0
    assert warning in Path("run/test/report.html").read_text()


def test_an_option_that_nothing_reads_is_named_at_the_start_and_at_the_end(shapes, capsys):
    assert quick_train(tiny_config("."), shapes, "run", "--cfg-options", "optimizer.lr=0.5") == 0
    printed = capsys.readouterr()
    for text in (printed.err, printed.out.splitlines()[-3], log_of("run")):
        assert "The nearest real key is optim_wrapper.optimizer.lr" in text


@pytest.mark.parametrize("parent", ["whole", "without its record", "without its data"])
def test_fine_tuning_warns_of_val_images_that_the_parent_saw(parent, detector, shapes, capsys):
    first = shutil.copytree(detector, Path("first"))
    if parent == "without its record":
        (first / "trained_on.npz").unlink()
    if parent == "without its data":
        checkpoint = read_checkpoint(first / "epoch_1.pth")
        ours = checkpoint["meta"]["cmt_dense"]
        ours["config"] = ours["config"].replace(str(shapes), "/gone")
        torch.save(checkpoint, first / "epoch_1.pth")
    for old, new in (("train", "val"), ("val", "train")):  # as a new export may deal them
        exports.coco(shapes, old, f"data/annotations/{new}.json", f"data/{new}")
    assert quick_train(tiny_config("."), "data", "second", "--finetune", first) == 0
    if parent == "without its record":
        assert "so val may hold some" in log_of("second")
    else:
        assert "starting weights were trained on, which flatter the score (8)" in log_of("second")
        assert "figures are too good" in capsys.readouterr().out.splitlines()[-3]


def test_durations():
    texts = ("90", "90s", "1.5m", "2min", "1h30m", "1:30:00", "2d")
    assert [duration(text) for text in texts] == [90, 90, 90, 120, 5400, 5400, 172800]
    for text in ("", "0", "1h30", "1:30", "-5m", "soon"):
        with pytest.raises(ValueError, match="must be a time"):
            duration(text)


def test_a_crowded_image_raises_both_limits(shapes, tmp_path):
    def crowd(document):
        boxes = ([x, y, 12, 12] for x in range(0, 45, 3) for y in range(0, 50, 5))
        document["annotations"] = [dict(image_id=1, category_id=1, bbox=box) for box in boxes]

    config = tiny_config(tmp_path, extra="model['test_cfg'] = dict(score_thr=0)")
    assert quick_train(config, edited_copy(shapes, "data", crowd, ["val"]), "run") == 0
    written = ("--cfg-options", "test_evaluator.outfile_prefix=found")
    assert cli("test", "run", *written) == 0
    assert "score as missed" not in log_of("run") + log_of("run/test")
    found = json.loads(Path("found.bbox.json").read_text())
    assert sum(row["image_id"] == 1 for row in found) > 100
    # At a limit other than 100, pycocotools' own summary gives -1 for mAP.
    figures = metrics_of("run/test")
    assert figures["coco/bbox_mAP"] == pytest.approx(figures["coco/bbox_AP/circle"])
    assert figures["coco/bbox_AR@300"] > figures["coco/bbox_AR@10"]


def test_a_run_leaves_its_best_weights_a_plot_and_tensorboard_events(shapes, tmp_path, monkeypatch):
    monkeypatch.setattr("cmt_dense.runner.hooks.plot_training", plot_training)  # the real one
    scores = iter([0.2, 0.5, 0.1])
    monkeypatch.setattr(
        "cmt_dense.CocoMetric.compute_metrics", lambda *_: {"bbox_mAP": next(scores)}
    )
    backends = "visualizer = dict(vis_backends=[dict(type='TensorboardVisBackend')])\n"
    config = tiny_config(tmp_path, extra=EVERY_STEP + backends + "train_cfg = dict(val_interval=1)")
    assert quick_train(config, shapes, "run", epochs=3) == 0
    best, second = (read_checkpoint(f"run/{name}.pth") for name in ("best", "epoch_2"))
    torch.testing.assert_close(best["state_dict"], second["state_dict"])
    assert metrics_of("run") == {"coco/bbox_mAP": 0.1}

    events = EventAccumulator(str(next(Path("run").glob("*/vis_data")))).Reload()
    assert [event.step for event in events.Scalars("loss")] == [1, 2, 3, 4, 5, 6]
    assert [e.value for e in events.Scalars("coco/bbox_mAP")] == pytest.approx([0.2, 0.5, 0.1])
    with Image.open("run/training.png") as plot:
        middle = plot.convert("RGB").crop((plot.width // 3, 0, 2 * plot.width // 3, plot.height))
    assert (0xE6, 0x9F, 0x00) in {colour for _, colour in middle.getcolors(10**6)}


def test_a_missing_back_end_is_named(shapes, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "wandb", None)
    config = tiny_config(
        tmp_path, extra="visualizer = dict(vis_backends=[dict(type='WandbVisBackend')])"
    )
    assert quick_train(config, shapes, "run") == 2
    assert "pip install wandb" in capsys.readouterr().err


def test_the_held_out_images_stay_held_out(shapes, tmp_path):
    def scored(*flags):
        written = ("--cfg-options", "test_evaluator.outfile_prefix=found")
        assert cli("test", *flags, "--work-dir", "out", *written) == 0
        return len({row["image_id"] for row in json.loads(Path("found.bbox.json").read_text())})

    exports.whole_yolo(shapes, Path("data"))
    config = tiny_config(tmp_path, extra="model['test_cfg'] = dict(score_thr=0)")
    assert quick_train(config, "data", "run", "--split-seed", 3, "--val-share", 0.4) == 0
    split = json.loads(Path("run/split.json").read_text())
    assert (split["seed"], len(split["val"])) == (3, 3)
    assert sorted(split["train"] + split["val"]) == [f"images/000{n}.png" for n in range(1, 9)]

    # From the checkpoint alone, on the same images in another format and place.
    exports.whole_coco(shapes, Path("again"))
    alone = (config, shutil.copy("run/epoch_1.pth", "."), "--image-size", 64, 64)
    assert scored(*alone, "--data", "again") == 3
    assert metrics_of("out") == pytest.approx(metrics_of("run"), abs=1e-3)
    assert scored("run", "--split", "train") == 5
    assert scored("run", "--split", "all") == 8
    list(exports.voc_labels(shapes, "val", "unseen", "unseen", prefix="new_"))
    assert scored("run", "--data", "unseen") == 3

    # Other pictures are scored whole, even under the names of the training images.
    assert scored("run", "--data", "again") == 3
    for seed, file in enumerate(sorted(Path("again").rglob("*.png"))):
        blotches = np.random.default_rng(seed).integers(0, 256, (8, 8, 3), np.uint8)
        Image.fromarray(blotches).resize(Image.open(file).size).save(file)
    assert scored("run", "--data", "again") == 8


def test_fine_tuning_from_a_work_directory_refits_its_schedule_to_the_new_data(segmenter):
    write_shape_masks(Path("more"), train=24, val=2, side=64)
    often = ("--cfg-options", "default_hooks.logger.interval=1")
    assert cli("train", "--finetune", segmenter, "--data", "more", "--epochs", 1, *often) == 0
    assert "An image size of 64 by 64" in read("work_dirs/finetuned/run.json")["config"]["plan"][0]
    rates = [row["lr"] for row in logged_steps("work_dirs/finetuned")]
    assert len(rates) == 3 * read_checkpoint(last_checkpoint(segmenter))["meta"]["iter"]
    assert rates[-3] > rates[-2] > rates[-1]


def test_compile_reaches_the_backbone_in_each_command(shapes, tmp_path, monkeypatch):
    compiled = []
    monkeypatch.setattr("cmt_dense.CMT.compile_blocks", lambda self: compiled.append(self))
    assert quick_train(tiny_config(tmp_path), shapes, "run", "--compile") == 0
    assert cli("test", "run", "--compile") == 0
    for flags in ([], ["--compile"]):
        out = f"found{len(flags)}"
        assert cli("predict", "run", shapes / "val/0001.png", "--out", out, *flags) == 0
    assert len(compiled) == 3


def test_a_batch_that_does_not_fit_is_split_until_it_does(shapes, monkeypatch):
    def forward(stem, images):
        if stem.training and len(images) > 1:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return stock(stem, images)

    flags = ("--batch-size", 4)
    assert quick_train(tiny_config("."), shapes, "asked", *flags, "--accumulate", 4) == 0
    stock = Stem.forward
    monkeypatch.setattr(Stem, "forward", forward)
    assert quick_train(tiny_config("."), shapes, "forced", *flags) == 0
    assert "passes through the model in 4 parts" in log_of("forced")
    torch.testing.assert_close(last_weights("forced"), last_weights("asked"))


def test_test_and_predict_see_images_at_the_same_size(detector):
    def sizes(config, **flags):
        checkpoint = detector / "epoch_1.pth"
        cmt_dense.evaluate(config, checkpoint, data=data, work_dir="tested", **flags)
        predicted = cmt_dense.Predictor(config, checkpoint, **flags).trained
        (tested,) = re.findall(r"(\d+) by \d+", Path("tested/report.html").read_text())[:1]
        return int(tested), predicted.task.image_size(predicted.cfg)[0]

    data = read(detector / "run.json")["config"]["data_folder"]
    own = task_named("detection").image_size(load_config(tiny_config(".")))[0]
    assert sizes("tiny.py") == (64, 64)
    assert sizes(shutil.copy("tiny.py", "other.py")) == (own, own) != (64, 64)
