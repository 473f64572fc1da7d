"""Chooses the config for a `train` that names none."""

from pathlib import Path

from cmt_dense import shipped
from cmt_dense.data.dataset import data_for, kind_of
from cmt_dense.errors import UserError
from cmt_dense.models.weights import DEFAULT_WEIGHTS
from cmt_dense.options.commands import TrainOptions
from cmt_dense.runs import work_dir
from cmt_dense.runs.model_file import ModelFile, is_model_file, read_model_file
from cmt_dense.runs.record import Setup
from cmt_dense.runs.work_dir import RUN_FILE
from cmt_dense.tasks import TASKS, task_named, task_of
from cmt_dense.tasks.base import AnyTask
from cmt_dense.tasks.setup import apply_overrides, load_setup
from cmt_dense.training.weights import is_scratch


def choose_recipe(options: TrainOptions) -> Setup:
    if _resumes_stored_run(options):
        return load_setup(Path(options.work_dir or ""), options.cfg_options)
    if options.data is None:
        raise UserError("there is nothing to train on. Pass --data DIR, a config, or both")
    if options.finetune is None:
        task = _task_for(options)
        recipe = task.recipe if starts_from_scratch(options) else task.pretrained_recipe
        return load_setup(recipe, options.cfg_options)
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


def is_automatic(options: TrainOptions) -> bool:
    """Whether nothing but the data says what to train."""
    return not (options.config or options.finetune or _resumes_stored_run(options))


def starts_from_scratch(options: TrainOptions) -> bool:
    """For a `train` that names no config: by its wish, or since its variant has no weights."""
    if options.pretrained is None:
        return options.arch is not None and options.arch not in DEFAULT_WEIGHTS
    return is_scratch(options.pretrained)


def _resumes_stored_run(options: TrainOptions) -> bool:
    return bool(options.resume and options.work_dir and Path(options.work_dir, RUN_FILE).is_file())


def _task_for(options: TrainOptions) -> AnyTask:
    if task := task_named(options.task):
        return task
    kind = kind_of(options.paths, options, None)
    splits = kind.find(data_for(kind, options.paths, options))
    return next(task for task in TASKS if task.labels is kind and task.suits(splits))


def _recipe_around(file: ModelFile) -> Setup:
    """The file has no recipe of its own. It takes the shipped one that it came from, if any."""
    theirs = file.setup.cfg
    task = task_of(theirs)
    is_shipped = file.recipe in shipped.config_names()
    setup = load_setup(file.recipe if is_shipped else task.plain_recipe or task.recipe)
    cfg = setup.cfg
    if size := task.image_size(theirs):
        task.set_image_size(cfg, size)
    # A segmenter pads its training crops to this, and the crops are the recipe's.
    if crop := (cfg.model.get("data_preprocessor") or {}).get("size"):
        theirs.model.data_preprocessor.update(size=crop, size_divisor=None)
    cfg.model, setup.record.tile = theirs.model, file.setup.record.tile
    return setup
