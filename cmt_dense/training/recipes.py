"""Loads the config that a `train` starts from, and chooses one if it names none."""

import logging
import os
from pathlib import Path

from cmt_dense import shipped
from cmt_dense.data.discovery import data_for, kind_of
from cmt_dense.errors import UserError
from cmt_dense.models.weights import DEFAULT_WEIGHTS
from cmt_dense.options.commands import NOTHING_TO_TRAIN, TrainOptions
from cmt_dense.options.declaring import StrPath
from cmt_dense.options.wording import has_command_line
from cmt_dense.run_files import RUN_FILE
from cmt_dense.runs import work_dir
from cmt_dense.runs.config_tree import dicts_in, type_name
from cmt_dense.runs.model_file import is_model_file, read_model_file
from cmt_dense.runs.record import Facts, Note, Setup
from cmt_dense.runs.upgrade import has_stored_features
from cmt_dense.tasks import TASKS, task_named, task_of
from cmt_dense.tasks.base import AnyTask
from cmt_dense.tasks.data import data_side
from cmt_dense.tasks.setup import apply_overrides, load_setup
from cmt_dense.training.swap import has_cmt, swap_backbone
from cmt_dense.training.weights import is_scratch, set_finetune

# The light recipes' rates suit only the light heads.
_STOCK_HEAD_RECIPES = {
    "detection": "retinanet_cmt_ti_small",
    "instance": "mask_rcnn_cmt_ti_small",
    "semantic": "transposed_cmt_ti_small",
}


def choose_recipe(options: TrainOptions) -> Setup:
    if stored := _stored_run(options, options.work_dir):
        return stored
    if options.data is None:
        raise UserError(NOTHING_TO_TRAIN)
    if options.finetune is None:
        task = _task_for(options)
        recipe = task.recipe if starts_from_scratch(options) else task.pretrained_recipe
        stored = _stored_run(options, options.work_dir or Path("work_dirs", recipe))
        return stored or load_setup(recipe, options.cfg_options)
    source = Path(options.finetune).expanduser()
    if not source.exists():
        raise UserError(f"--finetune {options.finetune}: no such checkpoint or work directory")
    if is_model_file(source):
        setup = _recipe_around(read_model_file(source))
        apply_overrides(setup, options.cfg_options or {}, source)
    elif (run := source if source.is_dir() else source.parent).joinpath(RUN_FILE).is_file():
        setup = load_setup(run, options.cfg_options)
    else:
        raise UserError(f"--finetune {source}: lies in no work directory, so name its config too")
    setup.cfg.work_dir = str(work_dir.unused(Path("work_dirs", "finetuned")))
    return setup


def is_automatic(options: TrainOptions, setup: Setup, is_resumed: bool) -> bool:
    """Whether the run needs a plan: it has no config, and does not go on with a stored run."""
    is_stored = setup.record.run_size is not None
    return not (options.config or (is_stored and (is_resumed or not options.finetune)))


def starts_from_scratch(options: TrainOptions) -> bool:
    """Whether a `train` without a config starts from random weights.

    It does so with --pretrained none, or if its variant has no weights.
    """
    if options.pretrained is None:
        return options.arch is not None and options.arch not in DEFAULT_WEIGHTS
    return is_scratch(options.pretrained)


def _stored_run(options: TrainOptions, folder: StrPath | None) -> Setup | None:
    """Returns the run in `folder`, if --resume asks for it. Its plan is then not made anew."""
    if options.resume and folder and Path(folder, RUN_FILE).is_file():
        return load_setup(Path(folder), options.cfg_options)
    return None


def _task_for(options: TrainOptions) -> AnyTask:
    if task := task_named(options.task):
        return task
    kind = kind_of(options.paths, options, None)
    splits = kind.find(data_for(kind, options.paths, options))
    return next(
        task for task in TASKS if data_side(task).labels is kind and data_side(task).suits(splits)
    )


def _recipe_around(file: Facts) -> Setup:
    """Returns a setup to train a model file, which holds no recipe of its own.

    It uses the shipped recipe that the model came from, or else a similar one.
    """
    theirs = file.cfg
    assert theirs is not None
    task = task_of(theirs)
    recipe = str(file.recipe)
    if recipe not in shipped.config_names():
        is_light = any(type_name(part).startswith("Light") for part in dicts_in(theirs.model))
        recipe = task.recipe if is_light else _STOCK_HEAD_RECIPES.get(task.name, task.recipe)
    setup = load_setup(recipe)
    cfg = setup.cfg
    if size := task.image_size(theirs):
        task.set_image_size(cfg, size)
    # A segmenter pads its training crops to this, and the crops are the recipe's.
    if crop := (cfg.model.get("data_preprocessor") or {}).get("size"):
        theirs.model.data_preprocessor.update(size=crop, size_divisor=None)
    cfg.model = theirs.model
    setup.record.tile = file.record.tile
    return setup


def load_for_training(options: TrainOptions) -> Setup:
    """Loads the config, and applies only the options that say where the run starts and writes."""
    source = options.config
    setup = load_setup(source) if source else choose_recipe(options)
    cfg = setup.cfg
    name = Path(cfg.filename).stem
    if source and options.arch and not has_cmt(cfg):
        # First, so that --cfg-options reach CMT and its optimizer.
        changes = swap_backbone(cfg, options.arch, options.pretrained, options.data is None)
        setup.notes.append(Note(changes, logging.INFO, is_shown=True))
        name = f"{name}_cmt_{options.arch}"
        cfg.pop("work_dir", None)  # which holds the other backbone's run
    if source:
        apply_overrides(setup, options.cfg_options or {}, source)
    if not cfg.get("train_cfg"):
        advice = ". To go on from it, pass it as --finetune" if is_model_file(source or "") else ""
        raise UserError(f"{source}: has no train_cfg, so it cannot train{advice}")
    if has_stored_features(cfg):
        raise UserError(
            f"{source}: is a pretraining of release 0.1. Repeat its `pretrain` command, with "
            "--resume, or start from its backbone with --pretrained"
        )
    if task_named(options.task) not in (None, task_of(cfg)):
        raise UserError(
            f"--task {options.task}: {source or options.finetune} is for {task_of(cfg).name}"
        )
    default = Path("work_dirs", name)
    # A notebook's cell is run again and again, where a repeated command is most likely a mistake.
    if not (has_command_line() or options.resume) and options.launcher == "none":
        default = work_dir.unused(default)
    cfg.update(
        launcher=options.launcher, work_dir=str(options.work_dir or cfg.get("work_dir") or default)
    )
    if options.finetune is not None:
        if options.pretrained is not None:
            raise UserError("--finetune gives the backbone its weights, so leave out --pretrained")
        set_finetune(cfg, os.fspath(options.finetune))
        if not (options.resume and work_dir.holds_run(Path(cfg.work_dir))):
            setup.record.fills_time = setup.record.plan = None  # those were for other data
    return setup
