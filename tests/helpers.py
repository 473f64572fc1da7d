"""A tiny CMT, and ways to run the commands on it."""

import csv
import json
import os
import shutil
import socket
import time
import zipfile
from contextlib import contextmanager
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path
from threading import Thread
from unittest.mock import patch

import pytest
import torch
from PIL import Image

from cmt_dense.cli import main
from cmt_dense.compat.checkpoint import read_checkpoint
from cmt_dense.data.split import ObjectSplit
from cmt_dense.data.splitting import HoldoutOptions
from cmt_dense.kernels import library
from cmt_dense.options.commands import RunOptions, TrainOptions
from cmt_dense.run_files import last_checkpoint
from cmt_dense.runs.record import RunRecord, Setup
from cmt_dense.tasks.data import dataset_for, use_dataset
from cmt_dense.training.configure import apply_options, training_data
from cmt_dense.training.recipes import load_for_training

ROOT = Path(__file__).resolve().parents[1]
SHARED_DATA = ROOT.parent / "shared" / "data"
needs_real_data = pytest.mark.skipif(
    not SHARED_DATA.is_dir(), reason="needs the real data sets in ../shared/data"
)

# Each precision on each device that has it.
PRECISIONS = [("cpu", None), ("cpu", "bf16")]
PRECISIONS += [pytest.param("cuda", amp, marks=pytest.mark.cuda) for amp in (None, "bf16", "fp16")]

TINY = dict(stem_width=4, widths=(6, 12, 16, 24), depths=(1, 1, 2, 1), ffn_ratio=2, native_size=64)
WIDTHS = list(TINY["widths"])


def tiny_config(folder, base="retinanet_cmt_ti_small", extra=""):
    """A user's config that inherits a shipped one and shrinks its backbone."""
    path = Path(folder, "tiny.py")
    arch = dict(TINY, _delete_=True)
    reader = "decode_head" if base.startswith(("transposed", "dilated", "light_seg")) else "neck"
    is_classifier = base.startswith("classifier")
    reader, widths = ("head", WIDTHS[-1]) if is_classifier else (reader, WIDTHS)
    path.write_text(
        f"_base_ = __import__('cmt_dense').config({base!r})\n"
        f"model = dict(backbone=dict(arch={arch}), {reader}=dict(in_channels={widths}))\n"
        f"{extra}\n"
    )
    return path


def cli(*arguments):
    return main([str(argument) for argument in arguments])


def write_cells(coco_folder, target):
    """Each labelled box of a COCO folder as an image, in <split>/<class>/."""
    for split in ("train", "val"):
        document = json.loads(Path(coco_folder, "annotations", f"{split}.json").read_text())
        names = {row["id"]: row["name"] for row in document["categories"]}
        files = {row["id"]: row["file_name"] for row in document["images"]}
        for row in document["annotations"]:
            left, top, width, height = row["bbox"]
            if min(width, height) > 1:
                folder = Path(target, split, names[row["category_id"]])
                folder.mkdir(parents=True, exist_ok=True)
                with Image.open(Path(coco_folder, split, files[row["image_id"]])) as image:
                    cell = image.crop((left, top, left + width, top + height))
                cell.save(folder / f"{row['id']}.png")
    return Path(target)


def quick_train(config, data, work_dir, *flags, epochs=1):
    size = ("--image-size", 64, 64, "--epochs", epochs, "--seed", 0)
    return cli("train", config, "--data", data, "--work-dir", work_dir, *size, *flags)


def read(path):
    return json.loads(Path(path).read_text())


def metrics_of(work_dir):
    return read(Path(work_dir, "metrics.json"))


def logged_steps(work_dir):
    files = sorted(Path(work_dir).glob("*/vis_data/scalars.json"))
    rows = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    return [row for row in rows if "loss" in row]


def edited_copy(data, target, edit, splits=("train", "val")):
    """A copy of a data folder, after `edit` has changed each annotation document in place."""
    shutil.copytree(data, target)
    for split in splits:
        path = Path(target, "annotations", f"{split}.json")
        document = json.loads(path.read_text())
        edit(document)
        path.write_text(json.dumps(document))
    return Path(target)


@contextmanager
def serving(folder):
    """The URL of a loopback server for `folder`."""
    handler = partial(SimpleHTTPRequestHandler, directory=str(folder))
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def contents(folder):
    """Every file under a folder, to show that none has changed."""
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def spoil(checkpoint):
    """Zeroes part of its largest tensor, which torch.load does not notice."""
    with zipfile.ZipFile(checkpoint) as archive:
        tensors = [entry for entry in archive.infolist() if "/data/" in entry.filename]
        largest = max(tensors, key=lambda entry: entry.file_size)
    with Path(checkpoint).open("rb+") as file:
        file.seek(largest.header_offset + largest.file_size // 2)
        file.write(bytes(largest.file_size // 4))


def log_of(work_dir):
    return "".join(path.read_text() for path in sorted(Path(work_dir).glob("*/*.log")))


def last_weights(work_dir):
    return read_checkpoint(last_checkpoint(Path(work_dir)))["state_dict"]


def configured(config, **flags):
    """What `train` makes of a config and its flags, but for --epochs and --resume."""
    setup = load_for_training(options := TrainOptions(config, **flags))
    apply_options(setup, options, training_data(setup, options, RunRecord()), RunRecord())
    return setup


def point_at(cfg, data, phases):
    """Does to a config what --data does."""
    setup = Setup.of(cfg)
    use_dataset(setup, dataset_for(setup, RunOptions(data=data), phases, HoldoutOptions()), {})


def read_coco(path, masks=False):
    return ObjectSplit.from_config(path, "", None).read(masks)


ODD_MASK_NAMES = ["back / ground", "circle", "三角", "{{ fileDirname }}"]


def table_row(printed, name):
    line = next(line for line in printed.splitlines() if line.startswith(f"| {name} "))
    return [cell.strip() for cell in line.split("|")[2:-1]]


@contextmanager
def using_kernels(name):
    """A build's name, or "off"."""
    try:
        with patch.dict(os.environ, {library.VARIABLE: name}):
            library.chosen.cache_clear()
            yield
    finally:
        library.chosen.cache_clear()


@contextmanager
def using_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def rows_of(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def save_timm_model(name, folder):
    """With random weights. Returns the name by which timm loads it."""
    import timm

    torch.manual_seed(0)
    timm.models.save_for_hf(timm.create_model(name), folder, safe_serialization=True)
    return f"local-dir:{folder}"


LIGHT_ONNX = (
    ROOT / "tests/released/91acb4a/light/model.onnx"
)  # a detector that has learned a little
LIGHT_IMAGES = ROOT / "tests/released/91acb4a/data/objects"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
