import os
from uuid import uuid4

import pytest
import torch
from mmengine.logging import MMLogger

from cmt_dense.data.shapes import write_shape_masks, write_shapes


def pytest_addoption(parser):
    parser.addoption("--full-demo", action="store_true", help="also train the demo at full length")


def pytest_configure():
    # Each core already has a worker, and threads that share a core spin.
    if "PYTEST_XDIST_WORKER" in os.environ:
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _seeded_and_isolated(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    write_shapes(folder, train=8, val=3, side=64)
    return folder


@pytest.fixture(scope="session")
def masks(tmp_path_factory):
    """The same images, with masks whose labels are 0 to 3."""
    folder = tmp_path_factory.mktemp("masks")
    write_shape_masks(folder, train=8, val=3, side=64)
    return folder


@pytest.fixture
def mm_log():
    """The lines that mmengine's current logger is given."""
    lines, logger = [], MMLogger.get_instance(uuid4().hex)
    logger.addFilter(lambda record: lines.append(record.getMessage()))
    return lines
