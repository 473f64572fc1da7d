"""`cmt-dense configs`, and the index that it reads."""

import os
import runpy
import subprocess
import sys

import pytest
import yaml

from cmt_dense import shipped
from cmt_dense.models.weights import DEFAULT_WEIGHTS
from tests.helpers import ROOT, cli

MODELS = yaml.safe_load(shipped.MODEL_INDEX.read_bytes())["Models"]
BY_NAME = {each["Name"]: each for each in MODELS}


@pytest.fixture(scope="module")
def tool():
    return runpy.run_path(str(ROOT / "tools/write_model_index.py"))


def test_the_index_has_every_config_and_weight_file(tool):
    purposes = {x["Name"]: x["Metadata"]["Purpose"] for x in MODELS if "Config" in x}
    assert purposes == {name: tool["purpose_of"](name) for name in shipped.config_names()}
    assert [x["Weights"] for x in MODELS if "Weights" in x] == list(DEFAULT_WEIGHTS.values())
    assert tool["weights_entry"]("micro") == BY_NAME["cmt_micro.safetensors"]


@pytest.mark.parametrize(
    "name",
    [
        name if name.endswith("_micro") else pytest.param(name, marks=pytest.mark.full)
        for name in shipped.config_names()
    ],
)
def test_its_figures_are_current(tool, name):
    assert tool["config_entry"](name) == BY_NAME[name]


def test_the_list(capsys):
    assert cli("configs") == 0
    rows = {line.split()[0]: line for line in capsys.readouterr().out.splitlines() if line}
    assert rows.keys() >= BY_NAME.keys()
    assert rows["mask_rcnn_cmt_s_coco"].split()[1:3] == ["44.5", "M"]  # the paper's count
    assert cli("configs", "Swin", "coco") == 0
    names = [word for word in capsys.readouterr().out.split() if word in BY_NAME]
    assert names == ["mask_rcnn_swin_t_coco", "retinanet_swin_t_coco"]
    assert cli("configs", "zebra") == 2
    assert "no config or weight file matches zebra" in capsys.readouterr().err


def test_a_closed_pipe_ends_a_command_without_a_traceback():
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as pipe:
        command = [sys.executable, "-m", "cmt_dense", "configs"]
        done = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, cwd=ROOT, check=False)
    assert (done.returncode, done.stderr) == (141, b"")
