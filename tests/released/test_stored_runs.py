"""Runs that a release stored open, resume, predict and export, with the results that it gave.

Each folder here was written by store.py, under the commit that it is named for. Never rewrite one.
"""

import re
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from cmt_dense.run_files import last_checkpoint
from tests.helpers import cli, contents, metrics_of, read
from tests.released.store import movement

STORED = sorted(path.parent for path in Path(__file__).parent.glob("*/*/results.json"))
EXPORTED = sorted(Path(__file__).parent.glob("*/*/model.*"))
HEADLINES = ("coco/bbox_mAP_50", "coco/segm_mAP_50", "mIoU", "accuracy/top1")


class Stored:
    def __init__(self, original):
        self.original, self.task = original, original.name
        release = shutil.copytree(original.parent, Path("moved").resolve())
        self.run, self.results = release / self.task / "run", read(original / "results.json")
        self.images = release / "data" / self.results["data"] / self.results["images"]
        self.checkpoint = next(self.run.glob("step_*.pth"))


@pytest.fixture(params=STORED, ids=lambda path: f"{path.parent.name}-{path.name}")
def stored(request):
    return Stored(request.param)


def assert_same_figures(found, expected, tolerance):
    assert any(expected.get(name, 0) > 0.1 for name in HEADLINES)
    for name, value in expected.items():
        full_marks = 1 if name.startswith("coco/") else 100
        assert found[name] == pytest.approx(value, abs=tolerance * full_marks), name


def test_every_task_has_a_stored_run():
    tasks = {path.name for path in STORED if path.parent.name == "e833143"}
    assert tasks == {"detection", "instance", "semantic", "classification"}
    assert len(EXPORTED) == 3


def test_both_checkpoints_score_as_they_did(stored):
    before = contents(stored.run)
    for name, figures in stored.results["tested"].items():
        assert cli("test", stored.run / name, "--work-dir", "tested") == 0
        assert_same_figures(metrics_of("tested"), figures, 1e-3)
    assert contents(stored.run) == before


def test_it_resumes_to_the_weights_that_it_did(stored):
    stopped = shutil.copy(stored.checkpoint, "stopped.pth")
    assert cli("train", stored.run, "--resume") == 0
    expected = stored.results["resumed"]
    moved = movement(stopped, last_checkpoint(stored.run))
    # Processors round differently. A lost optimizer state or schedule changes these severalfold.
    ratios = [moved[name] / value for name, value in expected["movement"].items() if value]
    assert np.median(np.abs(np.log(ratios))) < 0.05
    headlines = {k: v for k, v in expected["figures"].items() if k in HEADLINES}
    assert_same_figures(metrics_of(stored.run), headlines, 0.05)


def test_it_predicts_as_it_did_over_its_own_earlier_results(stored):
    old, new = stored.original / "predicted", stored.run.with_name("predicted")
    if "files" not in read(old / "index.json"):  # so nothing shows whether they have been edited
        assert cli("predict", stored.run, stored.images, "--out", new, "--no-pictures") == 2
        shutil.rmtree(new)
    assert cli("predict", stored.run, stored.images, "--out", new, "--no-pictures") == 0
    then, now = read(old / "index.json"), read(new / "index.json")
    assert now["checkpoint"] == str(stored.checkpoint)
    assert now["categories"] == then["categories"]
    for image, expected in zip(now["images"], then["images"], strict=True):
        assert {**image, "source": None} == {**expected, "source": None}
        if "mask" in image:
            masks = [np.array(Image.open(folder / image["mask"])) for folder in (old, new)]
            assert np.equal(*masks).mean() > 0.999
    if stored.task != "semantic":
        rows = [read(folder / "predictions.json") for folder in (new, old)]
        for row, expected in zip(*rows, strict=True):
            assert row.keys() == expected.keys()
            for name in expected.keys() - {"segmentation", "top"}:
                assert row[name] == pytest.approx(expected[name], abs=2e-3), name


def test_its_export_scores_as_it_did(stored):
    assert cli("export", stored.run, "--out", "model.onnx") == 0
    assert cli("test", stored.run, "--onnx", "model.onnx", "--work-dir", "tested") == 0
    figures = stored.results["exported"]
    headlines = {name: value for name, value in figures.items() if name in HEADLINES}
    assert_same_figures(metrics_of("tested"), headlines, 0.01)


@pytest.mark.parametrize("file", EXPORTED, ids=lambda path: "-".join(path.parts[-3:]))
def test_its_exported_file_scores_and_predicts_as_it_did(file):
    stored = Stored(file.parent)
    if file.suffix == ".onnx":
        assert cli("test", stored.run, "--onnx", file, "--work-dir", "tested") == 0
    else:
        data = stored.run.parents[1] / "data" / stored.results["data"]
        assert cli("test", file, "--data", data, "--work-dir", "tested") == 0
    headlines = {k: v for k, v in stored.results["exported"].items() if k in HEADLINES}
    assert_same_figures(metrics_of("tested"), headlines, 0.01)

    assert cli("predict", file, stored.images, "--out", "predicted", "--no-pictures") == 0
    surest = read(stored.original / "predicted/predictions.json")[0]
    found = read("predicted/predictions.json")[0]
    assert found["bbox"] == pytest.approx(surest["bbox"], abs=0.5)
    assert found["score"] == pytest.approx(surest["score"], abs=0.02)


@pytest.mark.parametrize("folder", STORED, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_it_names_no_machines_paths(folder):
    roots = set()
    for path, data in contents(folder).items():
        if path.suffix == ".pth":
            with zipfile.ZipFile(path) as archive:
                data = archive.read(next(n for n in archive.namelist() if n.endswith(".pkl")))
        if path.suffix not in (".png", ".onnx"):  # whose layers have names like paths
            roots |= {*re.findall(rb"(?<![\w/.])/([a-z]{3,})/", data)}
    assert roots == {b"runs"}
