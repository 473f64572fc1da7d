"""`cmt-dense pretrain`: distils a backbone, and then trains a whole detector on it."""

import json
import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from mmengine import dist
from mmengine.hooks import Hook
from mmengine.model import is_model_wrapper
from mmengine.registry import DATASETS
from safetensors.torch import save
from torch import Tensor

from cmt_dense import shipped
from cmt_dense.compat.checkpoint import read_checkpoint
from cmt_dense.data.cache import reading_once
from cmt_dense.data.mm.views import index_media
from cmt_dense.errors import Interrupted, UserError
from cmt_dense.files import OutputFolder, replacing
from cmt_dense.models.weights import CLASSES_KEY, weights_in
from cmt_dense.options.commands import PretrainOptions, TrainOptions
from cmt_dense.options.wording import invocation, takes
from cmt_dense.run_files import MEDIA_INDEX_FILE, STAGES, WEIGHTS_FILE, last_checkpoint
from cmt_dense.runner.batches import seed_cpu
from cmt_dense.runner.distributed import from_rank_zero
from cmt_dense.runner.scope import RunScope
from cmt_dense.runs import work_dir
from cmt_dense.runs.record import RunRecord
from cmt_dense.runs.run import Run, facts_in, read_facts
from cmt_dense.runs.upgrade import has_stored_features, planned_steps
from cmt_dense.tasks.building import in_scope, quietly
from cmt_dense.tasks.setup import load_config
from cmt_dense.training.configure import apply_options, training_data
from cmt_dense.training.device import measure_speed
from cmt_dense.training.plan import SPARE_STEPS, USUAL_SECONDS
from cmt_dense.training.recipes import load_for_training
from cmt_dense.training.schedule import constant_then_decay
from cmt_dense.training.train import run_training, start_of_command
from cmt_dense.training.weights import variant_at

_BACKBONE = STAGES[0]
_WITH_TEACHER = 1.2  # how many times longer a step takes with the teacher
_BACKBONES_SHARE = 0.15  # of the time, if a detector stage follows
_PASSED_ON = ("seed", "amp", "device", "workers", "launcher", "verbose", "skip_image_check")

_PIXELS = 512 * 128**2  # to fit the targets on: 8,192 positions at stride 32
_BATCH = 8
_MOST_PASSES = 8  # the most passes over a small data set, to gather those pixels


class _Stage(NamedTuple):
    name: str  # of its folder and its config
    share: float  # of the time
    steps: int | None
    decay: float


@takes(PretrainOptions)
def pretrain(options: PretrainOptions) -> Run:
    """Makes starting weights, as `cmt-dense pretrain` does. The keywords are the command's flags.

    `images` is a folder of images or videos, or a list of them, on which a backbone learns from a
    teacher. With `data`, a whole detector then learns from those boxes. Pass the result to `train`
    as `pretrained`, or to `CMT.from_pretrained`.
    """
    started = start_of_command()
    folder = Path(options.work_dir)
    folders = [folder, *(folder / name for name in STAGES)]
    is_taken = any(map(work_dir.holds_run, folders)) or (folder / WEIGHTS_FILE).exists()
    if is_taken and not options.resume:
        raise UserError(
            f"{folder}: already holds a run. Continue it with --resume, or pass another --work-dir"
        )
    if not any(map(work_dir.holds_run, folders)):
        OutputFolder(folder, "--work-dir").require_replaceable(WEIGHTS_FILE)
    if work_dir.holds_run(folder):
        options = _continuing_release_0_1(options)
    stages = _stages(options)
    for stage in stages[1:]:
        _check_stage(stage, options)
    for stage in stages:
        try:
            run = _run_stage(stage, options, started)
        except Interrupted as error:
            where = str(error).partition(". To go on")[0]
            error.args = (f"{where}. To go on, repeat the command with --resume",)
            raise
        if dist.is_main_process():
            write_weights(last_checkpoint(run.work_dir), folder / WEIGHTS_FILE)
        dist.barrier()
        options = replace(options, pretrained=run.work_dir)
        started = time.monotonic()
    return replace(run, source=folder)


def _stages(options: PretrainOptions) -> list[_Stage]:
    inputs = (options.paths, options.data)
    names = [name for name, given in zip(STAGES, inputs, strict=True) if given]
    if not names:
        raise UserError("there is nothing to learn from. Name images, pass --data DIR, or do both")
    if options.steps and options.epochs:
        raise UserError("--steps and --epochs both set the length, so leave out one")
    steps: Any = options.steps or [None] * len(names)
    if len(steps) != len(names):
        raise UserError(f"--steps: needs a number for each stage, here for {' and '.join(names)}")
    if len(names) == 1:
        return [_Stage(names[0], 1, steps[0], options.decay)]
    return [
        _Stage(names[0], _BACKBONES_SHARE, steps[0], 0),  # the detector goes on at the full rate
        _Stage(names[1], 1 - _BACKBONES_SHARE, steps[1], options.decay),
    ]


def _run_stage(stage: _Stage, options: PretrainOptions, started: float) -> Run:
    folder = Path(options.work_dir, stage.name)
    flags = _flags(stage, options)
    next_step = invocation("train", data="DIR", pretrained=options.work_dir)
    if stage.name == _BACKBONE and options.data:
        next_step = "the detector's stage, which starts now"
    if work_dir.holds_run(folder):
        return run_training(TrainOptions(folder, resume=True, **flags), started, next_step)

    training = _new_training(stage, options)
    changes = dict(training.cfg_options or {})
    with _joined(training):
        if stage.name == _BACKBONE:
            index = from_rank_zero(partial(_write_index, options.paths, folder))
            changes["train_dataloader.dataset.index"] = str(index)
            training = replace(training, cfg_options=changes)
        deadline = started + float(training.max_time or USUAL_SECONDS * stage.share)
        steps = stage.steps or from_rank_zero(partial(_steps, training, options.epochs, deadline))
    schedule = constant_then_decay(steps, stage.decay)
    schedule["fills_time"] = not (stage.steps or options.epochs)
    return run_training(replace(training, cfg_options=schedule | changes), started, next_step)


def _check_stage(stage: _Stage, options: PretrainOptions) -> None:
    """Reads a later stage's labels now, so that a mistake does not show only after hours."""
    with _joined(training := _new_training(stage, options)):
        from_rank_zero(partial(_steps, training, 1, math.inf))


def _flags(stage: _Stage, options: PretrainOptions) -> dict[str, Any]:
    """Returns the options of `train` that a stage takes, whether it is new or resumed."""
    flags = {name: getattr(options, name) for name in _PASSED_ON}
    flags["work_dir"] = Path(options.work_dir, stage.name)
    flags["max_time"] = options.max_time and float(options.max_time) * stage.share
    return flags


def _new_training(stage: _Stage, options: PretrainOptions) -> TrainOptions:
    return TrainOptions(
        shipped.CONFIG_DIR / "_base_" / f"pretrain_{stage.name}.py",
        data=None if stage.name == _BACKBONE else options.data,
        arch=_arch(options),
        pretrained=options.pretrained,
        batch_size=options.batch_size,
        cfg_options={"model.distillation.teacher": options.teacher, **(options.cfg_options or {})},
        **_flags(stage, options),
    )


@contextmanager
def _joined(training: TrainOptions) -> Iterator[None]:
    """Runs the block on the run's device, with the run's other processes joined."""
    with RunScope(training) as scope, reading_once():
        scope.join(load_config(training.config or ""))
        yield


def _arch(options: PretrainOptions) -> str | None:
    """Returns the variant of CMT to train, or None to keep the config's."""
    is_set = any(key.startswith("model.backbone.arch") for key in options.cfg_options or ())
    if options.arch or is_set or options.pretrained is None:
        return options.arch
    return variant_at(options.pretrained)


def _write_index(paths: list[Path], folder: Path) -> Path:
    index = index_media(paths)
    file = folder.resolve() / MEDIA_INDEX_FILE
    work_dir.require_free(folder)
    work_dir.create(folder)
    OutputFolder(folder, "--work-dir").write(file.name, json.dumps(index))
    return file


def _steps(options: TrainOptions, epochs: int | None, deadline: float) -> int:
    """Returns the number of steps in `epochs` epochs or, without that, that fit by `deadline`."""
    setup = load_for_training(options)
    apply_options(setup, options, training_data(setup, options, RunRecord()), RunRecord())
    cfg = setup.cfg
    with quietly(logging.WARNING), in_scope(cfg):
        dataset = DATASETS.build(deepcopy(cfg.train_dataloader.dataset))
    batch = cfg.train_dataloader.batch_size
    if epochs:
        return epochs * math.ceil(len(dataset) / (batch * dist.get_world_size()))
    step_pixels = batch * dataset[0]["inputs"][0].numel() * _WITH_TEACHER
    pixels = measure_speed(cfg.model.backbone).pixels_per_second * (deadline - time.monotonic())
    return max(1, math.floor(pixels / step_pixels * (SPARE_STEPS if options.max_time else 1)))


def _continuing_release_0_1(options: PretrainOptions) -> PretrainOptions:
    """Returns the options that continue a pretraining which release 0.1 began.

    That release trained in the work directory itself, on features that it had stored. The
    backbone's stage starts from its weights, and takes the steps that it had left.
    """
    folder = Path(options.work_dir)
    cfg = work_dir.read_run_config(folder)
    checkpoint = last_checkpoint(folder)
    if not has_stored_features(cfg):
        raise UserError(f"{folder}: holds a run of train, and not of pretrain")
    batch = cfg.train_dataloader.batch_size
    arch = cfg.model.backbone.arch
    arch = arch if isinstance(arch, str) else {**arch, "_delete_": True}
    changes = {"model.backbone.arch": arch, **(options.cfg_options or {})}
    return replace(
        options,
        pretrained=checkpoint,
        steps=[max(1, planned_steps(cfg) - read_facts(checkpoint).meta["iter"])],
        epochs=None,
        arch=None,
        batch_size=batch,
        cfg_options=changes,
    )


class FitTargetsHook(Hook):
    """Fits the distillation targets before training. A resumed run keeps its checkpoint's."""

    def before_train(self, runner: Any) -> None:
        model = runner.model.module if is_model_wrapper(runner.model) else runner.model
        if model.distillation.is_fitted:
            return
        seed_cpu(runner.seed)
        with torch.no_grad():
            batches = _images(model, runner.train_dataloader)
            model.distillation.fit((images, model.backbone(images)) for images in batches)
        for tensor in model.distillation.state_dict().values():
            dist.broadcast(tensor)  # the eigenvectors' signs may differ between machines


def _images(model: Any, loader: Any) -> Iterator[Tensor]:
    dataset = loader.dataset
    pixels = 0
    for _ in range(math.ceil(_MOST_PASSES * len(dataset) / _BATCH)):
        rows = np.random.randint(len(dataset), size=_BATCH).tolist()
        batch = loader.collate_fn([dataset[row] for row in rows])
        images = model.data_preprocessor(batch, True)["inputs"]
        yield images
        if (pixels := pixels + images[:, 0].numel()) >= _PIXELS:
            return


def write_weights(checkpoint: Path, out: Path) -> None:
    """Writes a checkpoint's backbone in float16, with its neck and head if it has them."""
    contents = read_checkpoint(checkpoint)
    tensors = {
        name: _compact(name, tensor)
        for name, tensor in weights_in(contents, checkpoint).items()
        if not name.startswith("distillation.") and not name.endswith("num_batches_tracked")
    }
    metadata = {"format": "pt"}
    if classes := facts_in(contents, str(checkpoint)).metainfo.get("classes"):
        metadata[CLASSES_KEY] = json.dumps(list(classes))
    with replacing(out) as partial:
        partial.write_bytes(save(tensors, metadata))


def _compact(name: str, tensor: Tensor) -> Tensor:
    # A variance can lie outside float16's range.
    return (tensor if name.endswith("running_var") else tensor.half()).contiguous()
