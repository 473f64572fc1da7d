"""Several batches make one data set, and each image stays on its side."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from cmt_dense import UserError, check, convert, evaluate
from cmt_dense.cli.commands import with_data_apart
from cmt_dense.data.labels.collector import placed_bitmap
from cmt_dense.data.writers import outline
from cmt_dense.structures import Patch, compressed
from tests.exports import write
from tests.helpers import cli, contents, metrics_of, read, table_row, tiny_config
from tests.label_sets import Shot, messages, photograph, read_back, shots, write_set


def sides(data, **flags):
    return {file: name for name, files in check(data, **flags).files.items() for file in files}


def frames(videos, count=3):
    return [shot for video in videos for shot in shots(count, name=f"{video}_frame_{{}}.png")]


@pytest.mark.parametrize("data", [["data/a", "data/b"], "data"])
def test_batches_of_any_format_are_matched_by_name(data):
    box = (1, 2, 30, 40)
    write_set("data/a", shots(5, objects=[("cat", box), ("dog", box)]))
    write_set(
        "data/b", shots(5, objects=[("Dog", box), ("elk", box)]), "yolo", "by_kind", ["elk", "Dog"]
    )
    report = check(data)
    assert (report.classes, report.problems) == (["cat", "dog", "elk"], [])
    assert [table_row(report.text(), name)[:2] for name in ("dog", "elk")] == [
        ["8", "2"],
        ["4", "1"],
    ]


@pytest.mark.parametrize("added", [shots(9, 20), {"train": shots(4, 20), "val": shots(2, 30)}])
@pytest.mark.parametrize("form", ["coco", "voc", "yolo"])
def test_an_image_keeps_its_side_when_a_batch_is_added(form, added):
    before = sides(write_set("data/b", shots(20), form))
    write_set("data/a", added, form)
    for data in ("data", ["data/a", "data/b"]):
        after = sides(data)
        assert before.items() < after.items()


def test_a_copy_in_a_later_batch_follows_its_original():
    before = sides(write_set("a", shots(10)))
    write_set("b", shots(10, name="copy{}.png"))
    for file in before:
        shutil.copy(file, Path("b", file.name.replace("s", "copy")))
    after = {file.name: side for file, side in sides(["a", "b"]).items()}
    assert [after[f"copy{n}.png"] for n in range(10)] == [after[f"s{n}.png"] for n in range(10)]


def test_frames_and_named_groups_stay_on_one_side():
    def straddling(found, prefix=lambda name: name.split("_")[0]):
        assert {*found.values()} == {"train", "val"}
        return len({(prefix(f.name), side) for f, side in found.items()}) - len(
            {prefix(f.name) for f in found}
        )

    write_set("a", frames("abcdefgh"))
    write_set("b", frames("efghijkl", 2), "voc")
    assert straddling(sides(["a", "b"])) == 0
    write_set("c", [shot for n in range(6) for shot in shots(4, name=f"p{n}_slice{{}}.png")])
    assert straddling(sides("c")) > 0
    assert straddling(sides("c", group=r"^P\d+")) == 0
    assert "matches no image" in messages(check("c", group="patient"))


def test_one_video_is_split_all_the_same_with_a_warning():
    report = check(write_set("data", frames("a", 10)))
    assert report.splits["val"]["images"] == 2
    assert "Videos or groups with images in train too" in messages(report)


def test_one_image_cannot_be_split():
    assert "too few distinct labelled images" in messages(check(write_set("data", shots(1))))


def test_folders_that_are_named_as_splits_are_those():
    report = check([write_set("train", shots(4)), write_set("valid", shots(3, 4), "voc")])
    assert [counts["images"] for counts in report.splits.values()] == [4, 3]


def test_a_folder_without_labels_is_named():
    photograph("raw/may", shots(2))
    with pytest.raises(UserError, match="raw: found no labelled objects"):
        check([write_set("a", shots(4)), "raw"])


def test_a_config_or_a_checkpoint_may_follow_the_data():
    write("run/run.json", "{}")
    words = ["test", "--data", "a", "b.json", "run", "last.pth", "--split", "val"]
    assert with_data_apart(words) == ["test", "--data=a", "--+data=b.json", *words[4:]]
    assert with_data_apart(["train", "--data", "a", "retinanet_cmt_ti_small"])[-1][0] == "r"


def masks_with_table(root, names):
    photograph(f"{root}/images", shots(5))
    mask = np.full((120, 160), names.index("background"), np.uint8)
    mask[:60] = names.index("road")
    Path(root, "masks").mkdir()
    for shot in shots(5):
        Image.fromarray(mask).save(Path(root, "masks", shot.name))
    write(
        f"{root}/_classes.csv",
        "Pixel Value, Class\n" + "\n".join(f"{n}, {x}" for n, x in enumerate(names)),
    )
    return root


def test_masks_of_any_numbering_and_polygons_are_matched_by_name():
    polygons = write_set(
        "c", shots(5, objects=[("Road", (0, 0, 160, 60)), ("car", (0, 0, 16, 12))]), "labelme"
    )
    data = [
        masks_with_table("a", ["background", "road"]),
        masks_with_table("b", ["road", "background"]),
        polygons,
    ]
    report = check(data)
    assert (report.task, report.classes) == ("semantic", ["background", "road", "car"])
    assert [table_row(report.text(), name)[2] for name in report.classes] == [
        "50.00%",
        "49.67%",
        "0.33%",
    ]
    again = check(convert(data, to="masks", out="out"))
    assert again.text().split("\n\n")[1:] == report.text().split("\n\n")[1:]
    Path("a/_classes.csv").unlink()
    assert "Name them with `classes`" in messages(check(data), True)
    assert check(data, classes=["background", "road"]).classes == report.classes


def test_convert_says_what_a_format_cannot_hold(capsys):
    write_set("data", {"train": shots(3), "val": shots(1, 3)}, polygons=True)
    document = read(file := Path("data/train/_annotations.json"))
    document["annotations"][0]["iscrowd"] = 1
    document["annotations"][1]["bbox"] = [40, 50, 900, 20]
    file.write_text(json.dumps(document))
    before, said = contents("data"), {}
    for target in ("coco", "yolo", "voc", "masks"):
        assert cli("convert", "data", "--to", target, "--out", target) == 0
        said[target] = capsys.readouterr().out
    assert all(text in said["coco"] for text in ("clipped (1)", "All but the above"))
    assert read_back("coco")["train"]["s1.png"] == [("thing", (40, 50, 120, 20))]
    assert "cannot mark a crowd or a region to ignore, so those are left out (1)" in said["yolo"]
    assert "cannot hold masks, so these became boxes (4)" in said["voc"]
    assert "do not tell apart the objects of one class (4)" in said["masks"]
    assert read_back(convert("masks", to="coco", out="back"))["val"] == {
        "s3.png": list(Shot("").objects)
    }
    assert contents("data") == before


@pytest.mark.parametrize(
    ("out", "message"), [("taken", "is there already"), ("data/new", "lies inside")]
)
def test_convert_overwrites_nothing(out, message):
    write("taken/notes.txt", "mine")
    with pytest.raises(UserError, match=message):
        convert(write_set("data", shots(3)), to="yolo", out=out)
    assert (Path("taken/notes.txt").read_text(), Path("data/new").exists()) == ("mine", False)


@settings(
    derandomize=True,
    max_examples=60,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(st.integers(0, 2**16), st.integers(-3, 30), st.integers(-3, 20))
def test_a_mask_survives_run_lengths_and_tracing(seed, left, top):
    bitmap = np.random.default_rng(seed).random((4, 5)).repeat(3, 0).repeat(3, 1) > 0.5
    whole, size = np.zeros((60, 70), bool), (40, 30)
    whole[top + 3 : top + 15, left + 3 : left + 18] = bitmap
    whole, runs = whole[3:33, 3:43], placed_bitmap(bitmap, left, top, size)
    assert np.array_equal(Patch.from_coco(runs, size).within((0, 0, *size)), whole)
    if whole.any():
        traced = compressed([outline(runs, size).ravel().tolist()], size)
        assert np.array_equal(Patch.from_coco(traced, size).within((0, 0, *size)), whole)


def test_a_model_reads_another_batchs_masks_by_their_names(segmenter, masks):
    """The model's classes are named 0 to 3, and this table has them the other way round."""
    for file in (shutil.copytree(masks, Path("data")) / "masks").rglob("*.png"):
        Image.fromarray(3 - np.array(Image.open(file))).save(file)
    write("data/class_names.txt", "3\n2\n1\n0")
    assert evaluate(segmenter, data="data", work_dir="out") == metrics_of(segmenter)


def test_a_run_on_two_batches_keeps_its_split_when_they_move(tmp_path):
    data = [write_set("here/a", shots(5)), write_set("here/b", frames("xyz"), "labelme")]
    assert (
        cli(
            "train",
            "--data",
            *data,
            tiny_config(tmp_path),
            "--epochs",
            1,
            "--image-size",
            64,
            64,
            "--work-dir",
            "here/a/run",
        )
        == 0
    )
    assert check(data).problems == []  # though the run lies inside
    Path("here").rename("there")
    assert len(read("there/a/run/split.json")["val"]) == 4
    for flags in ({}, {"data": ["there/b", "there/a"]}):
        evaluate("there/a/run", show_dir="shown", work_dir=f"out{len(flags)}", **flags)
        shown = sorted(file.name for file in Path(f"out{len(flags)}").glob("*/shown/*"))
        assert shown == sorted(Path(name).name for name in read("there/a/run/split.json")["val"])
