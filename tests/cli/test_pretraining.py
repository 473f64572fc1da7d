"""`pretrain`, with tiny teachers of random weights."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import cmt_dense
from cmt_dense.data.mm.views import RandomViews, index_media
from cmt_dense.media.video import Moment, VideoWriter
from cmt_dense.models.distillation import FeatureLoss
from cmt_dense.training.schedule import constant_then_decay
from tests import mishaps
from tests.cli.test_distributed import launch
from tests.cli.test_training_on_tiles import write_slides
from tests.exports import write
from tests.helpers import (
    ROOT,
    cli,
    contents,
    last_weights,
    log_of,
    logged_steps,
    read,
    save_timm_model,
)

pytest.importorskip("timm", reason="needs the pretrain extra")
SIDE = "train_dataloader.dataset.side"
SMALL = {SIDE: 64, "default_hooks.logger.interval": 1}


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return save_timm_model("test_resnet", tmp_path_factory.mktemp("teacher"))


@pytest.fixture(scope="module")
def backbone(shapes, teacher, tmp_path_factory):
    folder = tmp_path_factory.mktemp("backbone")
    flags = dict(teacher=teacher, arch="n", epochs=15, batch_size=4, seed=0, cfg_options=SMALL)
    return cmt_dense.pretrain(shapes / "train", work_dir=folder, **flags).work_dir


def test_the_backbone_learns_at_each_stride_and_loads(backbone):
    steps = logged_steps(backbone / "backbone")
    assert len(steps) == 30
    for name in ("loss_stride_8", "loss_stride_16", "loss_stride_32"):
        assert steps[-1][name] < steps[4][name]
    name = "stages.2.downsample.weight"
    trained = last_weights(backbone / "backbone")[f"backbone.{name}"]
    loaded = cmt_dense.CMT.from_pretrained(backbone).state_dict()[name]
    assert torch.equal(loaded, trained.half().float())


def test_no_image_and_nothing_of_the_teacher_is_stored(backbone):
    assert not [p for p in backbone.rglob("*") if p.suffix in (".npz", ".npy", ".jpg")]
    stored = last_weights(backbone / "backbone")
    assert {name.split(".")[1] for name in stored if name.startswith("distillation.")} == {
        "is_fitted",
        "levels",
    }
    assert {name.partition(".")[0] for name in load_file(backbone / "weights.safetensors")} == {
        "backbone"
    }


def test_one_line_takes_the_variant_from_the_weights(backbone, masks, capsys):
    flags = ("--pretrained", backbone, "--epochs", 1, "--work-dir", "run")
    assert cli("train", "--data", masks, *flags) == 0
    assert "--arch n" in capsys.readouterr().out
    assert f"CMT-N (arch='n') tensors from {backbone}" in log_of("run")
    assert "tensors of the neck" not in log_of("run")


def test_both_stages_give_a_whole_detector_to_start_from(shapes, teacher):
    flags = dict(teacher=teacher, arch="n", steps=[2, 3], batch_size=2, seed=0)
    flags["cfg_options"] = {"default_hooks.logger.interval": 1}
    run = cmt_dense.pretrain(shapes / "train", data=shapes, work_dir="made", **flags)
    assert "coco/bbox_mAP" in run.metrics
    assert "tensors from " + str(Path("made/backbone").resolve()) in log_of("made/detector")
    assert {"loss_cls", "loss_stride_32"} <= logged_steps("made/detector")[-1].keys()
    weights = load_file("made/weights.safetensors")
    assert {name.partition(".")[0] for name in weights} == {"backbone", "neck", "bbox_head"}
    assert weights["neck.laterals.0.0.weight"].dtype == torch.float16

    flags = dict(task="detection", epochs=1, lr=1e-12, work_dir="run")
    cmt_dense.train(data=shapes, pretrained=run, **flags)
    for name, tensor in last_weights("run").items():
        if name.endswith(("weight", "bias")):
            torch.testing.assert_close(tensor, weights[name].float(), msg=name)


@pytest.mark.parametrize("stage", ["backbone", "detector"])
def test_a_stopped_stage_resumes_exactly(stage, shapes, teacher, monkeypatch, capsys):
    inputs, key = ([shapes / "train"], f"{SIDE}=64")
    if stage == "detector":
        inputs, key = (["--data", shapes], "train_dataloader.dataset.pipeline.2.scale=(96,96)")
    words = ["pretrain", *inputs, "--teacher", teacher, "--arch", "n", "--steps", 7, "--seed", 0]
    words += ["--batch-size", 3, "--cfg-options", key]
    assert cli(*words, "--work-dir", "unbroken") == 0
    with monkeypatch.context() as patch:
        mishaps.interrupt_after(patch, steps=4)
        assert cli(*words, "--work-dir", "stopped") == 130
    assert "repeat the command with --resume" in capsys.readouterr().err
    assert not Path("stopped/weights.safetensors").exists()
    before = contents("stopped")
    assert cli(*words, "--work-dir", "stopped") == 2
    assert contents("stopped") == before
    assert cli(*words, "--work-dir", "stopped", "--resume") == 0
    torch.testing.assert_close(
        last_weights(f"stopped/{stage}"), last_weights(f"unbroken/{stage}"), rtol=0, atol=0
    )
    assert Path("stopped/weights.safetensors").is_file()


def test_a_stopped_run_of_release_0_1_goes_on_from_its_backbone(shapes, teacher):
    old = shutil.copytree(ROOT / "tests/released/91acb4a/pretraining", Path("run"))
    before = contents(old)
    flags = dict(teacher=teacher, epochs=4, resume=True, cfg_options=SMALL)
    cmt_dense.pretrain(shapes / "train", work_dir=old, **flags)
    assert len(logged_steps("run/backbone")) == 4  # of 8, since it was stopped halfway
    assert f"tensors from {old.resolve() / 'epoch_2.pth'}" in log_of("run/backbone")
    assert before.items() <= contents(old).items()
    assert Path("run/weights.safetensors").is_file()


def test_train_sends_a_pretraining_of_release_0_1_back_to_pretrain(capsys):
    shutil.copytree(ROOT / "tests/released/91acb4a/pretraining", "run")
    assert cli("train", "run", "--resume") == 2
    assert "Repeat its `pretrain` command, with --resume" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_a_student_that_has_the_teachers_maps_starts_at_no_loss(name, tmp_path):
    source, sizes = save_timm_model(name, tmp_path), [(8, 8), (4, 4), (2, 2)]
    widths = FeatureLoss(source, [1, 1, 1], (8, 16, 32)).teacher.widths
    loss, images = FeatureLoss(source, widths, (8, 16, 32)), torch.randn(128, 3, 64, 64)
    maps = loss.teacher(images, sizes)
    assert [level.shape[2:] for level in maps] == sizes
    loss.fit([(images, maps)])
    assert max(loss(images, maps).values()) < 0.1
    strangers = loss(images.flip(0), maps)
    assert strangers["loss_stride_32"] > 1


def test_views_come_from_each_page_and_each_second_and_skip_what_is_broken(shapes, capsys, mm_log):
    writer = VideoWriter(Path("clip.mp4").absolute())
    for number in range(25):
        writer.write(Image.new("RGB", (64, 48), (10 * number, 0, 0)), Moment(number / 10, 0.1))
    writer.close()
    pages = [Image.new("RGB", (40, 40), (0, level, 0)) for level in (100, 200)]
    pages[0].save("pages.tif", save_all=True, append_images=pages[1:])
    write("x/empty.jpg", "")
    Path("x/cut.png").write_bytes((shapes / "val/0001.png").read_bytes()[:200])
    write("index.json", json.dumps(index_media([Path("clip.mp4"), Path("pages.tif"), Path("x")])))
    assert "empty.jpg: not a readable image" in capsys.readouterr().err

    views = RandomViews("index.json", side=32, colour=0)
    np.random.seed(0)
    *colours, stand_in = (views[n]["inputs"].float().mean((1, 2)) for n in range(len(views)))
    expected = [[0, 0, 0], [100, 0, 0], [200, 0, 0], [0, 100, 0], [0, 200, 0]]
    np.testing.assert_allclose(np.stack(colours), expected, atol=4)
    assert any(torch.allclose(stand_in, colour, atol=1) for colour in colours)
    assert any("cut.png: not a readable image" in line for line in mm_log)


def test_the_rate_is_constant_until_its_last_share():
    def ramps(steps, decay):
        schedule = constant_then_decay(steps, decay)["param_scheduler"]
        return [(each["type"], each["begin"], each["end"]) for each in schedule]

    assert ramps(5000, 0.2) == [("LinearLR", 0, 100), ("PolyLR", 4000, 5000)]
    assert ramps(5000, 0) == [("LinearLR", 0, 100)]
    assert ramps(500, 1) == [("LinearLR", 0, 50), ("PolyLR", 50, 500)]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "there is nothing to learn from"),
        (["IMAGES", "--teacher", "no_such_net"], "--teacher no_such_net: cannot be loaded"),
        (["IMAGES", "--steps", 1, 2], "needs a number for each stage, here for backbone"),
        (["IMAGES", "--data", "nowhere"], "nowhere"),
        (["nowhere"], "nowhere: no such file or folder"),
    ],
)
def test_a_mistake_is_named_before_any_training(words, message, shapes, capsys):
    words = [shapes / "val" if word == "IMAGES" else word for word in words]
    assert cli("pretrain", *words, "--work-dir", "run") == 2
    assert message in capsys.readouterr().err
    assert not list(Path().rglob("*.pth"))


@pytest.mark.slow
@pytest.mark.full
def test_two_processes_run_both_stages_and_then_train_on_tiles(shapes, teacher):
    script = f"""
import cmt_dense
shared = dict(launcher="pytorch", epochs=1, batch_size=2)
shapes, teacher = {str(shapes)!r}, {teacher!r}
run = cmt_dense.pretrain(
    shapes + "/train", data=shapes, teacher=teacher, arch="n", work_dir="a", **shared
)
cmt_dense.train(data="../data", pretrained=run, tile=64, work_dir="b", **shared)
"""
    write("both.py", script)
    write_slides("data", 2, (128, 64))

    def command(node, port):
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2]
        return [*torchrun, "--master-addr", "127.0.0.1", "--master-port", port, "../both.py"]

    assert launch(1, command) == [0]
    for stage in ("backbone", "detector"):
        config = read(f"node_0/a/{stage}/run.json")["config"]
        assert config["run_size"] == {"images": 8, "processes": 2}
        assert config["train_cfg"]["max_iters"] == 2
    assert read("node_0/b/run.json")["config"]["run_size"] == {"images": 4, "processes": 2}
    assert "coco/segm_mAP" in read("node_0/b/metrics.json")
