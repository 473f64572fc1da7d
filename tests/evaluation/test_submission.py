"""`test` on a split without labels."""

import json
import shutil
from pathlib import Path
from zipfile import ZipFile

import pytest
from pycocotools.coco import COCO

from tests.helpers import cli, edited_copy, metrics_of, read


@pytest.fixture
def coco(shapes):
    """Laid out as COCO's downloads unpack. test-dev lists only some of the test images."""
    listed = read(shapes / "annotations/val.json")
    del listed["annotations"]
    listed["images"] = [row | {"id": 500 + row["id"]} for row in listed["images"][1:]]
    listed["categories"] = [row | {"id": 10 * row["id"]} for row in listed["categories"]]
    shutil.copytree(shapes, "coco")
    shutil.copytree(shapes / "val", "coco/test2017")
    Path("coco/annotations/image_info_test-dev2017.json").write_text(json.dumps(listed))
    return Path("coco")


def test_test_dev_gets_the_servers_archives(instance_segmenter, coco, capsys):
    flags = ["--data", coco, "--work-dir", "out"]
    assert cli("test", instance_segmenter, *flags) == 0
    scores = metrics_of("out")
    assert cli("test", instance_segmenter, *flags, "--split", "test-dev") == 0
    printed = capsys.readouterr().out
    truth = COCO(coco / "annotations/image_info_test-dev2017.json")
    for kind, field in (("bbox", "bbox"), ("segm", "segmentation")):
        stem = f"detections_test-dev2017_cmt-{kind}_results"
        assert f"Wrote out/test-dev/{stem}.zip" in printed
        with ZipFile(f"out/test-dev/{stem}.zip") as archive:
            assert archive.namelist() == [f"{stem}.json"]
            rows = json.loads(archive.read(f"{stem}.json"))
        assert {row["image_id"] for row in rows} == {502, 503}
        assert {row["category_id"] for row in rows} <= {10, 20, 30}
        assert all({*row} == {"image_id", "category_id", "score", field} for row in rows)
        assert len(truth.loadRes(rows).anns) == len(rows)
    assert not list(Path("out/test-dev").glob("*.json"))
    assert metrics_of("out") == scores
    assert Path("out/report.html").is_file()


def test_any_split_without_labels_gets_its_results(detector, shapes, capsys):
    data = edited_copy(shapes, "data", lambda document: document.pop("annotations"), ["val"])
    (data / "annotations/val.json").rename(data / "annotations/test.json")
    (data / "val").rename(data / "test")
    command = ["test", detector, "--data", data, "--split", "test", "--work-dir", "out"]
    assert cli(*command) == 0
    assert "has no labels, so nothing is scored" in capsys.readouterr().out
    assert {row["image_id"] for row in read("out/test/results.bbox.json")} == {1, 2, 3}
    Path("out/test/results.bbox.json").write_text("edited")
    assert cli(*command) == 2
    assert Path("out/test/results.bbox.json").read_text() == "edited"


def test_test_dev_says_what_it_lacks(detector, segmenter, shapes, capsys):
    assert cli("test", detector, "--split", "test-dev", "--work-dir", "out") == 2
    assert f"needs {shapes}/annotations/image_info_test-dev2017.json" in capsys.readouterr().err
    assert cli("test", segmenter, "--split", "test-dev", "--work-dir", "out") == 2
    assert "for detectors, and this is a segmenter" in capsys.readouterr().err
