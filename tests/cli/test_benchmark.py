import json
import subprocess
import sys
from copy import deepcopy
from pathlib import Path

import pytest
import torch

from cmt_dense.analysis.speed import contenders
from cmt_dense.analysis.speed.benchmark import Result, table
from cmt_dense.analysis.speed.peers import stock_peer, tuned
from cmt_dense.analysis.speed.settings import PEERS
from tests.helpers import cli


@pytest.mark.full
def test_reports_each_model_in_the_modes_that_it_applies_to(device, capsys):
    flags = f"--arch ti --image-size 64 64 --repeats 2 --device {device} --out a.json"
    assert cli("benchmark", *flags.split(), "--against", "with-cp") == 0
    results = json.loads(Path("a.json").read_text())["results"]
    found = [(row["mode"], row["model"], len(row["seconds"])) for row in results]
    assert found == [("inference", "cmt-ti", 2), ("train", "cmt-ti", 2), ("train", "with-cp", 2)]
    assert results[1]["macs"] == 3 * results[0]["macs"] > 0
    assert "GMAC/s" in capsys.readouterr().out
    assert Path("a.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", PEERS)
def test_a_tuned_peer_computes_what_mmdets_does(name, training):
    stock, images = stock_peer(name), torch.randn(2, 3, 96, 128)
    stock.train(training)
    with torch.no_grad():
        for found, expected in zip(tuned(deepcopy(stock))(images), stock(images), strict=True):
            assert (found - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("mode", ["inference", "train"])
def test_a_detectors_step_reaches_the_backbone(mode, monkeypatch):
    settings = contenders.Settings(arch="ti", image_size=(96, 64), mode=mode, detector=True)
    model, shapes = contenders.build("cmt-ti", settings), []
    model.backbone.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    before = model.backbone.stem.conv1.weight.clone()
    monkeypatch.setattr(contenders, "build", lambda *_: model)
    contenders.model_step("cmt-ti", settings)()
    assert shapes == [(1, 3, 64, 96)]
    assert (
        model.backbone.is_fused
        == torch.equal(before, model.backbone.stem.conv1.weight)
        == (mode != "train")
    )


def test_ratios_are_of_medians():
    results = [Result("cmt-s", [1, 2, 9], 10), Result("naive", [8, 8, 8], 30, 50, 160, 40)]
    cells = table(results).splitlines()[-2].split("|")[4:9]
    assert [cell.strip() for cell in cells] == ["4.00", "0.25", "30", "50", "50%"]


@pytest.mark.skipif(sys.platform != "linux", reason="resident memory is measured on Linux only")
def test_peak_memory_counts_from_its_creation(device):
    script = f"""
import torch
from cmt_dense.analysis.speed.memory import PeakMemory
torch.ones(300_000_000, dtype=torch.uint8, device={device!r})
memory = PeakMemory({device!r})
torch.ones(100_000_000, dtype=torch.uint8, device={device!r})
print(memory.extra_megabytes())
"""
    # In a process of its own, as in the benchmark: this one's heap has free pages to spare.
    printed = subprocess.check_output([sys.executable, "-c", script])
    assert float(printed) == pytest.approx(100, abs=10)
