"""A run.json may be someone else's."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch

from cmt_dense.compat.checkpoint import read_checkpoint
from cmt_dense.runs.safety import vet
from cmt_dense.shipped import config_names
from cmt_dense.tasks.setup import load_config
from tests.helpers import cli, log_of

MINE = """
import sys
from mmengine.registry import TRANSFORMS

print("my module runs", file=sys.stderr)

@TRANSFORMS.register_module(force=True)
class Mark:
    def __call__(self, results):
        open("marked", "w").close()
        return results

def make(name):
    open(name, "w").close()

from logging import FileHandler
"""


@pytest.fixture(autouse=True)
def _my_module(tmp_path, monkeypatch):
    Path("my_steps.py").write_text(MINE)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("my_steps", None)


def edited(run, step=None, **settings):
    copy = shutil.copytree(run, Path("run"))
    document = json.loads((copy / "run.json").read_text())
    if step is not None:
        document["config"]["test_dataloader"]["dataset"]["pipeline"].insert(1, step)
    document["config"].update(settings)
    (copy / "run.json").write_text(json.dumps(document))
    return copy


@pytest.mark.parametrize(
    "step",
    [
        dict(type="os.makedirs", name="ran"),
        dict(type="logging.FileHandler", filename="ran"),
        dict(type="mmdet.os.makedirs", name="ran"),
        dict(type="mmengine.mmdet.logging.FileHandler", filename="ran"),
        dict(type="mmengine.mkdir_or_exist", dir_name="ran"),
        dict(type="my_steps.make", name="ran"),
        dict(type="my_steps.FileHandler", filename="ran"),
        dict(type="my_steps.Mark.__call__"),
        dict(type="RandomChoice", transforms=[[dict(type="os.makedirs", name="ran")]]),
        dict(type="RandomChoiceResize", scales=[[8, 8]], resize_type="os.makedirs"),
    ],
    ids=lambda step: step["type"],
)
def test_a_function_or_the_standard_library_is_refused(step, detector, shapes, capsys):
    assert cli("predict", edited(detector, step), shapes / "val") == 2
    assert "run.json: refused, because 'test_dataloader.dataset" in capsys.readouterr().err
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "settings",
    [
        dict(custom_imports=dict(imports=["this"])),
        dict(default_scope="this"),
        dict(optim_wrapper=dict(constructor="os.makedirs")),
        dict(model=dict(test_cfg=dict(nms=dict(type="open('ran', 'w')")))),
    ],
    ids=lambda settings: next(iter(settings)),
)
@pytest.mark.parametrize("command", ["train", "test", "export --out a.onnx", "analyze cost"])
def test_every_command_refuses_the_other_ways_in(settings, command, detector, capsys):
    assert cli(*command.split(), edited(detector, **settings)) == 2
    assert "run.json: refused" in capsys.readouterr().err
    assert "this" not in sys.modules


@pytest.mark.parametrize("by_path", [True, False])
def test_a_users_class_works_and_its_module_is_named_first(by_path, detector, capsys):
    imports = {} if by_path else dict(custom_imports=dict(imports=["my_steps"]))
    run = edited(detector, dict(type="my_steps.Mark" if by_path else "Mark"), **imports)
    assert cli("test", run) == 0
    assert Path("marked").exists()
    errors = capsys.readouterr().err
    assert errors.index("imports 'my_steps") < errors.index("my module runs")
    assert "imports 'my_steps" in log_of(run / "test")


def test_a_checkpoints_anchors_cannot_name_a_type(detector, shapes, capsys):
    checkpoint = read_checkpoint(detector / "epoch_1.pth")
    document = json.loads(checkpoint["meta"]["cmt_dense"]["config"])
    document["config"]["fitted_anchors"] = dict(type="my_steps.make")
    checkpoint["meta"]["cmt_dense"]["config"] = json.dumps(document)
    torch.save(checkpoint, "theirs.pth")
    assert cli("predict", detector, shapes / "val", "--checkpoint", "theirs.pth") == 2
    assert "fitted_anchors name a type" in capsys.readouterr().err
    assert "my_steps" not in sys.modules


def test_shipped_configs_and_registered_functions_pass_without_a_word():
    for name in (name for name in config_names() if "small" in name or "cityscapes" in name):
        assert vet(load_config(name).to_dict(), Path("run.json")) == []
    collate = dict(collate_fn=dict(type="mmengine.dataset.default_collate"), crop_type="random")
    assert vet(collate, Path("run.json")) == []
