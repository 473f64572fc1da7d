"""train, evaluate, check and export, as a notebook calls them."""

import argparse
import ast
import inspect
import re
import shutil
from pathlib import Path

import pytest
import torch

import cmt_dense
from cmt_dense import UserError
from cmt_dense.cli import commands
from cmt_dense.data.shapes import MASK_CLASSES
from cmt_dense.options.wording import on_command_line, worded
from cmt_dense.tasks import task_of
from tests import exports
from tests.helpers import ROOT, configured, contents, last_weights, metrics_of, read, tiny_config

QUICK = dict(image_size=64, epochs=1, seed=0)


def test_a_cell_can_be_run_twice_and_its_result_passed_on(masks, tmp_path, capsys):
    config = tiny_config(tmp_path, "transposed_cmt_ti_small")
    first = cmt_dense.train(config, data=str(masks), classes=MASK_CLASSES, **QUICK)
    before = contents(first.work_dir)
    second = cmt_dense.train(config, data=masks, classes=MASK_CLASSES, **QUICK)
    assert (first.work_dir, second.work_dir) == (Path("work_dirs/tiny"), Path("work_dirs/tiny_2"))
    assert first.metrics == second.metrics == metrics_of(second.work_dir)
    torch.testing.assert_close(*(last_weights(run) for run in (first, second)), rtol=0, atol=0)
    assert capsys.readouterr().out.endswith("Next: cmt_dense.evaluate('work_dirs/tiny_2')\n")

    figures = cmt_dense.evaluate(second, split="train")
    assert figures == metrics_of(second.work_dir / "test") != second.metrics
    exported = cmt_dense.export(second, "model.safetensors")
    assert cmt_dense.Predictor(exported).classes == MASK_CLASSES
    assert contents(first.work_dir) == before  # whose log mmengine would go on writing to


@pytest.mark.parametrize(
    ("data", "recipe", "from_scratch"),
    [
        ("boxes", "light_det_cmt_micro", "light_det_cmt_n_small"),
        ("shapes", "light_ins_cmt_micro", "light_ins_cmt_n_small"),
        ("masks", "light_seg_cmt_micro", "light_seg_cmt_n_small"),
        ("cells", "classifier_cmt_micro", "classifier_cmt_ti_small"),
    ],
)
def test_without_a_config_the_labels_choose_the_recipe(data, recipe, from_scratch, shapes, request):
    if data == "boxes":
        exports.ultralytics(shapes, folder := Path("boxes"))
    else:
        folder = request.getfixturevalue(data)
    setup = configured(None, data=folder)
    assert Path(setup.cfg.filename).stem == recipe
    assert Path(configured(None, data=folder, pretrained="none").cfg.filename).stem == from_scratch
    name = task_of(setup.cfg).name
    assert name == cmt_dense.check(folder).task == cmt_dense.check(folder, task=name).task


def test_check_returns_its_findings_and_writes_only_on_request(shapes):
    data = shutil.copytree(shapes, Path("data"))
    (data / "val/0002.png").write_text("no image")
    report = cmt_dense.check("data")
    objects = {s: len(read(data / f"annotations/{s}.json")["annotations"]) for s in report.splits}
    assert report.classes == ["circle", "star", "triangle"]
    assert report.splits == {
        "train": {"images": 8, "objects": objects["train"]},
        "val": {"images": 3, "objects": objects["val"]},
    }
    assert [(each.kind, "0002.png" in each.message) for each in report.errors] == [
        ("Unreadable images", True)
    ]
    assert "Unreadable images (1)" in repr(report)
    assert list(Path().iterdir()) == [data]
    cmt_dense.check("data", out="checked")
    assert {path.name for path in Path("checked").glob("[!.]*")} == {
        "report.txt",
        "report.json",
        "samples.png",
    }


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("train(data=DATA, epochs=0)", "epochs=0: must be a whole number above 0"),
        ("train(data=DATA, epochs=2.5)", "epochs=2.5: must be a whole number"),
        ("train(data=DATA, lr=-1)", "lr=-1: must be a number above 0"),
        ("train(data=DATA, amp='fp8')", "amp='fp8': must be one of"),
        ("train(data=DATA, image_size=(1, 2, 3))", "must be a side, or (width, height)"),
        ("train(data=DATA, image_size=2)", "image_size=(2, 2): a side must be 4 or more"),
        ("train(data=DATA, cfg_options=['a=1'])", "must be a dict"),
        ("train(data=DATA, accumulate=9)", "accumulate=9: splits each batch"),
        ("train(data=DATA, val_share=0.5)", "so `split_seed` and `val_share` do nothing"),
        (
            "train(data=DATA, work_dir=RUN)",
            "Continue it with resume=True, or pass another `work_dir`",
        ),
        (
            "train(data=DATA, pretrained='none', cfg_options={'model.neck.widht': 1})",
            "SumNeck has no setting widht",
        ),
        ("train()", "Pass data=DIR"),
        ("evaluate(RUN, device='tpu')", "device='tpu': cannot be used here"),
        ("export(RUN, 'model.pth')", "out='model.pth': must be a file"),
        ("export(RUN, 'a.onnx', resize=False, image_size=64)", "`image_size` and resize=False"),
        ("check(DATA, task='boxes')", "task='boxes': must be one of"),
        ("Predictor(RUN, scale=2)", "`scale` resizes tiles, so it needs tile=True"),
        ("Predictor(RUN, batch_size=0)", "batch_size=0: must be a whole number"),
    ],
)
def test_errors_name_arguments_and_no_flags(call, message, detector, shapes):
    with pytest.raises(UserError, match=re.escape(message)) as raised:
        eval(f"cmt_dense.{call}", dict(cmt_dense=cmt_dense, DATA=shapes, RUN=detector))
    assert not re.search(r"(^|\s)--\w", str(raised.value))


def test_a_misspelt_keyword_gets_the_nearest_one():
    with pytest.raises(
        TypeError, match=r"train\(\) has no argument 'epoch'. Did you mean 'epochs'"
    ):
        cmt_dense.train(data="data", epoch=3)


PARTS = ["errors.py", "files.py", "models", "data", "runs", "tasks", "inference", "runner"]
PARTS += ["training", "evaluation"]


def test_no_message_under_the_four_functions_keeps_a_flag_in_python():
    assert all((ROOT / "cmt_dense" / part).exists() for part in PARTS)
    texts = [
        node.value
        for part in PARTS
        for path in ROOT.glob(f"cmt_dense/{part}" + "/**/*.py" * ("." not in part))
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Constant) and "--" in str(node.value)
    ]
    assert len(texts) > 80
    kept = re.compile(r"(^|\s)--(?!no-deps)[a-z]")  # which is pip's
    assert [text for text in texts if kept.search(worded(text))] == []


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("Pass --image-size 64 48, or cut", "Pass image_size=(64, 48), or cut"),
        ("pass --cfg-options a.b=True c=x.", "pass cfg_options={'a.b': True, 'c': 'x'}."),
        ("try --amp bf16 or --pretrained none", "try amp='bf16' or pretrained='none'"),
        ("with --finetune runs/a.", "with finetune='runs/a'."),
        ("my--data/a --data.png --unknown", "my--data/a --data.png --unknown"),
    ],
)
def test_flags_become_arguments_in_python_alone(text, said):
    assert worded(text) == said
    with on_command_line():
        assert worded(text) == text


@pytest.mark.parametrize(
    ("command", "function"), [("train",) * 2, ("test", "evaluate"), ("check",) * 2, ("export",) * 2]
)
def test_each_flag_is_a_keyword(command, function):
    getattr(commands, f"add_{command}")(parser := argparse.ArgumentParser())
    flags = {action.dest for action in parser._actions} - {"help", "local_rank"}
    assert flags == inspect.signature(getattr(cmt_dense, function)).parameters.keys()


def test_type_checkers_are_given_every_public_name():
    tree = ast.parse(Path(cmt_dense.__file__).read_bytes())
    (static,) = (node.body for node in tree.body if isinstance(node, ast.If))
    imported = {alias.name: node.module for node in static for alias in node.names}
    assert imported == {**cmt_dense._LAZY, "models": "cmt_dense"}
    assert all(getattr(cmt_dense, name).__name__ == name for name in cmt_dense._LAZY)


def test_a_path_that_looks_like_a_flag_stays_as_it_is():
    for call in (cmt_dense.evaluate, cmt_dense.Predictor):
        with pytest.raises(cmt_dense.UserError, match=r"^a \(--lr 0\.1\)/best\.pth: lies in"):
            call("a (--lr 0.1)/best.pth")
