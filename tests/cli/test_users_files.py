"""Whatever --out, --work-dir or --show-dir points at, no file that we did not write is changed."""

import os
import re
import shutil
import signal
from pathlib import Path

import pytest

import cmt_dense
from cmt_dense.data import writers
from cmt_dense.files import MANIFEST, OutputFolder
from tests.helpers import cli, contents, tiny_config

TRAIN = "train CONFIG --data SHAPES --image-size 64 64 --epochs 1 --work-dir OUT"
COMMANDS = [
    "check SHAPES --out OUT",
    "convert SHAPES --to yolo --out OUT",
    TRAIN,
    f"{TRAIN} --resume",
    "test DETECTOR --work-dir OUT",
    "test DETECTOR --work-dir elsewhere --out OUT/all.pkl",
    "test DETECTOR --work-dir elsewhere --show-dir OUT",
    "test SEGMENTER --work-dir elsewhere --out OUT",
    "test SEGMENTER --work-dir elsewhere --show-dir OUT",
    "predict DETECTOR SHAPES/val --format csv --out OUT",
    "predict SEGMENTER SHAPES/val --out OUT",
    "predict DETECTOR SHAPES/val --format coco --out OUT",
    "export SEGMENTER --out OUT/model.safetensors",
    "export SEGMENTER --out OUT/model.onnx",
    "review SEGMENTER --out OUT",
    "compare SEGMENTER --out OUT",
    "analyze attention SEGMENTER SHAPES/val/0001.png --out OUT/a.png",
    "analyze scale --phi -3 --config classifier_cmt_ti_small --out OUT/a.py",
]


@pytest.fixture
def run(shapes, detector, segmenter):
    places = dict(SHAPES=shapes, DETECTOR=detector, SEGMENTER=segmenter, CONFIG=tiny_config("."))

    def run(command, out):
        for name, place in {**places, "OUT": Path(out).resolve()}.items():
            command = command.replace(name, str(place))
        return cli(*command.split())

    return run


def written_in(folder):
    """Leaves out the log folders, which are new each time, and our own hidden files."""
    names = (path.relative_to(folder) for path in contents(folder))
    return sorted(name for name in names if not re.match(r"\.cmt-dense|\d{8}_\d{6}", str(name)))


@pytest.mark.parametrize("command", COMMANDS)
def test_no_command_changes_a_file_that_it_did_not_write(command, run, capsys):
    assert run(command, "first") == 0
    names = written_in("first")
    assert names
    # A user's file under each name that the command writes; of like files, under one.
    for number, name in enumerate(
        {(x.parent, x.suffix, x.stem.isdigit() or x): x for x in names}.values()
    ):
        (theirs := Path(f"theirs_{number}", name)).parent.mkdir(parents=True)
        theirs.write_text("mine")
        status = run(command, f"theirs_{number}")
        assert theirs.read_text() == "mine", name
        assert status == 2 or name.name in ("tiny.py", "last_checkpoint"), name
    assert "Traceback" not in capsys.readouterr().err


def test_masks_are_not_written_over_the_ground_truth(segmenter, masks, capsys):
    before = contents(shutil.copytree(masks, "data"))
    for folder in ("masks", "images"):
        flags = ("--data", "data", "--work-dir", "tested", "--out", f"data/{folder}/val")
        assert cli("test", segmenter, *flags) == 2
        assert "0001.png: is there already" in capsys.readouterr().err
    assert contents("data") == before


def test_our_own_files_are_replaced_until_someone_changes_them():
    OutputFolder("out").write("a/b.txt", "first")
    OutputFolder("out").write("a/b.txt", "second")
    assert Path("out/a/b.txt").read_text() == "second"
    Path("out/a/b.txt").write_text("corrected")
    with pytest.raises(cmt_dense.UserError, match="has changed since"):
        OutputFolder("out").write("a/b.txt", "third")
    OutputFolder("out").remove("a/b.txt")
    assert Path("out/a/b.txt").read_text() == "corrected"


def test_a_manifest_cannot_claim_files_outside_its_folder():
    OutputFolder(".").write("precious.txt", "text")
    Path("out").mkdir()
    Path("out", MANIFEST).write_text(Path(MANIFEST).read_text().replace("prec", "../prec"))
    assert OutputFolder("out").own_files() == []


def test_results_without_a_manifest_are_known_by_their_marks(shapes, segmenter):
    for command in (("check", shapes, "--out", "out"), ("test", segmenter, "--work-dir", "out2")):
        assert cli(*command) == 0
        Path(command[-1], MANIFEST).unlink()
        assert cli(*command) == cli(*command) == 0


@pytest.mark.parametrize(
    "command",
    [
        "predict DETECTOR SHAPES/val --out OUT",
        "check SHAPES --out OUT",
        TRAIN,
        "review SEGMENTER --out OUT",
    ],
)
def test_only_our_own_files_are_passed_over_in_a_folder_of_data(command, run, shapes):
    for batch in ("may", "june"):
        shutil.copytree(shapes, f"all/{batch}")
    before = cmt_dense.check("all")
    assert before.splits["train"]["images"] == 16
    assert run(command, "all/june") == 0
    assert cmt_dense.check("all").to_json() == before.to_json()


def ctrl_c(*_):
    raise KeyboardInterrupt


def sigterm(*_):
    os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.parametrize(("stop", "status"), [(ctrl_c, 130), (sigterm, 143)])
def test_a_stopped_conversion_leaves_nothing(stop, status, shapes, monkeypatch):
    monkeypatch.setattr(writers, "write_text", stop)
    assert cli("convert", shapes, "--to", "yolo", "--out", "new/data") == status
    assert list(Path().iterdir()) == []


def test_a_conversion_fills_the_current_folder_and_does_not_swap_it(shapes):
    before = Path().stat().st_ino
    assert cli("convert", shapes, "--to", "yolo", "--out", ".") == 0
    assert sorted(path.name for path in Path().iterdir()) == ["data.yaml", "images", "labels"]
    assert Path.cwd().stat().st_ino == before
