import errno
import json
import math
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import mmdet
import pytest
import torch
from mmengine.config import Config

from cmt_dense.compat.checkpoint import read_checkpoint
from tests import published
from tests.helpers import (
    PRECISIONS,
    cli,
    contents,
    edited_copy,
    logged_steps,
    metrics_of,
    quick_train,
    serving,
    tiny_config,
)
from tests.plugin.stock import SWAPS, swapped

ODD_NAMES = ['it\'s "round"', "{{ fileDirname }}", "三角 / loss"]
EVERY_STEP = "default_hooks = dict(logger=dict(interval=1), checkpoint=dict(interval=1))"


@pytest.fixture(scope="module")
def run(tmp_path_factory, shapes):
    """A finished run, on classes whose names are hard to store, that finds some of the objects."""

    def rename(document):
        for category, name in zip(document["categories"], ODD_NAMES, strict=True):
            category["name"] = name

    folder = tmp_path_factory.mktemp("run")
    data = edited_copy(shapes, folder / "my data", rename)
    low_threshold = ("--cfg-options", "model.test_cfg.score_thr=0.001")
    config = tiny_config(folder, extra=EVERY_STEP)
    assert quick_train(config, data, folder / "run", *low_threshold, epochs=3) == 0
    assert metrics_of(folder / "run")["coco/bbox_mAP"] > 0
    return folder / "run"


@pytest.mark.parametrize(("device", "amp"), PRECISIONS)
@pytest.mark.parametrize("family", ["retinanet", "mask_rcnn"])
def test_each_family_trains_resumes_and_evaluates(family, device, amp, shapes, tmp_path, capsys):
    # A GPU gets the full recipe. Its wide heads would take a CPU too long.
    if device == "cuda":
        config = f"{family}_cmt_s_coco"
    else:
        config = tiny_config(tmp_path, f"{family}_cmt_ti_small")
    flags = ["--pretrained", "none", "--device", device, *(["--amp", amp] if amp else [])]
    assert quick_train(config, shapes, "first", *flags, epochs=2) == 0
    assert (
        quick_train(config, shapes, "second", *flags, "--resume", "first/epoch_1.pth", epochs=2)
        == 0
    )
    assert [row["epoch"] for row in logged_steps("second")] == [2]
    assert all(math.isfinite(row["loss"]) for row in logged_steps("first") + logged_steps("second"))

    capsys.readouterr()
    assert cli("test", "second", "--device", device) == 0
    kinds = ["bbox", "segm"] if family == "mask_rcnn" else ["bbox"]
    assert all(f"coco/{kind}_mAP" in metrics_of("second/test") for kind in kinds)
    printed = capsys.readouterr().out
    assert printed.count(" Average ") == 12 * len(kinds)
    assert printed.count("| triangle ") == len(kinds)


def test_a_moved_run_gives_the_same_figures_and_stays_untouched(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy")
    shutil.rmtree(copy / "test", ignore_errors=True)
    before = contents(copy)
    assert cli("test", copy, "--work-dir", copy) == 0
    assert metrics_of(copy / "test") == pytest.approx(metrics_of(run), abs=1e-4)
    assert f"coco/bbox_AP/{ODD_NAMES[1]}" in metrics_of(run)
    assert {
        k: v for k, v in contents(copy).items() if not k.is_relative_to(copy / "test")
    } == before


def test_a_checkpoint_is_matched_to_reordered_classes_by_name(run):
    def reorder(document):
        for record in document["categories"]:
            record["id"] = 9 - record["id"]
        for record in document["annotations"]:
            record["category_id"] = 9 - record["category_id"]

    data = edited_copy(run.parent / "my data", "reordered", reorder)
    shutil.rmtree(data / "train")
    flags = ("--image-size", 64, 64, "--cfg-options", "model.test_cfg.score_thr=0.001")
    checkpoint = run / "epoch_3.pth"
    assert (
        cli("test", run.parent / "tiny.py", checkpoint, "--data", data, "--work-dir", "out", *flags)
        == 0
    )
    assert metrics_of("out") == pytest.approx(metrics_of(run), abs=1e-4)


def test_the_stock_test_flags(run):
    assert cli("test", run, "--work-dir", "out", "--show-dir", "shown", "--out", "all.pkl") == 0
    assert len(list(Path("out").glob("*/shown/*.png"))) == 3
    assert len(pickle.loads(Path("all.pkl").read_bytes())) == 3
    assert cli("test", run, "--work-dir", "tta", "--tta") == 0
    assert metrics_of("tta") != metrics_of("out")


def test_the_rate_follows_the_fitted_schedule_and_the_log_estimates_the_time_left(run):
    rates = [row["lr"] for row in logged_steps(run)]
    assert rates == pytest.approx([1e-3 * (1 + math.cos(math.pi * n / 6)) / 2 for n in range(6)])
    assert "eta: 0:00:" in next(run.glob("*/*.log")).read_text()


def test_resuming_a_copy_leaves_the_original_alone(run, tmp_path):
    copy, before = shutil.copytree(run, tmp_path / "copy"), contents(run)
    (copy / "epoch_3.pth").unlink()
    (copy / "last_checkpoint").write_text(str(run / "epoch_2.pth"))
    assert cli("train", copy, "--resume") == 0
    assert read_checkpoint(copy / "epoch_3.pth")["meta"]["iter"] == 6
    assert contents(run) == before


def test_published_weights_reach_the_detector(shapes):
    state = published.weights("ti")
    flags = ("--pretrained", published.save("cmt_tiny.pth", state))
    frozen = ("--cfg-options", "model.backbone.frozen_stages=0")
    assert quick_train("retinanet_cmt_ti_small", shapes, "run", *flags, *frozen) == 0
    trained = read_checkpoint("run/epoch_1.pth")["state_dict"]
    assert torch.equal(trained["backbone.stem.conv2.weight"], state["stem_conv2.weight"])


def test_a_failed_download_stops_before_training(shapes, tmp_path, capsys):
    with serving(tmp_path) as url:
        assert (
            quick_train(tiny_config(tmp_path), shapes, "run", "--pretrained", f"{url}/a.pth") == 2
        )
    assert "--pretrained" in capsys.readouterr().err
    assert not logged_steps("run")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train nothing.py", "no such file or shipped config"),
        ("train broken.py", "broken.py: SyntaxError"),
        ("train tiny.py", "no such folder, and tiny.py reads its data there. Pass --data DIR"),
        (
            "train tiny.py --cfg-options train_dataloader.dataset.data_root=. "
            "val_dataloader.dataset.data_root=.",
            "instances_train2017.json: no such annotation file",
        ),
        ("train tiny.py --data nowhere", "nowhere: no such folder"),
        ("train tiny.py --data DATA --pretrained absent.pth", "absent.pth: no such file"),
        ("train tiny.py --data DATA --work-dir RUN", "already holds a run"),
        ("train tiny.py --data DATA --work-dir broken.py", "cannot be the work directory"),
        ("train RUN --resume --epochs 9", "cannot resume with another schedule"),
        ("train RUN --resume --image-size 96 96", "cannot resume with another image size"),
        ("train RUN --resume --data DATA", "cannot resume with another class list"),
        ("train RUN --resume --seed 7", "cannot resume with another seed"),
        ("train RUN --resume --cfg-options optim_wrapper.optimizer.lr=1", "another optimizer"),
        ("train RUN --resume RUN/best.pth", "pass --finetune"),
        ("train RUN --resume --accumulate 5", "has only 4 image(s)"),
        ("train RUN --resume --val-share 0.5", "has a val split"),
        ("train tiny.py --data DATA --finetune absent", "no such checkpoint or work directory"),
        ("train tiny.py --data DATA --launcher pytorch", "torchrun"),
        ("test tiny.py", "a checkpoint must follow it"),
        ("test tiny.py absent.pth", "absent.pth: no such checkpoint"),
        ("test .", "not a work directory"),
        ("test RUN --out a.json", "must end in .pkl"),
        ("test RUN --data DATA --work-dir out", "none of its"),
        ("test RUN --work-dir out --cfg-options model.bbox_head.stacked_convs=3", "does not fit"),
        ("demo --work-dir RUN", "not an empty folder"),
        ("demo --work-dir broken.py/demo", "broken.py/demo"),
        ("demo --device abacus", "--device abacus: cannot be used"),
        ("train tiny.py --data DATA --device cuda:99", "--device cuda:99: cannot be used"),
        ("test RUN --device cuda:1 --launcher pytorch", "CUDA_VISIBLE_DEVICES"),
        ("train tiny.py --data DATA --launcher slurm", "srun"),
        ("train tiny.py --data DATA --image-size 1 1", "a side must be 4 or more"),
        (
            "train tiny.py --data DATA --cfg-options model.backbone.withcp=True",
            "CMT has no setting withcp. The nearest is with_cp",
        ),
        ("train tiny.py --data DATA --cfg-options model.neck.type=FNP", "type FNP is not in"),
        ("train tiny.py --data DATA --cfg-options optim_wrapper.optimizer.lr=x", "cannot be built"),
        ("train tiny.py --data DATA --cfg-options train_cfg.max_epoch=2", "no setting max_epoch"),
        (
            "train tiny.py --data DATA --cfg-options optim_wrapper.type=AmpOptimWrapper",
            "--amp bf16",
        ),
        ("test RUN --work-dir out --out broken.py/a.pkl", "broken.py: --out cannot write there"),
        ("test RUN --work-dir out --show-dir UNDER_A_FILE", "--show-dir cannot write there"),
    ],
)
def test_a_mistake_gets_a_message_and_loses_nothing(command, message, run, shapes, capsys):
    tiny_config(".")
    Path("broken.py").write_text("model = dict(")
    before = contents(run)
    places = {"RUN": run, "RUN/best.pth": run / "best.pth", "DATA": shapes}
    places["UNDER_A_FILE"] = Path("broken.py/shown").absolute()
    assert cli(*(places.get(word, word) for word in command.split())) == 2
    assert message in capsys.readouterr().err
    for log in set(run.glob("2*/*.log")) - before.keys():  # which a refused resume leaves
        shutil.rmtree(log.parent)
    assert contents(run) == before


def test_a_read_only_run_is_tested_elsewhere(run, monkeypatch, capsys):
    copy = shutil.copytree(run, Path("run").absolute())
    (copy / "test").mkdir(exist_ok=True)

    def read_only(write):  # permission bits would not stop root
        def attempt(path, *args, **options):
            if Path(path).is_relative_to(copy):
                raise OSError(errno.EROFS, os.strerror(errno.EROFS), str(path))
            return write(path, *args, **options)

        return attempt

    for name in ("open", "mkdir"):
        monkeypatch.setattr(os, name, read_only(getattr(os, name)))
    assert cli("test", copy) == 2
    assert "(Read-only file system). Pass another --work-dir" in capsys.readouterr().err
    assert cli("test", copy, "--work-dir", "elsewhere") == 0


def test_running_out_of_memory_gets_a_message(run, shapes, monkeypatch, capsys):
    monkeypatch.setattr(
        "cmt_dense.models.backbone.stem.Stem.forward", lambda *_: torch.empty(2**50)
    )
    assert quick_train(tiny_config("."), shapes, "run") == 2
    assert "--accumulate" in capsys.readouterr().err
    assert cli("test", run, "--work-dir", "out") == 2
    assert "not enough memory" in capsys.readouterr().err


def test_a_bug_keeps_its_traceback(run, monkeypatch):
    monkeypatch.setattr("cmt_dense.models.backbone.stem.Stem.forward", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        cli("test", run, "--work-dir", "out")


def test_an_image_too_small_for_dinos_queries_gets_a_message(shapes, capsys):
    lean = ["model.encoder.num_layers=1", "model.decoder.num_layers=1"]
    lean += ["train_dataloader.num_workers=0"]
    assert quick_train(swapped(*SWAPS["dino"]), shapes, "run", "--cfg-options", *lean) == 2
    assert "model.num_queries" in capsys.readouterr().err


def test_every_copy_of_the_config_keeps_the_class_names(run):
    texts = [path.read_text() for path in (run / "tiny.py", *run.glob("*/vis_data/config.py"))]
    texts.append(read_checkpoint(run / "epoch_3.pth")["meta"]["cfg"])
    assert len(texts) >= 3
    for text in texts:
        loaded = Config.fromstring(text, ".py")
        assert sorted(loaded.train_dataloader.dataset.metainfo.classes) == sorted(ODD_NAMES)


def test_a_stock_config_trains_on_a_data_folder(shapes):
    Path("mine.py").write_text(
        "_base_ = 'mmdet::retinanet/retinanet_r18_fpn_1x_coco.py'\n"
        "model = dict(bbox_head=dict(stacked_convs=1, feat_channels=8))\n"
        "train_dataloader = dict(num_workers=1)\n"
    )
    assert quick_train("mine.py", shapes, "run", "--pretrained", "none") == 0
    assert "coco/bbox_AP/circle" in metrics_of("run")


def test_mmdets_own_script_evaluates_our_run(run):
    script = Path(mmdet.__file__).parent / ".mim/tools/test.py"
    command = [sys.executable, script, run / "tiny.py", run / "epoch_3.pth", "--work-dir", "stock"]
    subprocess.run(command, check=True, capture_output=True)
    figures = json.loads(next(Path("stock").glob("*/*.json")).read_text())
    assert figures["coco/bbox_mAP"] == pytest.approx(metrics_of(run)["coco/bbox_mAP"], abs=1e-4)
