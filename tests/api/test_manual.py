"""The manual's examples run, and its reference is whole."""

import re
import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import cmt_dense
from cmt_dense.data.discovery import OBJECTS
from cmt_dense.data.formats import OBJECT_FORMATS
from cmt_dense.data.shapes import write_shapes
from cmt_dense.data.split import ObjectSplit
from cmt_dense.inference.tracking import Tracker
from tests import exports, published
from tests.helpers import ROOT, cli, metrics_of, read


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)


def test_the_tutorial_goes_from_labels_to_an_exported_model(shapes, capsys):
    exports.ultralytics(shapes, Path("my_data"))
    write_shapes(Path("later"), train=1, val=3, side=64, seed=1)
    Path("later/val").rename("photos")
    lines = [line for block in blocks("tutorial.md", "sh") for line in block.splitlines()]
    commands = [shlex.split(line, comments=True) for line in lines]
    assert [words[1] for words in commands][:3] == ["check", "train", "test"]
    for program, *words in commands:
        assert program == "cmt-dense"
        shorter = ["--epochs", 1, "--image-size", 64, 64] * (words[0] == "train")
        assert cli(*words, *shorter) == 0, words
    assert len(read("found/index.json")["images"]) == 3
    assert metrics_of("runs/second").keys() >= {"coco/bbox_mAP"}
    shutil.rmtree("runs")
    capsys.readouterr()
    exec(blocks("tutorial.md", "python")[0], {})
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == [
        f"000{number}.png" for number in (1, 2, 3)
    ]


def test_cmt_trains_and_predicts_inside_torchvisions_faster_r_cnn():
    cache = Path(torch.hub.get_dir(), "checkpoints")
    cache.mkdir(parents=True)
    published.save(cache / "cmt_tiny.pth", published.weights("ti"))
    (example,) = (block for block in blocks("backbone.md", "python") if "FasterRCNN" in block)
    exec(example, names := {})
    model, images = names["model"], [torch.rand(3, 64, 80), torch.rand(3, 70, 64)]
    model.transform.min_size, model.transform.max_size = (64,), 96
    model.roi_heads.fg_bg_sampler.batch_size_per_image = 8
    model.rpn._post_nms_top_n["testing"] = 10
    target = dict(boxes=torch.tensor([[8.0, 8, 40, 40]]), labels=torch.tensor([1]))
    sum(model(images, [target] * 2).values()).backward()
    (backbone,) = (each for each in model.modules() if isinstance(each, cmt_dense.CMT))
    assert backbone.stem.conv1.weight.grad.abs().sum() > 0
    assert [found["boxes"].shape[1:] for found in model.eval()(images)] == [(4,)] * 2


def test_the_example_of_a_new_format_needs_one_row_and_is_stored_by_name(shapes):
    exec(blocks("extending.md", "python")[0], names := {})
    Path("data").mkdir()
    shutil.copy(shapes / "val/0001.png", "data/a.png")
    Path("data/train.boxes").write_text("a.png cat 1 2 30 20\n")
    OBJECT_FORMATS.append(names["FORMAT"])
    try:
        report, split = cmt_dense.check("data"), OBJECTS.find(Path("data"))["train"]
        assert (report.classes, report.splits["train"]["objects"]) == (["cat"], 1)
        stored = str(split.path), str(split.images), split.subset()
        assert ObjectSplit.from_config(*stored) == split
    finally:
        OBJECT_FORMATS.pop()
    with pytest.raises(cmt_dense.UserError, match="needs a newer cmt-dense"):
        ObjectSplit.from_config(*stored)


def test_the_reference_has_every_public_name_and_each_a_docstring():
    reference = (ROOT / "docs/python.md").read_text()
    for name in {*cmt_dense.__all__, *cmt_dense._LAZY}:
        assert re.search(rf"`{name}[`(]", reference), name
        own = vars(getattr(cmt_dense, name)).get("__doc__") or getattr(cmt_dense, name).__doc__
        assert own, name
        assert not own.startswith(f"{name}("), name  # as dataclasses make one up


def test_every_link_in_the_manual_leads_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.M)
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    links = [(p, link) for p in pages for link in re.findall(r"\]\((?!http)(.*?)\)", p.read_text())]
    assert len(links) > 100
    for page, link in links:
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), (page.name, link)
        assert not anchor or anchor in anchors(target), (page.name, link)


def test_the_example_of_counting_counts_an_object_once(monkeypatch, capsys):
    def frame(x):
        box, label, score = np.array([[x, 100.0, x + 40, 140]]), np.array([0]), np.array([0.5])
        found = cmt_dense.Detections((320, 240), ["fish"], box, label, score, threshold=0.3)
        return SimpleNamespace(prediction=tracker.update(found))

    tracker = Tracker(0.3)
    swimming = SimpleNamespace(predict=lambda _: map(frame, range(40, 260, 5)))
    monkeypatch.setattr(cmt_dense, "Predictor", lambda _, track: swimming, raising=False)
    exec(blocks("video.md", "python")[-1], {})
    assert capsys.readouterr().out == "1 crossed one way, and 0 the other\n"
