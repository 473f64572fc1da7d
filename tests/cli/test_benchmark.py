import json
import subprocess
import sys
from pathlib import Path

import pytest

from cmt_dense.analysis.benchmark import Result, table
from tests.helpers import cli


@pytest.mark.parametrize(("mode", "rival"), [("inference", "pvtv2-b2"), ("train", "naive")])
def test_reports_each_model(device, mode, rival, capsys):
    flags = f"--arch ti --image-size 64 64 --repeats 2 --mode {mode} --device {device} --out a.json"
    assert cli("benchmark", *flags.split(), "--against", rival) == 0
    results = json.loads(Path("a.json").read_text())["results"]
    assert [(row["model"], len(row["seconds"])) for row in results] == [("cmt-ti", 2), (rival, 2)]
    assert rival in capsys.readouterr().out


def test_ratios_are_of_medians():
    row = table([Result("cmt-s", [1, 2, 9], 10), Result("naive", [8, 8, 8], 30)]).splitlines()[-2]
    assert [cell.strip() for cell in row.split("|")[4:7]] == ["4.00", "0.25", "30"]


@pytest.mark.skipif(sys.platform != "linux", reason="resident memory is measured on Linux only")
def test_peak_memory_counts_from_its_creation(device):
    script = f"""
import torch
from cmt_dense.analysis.memory import PeakMemory
torch.ones(300_000_000, dtype=torch.uint8, device={device!r})
memory = PeakMemory({device!r})
torch.ones(100_000_000, dtype=torch.uint8, device={device!r})
print(memory.extra_megabytes())
"""
    # In a process of its own, as in the benchmark: this one's heap has free pages to spare.
    printed = subprocess.check_output([sys.executable, "-c", script])
    assert float(printed) == pytest.approx(100, abs=10)
