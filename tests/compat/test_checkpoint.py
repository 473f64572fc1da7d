import os
import pickle
import zipfile
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine.config import ConfigDict
from mmengine.logging import HistoryBuffer
from mmengine.runner import CheckpointLoader
from torch.utils.serialization import config as serialization_config

from cmt_dense import UserError
from cmt_dense.compat.checkpoint import read_checkpoint
from tests.helpers import serving, spoil


class Calls:
    """Pickles as a call."""

    def __init__(self, function, *arguments):
        self.call = (function, arguments)

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("read", [read_checkpoint, CheckpointLoader.load_checkpoint])
def test_what_mmengine_stores_loads(read):
    stored = {
        "log": HistoryBuffer([1.0, 3.0], [1, 1]),
        "cfg": ConfigDict(a=dict(b=(1, 2))),
        "args": Namespace(lr=0.1),
        "numbers": [np.float64(0.5), np.int64(2), np.arange(3, dtype=np.uint8)],
    }
    torch.save(stored, "run.pth")
    loaded = read("run.pth")
    assert loaded["log"].statistics("mean") == 2
    assert (loaded["cfg"].a.b, loaded["args"].lr) == ((1, 2), 0.1)
    np.testing.assert_equal(loaded["numbers"], stored["numbers"])


def test_arrays_written_by_numpy_1_load():
    torch.save({"values": np.arange(3), "best": np.float32(2)}, "new.pth")
    with zipfile.ZipFile("new.pth") as new, zipfile.ZipFile("old.pth", "w") as old:
        for name in new.namelist():
            old.writestr(name, new.read(name).replace(b"numpy._core", b"numpy.core"))
    np.testing.assert_equal(read_checkpoint("old.pth"), {"values": np.arange(3), "best": 2})


@pytest.mark.parametrize("read", [read_checkpoint, CheckpointLoader.load_checkpoint])
def test_code_is_refused_from_files_and_urls(read, tmp_path):
    torch.save({"model": Calls(os.mkdir, "ran")}, "code.pth")
    with serving(tmp_path) as url:
        for source in ("code.pth", f"{url}/code.pth"):
            with pytest.raises(UserError, match=r"code\.pth: refused, because it holds code"):
                read(source)
    assert not Path("ran").exists()


def test_getattr_reaches_only_the_log_statistics():
    torch.save(Calls(getattr, HistoryBuffer, "__init__"), "code.pth")
    with pytest.raises(UserError, match="holds code"):
        read_checkpoint("code.pth")


def test_config_text_that_resume_would_execute_is_dropped():
    torch.save({"meta": {"config": "print(1)", "epoch": 2}}, "old.pth")
    assert CheckpointLoader.load_checkpoint("old.pth")["meta"] == {"epoch": 2}


def test_the_allow_list_does_not_leak_into_torch_load():
    torch.save(Namespace(), "args.pth")
    read_checkpoint("args.pth")
    assert Namespace not in torch.serialization.get_safe_globals()


@pytest.mark.parametrize("length", [0, 100, -100])
def test_a_file_cut_short_is_named(length):
    torch.save({"w": torch.ones(1000)}, "cut.pth")
    Path("cut.pth").write_bytes(Path("cut.pth").read_bytes()[:length])
    with pytest.raises(UserError, match=r"cut\.pth: not a PyTorch checkpoint, or damaged"):
        read_checkpoint("cut.pth")


@pytest.mark.parametrize("read", [read_checkpoint, CheckpointLoader.load_checkpoint])
def test_zeroes_inside_a_tensor_are_noticed(read):
    torch.save({"w": torch.ones(2**16)}, "run.pth")
    spoil("run.pth")
    assert not torch.load("run.pth")["w"].all()
    with pytest.raises(UserError, match=r"run\.pth: damaged"):
        read("run.pth")


def test_a_file_without_checksums_loads():
    with serialization_config.patch("save.compute_crc32", False):
        torch.save(torch.ones(3), "quick.pth")
    assert read_checkpoint("quick.pth").sum() == 3


def test_the_old_format_loads_or_is_named_where_pytorch_has_dropped_it():
    torch.save(torch.ones(3), "old.pth", _use_new_zipfile_serialization=False)
    try:
        torch.load("old.pth", weights_only=True)
    except pickle.UnpicklingError:
        with pytest.raises(UserError, match=r"old\.pth: is in the format from before PyTorch 1\.6"):
            read_checkpoint("old.pth")
    else:
        assert read_checkpoint("old.pth").sum() == 3


def test_two_urls_that_end_alike_each_give_their_own_weights():
    for name, value in (("a", 1), ("b", 2)):
        Path("served", name).mkdir(parents=True)
        torch.save({"value": value}, f"served/{name}/best.pth")
    with serving("served") as url:
        assert [read_checkpoint(f"{url}/{name}/best.pth")["value"] for name in "aba"] == [1, 2, 1]
