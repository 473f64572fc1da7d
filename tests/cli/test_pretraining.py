"""`pretrain`, with a tiny teacher of random weights."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import cmt_dense
from cmt_dense.data.datasets.views import TeacherViews
from cmt_dense.data.media.video import Moment, VideoWriter
from tests.cli.test_distributed import launch
from tests.cli.test_training_on_tiles import write_slides
from tests.exports import write
from tests.helpers import cli, last_weights, log_of, logged_steps, read

timm = pytest.importorskip("timm", reason="needs the pretrain extra")
QUICK = {"train_dataloader.dataset.side": 64, "default_hooks.logger.interval": 1}


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    torch.manual_seed(0)
    timm.models.save_for_hf(
        timm.create_model("test_vit"),
        folder := tmp_path_factory.mktemp("vit"),
        safe_serialization=True,
    )
    return f"local-dir:{folder}"


@pytest.fixture(scope="module")
def pretrained(shapes, teacher, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pretrained")
    flags = dict(teacher=teacher, epochs=10, batch_size=4, seed=0, cfg_options=QUICK)
    return cmt_dense.pretrain(shapes / "train", work_dir=folder, **flags).work_dir


def test_the_backbone_learns_and_loads(pretrained):
    losses = [row["loss"] for row in logged_steps(pretrained)]
    assert losses[-1] < 0.8 * losses[0]
    backbone, name = cmt_dense.CMT.from_pretrained(pretrained), "stages.2.downsample.weight"
    assert torch.equal(backbone.state_dict()[name], last_weights(pretrained)[f"backbone.{name}"])


def test_one_line_takes_the_variant_from_the_weights(pretrained, masks, capsys):
    flags = ("--pretrained", pretrained, "--epochs", 1, "--work-dir", "run")
    assert cli("train", "--data", masks, *flags) == 0
    assert "--arch n" in capsys.readouterr().out
    assert f"CMT-N (arch='n') tensors from {pretrained}" in log_of("run")


def test_the_teacher_sees_each_image_and_each_second_of_video_once(
    shapes, teacher, monkeypatch, capsys
):
    from cmt_dense.engine.pretraining.teacher import Teacher

    writer, seen, features = VideoWriter(Path("clip.mp4").absolute()), [], Teacher.features
    for number in range(25):
        writer.write(Image.new("RGB", (64, 48), (9 * number, 0, 0)), Moment(number / 10, 0.1))
    writer.close()
    write("broken/a.jpg", "")
    monkeypatch.setattr(Teacher, "features", lambda *a: seen.append(1) or features(*a))
    words = ["pretrain", shapes / "val", "clip.mp4", "broken", "--teacher", teacher, "--epochs", 2]
    words += ["--work-dir", "run", "--cfg-options", "train_dataloader.dataset.side=64"]
    assert cli(*words) == 0
    assert "a.jpg: not a readable image" in capsys.readouterr().err
    assert cli(*words) == 2
    Path("run/last_checkpoint").unlink()
    for file in Path("run").glob("*.pth"):
        file.unlink()  # as if it had been stopped before its first checkpoint
    assert cli(*words, "--resume") == cli(*words, "--resume") == 0
    assert len(seen) == len(read("run/teacher/index.json")["files"]) == 6


def test_a_views_target_is_the_same_part_of_the_image():
    rows, columns = np.mgrid[:240, :320]
    image = np.dstack([columns * 0.4 + 60, rows * 0.4 + 60, rows * 0]).astype(np.uint8)
    places = np.stack([columns, rows])[:, 4::8, 4::8].astype(np.float16)
    np.savez("a.npz", image=image, features=places)
    write("index.json", '{"files": ["a.npz"]}')
    np.random.seed(0)
    for view in (TeacherViews(".", 64)[0] for _ in range(10)):
        shown = torch.nn.functional.avg_pool2d(view["inputs"][:2].float(), 16)
        for axis in (0, 1):
            pair = torch.stack([shown[axis].flatten(), view["data_samples"][axis].flatten()])
            assert torch.corrcoef(pair)[0, 1] > 0.99


def test_a_teacher_that_cannot_be_loaded_is_named(shapes, capsys):
    assert cli("pretrain", shapes / "val", "--teacher", "no_such_net", "--work-dir", "run") == 2
    assert "--teacher no_such_net: cannot be loaded" in capsys.readouterr().err


@pytest.mark.slow
def test_two_processes_share_the_teacher_and_then_train_on_tiles(shapes, teacher):
    script = f"""
import cmt_dense
shared = dict(launcher="pytorch", epochs=1, batch_size=2)
images, teacher = {str(shapes / "train")!r}, {teacher!r}
run = cmt_dense.pretrain(images, teacher=teacher, work_dir="a", cfg_options={QUICK}, **shared)
cmt_dense.train(data="../data", pretrained=run, tile=64, work_dir="b", **shared)
"""
    write("both.py", script)
    write_slides("data", 2, (128, 64))

    def command(node, port):
        return [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--nproc-per-node",
            2,
            "--master-addr",
            "127.0.0.1",
            "--master-port",
            port,
            "../both.py",
        ]

    assert launch(1, command) == [0]
    assert len(read("node_0/a/teacher/index.json")["files"]) == 8
    assert read("node_0/b/run.json")["config"]["run_size"] == {"images": 4, "processes": 2}
    assert "coco/segm_mAP" in read("node_0/b/metrics.json")
