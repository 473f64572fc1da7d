import gc
import os
import shutil
from pathlib import Path
from uuid import uuid4

import pytest
import torch
from mmengine.device import utils as device_utils
from mmengine.logging import MMLogger
from PIL import Image
from pillow_heif import as_plugin as heif_plugin

from cmt_dense.data.shapes import write_shape_masks, write_shapes
from tests import shortcuts
from tests.helpers import (
    ODD_MASK_NAMES,
    ROOT,
    quick_train,
    read,
    tiny_config,
    using_kernels,
    write_cells,
)

# The package only reads HEIC, and the tests must write it.
Image.register_save("HEIF", heif_plugin._save_heif)


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the tests marked `full`")
    parser.addoption("--sanitize", action="store_true", help="also test under AddressSanitizer")


def pytest_configure():
    # Each core already has a worker, and threads that share a core spin.
    if "PYTEST_XDIST_WORKER" in os.environ:
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)
    # A test that wants a GPU asks for one. The others then give the same results on any machine.
    device_utils.DEVICE = "cpu"
    shortcuts.take()


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("full") and not item.config.getoption("full"):
        pytest.skip("needs --full")


@pytest.fixture(autouse=True, scope="module")
def _quick_collections():
    # mmengine collects garbage for each data set that it builds: spare it the imported modules.
    gc.collect()
    gc.freeze()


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


@pytest.fixture(scope="session")
def cells(shapes, tmp_path_factory):
    """The same shapes, each cropped into its class's folder."""
    return write_cells(shapes, tmp_path_factory.mktemp("cells"))


def _run_of(factory, base, data, extra=""):
    folder = factory.mktemp(base)
    assert quick_train(tiny_config(folder, base, extra), data, folder / "run") == 0
    return folder / "run"


# Barely trained runs, which tests share and must not change. They keep unsure detections too.
@pytest.fixture(scope="session")
def detector(shapes, tmp_path_factory):
    extra = "model.update(test_cfg=dict(score_thr=0.0, max_per_img=20))"
    return _run_of(tmp_path_factory, "retinanet_cmt_ti_small", shapes, extra)


@pytest.fixture(scope="session")
def instance_segmenter(shapes, tmp_path_factory):
    extra = "model.update(test_cfg=dict(rcnn=dict(score_thr=0.0, max_per_img=10)))"
    return _run_of(tmp_path_factory, "mask_rcnn_cmt_ti_small", shapes, extra)


@pytest.fixture(scope="session")
def segmenter(masks, tmp_path_factory):
    return _run_of(tmp_path_factory, "transposed_cmt_ti_small", masks)


@pytest.fixture(scope="session")
def dilated_segmenter(tmp_path_factory, masks):
    """It has learned a little, and its classes' names are hard to store."""
    folder = tmp_path_factory.mktemp("segmenter")
    config = tiny_config(folder, "dilated_cmt_ti_small", "train_cfg = dict(val_interval=24)")
    flags = ("--classes", *ODD_MASK_NAMES, "--batch-size", 2)
    assert quick_train(config, masks, folder / "run", *flags, epochs=15) == 0
    return folder / "run"


@pytest.fixture(scope="session")
def classifier(cells, tmp_path_factory):
    return _run_of(tmp_path_factory, "classifier_cmt_ti_small", cells)


@pytest.fixture
def learned(request):
    """A run that scores above zero, for the task in `request.param`, with its data and images."""
    release = shutil.copytree(ROOT / "tests/released/e833143", Path("release").absolute())
    results = read(release / request.param / "results.json")
    data = release / "data" / results["data"]
    return release / request.param / "run", data, data / results["images"]


@pytest.fixture
def mm_log():
    """The lines that mmengine's current logger is given."""
    lines, logger = [], MMLogger.get_instance(uuid4().hex)
    logger.addFilter(lambda record: lines.append(record.getMessage()))
    return lines


@pytest.fixture
def plain():
    """PyTorch's operators, in place of the native kernels."""
    with using_kernels("off"):
        yield
