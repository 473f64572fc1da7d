import json
from pathlib import Path

import numpy as np
import pytest
import torch
from mmdet.models.task_modules import AnchorGenerator
from torchvision.ops import box_iou

from cmt_dense.runs.config_tree import dicts_in
from cmt_dense.runs.record import Setup
from cmt_dense.tasks import anchors
from cmt_dense.tasks.setup import load_config, load_setup
from tests.helpers import cli, edited_copy, log_of, quick_train, tiny_config


def sizes(width, height):
    return np.random.default_rng(0).uniform(0.8, 1.25, (100, 2)) * (width, height)


def real_overlap(cfg, boxes):
    """The mean best IoU of boxes placed at random, with the grid of anchors that mmdet makes."""
    settings = next(part for part in dicts_in(cfg.model) if part.get("type") == "AnchorGenerator")
    generator = AnchorGenerator(
        **{k: v for k, v in settings.items() if k not in ("type", "_scope_")}
    )
    grid = generator.grid_priors([(320 // s, 320 // s) for s, _ in generator.strides], device="cpu")
    corners = 100 * torch.rand(len(boxes), 2)
    placed = torch.cat([corners, corners + torch.tensor(boxes).float()], 1)
    return box_iou(placed, torch.cat(grid)).amax(1).mean()


@pytest.mark.parametrize("name", ["retinanet_cmt_ti_small", "mask_rcnn_cmt_ti_small"])
def test_fitted_anchors_overlap_poles_that_the_recipe_misses(name):
    cfg, poles = load_config(name), sizes(10, 130)
    assert anchors.fit_anchors(Setup.of(cfg), sizes(30, 30)) is None
    assert real_overlap(cfg, poles) < 0.35
    assert "miss 0 of its 100 objects" in anchors.fit_anchors(Setup.of(cfg), poles)
    assert real_overlap(cfg, poles) > 0.55


def test_the_advice_for_missed_objects_works():
    cfg = load_config("retinanet_cmt_s_coco")
    assert anchors.size_warnings(cfg, sizes(80, 60)) == []
    (advice,) = anchors.size_warnings(cfg, sizes(14, 14))
    assert advice.startswith("The anchors miss 100 of 100 objects. With octave_base_scale=")
    assert "fit_anchors=True" in advice
    promised = advice.partition("would miss ")[2].partition(".")[0]
    followed = anchors.fit_anchors(load_setup("retinanet_cmt_s_coco"), sizes(14, 14))
    assert f"They miss {promised} of its 100" in followed

    advice = anchors.size_warnings(cfg, sizes(4, 4))[0]
    assert advice.startswith("100 of 100 objects are under 8 pixels")
    width = int(advice.partition("--image-size ")[2].split()[0])
    assert 16 <= 4 * width / 1333 < 20


def test_a_checkpoint_is_tested_with_the_anchors_that_it_was_trained_on(shapes, tmp_path):
    def narrow(document):
        for annotation in document["annotations"]:
            annotation["bbox"][1:] = 2, 4, 60

    data = edited_copy(shapes, "data", narrow)
    config = tiny_config(tmp_path, extra="model['test_cfg'] = dict(score_thr=0)")
    written = ("--cfg-options", "val_evaluator.outfile_prefix=trained")
    assert quick_train(config, data, "run", *written) == 0
    assert "Fitted the anchors to the data" in log_of("run")
    flags = ("--image-size", 64, 64, "--cfg-options", "test_evaluator.outfile_prefix=tested")
    assert cli("test", config, "run/epoch_1.pth", "--data", data, *flags) == 0
    trained, tested = (
        json.loads(Path(f"{n}.bbox.json").read_text()) for n in ("trained", "tested")
    )
    assert tested[0]["bbox"] == pytest.approx(trained[0]["bbox"], abs=1e-3)
    assert np.median([row["bbox"][3] / row["bbox"][2] for row in tested]) > 3
