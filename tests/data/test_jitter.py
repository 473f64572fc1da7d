"""The steps that cut training views at random scales."""

import numpy as np
import pytest
from mmengine.registry import DATASETS

from cmt_dense.data.mm import load_image
from cmt_dense.structures import Patch
from cmt_dense.tasks.building import in_scope
from tests import label_sets
from tests.cli.test_training_on_tiles import write_slides
from tests.helpers import configured


def views(recipe, data, count, size=(192, 96), **settings):
    cfg = configured(recipe, data=data, image_size=size).cfg
    dataset = cfg.train_dataloader.dataset
    dataset.pipeline = dataset.pipeline[:3]
    dataset.pipeline[2].update(settings)
    with in_scope(cfg):
        dataset = DATASETS.build(dataset)
    np.random.seed(0)
    return [dataset[n % len(dataset)] for n in range(count)]


def test_a_mosaics_labels_lie_on_its_pixels():
    widths = []
    for sample in views("light_ins_cmt_n_small", write_slides("data", 2), 40):
        bright, masks = sample["img"][..., 0] > 127, sample["gt_masks"].masks
        boxes = sample["gt_bboxes"].numpy()
        assert bright.shape == (96, 96)
        assert (masks.any(axis=0) != bright).mean() < 0.02  # slivers have no mask
        found = np.reshape([Patch.of(mask).box for mask in masks], (-1, 4))
        np.testing.assert_allclose(found, boxes, atol=1)
        widths += (boxes[:, 3] - boxes[:, 1]).tolist()
    assert max(widths) > 1.7 * 10.5 > 0.7 * 10.5 > np.percentile(widths, 15)


def test_a_mosaic_names_each_of_its_images(shapes):
    (sample,) = views("light_det_cmt_n_small", shapes, 1, prob=1)
    assert sample["img_path"].count(str(shapes / "train")) == 4


def test_a_crops_labels_lie_on_its_pixels():
    for sample in views("light_seg_cmt_n_small", write_slides("data", 2), 20, (256, 128), colour=0):
        labels, pixels = sample["gt_seg_map"], sample["img"][..., 0]
        assert (pixels[labels == 255] == 114).all()
        assert ((pixels > 127) != (labels == 1)).mean() < 0.015


@pytest.mark.parametrize("setting", ["focus", "balance"])
def test_views_favour_objects_and_rare_classes(setting):
    common = label_sets.shots(12, size=(320, 320), objects=[("a", (30, 30, 12, 12))])
    rare = label_sets.shots(1, 12, size=(320, 320), objects=[("b", (280, 30, 12, 12))])
    data = label_sets.write_set("data", {"train": common + rare, "val": rare})

    def seen(value):
        samples = views("light_det_cmt_n_small", data, 60, (320, 320), area=0.1, **{setting: value})
        return sum((sample["gt_bboxes_labels"] == 1).sum() for sample in samples)

    assert seen(1) > 2 * seen(0)


def test_each_image_is_decoded_once(shapes, monkeypatch):
    read, original = [], load_image.read_image
    monkeypatch.setattr(load_image, "read_image", lambda *a: read.append(a[0]) or original(*a))
    views("light_det_cmt_n_small", shapes, 24)
    assert len(read) == len({*read}) == 8
