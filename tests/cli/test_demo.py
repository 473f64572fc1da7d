"""The demos, cut short. test_learning.py has the scores."""

from dataclasses import replace
from pathlib import Path

import pytest
from PIL import Image

from cmt_dense.demo import DEMOS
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
    monkeypatch.setitem(DEMOS, task, replace(DEMOS[task], train_images=4, val_images=2, epochs=1))
    assert cli("demo", "--task", task, "--work-dir", "demo") == 0
    assert figure in metrics_of("demo")
    printed = capsys.readouterr().out.splitlines()
    assert any(each.startswith(line) for each in printed[-5:])
    with Image.open(printed[-1].split()[-1]) as sheet:
        assert sheet.height >= 3 * 96
    assert len(list(Path("demo/pictures").iterdir())) == 2
