import os
import subprocess
import sys

import pytest
import torch

from tests.helpers import ROOT
from tests.kernels import triton_trial

pytest.importorskip("triton", reason="needs Triton, which PyTorch brings on Linux")
SMALLEST_SHARED_MEMORY = 99 * 1024  # of a block, on any card from sm_80 on


def test_attention_matches_its_twin_in_the_interpreter():
    # With so few programs wanted, a share has several tiles of queries.
    command = [sys.executable, "-m", "tests.kernels.triton_trial", "2"]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


@pytest.mark.parametrize(("capability", "dtype"), [(80, torch.float16), (90, torch.bfloat16)])
def test_attention_compiles_for_tensor_cores(capability, dtype, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    for program in triton_trial.compile_for(capability, dtype):
        assert program.asm["cubin"]
        assert "mma" in program.asm["ptx"]
        assert program.metadata.shared <= SMALLEST_SHARED_MEMORY


@pytest.mark.cuda
def test_attention_matches_its_twin_on_a_gpu():
    triton_trial.compare("cuda", [torch.float32, torch.float16, torch.bfloat16])
