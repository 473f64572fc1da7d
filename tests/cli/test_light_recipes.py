"""The recipes that `train --data DIR` chooses learn, and work wherever the others do."""

import json
import sys

import pytest

import cmt_dense
from tests.cli.test_distributed import launch
from tests.cli.test_training_on_tiles import write_slides
from tests.helpers import WIDTHS, cli, edited_copy, metrics_of, read, tiny_config


def detector_config(folder, recipe):
    extra = f"model.update(neck=dict(in_channels={WIDTHS[1:]}))\n"
    extra += "model.update(test_cfg=dict(max_per_img=10, score_thr=0.0))\n"
    return tiny_config(folder, recipe, extra + "train_cfg = dict(val_interval=999)")


@pytest.mark.parametrize("recipe", ["light_det_cmt_n_small", "light_ins_cmt_n_small"])
def test_a_detector_learns_predicts_on_tiles_and_exports(recipe, tmp_path):
    data, has_masks = write_slides("data", 2, (128, 64)), "ins" in recipe
    flags = dict(tile=64, epochs=30, batch_size=2, seed=0, work_dir="run")
    run = cmt_dense.train(detector_config(tmp_path, recipe), data=data, **flags)
    assert run.metrics[f"coco/{'segm' if has_masks else 'bbox'}_mAP_50"] > 0.5
    assert cmt_dense.export(run, "model.onnx").agreement.holds
    assert cmt_dense.evaluate(run, onnx="model.onnx") == pytest.approx(metrics_of(run), abs=0.02)
    assert cli("predict", cmt_dense.export(run, "model.safetensors").path, "data/val") == 0
    assert {("segmentation" in row) for row in read("predictions/predictions.json")} == {has_masks}
    assert cli("export", run.work_dir, "--out", "portable.onnx", "--portable") == 2 * has_masks


def test_the_segmenter_learns_and_exports(tmp_path):
    config = tiny_config(tmp_path, "light_seg_cmt_n_small", "train_cfg = dict(val_interval=999)")
    flags = dict(tile=64, epochs=20, batch_size=2, seed=0, work_dir="run")
    run = cmt_dense.train(config, data=write_slides("data", 2, (128, 64)), **flags)
    assert run.metrics["mIoU"] > 70
    assert cmt_dense.export(cmt_dense.export(run, "model.safetensors"), "m.onnx").agreement.holds


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_two_processes_get_through_batches_without_objects_and_through_a_plan(shapes, tmp_path):
    data = edited_copy(shapes, "data", lambda d: d.update(annotations=d["annotations"][:1]))
    config = detector_config(tmp_path, "light_ins_cmt_n_small")
    flags = ("--data", data.absolute(), "--image-size", 64, 64, "--batch-size", 1, "--epochs", 2)

    planned = ("--data", shapes, "--task", "detection", "--max-time", "15s", "--batch-size", 4)
    planned += ("--cfg-options", "train_cfg.val_interval=1000", "--work-dir", "../planned")
    commands = [("train", config, *flags, "--work-dir", "../run"), ("train", *planned)]
    listed = json.dumps([("", list(map(str, words))) for words in commands])

    def command(node, port):
        torchrun = (sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2)
        return [*torchrun, "--master-port", port, "-m", "tests.mishaps", listed]

    assert launch(1, command) == [0]
    assert "coco/segm_mAP" in metrics_of("run")
    assert "coco/bbox_mAP" in metrics_of("planned")
