"""Loads a config with a command's changes, and fits it to the weights that it will run."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmengine.config import Config

from cmt_dense.console import warn
from cmt_dense.errors import UserError
from cmt_dense.options.commands import ConfigOptions
from cmt_dense.options.declaring import StrPath
from cmt_dense.runs.config_tree import datasets_in
from cmt_dense.runs.model_file import is_model_file, read_model_file
from cmt_dense.runs.overrides import idle_overrides
from cmt_dense.runs.record import Note, RunRecord, Setup
from cmt_dense.runs.run import Run
from cmt_dense.structures import COCO_MOST_OBJECTS
from cmt_dense.tasks import task_of
from cmt_dense.tasks.object_limits import most_kept


def load_setup(source: StrPath, overrides: Mapping[str, Any] | None = None) -> Setup:
    """Loads the config that `source` stands for, with --cfg-options as `overrides`."""
    run = source if isinstance(source, Run) else Run.open(source)
    cfg, foreign = run.config()
    if "model" not in cfg:
        raise UserError(f"{run.source}: not a complete config; it has no `model`")
    task_of(cfg).require_library(run.source)
    if is_model_file(run.source):
        _add_evaluation(cfg, read_model_file(run.source).max_objects)
    setup = Setup(cfg, RunRecord(), [Note(line, was_said=True) for line in foreign])
    apply_overrides(setup, overrides or {}, run.source)
    return setup


def apply_overrides(setup: Setup, overrides: Mapping[str, Any], source: object) -> None:
    """Applies --cfg-options, which may set record keys, and then moves those into the record."""
    cfg = setup.cfg
    for line in idle_overrides(cfg.to_dict(), overrides):
        warn(line)
        setup.notes.append(Note(line, is_caveat=True))
    if any(key.endswith("num_workers") for key in overrides):
        cfg.default_workers = None  # keeps the user's number, even if it equals the default
    try:
        cfg.merge_from_dict(dict(overrides))
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(f"--cfg-options does not fit {source}: {error}") from error
    setup.record = Setup.of(cfg).record.over(setup.record)


def load_config(source: StrPath, overrides: Mapping[str, Any] | None = None) -> Config:
    return load_setup(source, overrides).cfg


def load_for_inference(run: Run, options: ConfigOptions) -> tuple[Setup, Run]:
    """Loads a run's config. If the run has no weights, it gets those that the config names."""
    setup = load_setup(run, options.cfg_options)
    if not setup.cfg.get("test_dataloader"):
        raise UserError(f"{run.source}: has no test_dataloader")
    if not run.has_weights:
        run = replace(run, chosen=setup.cfg.get("published_weights"))
    return setup, run


def fit_to_weights(setup: Setup, run: Run, options: ConfigOptions) -> None:
    """Gives a config the bands, tiles, anchors and image size that its weights were trained with.

    Every command that uses a trained model calls this, so that they all see an image alike.
    """
    cfg = setup.cfg
    task = task_of(cfg)
    trained = run.facts.record.over(setup.record)
    setup.record.pixels = trained.pixels
    setup.record.tile = trained.tile
    is_nms_set = any("iou_threshold" in key for key in options.cfg_options or ())
    task.restore(setup, replace(run.facts.record, nms_iou=None) if is_nms_set else run.facts.record)
    setup.record.unsafe_augmentations = trained.unsafe_augmentations
    size = options.size or _trained_size(setup, run, options)
    if size is not None and tuple(size) != task.image_size(cfg):
        task.set_image_size(cfg, size)
    setup.record.max_objects = trained.max_objects
    apply_max_objects(setup, options)


def apply_max_objects(setup: Setup, options: ConfigOptions) -> None:
    """Applies --max-objects, and records a limit that the user set, so that nothing raises it."""
    if options.max_objects is not None:
        task_of(setup.cfg).set_max_objects(setup.cfg, options.max_objects)
    is_set = any(key.endswith("max_per_img") for key in options.cfg_options or ())
    if options.max_objects or is_set or most_kept(setup.cfg) < COCO_MOST_OBJECTS:
        setup.record.max_objects = most_kept(setup.cfg)


def _trained_size(setup: Setup, run: Run, options: ConfigOptions) -> tuple[int, ...] | None:
    """Returns the image size of the training, unless the user has chosen another."""
    task = task_of(setup.cfg)
    trained = run.facts.cfg and task.image_size(run.facts.cfg)
    own = task.image_size(setup.cfg)
    if not (trained and own) or trained == own:
        return None
    if setup.record.tile:  # or the tiles would be seen at another scale
        return trained
    is_overridden = bool(options.cfg_options) and task.image_size(run.config()[0]) != own
    # The recipe's file lacks the training's --image-size. Any other config is the user's choice.
    is_its_recipe = Path(setup.cfg.filename).stem == run.facts.recipe
    if is_its_recipe and not is_overridden:
        return trained
    text = "The model was trained at --image-size {} {}, and is run at {} {}".format(*trained, *own)
    warn(text)
    setup.notes.append(Note(text, was_said=True))
    return None


def _add_evaluation(cfg: Config, max_objects: int | None) -> None:
    """Adds a test loader and a metric to a model file's config, for `test --data` to fill in."""
    task = task_of(cfg)
    cfg.test_dataloader.update(batch_size=1, sampler={"type": "DefaultSampler", "shuffle": False})
    unwired = task.dataset.rpartition(".")[2]
    cfg.test_dataloader.dataset.update(type=unwired, data_root=None, test_mode=True)
    cfg.update(default_scope=task.scope, test_cfg={}, test_evaluator=task.evaluator(max_objects))


def require_data(setup: Setup, phases: Sequence[str]) -> None:
    """Raises if the data is missing. mmengine would build the model, then show a traceback."""
    cfg = setup.cfg
    data = setup.record.data
    if data:
        for path in data.paths:
            if not path.exists():
                raise UserError(f"{path}: the run's data is no longer there. Pass --data DIR")
    for dataset in datasets_in([cfg.get(f"{phase}_dataloader") for phase in phases]):
        root = str(dataset.get("data_root") or "")
        is_local = "://" not in root and not dataset.get("backend_args")
        if is_local and not Path(root).is_dir() and not dataset.get("download"):
            raise UserError(
                f"{root}: no such folder, and {Path(cfg.filename).name} reads its data there. "
                "Pass --data DIR"
            )
