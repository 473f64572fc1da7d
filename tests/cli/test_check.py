import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageColor

from cmt_dense.viz.drawing import colour_of
from tests.helpers import cli, contents, edited_copy, log_of, quick_train, table_row, tiny_config


def test_it_counts_and_draws_and_changes_nothing(shapes, capsys):
    before = contents(shapes)
    assert cli("check", shapes, "--out", "out") == 0
    printed = capsys.readouterr().out
    documents = [
        json.loads((shapes / f"annotations/{s}.json").read_text()) for s in ("train", "val")
    ]
    stars = [[a["bbox"] for a in d["annotations"] if a["category_id"] == 2] for d in documents]
    sides = [(box[2] * box[3]) ** 0.5 for split in stars for box in split]
    assert table_row(printed, "train")[:3] == ["8", "0", str(len(documents[0]["annotations"]))]
    assert table_row(printed, "star")[:2] == [str(len(split)) for split in stars]
    assert table_row(printed, "star")[3] == f"{np.median(sides):.0f}"
    assert printed.partition("\nThe whole report")[0] == Path("out/report.txt").read_text()
    colours = {colour for _, colour in Image.open("out/samples.png").getcolors(10**7)}
    assert {ImageColor.getrgb(colour_of(label)) for label in range(3)} <= colours
    assert contents(shapes) == before


def test_it_counts_the_pixels_of_masks(masks, capsys):
    assert cli("check", masks, "--classes", *"abcd") == 0
    labels = np.stack([Image.open(path) for path in (masks / "masks/train").iterdir()])
    expected = ["2", str((labels == 2).any((1, 2)).sum()), f"{(labels == 2).mean():.2%}"]
    assert table_row(capsys.readouterr().out, "c")[:3] == expected
    assert Path("work_dirs/check", masks.name, "samples.png").is_file()


@pytest.fixture
def spoiled(shapes):
    def spoil(document):
        document["images"][2]["width"] = 80
        document["annotations"][0]["category_id"] = 77
        document["annotations"][1]["bbox"] = "none"
        document["annotations"][2]["bbox"] = [5, 5, 0, 0]
        document["categories"][0]["name"] = "\x1b[2Jcircle"

    data = edited_copy(shapes, "data", spoil, ["train"])
    (data / "train/0004.png").unlink()
    (data / "train/0005.png").write_bytes((shapes / "train/0005.png").read_bytes()[:2000])
    return data


FAULTS = [
    "train.json: annotations[0] has category_id 77",
    "train.json: annotations[1] has the bbox 'none'",
    "train/0003.png: is 64 by 64, but its labels say 80 by 64",
    "lists 0004.png, which is not in",
    "train/0005.png: not a readable image",
]


def test_it_lists_every_problem_with_its_file(spoiled, capsys):
    assert cli("check", spoiled) == 2
    printed = capsys.readouterr().out
    errors, _, warnings = printed.partition("Errors")[2].partition("Warnings")
    assert [fault for fault in FAULTS if fault not in errors] == []
    assert "zero size, skipped (1):" in warnings
    assert "\x1b" not in printed


def test_train_names_the_same_faults_before_it_writes_anything(spoiled, capsys):
    assert cli("train", "retinanet_cmt_ti_small", "--data", spoiled) == 2
    errors = capsys.readouterr().err
    assert [fault for fault in FAULTS if fault not in errors] == []
    assert not Path("work_dirs").exists()


def test_it_lists_every_faulty_mask(masks, capsys):
    data = shutil.copytree(masks, Path("data"))
    (data / "masks/train/0001.png").unlink()
    Image.new("L", (9, 9)).save(data / "masks/train/0002.png")
    for name in ("0001", "0002"):
        Image.new("L", (64, 64), 9).save(data / f"masks/val/{name}.png")
    assert cli("check", data, "--classes", 4) == 2
    printed = capsys.readouterr().out
    assert "train/0001.png: has no mask" in printed
    assert "train/0002.png: is 9 wide" in printed
    assert printed.count(".png: holds 9, outside the 4 classes") == 2


def test_copies_between_the_splits_are_found_by_check_and_train_and_faults_by_test(
    shapes, tmp_path, capsys
):
    def enlarge(document):
        document["images"][1].update(file_name="copy.jpg", width=128, height=128)

    data = edited_copy(shapes, "data", enlarge, ["val"])
    shutil.copy(data / "train/0007.png", data / "val/0001.png")
    Image.open(data / "train/0005.png").resize((128, 128)).save(data / "val/copy.jpg", quality=85)
    assert cli("check", data) == 0
    printed = capsys.readouterr().out
    assert quick_train(tiny_config(tmp_path), data, "run") == 0
    for text in (printed, log_of("run")):
        assert "also in train, and so flatter the score (2)" in text
        assert f"val/0001.png: looks the same as {data.resolve()}/train/0007.png" in text
        assert f"val/copy.jpg: looks the same as {data.resolve()}/train/0005.png" in text

    (data / "val/copy.jpg").write_bytes((data / "val/copy.jpg").read_bytes()[:-500])
    assert cli("test", "run") == 2
    assert "copy.jpg: not a readable image (image file is truncated" in capsys.readouterr().err


def test_a_val_split_without_objects_is_no_score(shapes, capsys):
    data = edited_copy(shapes, "data", lambda document: document["annotations"].clear(), ["val"])
    assert cli("train", "retinanet_cmt_ti_small", "--data", data) == 2
    assert "val.json: its val split has no objects" in capsys.readouterr().err


def test_a_folder_of_something_else(capsys):
    Path("photos").mkdir()
    Path("photos/a.json").write_text('{"notes": []}')
    assert cli("check", "photos") == 2
    assert (
        "found no labelled objects. a.json holds none that can be read" in capsys.readouterr().err
    )


def test_masks_of_one_class_are_no_score(masks, capsys):
    for path in (shutil.copytree(masks, Path("data")) / "masks").rglob("*.png"):
        Image.new("L", (64, 64)).save(path)
    assert cli("train", "transposed_cmt_ti_small", "--data", "data", "--classes", "a", "b") == 2
    assert "its train masks hold no class but a" in capsys.readouterr().err
