"""Things that befall a training. The variable MISHAP picks one, so the config stays the same."""

import json
import multiprocessing
import os
import resource
import signal
import sys
import time
from pathlib import Path

import torch
from mmengine.hooks import Hook, ParamSchedulerHook

from cmt_dense import UserError
from tests import shortcuts

HOOK = "custom_hooks = [dict(type='tests.mishaps.MishapHook')]\n"


class MishapHook(Hook):
    """MISHAP is a name and the step at which it happens, such as "SIGTERM 3"."""

    def __init__(self):
        self.name, _, step = os.environ.get("MISHAP", "").partition(" ")
        self.step = int(step or -1)

    def before_train(self, runner):
        Path(runner.work_dir, "started").touch()

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        if runner.iter != self.step or runner.rank != runner.world_size - 1:
            return
        weight = next(runner.model.parameters())
        if self.name.startswith("SIG"):
            os.kill(os.getpid(), getattr(signal, self.name))
        elif self.name.startswith("group-"):  # as a terminal and a scheduler do
            os.killpg(0, getattr(signal, self.name.removeprefix("group-")))
        elif self.name == "bad-image":
            raise UserError("0007.png: not a readable image")
        elif self.name == "nan-weight":
            weight.data.fill_(float("nan"))
        elif self.name == "nan-gradient":
            weight.register_hook(lambda gradient: gradient * float("nan"))
        elif self.name == "full-disk":  # writes then fail halfway through a checkpoint
            resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))

    def before_val_iter(self, runner, batch_idx, data_batch=None):
        if self.name == "in-evaluation" and runner.iter == self.step:
            os.kill(os.getpid(), signal.SIGTERM)

    def after_train(self, runner):
        torch.save(runner.model.state_dict(), Path(runner.work_dir, f"rank_{runner.rank}.pt"))


def interrupt_after(monkeypatch, steps):
    """Sends Ctrl-C during that step, to a run whose hooks a test cannot choose."""

    def after_train_iter(self, runner, *args, **options):
        stock(self, runner, *args, **options)
        if runner.iter + 1 == steps:
            os.kill(os.getpid(), signal.SIGINT)

    stock = ParamSchedulerHook.after_train_iter
    monkeypatch.setattr(ParamSchedulerHook, "after_train_iter", after_train_iter)


def run_alone(arguments, folder, mishap):
    """A command in a process group of its own, with its errors in errors.txt."""
    from cmt_dense.cli import main

    shortcuts.take()
    os.setsid()
    os.chdir(folder)
    os.environ["MISHAP"] = mishap
    os.dup2(os.open("errors.txt", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    sys.exit(main([*arguments, "--device", "cpu"]))


def start(command, mishap=""):
    """A real process, forked from one that has done the slow imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["cmt_dense.training.train", "mmdet.models", "torch._dynamo"])
    arguments = ([str(word) for word in command], Path.cwd(), mishap)
    process = context.Process(target=run_alone, args=arguments)
    process.start()
    return process


def finish(process):
    process.join(300)
    if process.is_alive():
        process.kill()
    return process.exitcode, Path("errors.txt").read_text()


if __name__ == "__main__":
    # Under torchrun: several commands for the price of one start.
    from cmt_dense.cli import main

    shortcuts.take()
    for mishap, command in json.loads(sys.argv[1]):
        os.environ["MISHAP"] = mishap
        if status := main([*command, "--launcher", "pytorch"]):
            # Its connections stay open, so the others notice no more than they would under NCCL.
            time.sleep(600 if mishap.startswith("bad-image") else 0)
            sys.exit(status)
