import os
import re
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import cmt_dense
from cmt_dense.evaluation.objects import ObjectScorer
from cmt_dense.evaluation.scorer import add_confusions
from cmt_dense.structures import Detections, Sample
from cmt_dense.viz.pages import Page
from tests.helpers import cli, edited_copy, metrics_of, quick_train, tiny_config
from tests.label_sets import shots, write_set

MARKUP = '"><i id=name>R&D {{ 7 * 7 }} $x_'


def parsed(html):
    page, parser = SimpleNamespace(tags=[], texts=[], links=[]), HTMLParser()

    def start(tag, attributes):
        page.tags.append(tag)
        page.links += [value for name, value in attributes if name in ("src", "href")]

    parser.handle_starttag, parser.handle_data = start, lambda text: page.texts.append(text.strip())
    parser.feed(html)
    return page


@pytest.mark.parametrize(
    ("learned", "figure", "heading"),
    [
        ("detection", "coco/bbox_mAP", "Boxes: precision and recall"),
        ("instance", "coco/segm_mAP", "Masks: precision and recall"),
        ("semantic", "mIoU", "Confusion matrix"),
        ("classification", "accuracy/top1", "Confusion matrix"),
    ],
    indirect=["learned"],
)
def test_each_task_gets_a_page_that_needs_no_other_file(learned, figure, heading, capsys):
    assert cli("test", learned[0], "--work-dir", "out") == 0
    assert "report.html" in capsys.readouterr().out
    page, value = parsed(Path("out/report.html").read_text()), metrics_of("out")[figure]
    assert value > 0
    assert {heading, "The worst images", f"{value:.{3 if 'coco' in figure else 2}f}"} <= {
        *page.texts
    }
    assert page.links
    assert all(link.startswith("data:image/jpeg;base64,") for link in page.links)
    assert not {"script", "link"} & {*page.tags}


@pytest.mark.parametrize("reader", ["parser", "chromium"])
def test_a_class_name_stays_text(reader, shapes, tmp_path):
    if reader == "chromium" and not shutil.which("chromium"):
        pytest.skip("needs chromium on the PATH")
    data = edited_copy(shapes, "data", lambda coco: coco["categories"][0].update(name=MARKUP))
    assert quick_train(tiny_config(tmp_path), data, "run") == cli("test", "run") == 0
    report = tmp_path / "run/test/report.html"
    html = report.read_text()
    if reader == "chromium":
        flags = [
            "--headless",
            "--disable-gpu",
            "--disable-quic",
            "--no-first-run",
            "--disable-sync",
        ]
        flags += ["--disable-background-networking", "--disable-component-update", "--dump-dom"]
        flags += ["--no-sandbox"] * (os.geteuid() == 0)
        command = ["chromium", *flags, f"--user-data-dir={tmp_path / 'browser'}", report.as_uri()]
        html = subprocess.check_output(command, text=True, timeout=120)
    assert MARKUP in parsed(html).texts
    assert "i" not in parsed(html).tags


def test_rows_of_the_matrix_are_labels_and_columns_predictions():
    page = Page("", {})
    add_confusions(page, ["a", MARKUP], np.array([[6, 2], [0, 2]]), "pixels")
    assert page.tables[0].rows == [
        ["a", "75.00", "75.00", "100.00", "8"],
        [MARKUP, "50.00", "100.00", "50.00", "2"],
    ]
    html = page.render().decode()
    assert re.findall(r'<td title="(\d)"[^>]*>(\d*)', html) == [
        ("6", "75"),
        ("2", "25"),
        ("0", ""),
        ("2", "100"),
    ]
    assert "i" not in parsed(html).tags


def test_no_other_threshold_has_a_better_f1():
    random = np.random.default_rng(0)
    scores = random.random(200).round(2)
    hits = random.random(200) < scores

    def f1(threshold):
        return 2 * hits[scores >= threshold].sum() / ((scores >= threshold).sum() + 120)

    places = np.arange(200) * 20.0
    boxes = np.stack([places, places * 0, places + 10, places * 0 + 10], axis=1)
    lefts = [*places[hits], *(5000 + places[: 120 - hits.sum()])]
    objects = [dict(bbox=[x, 0, 10, 10], area=100, category_id=0, iscrowd=0) for x in lefts]
    scorer = ObjectScorer(["a"])
    found = Detections((9000, 10), ["a"], boxes, np.zeros(200, int), scores)
    scorer.add(Sample(Path(), found.size, objects.copy), found)
    threshold, best = scorer.best_threshold("bbox")
    assert best == f1(threshold) == max(map(f1, scores))


def test_a_short_run_is_named_as_the_cause_by_the_report_and_by_review(detector, shapes):
    cmt_dense.evaluate(detector, work_dir="tested")
    page = Path("tested/report.html").read_text(encoding="utf-8")
    assert "The run was too short" in page
    assert "Look for missing labels" not in page
    file = cmt_dense.export(detector, "model.safetensors")
    assert "too weak to judge" in repr(cmt_dense.review(file, data=shapes, out="reviewed"))
    assert "does not record its training images" in Path("reviewed/review.html").read_text("utf-8")


def test_the_next_step_scores_the_test_split_and_a_seen_image_is_named(capsys):
    splits = {name: shots(2, 2 * n) for n, name in enumerate(("train", "val", "test"))}
    write_set("data", splits)
    shutil.copy("data/train/s0.png", "data/test/s4.png")
    assert quick_train(tiny_config("."), "data", "run") == 0
    assert capsys.readouterr().out.endswith("Next: cmt-dense test run --split test\n")
    assert cli("test", "run", "--split", "test") == 0
    assert "was trained on 1 of these images" in capsys.readouterr().out
