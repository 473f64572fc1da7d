"""Two gloo processes: a detector on one node, and a segmenter on two."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from cmt_dense.compat.checkpoint import read_checkpoint
from tests import mishaps
from tests.helpers import (
    ROOT,
    WIDTHS,
    cli,
    free_port,
    last_weights,
    log_of,
    metrics_of,
    read,
    tiny_config,
)

pytestmark = pytest.mark.slow

LEAN = ["model.backbone.with_cp=True", "model.backbone.frozen_stages=1"]
LEAN += ["model.backbone.out_indices=[0,1,2]"]
CASES = {
    "detection": (
        "retinanet_cmt_ti_small",
        "model['test_cfg'] = dict(score_thr=0.001)",
        1,
        [f"model.neck.in_channels={WIDTHS[:3]}"],
    ),
    "segmentation": (
        "transposed_cmt_ti_small",
        "model['backbone']['norm_cfg'] = dict(type='SyncBN')",
        2,
        [f"model.decode_head.in_channels={WIDTHS[:3]}", "model.decode_head.in_index=[0,1,2]"],
    ),
}


def environment_with(**variables):
    variables |= dict(PYTHONPATH=ROOT, OMP_NUM_THREADS=1, GLOO_SOCKET_IFNAME="lo")
    variables["CUDA_VISIBLE_DEVICES"] = ""
    variables["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return os.environ | {name: str(value) for name, value in variables.items()}


def launch(nodes, command):
    """Runs `command(node)` for each node, in a folder of that node's own. Returns exit codes."""
    port, processes = free_port(), []
    for node in range(nodes):
        environment = environment_with(NNODES=nodes, NODE_RANK=node, PORT=port)
        Path(f"node_{node}").mkdir(exist_ok=True)
        words = [str(word) for word in command(node, port)]
        processes.append(subprocess.Popen(words, env=environment, cwd=f"node_{node}"))
    try:
        return [process.wait(600) for process in processes]
    finally:
        for process in processes:
            process.terminate()


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
@pytest.mark.parametrize(
    "task", [pytest.param("detection", marks=pytest.mark.full), "segmentation"]
)
def test_two_processes(task, shapes, masks, tmp_path):
    base, extra, nodes, fewer_levels = CASES[task]
    config = tiny_config(tmp_path, base, mishaps.HOOK + extra)
    train = ["train", config, "--data", shapes if task == "detection" else masks, "--seed", 0]
    train += ["--image-size", 64, 64, "--epochs", 3, "--batch-size", 2, "--accumulate", 2]
    lean = ["--epochs", 1, "--cfg-options", *LEAN, *fewer_levels]
    commands = [
        ("", [*train, "--work-dir", tmp_path / "unbroken"]),
        ("", [*train, "--work-dir", tmp_path / "lean", *lean]),
        ("SIGKILL 3", [*train, "--work-dir", tmp_path / "killed"]),
    ]
    listed = json.dumps([(mishap, list(map(str, words))) for mishap, words in commands])

    def all_in_one_start(node, port):
        where = [f"--nnodes={nodes}", f"--node-rank={node}", f"--nproc-per-node={2 // nodes}"]
        where += ["--master-addr=127.0.0.1", f"--master-port={port}"]
        return ["torchrun", *where, "-m", "tests.mishaps", listed]

    assert all(launch(nodes, all_in_one_start))
    assert [path.name for path in Path("killed").glob("epoch_*")] == ["epoch_1.pth"]
    resume = [ROOT / "tools/dist_train.sh", tmp_path / "killed", 2 // nodes, "--resume"]
    assert not any(launch(nodes, lambda *_: resume))

    for run in ("unbroken", "lean", "killed"):
        ranks = [torch.load(f"{run}/rank_{rank}.pt") for rank in (0, 1)]
        torch.testing.assert_close(*ranks, atol=0, rtol=0)
    torch.testing.assert_close(last_weights("killed"), last_weights("unbroken"), atol=0, rtol=0)

    assert cli("test", "unbroken", "--work-dir", "alone") == 0  # of three images
    alone = metrics_of("alone")
    assert alone.get("mIoU", alone.get("coco/bbox_AR@100")) > 0
    assert metrics_of("unbroken") == pytest.approx(alone, abs=1e-4, rel=1e-3)
    if task == "detection":
        test = [ROOT / "tools/dist_test.sh", tmp_path / "unbroken", 2]
        assert launch(1, lambda *_: test) == [0]
        assert metrics_of("unbroken/test") == pytest.approx(alone, abs=1e-4)
    assert not list(Path().glob("node_*/*"))


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_namesakes_on_two_processes_each_keep_their_mask_and_picture(segmenter, masks, tmp_path):
    image = min((masks / "images/val").iterdir())
    mask = next(file for file in masks.glob(f"*/val/{image.stem}.png") if file != image)
    for clip in ("a", "b"):
        for kind, file in (("images", image), (mask.parts[-3], mask)):
            (folder := tmp_path / "clips" / kind / "val" / clip).mkdir(parents=True)
            shutil.copy(file, folder)
    flags = ["--data", tmp_path / "clips", "--work-dir", tmp_path / "scores"]
    flags += ["--out", tmp_path / "found", "--show-dir", tmp_path / "shown"]
    assert launch(1, lambda *_: [ROOT / "tools/dist_test.sh", segmenter, 2, *flags]) == [0]
    assert len(list(Path("found").glob("*.png"))) == len(list(Path("shown").rglob("*.png"))) == 2


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_a_recipe_gives_the_same_weights_on_one_process_and_on_two(shapes, tmp_path, capsys):
    """Its three devices do not divide between two processes, and its epochs end in a part step."""
    names = [row["name"] for row in read(shapes / "annotations/train.json")["categories"]]
    extra = f"benchmark = dict(classes={len(names)}, first={names[0]!r})\n"
    extra += "auto_scale_lr = dict(base_batch_size=6)\n"
    extra += "model['backbone'].update(init_cfg=None, drop_path_rate=0.5)\n"
    # Rounding may flip a ReLU, which would move the layers before it by far more than rounding.
    extra += "model['bbox_head'] = dict(stacked_convs=0)\n"
    # AdamW would turn the rounding of a zero gradient into a whole step.
    extra += "optim_wrapper = dict(optimizer=dict(type='SGD', lr=0.01))"
    train = ["train", tiny_config(tmp_path, "retinanet_cmt_s_coco", extra), "--data", shapes]
    train += ["--image-size", 64, 64, "--epochs", 2, "--workers", 0, "--seed", 0, "--work-dir"]
    assert cli(*train, "one") == 0
    assert "Each step learns from 6 images, which pass through a device in 3 parts" in log_of("one")
    assert "The run has 4 steps, so it warms up for 0, and not" in capsys.readouterr().out
    two = [ROOT / "tools/dist_train.sh", train[1], 2, *train[2:], tmp_path / "two"]
    assert launch(1, lambda *_: two) == [0]

    def distance(checkpoint):
        ours, theirs = (read_checkpoint(x)["state_dict"] for x in (checkpoint, "one/epoch_2.pth"))
        return sum((ours[name] - theirs[name]).square().sum() for name in ours) ** 0.5

    assert distance("two/epoch_2.pth") < 1e-3 * distance("one/epoch_1.pth")
    # So a run may also go on with another number of processes.
    Path("two/epoch_2.pth").unlink()
    assert cli("train", "two", "--resume", "two/epoch_1.pth") == 0
    assert distance("two/epoch_2.pth") < 1e-3 * distance("one/epoch_1.pth")


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_all_stop_when_one_fails_and_no_launcher_ends_them(shapes, tmp_path):
    """As under srun."""
    train = ["train", tiny_config(tmp_path, extra=mishaps.HOOK), "--data", shapes]
    train += ["--image-size", 64, 64, "--batch-size", 2, "--device", "cpu"]
    command = [sys.executable, "-m", "tests.mishaps"]
    command.append(json.dumps([("bad-image 1", list(map(str, train)))]))
    variables = dict(WORLD_SIZE=2, MASTER_ADDR="127.0.0.1", MASTER_PORT=free_port())
    processes = []
    for rank in range(2):
        with Path(f"errors_{rank}.txt").open("w") as errors:
            environment = environment_with(RANK=rank, LOCAL_RANK=rank, **variables)
            processes.append(subprocess.Popen(command, env=environment, stderr=errors))
    try:
        assert processes[0].wait(300) == 2
    finally:
        for process in processes:
            process.kill()
    errors = Path("errors_0.txt").read_text()
    assert "process 1 stopped: 0007.png: not a readable image" in errors
    assert "Traceback" not in errors
