"""The demos, cut short. test_learning.py has the scores."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
from PIL import Image, ImageColor

from cmt_dense.demo import DEMOS
from cmt_dense.inference.predictor import Predictor
from cmt_dense.viz.drawing import colour_of
from tests.helpers import cli, metrics_of


@pytest.mark.parametrize(
    ("task", "figure", "line"),
    [
        ("detection", "coco/bbox_mAP", "COCO box mAP"),
        ("instance", "coco/segm_mAP", "COCO mask mAP"),
        ("semantic", "IoU/star", "mIoU"),
    ],
)
def test_a_demo_scores_and_draws(task, figure, line, monkeypatch, capsys):
    unsure = {"model.test_cfg.score_thr": 0} if task != "semantic" else {}
    short = dict(
        train_images=4, val_images=2, epochs=1, cfg_options=DEMOS[task].cfg_options | unsure
    )
    monkeypatch.setitem(DEMOS, task, replace(DEMOS[task], **short))
    monkeypatch.setattr("cmt_dense.demo.Predictor", partial(Predictor, threshold=0))
    assert cli("demo", "--task", task, "--work-dir", "demo") == 0
    assert figure in metrics_of("demo")
    printed = capsys.readouterr().out.splitlines()
    assert any(each.startswith(line) for each in printed[-7:])
    with Image.open(printed[-1].split()[-1]) as sheet:
        colours = {colour for _, colour in sheet.getcolors(sheet.width * sheet.height)}
    assert colours & {ImageColor.getrgb(colour_of(label)) for label in range(3)}
    assert len(list(Path("demo/pictures").iterdir())) == 2
