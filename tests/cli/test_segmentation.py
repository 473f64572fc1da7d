import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine.registry import DefaultScope
from mmseg.registry import DATASETS
from PIL import Image

from cmt_dense.tasks.setup import load_config
from tests import exports
from tests.helpers import (
    ODD_MASK_NAMES,
    PRECISIONS,
    SHARED_DATA,
    cli,
    logged_steps,
    metrics_of,
    needs_real_data,
    point_at,
    quick_train,
    tiny_config,
)


@pytest.fixture
def run(dilated_segmenter):
    return dilated_segmenter


def figures_from_files(predictions, labels, values):
    """IoU of each mask value, counted here from the PNGs."""
    files = sorted(Path(labels).iterdir())
    truth = np.concatenate([np.array(Image.open(path)).ravel() for path in files])
    found = np.concatenate([np.array(Image.open(Path(predictions, p.name))).ravel() for p in files])
    truth, found = truth[np.isin(truth, values)], found[np.isin(truth, values)]
    return {
        value: 100 * ((truth == value) & (found == value)).sum() / either
        for value in values
        if (either := ((truth == value) | (found == value)).sum())
    }


@pytest.mark.parametrize(("device", "amp"), PRECISIONS)
@pytest.mark.parametrize("family", ["transposed", "dilated"])
def test_each_family_trains_resumes_and_evaluates(family, device, amp, masks, tmp_path, capsys):
    # A GPU gets the full recipe. Its wide heads would take a CPU too long.
    if device == "cuda":
        config = f"{family}_cmt_s_ade20k"
    else:
        config = tiny_config(tmp_path, f"{family}_cmt_ti_small")
    flags = ["--pretrained", "none", "--device", device, *(["--amp", amp] if amp else [])]
    assert quick_train(config, masks, "first", *flags, epochs=2) == 0
    resume = ("--resume", "first/epoch_1.pth")
    assert quick_train(config, masks, "second", *flags, *resume, epochs=2) == 0
    assert [row["epoch"] for row in logged_steps("second")] == [2]
    assert all(math.isfinite(row["loss"]) for row in logged_steps("first") + logged_steps("second"))

    capsys.readouterr()
    assert cli("test", "second", "--device", device) == 0
    assert f"mIoU {metrics_of('second')['mIoU']:.2f}" in capsys.readouterr().out


def test_the_figures_are_those_of_the_written_masks(run, masks, capsys):
    assert cli("test", run, "--out", "out", "--work-dir", "test") == 0
    counted, metrics = figures_from_files("out", masks / "masks/val", range(4)), metrics_of("test")
    assert metrics == pytest.approx(metrics_of(run), abs=0.02)
    per_class = {key: value for key, value in metrics.items() if key.startswith("IoU/")}
    assert per_class == pytest.approx(
        {f"IoU/{ODD_MASK_NAMES[v]}": counted[v] for v in counted}, abs=0.01
    )
    assert 0 < metrics["mIoU"] == pytest.approx(np.mean([*counted.values()]), abs=0.01)
    printed = capsys.readouterr().out
    assert all(f" {name} " in printed.partition("per class")[2] for name in ODD_MASK_NAMES)


def test_another_split_keeps_the_models_classes(run, masks):
    for kind in ("images", "masks"):
        Path("data", kind, "test").mkdir(parents=True)
        shutil.copy(masks / kind / "val/0001.png", f"data/{kind}/test")
    Image.new("L", (64, 64), 2).save("data/masks/test/0001.png")
    assert cli("test", run, "--data", "data", "--split", "test", "--work-dir", "test") == 0
    assert "IoU/三角" in metrics_of("test")
    assert metrics_of("test")["IoU/back / ground"] == 0


def test_tta_gives_a_mirrored_image_the_mirrored_prediction(run, masks):
    for path in shutil.copytree(masks, Path("mirrored")).rglob("*.png"):
        Image.open(path).transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(path)
    for data, out in ((masks, "a"), ("mirrored", "b")):
        assert cli("test", run, "--data", data, "--tta", "--out", out, "--work-dir", out) == 0
    first, second = (
        np.stack([Image.open(p) for p in sorted(Path(out).glob("*.png"))]) for out in "ab"
    )
    assert len(np.unique(first)) > 1
    assert np.array_equal(first, second[..., ::-1])
    assert metrics_of("a") == metrics_of("b")


def test_show_dir_draws_every_image(run):
    assert cli("test", run, "--show-dir", "pictures", "--work-dir", "test") == 0
    assert sorted(path.name for path in Path("pictures/vis_data/vis_image").iterdir()) == [
        f"000{number}.png" for number in (1, 2, 3)
    ]


def test_a_recipe_that_counts_steps_runs_as_it_is_and_with_multi_scale_tta(masks, tmp_path):
    extra = """
model["auxiliary_head"] = dict(in_channels=16, channels=8)
model["decode_head"]["channels"] = 8
train_cfg = dict(max_iters=2, val_interval=2)
train_dataloader = dict(num_workers=0, persistent_workers=False)
val_dataloader = test_dataloader = train_dataloader
"""
    config = tiny_config(tmp_path, "dilated_transposed_cmt_s_ade20k", extra)
    flags = ("--data", masks, "--pretrained", "none", "--image-size", 64, 64)
    assert cli("train", config, *flags, "--work-dir", "run") == 0
    assert Path("run/iter_2.pth").is_file()
    assert cli("test", "run", "--tta", "--out", "out") == 0
    counted = figures_from_files("out", masks / "masks/val", range(4))
    assert metrics_of("run/test")["mIoU"] == pytest.approx(np.mean([*counted.values()]), abs=0.01)


def test_the_wrong_kind_of_data_is_named(shapes, capsys):
    exports.ultralytics(shapes, Path("boxes"))
    assert cli("train", "transposed_cmt_ti_small", "--data", "boxes") == 2
    assert "semantic segmentation needs" in capsys.readouterr().err
    assert cli("train", "retinanet_cmt_ti_small", "--data", shapes, "--classes", "a", "b") == 2
    assert "which name their classes" in capsys.readouterr().err


@needs_real_data
def test_ade20k_is_read_as_mmseg_reads_it():
    sample = SHARED_DATA / "ade20k_sample"
    stock, ours = (load_config("transposed_cmt_s_ade20k") for _ in range(2))
    stock.test_dataloader.dataset.data_root = str(sample)
    point_at(ours, sample, {"test": "val"})
    with DefaultScope.overwrite_default_scope("mmseg"):
        both = [DATASETS.build(cfg.test_dataloader.dataset) for cfg in (stock, ours)]
    labels = [[data[n]["data_samples"].gt_sem_seg.data for n in range(3)] for data in both]
    torch.testing.assert_close(*labels)
    assert 255 in labels[0][0]


def test_images_of_one_name_each_get_their_own_png(segmenter, masks):
    batches = [shutil.copytree(masks, name) for name in ("may", "june")]
    assert cli("test", segmenter, "--data", *batches, "--work-dir", "test", "--out", "pngs") == 0
    assert len(list(Path("pngs").glob("*.png"))) == 6
