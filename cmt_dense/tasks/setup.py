"""Loads the config, and finds the checkpoint, that a command's arguments stand for."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmengine.config import Config

from cmt_dense import shipped
from cmt_dense.compat.environment import require_mmpretrain
from cmt_dense.console import warn
from cmt_dense.errors import UserError
from cmt_dense.options.declaring import StrPath
from cmt_dense.runs.model_file import ModelFile, is_model_file, read_model_file
from cmt_dense.runs.overrides import idle_overrides
from cmt_dense.runs.record import Note, RunRecord, Setup
from cmt_dense.runs.safety import vet
from cmt_dense.runs.work_dir import RUN_FILE, last_checkpoint, read_run_config
from cmt_dense.tasks import task_of


def load_setup(source: StrPath, overrides: Mapping[str, Any] | None = None) -> Setup:
    """`source` is a config file, the name of a shipped config, a work directory or a model file."""
    path, overrides = Path(source), overrides or {}
    if path.name == RUN_FILE:
        path = path.parent
    if is_model_file(path):
        cfg, foreign = _for_testing(read_model_file(path.expanduser())), []
    elif path.is_dir() and (
        str(source) not in shipped.config_names() or (path / RUN_FILE).exists()
    ):
        cfg = read_run_config(path)
        foreign = vet(cfg.to_dict(), path / RUN_FILE)
    else:
        cfg, foreign = _read_file(path if path.is_file() else _shipped(path)), []
    if "model" not in cfg:
        raise UserError(f"{source}: not a complete config; it has no `model`")
    task_of(cfg).require_library(source)
    setup = Setup(cfg, RunRecord(), [Note(line, was_said=True) for line in foreign])
    apply_overrides(setup, overrides, source)
    return setup


def apply_overrides(setup: Setup, overrides: Mapping[str, Any], source: object) -> None:
    """--cfg-options. They may set the record's keys too, so those leave the config only now."""
    cfg = setup.cfg
    for line in idle_overrides(cfg.to_dict(), overrides):
        warn(line)
        setup.notes.append(Note(line, is_caveat=True))
    if any(key.endswith("num_workers") for key in overrides):
        cfg.default_workers = None  # so that the number stays, even where it is the default
    try:
        cfg.merge_from_dict(dict(overrides))
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(f"--cfg-options does not fit {source}: {error}") from error
    setup.record = Setup.of(cfg).record.over(setup.record)


def load_config(source: StrPath, overrides: Mapping[str, Any] | None = None) -> Config:
    return load_setup(source, overrides).cfg


def setup_and_checkpoint(
    config: StrPath, checkpoint: StrPath | None, overrides: Mapping[str, Any] | None = None
) -> tuple[Setup, str]:
    """Either may be a work directory. A checkpoint that lies in one may stand for both."""
    if checkpoint in (None, config) and Path(config).suffix == ".pth":
        config, checkpoint = Path(config).parent, config
        if not (config / RUN_FILE).is_file():
            raise UserError(
                f"{checkpoint}: lies in no work directory, so name its config before it"
            )
    setup = load_setup(config, overrides)
    if not setup.cfg.get("test_dataloader"):
        raise UserError(f"{config}: has no test_dataloader")
    if checkpoint is None and (is_model_file(config) or (Path(config) / RUN_FILE).is_file()):
        checkpoint = config
    checkpoint = checkpoint or setup.cfg.get("published_weights")
    if checkpoint is None:
        raise UserError(f"{config}: not a work directory, so a checkpoint must follow it")
    if Path(checkpoint).is_dir():
        checkpoint = last_checkpoint(Path(checkpoint))
    return setup, str(checkpoint)


def _for_testing(file: ModelFile) -> Config:
    """With the loader and the metric that `test --data` then points at the data."""
    cfg = file.setup.stored()
    task = task_of(cfg)
    cfg.test_dataloader.update(batch_size=1, sampler={"type": "DefaultSampler", "shuffle": False})
    unwired = task.dataset.rpartition(".")[2]
    cfg.test_dataloader.dataset.update(type=unwired, data_root=None, test_mode=True)
    cfg.update(
        default_scope=task.scope, test_cfg={}, test_evaluator=task.evaluator(file.max_objects)
    )
    return cfg


def _shipped(path: Path) -> Path:
    # The docs write configs/NAME.py, which should work outside a checkout too.
    return Path(shipped.config(path.name if path.parent == Path("configs") else str(path)))


def _read_file(path: Path) -> Config:
    if path.suffix.lower() == ".onnx":
        raise UserError(
            f"{path}: an ONNX file only predicts. Name its work directory or its .safetensors "
            "file. To score the ONNX file, give one of those to `test`, with --onnx FILE"
        )
    if path.suffix not in (".py", ".json", ".yaml", ".yml"):
        raise UserError(f"{path}: not a config, which is a .py, .json or .yaml file")
    try:
        return Config.fromfile(str(path))
    except Exception as error:  # A config is the user's own code, and can raise anything.
        if isinstance(error, ImportError) and "mmpretrain" in str(error):
            require_mmpretrain(path)
        raise UserError(f"{path}: {type(error).__name__}: {error}") from error
