"""`train --tile` learns from windows, and its model then sees whole images as tiles."""

import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from mmengine.registry import DATASETS
from PIL import Image

import cmt_dense
from cmt_dense.data.mm import load_image
from cmt_dense.structures import Patch
from cmt_dense.tasks.building import in_scope
from tests import label_sets
from tests.helpers import cli, configured, log_of, metrics_of, read, tiny_config
from tests.label_sets import Shot


def write_slides(root, count=1, size=(256, 128), with_runs=False):
    """Bright boxes on black, so that a window's pixels show where its labels must be."""
    boxes = [(x, y, 20, 14) for x in range(9, size[0] - 20, 47) for y in range(5, size[1] - 14, 39)]
    pixels = np.zeros((size[1], size[0], 3), np.uint8)
    for x, y, width, height in boxes:
        pixels[y : y + height, x : x + width] = 255
    for split in ("train", "val"):
        listed = label_sets.shots(count, size=size, objects=[("cell", box) for box in boxes])
        label_sets.coco(None, f"{root}/{split}/labels", listed, ["cell"], polygons=True)
        for shot in listed:
            Image.fromarray(pixels if split == "train" else pixels // 16 * 15).save(
                f"{root}/{split}/{shot.name}"
            )
        document = read(file := Path(root, split, "labels.json"))
        for each in document["annotations"][::2] if with_runs else ():
            each["segmentation"] = Patch.from_coco(each["segmentation"], size).to_coco(size)
        file.write_text(json.dumps(document))
    return root


def windows(config, data, **flags):
    """The training set, without its augmentation."""
    cfg = configured(config, data=data, work_dir=f"{data}_run", **flags).cfg
    settings = cfg.train_dataloader.dataset
    settings.pipeline = settings.pipeline[:2]
    with in_scope(cfg):
        return DATASETS.build(settings)


def test_objects_lie_on_their_pixels_in_every_window():
    np.random.seed(0)
    dataset = windows("mask_rcnn_cmt_ti_small", write_slides("data", with_runs=True), tile=64)
    samples = [dataset[n % len(dataset)] for n in range(40)]
    assert (len(dataset), len({each["window"][:2] for each in samples}) > 20) == (8, True)
    for sample in samples:
        bright, masks = sample["img"][..., 0] > 0, sample["gt_masks"].masks
        assert bright.shape == (64, 64)
        assert not (masks.any(axis=0) & ~bright).any()
        assert (bright & ~masks.any(axis=0))[1:-1, 1:-1].sum() == 0  # but for slivers of one pixel
        assert [list(Patch.of(mask).box) for mask in masks] == sample["gt_bboxes"].numpy().tolist()
        assert np.array_equal(sample["gt_ignore_flags"], masks.sum(axis=(1, 2)) < 70)


def test_polygons_become_the_masks_of_windows_and_padding_is_ignored():
    dataset = windows("transposed_cmt_ti_small", write_slides("data"), tile=[64, 160])
    for sample in map(dataset.__getitem__, range(len(dataset))):
        assert np.array_equal(sample["gt_seg_map"][:128], sample["img"][:128, :, 0] > 0)
        assert (sample["gt_seg_map"][128:] == 255).all()


def test_each_slide_is_decoded_once_and_none_is_kept(monkeypatch):
    decoded, read_image = [], load_image.read_image
    monkeypatch.setattr(load_image, "read_image", lambda *a: decoded.append(a[0]) or read_image(*a))
    dataset = windows("retinanet_cmt_ti_small", write_slides("data", 4, (1024, 1024)), tile=256)
    tracemalloc.start()
    shapes = {dataset[n]["img"].shape for n in range(len(dataset))}
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert (shapes, len(dataset), len(decoded)) == ({(256, 256, 3)}, 64, 4)
    assert kept < 1024 * 1024


@pytest.mark.parametrize(
    ("recipe", "extra", "figure"),
    [
        (
            "mask_rcnn_cmt_ti_small",
            "model.update(test_cfg=dict(rcnn=dict(max_per_img=10)))",
            "coco/segm_mAP_50",
        ),
        ("transposed_cmt_ti_small", "", "IoU/cell"),
    ],
)
def test_evaluation_and_prediction_tile_by_themselves(recipe, extra, figure, tmp_path):
    config, data = tiny_config(tmp_path, recipe, extra), write_slides("data")
    flags = ("--tile", 64, "--epochs", 2, "--seed", 0, "--work-dir", "run")
    assert cli("train", config, "--data", data, *flags) == 0
    assert not Path("run/.cmt-dense-windows").exists()
    assert figure in metrics_of("run")
    assert cmt_dense.evaluate("run", show_dir="shown") == pytest.approx(metrics_of("run"), abs=1e-3)
    predictor = cmt_dense.Predictor(cmt_dense.export("run", "model.safetensors"))
    assert (predictor.tiling.size, predictor.tiling.scale) == ((64, 64), (1, 1))
    assert cmt_dense.Predictor("run", tile=False).tiling is None
    assert cli("train", config, "--data", data, *flags[2:], "--resume") == 2


def test_a_much_shrunk_training_image_is_told_of_tiles(tmp_path):
    flags = ("--image-size", 32, 32, "--epochs", 1, "--work-dir", "run")
    label_sets.write_set("data", [Shot(f"{n}.png", (704, 100)) for n in range(3)])
    assert cli("train", tiny_config(tmp_path), "--data", "data", *flags) == 0
    assert "is shrunk 22 times. If small things in them matter, pass --tile" in log_of("run")
