"""Short trainings that must reach a score."""

from pathlib import Path

import pytest
from PIL import Image, ImageColor

from cmt_dense.data.shapes import write_shape_masks, write_shapes
from cmt_dense.viz.drawing import colour_of
from tests.helpers import cli, metrics_of, quick_train, tiny_config

# The light recipes' own tests of learning, and the stored runs' of resuming, always run.
pytestmark = [pytest.mark.slow, pytest.mark.full]


def test_the_demo(capsys):
    assert cli("demo") == 0
    assert metrics_of("work_dirs/demo")["coco/bbox_mAP_50"] >= 0.8
    assert "COCO box mAP" in capsys.readouterr().out
    with Image.open("work_dirs/demo/detections.png") as sheet:
        colours = {colour for _, colour in sheet.getcolors(sheet.width * sheet.height)}
    assert {ImageColor.getrgb(colour_of(label)) for label in range(3)} <= colours


def test_retinanet_learns_boxes(tmp_path):
    write_shapes(Path("data"), train=300, val=20, side=64)
    quicker = ("--cfg-options", "optim_wrapper.optimizer.lr=2e-3")
    assert quick_train(tiny_config(tmp_path), "data", "run", *quicker, epochs=4) == 0
    assert metrics_of("run")["coco/bbox_mAP_50"] >= 0.4


def test_mask_rcnn_learns_masks(tmp_path):
    write_shapes(Path("data"), train=200, val=20, side=64)
    config = tiny_config(tmp_path, "mask_rcnn_cmt_ti_small")
    quicker = (
        "optim_wrapper.optimizer.lr=2e-3",
        "model.train_cfg.rpn_proposal.nms_pre=100",
        "model.train_cfg.rcnn.sampler.num=32",
        "model.roi_head.bbox_head.fc_out_channels=64",
        "model.roi_head.mask_head.num_convs=1",
        "model.roi_head.mask_head.conv_out_channels=32",
    )
    assert quick_train(config, "data", "run", "--cfg-options", *quicker, epochs=3) == 0
    assert metrics_of("run")["coco/segm_mAP_50"] >= 0.4


@pytest.mark.parametrize("head", ["transposed", "dilated"])
def test_a_head_learns_labels(head, tmp_path):
    write_shape_masks(Path("data"), train=300, val=20, side=64)
    config = tiny_config(tmp_path, f"{head}_cmt_ti_small")
    quicker = ("optim_wrapper.optimizer.lr=1e-2", "model.decode_head.channels=24")
    assert quick_train(config, "data", "run", "--cfg-options", *quicker, epochs=3) == 0
    assert metrics_of("run")["mIoU"] >= 45  # the background alone gives about 20
