"""Evaluates a checkpoint."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mmdet.evaluation import DumpDetResults
from mmengine.config import Config
from mmengine.evaluator import DumpResults
from mmengine.hooks import EMAHook, Hook
from mmengine.model import BaseTTAModel, is_model_wrapper

from cmt_dense.compat.device_choice import running_on
from cmt_dense.data.choice import HoldoutOptions
from cmt_dense.data.holdout import Holdout
from cmt_dense.data.once import reading_once
from cmt_dense.engine import ranks, work_dir
from cmt_dense.engine.anchors import use_anchors
from cmt_dense.engine.config_tree import dicts_in, is_classifier, is_semantic, loading_warnings
from cmt_dense.engine.data_checks import Note, check_config_data, split_of
from cmt_dense.engine.data_options import require_data, set_data, stored_folder
from cmt_dense.engine.devices import device_for_run
from cmt_dense.engine.hooks import MetricsFileHook
from cmt_dense.engine.image_size import image_size_of, set_image_size
from cmt_dense.engine.matches import USUAL_THRESHOLD, validated_threshold
from cmt_dense.engine.max_objects import set_max_objects
from cmt_dense.engine.pictures import PicturesHook
from cmt_dense.engine.record import Record
from cmt_dense.engine.report import ReportHook
from cmt_dense.engine.runner import build_runner
from cmt_dense.engine.time_budget import describe_left_out
from cmt_dense.engine.trained_run import config_and_checkpoint
from cmt_dense.engine.tta import enable_tta
from cmt_dense.errors import UserError
from cmt_dense.models.backbone import fuse_backbones
from cmt_dense.models.weights import fitting_weights


@dataclass(frozen=True, kw_only=True)
class EvaluateOptions:
    """The flags of `cmt-dense test`. None leaves the config as it is."""

    work_dir: Path | None = None
    data: Path | None = None
    split: str | None = None
    classes: Sequence[str] | None = None
    ignore_index: int | None = None
    skip_image_check: bool = False
    max_objects: int | None = None
    image_size: Sequence[int] | None = None
    out: str | None = None
    show: bool = False
    show_dir: str | None = None
    wait_time: float = 2
    tta: bool = False
    device: str | None = None
    launcher: str = "none"
    cfg_options: Mapping[str, Any] = field(default_factory=dict)


def evaluate(
    config: str | Path,
    checkpoint: str | Path | None,
    options: EvaluateOptions,
    hooks: Sequence[Hook] = (),
) -> tuple[Path, dict[str, Any]]:
    """Returns the folder it wrote to and the figures.

    Either argument may be a work directory. A checkpoint that lies in one may stand for both.
    """
    cfg, weights = config_and_checkpoint(config, checkpoint, options.cfg_options)
    pickles = None if is_semantic(cfg) else options.out
    if pickles is not None and not pickles.endswith((".pkl", ".pickle")):
        raise UserError(f"--out {options.out}: must end in .pkl or .pickle")
    if options.out is not None:
        folder = Path(pickles).parent if pickles else Path(options.out)
        work_dir.require_writable(folder, "--out cannot write there")
    with running_on(device_for_run(options.device, cfg, options.launcher)):
        ranks.join(options.launcher, cfg.get("env_cfg"))
        with ranks.stopping_together():
            return _evaluate(cfg, weights, options, hooks)


def _evaluate(
    cfg: Config, weights: str, options: EvaluateOptions, hooks: Sequence[Hook]
) -> tuple[Path, dict[str, Any]]:
    with reading_once():
        cfg, notes, threshold = ranks.from_first(lambda: _plan(cfg, weights, options))
        runner = build_runner(cfg)
        runner.test_loop  # noqa: B018 (built now, while the annotations are still parsed)
    for note in notes:
        runner.logger.log(note.level, note.text)
    runner.register_hook(_StrictLoadHook(cfg.load_from), priority="LOWEST")
    runner.register_hook(_FuseHook(), priority="LOWEST")
    for hook in hooks:
        runner.register_hook(hook, priority="LOWEST")
    runner.register_hook(MetricsFileHook(), priority="LOWEST")
    runner.register_hook(ReportHook(notes, threshold), priority="LOWEST")
    if options.show_dir and _draws_pictures_itself(cfg, options):
        # Where the stock scripts put them.
        folder = Path(runner.log_dir, options.show_dir)
        folder = Path(options.show_dir, "vis_data", "vis_image") if is_semantic(cfg) else folder
        work_dir.require_writable(folder, "--show-dir cannot write there")
        stock = cfg.get("default_hooks", {}).get("visualization") or {}
        least = stock.get("score_thr", threshold or USUAL_THRESHOLD)
        runner.register_hook(PicturesHook(folder, least))
    if options.out is not None and not is_semantic(cfg):
        dump = DumpResults if is_classifier(cfg) else DumpDetResults
        runner.test_evaluator.metrics.append(dump(out_file_path=options.out))
    with closing(runner.visualizer):
        return Path(cfg.work_dir), runner.test()


def _plan(
    cfg: Config, checkpoint: str | Path, options: EvaluateOptions
) -> tuple[Config, list[Note], float | None]:
    folder = _output_folder(cfg, Path(checkpoint), options.work_dir)
    cfg.update(work_dir=str(folder), launcher=options.launcher)
    cfg.update(load_from=str(checkpoint), resume=False)
    record = Record.of(checkpoint)

    data = options.data or (stored_folder(cfg, "--split") if options.split else None)
    splits = {"test": options.split or "val"}
    holdout = HoldoutOptions(recorded=record.holdout or Holdout.from_config(cfg.get("holdout")))
    set_data(cfg, data, splits, options.classes, options.ignore_index, record.metainfo, holdout)
    require_data(cfg, ["test"])
    use_anchors(cfg, record.setting("fitted_anchors"))
    if options.max_objects is not None:
        set_max_objects(cfg, options.max_objects)
    notes = list(map(Note, loading_warnings(cfg)))
    notes += check_config_data(cfg, ["test"], images=not options.skip_image_check)
    if left_out := record.ours.get("left_out"):
        notes.append(Note(describe_left_out(left_out, record.meta["iter"])))
    if record.ours.get("finished") is False:
        notes.append(
            Note(f"{checkpoint} is from the middle of its run, at step {record.meta['iter']}")
        )
    if options.out is not None and is_semantic(cfg):
        next(dicts_in(cfg.test_evaluator))["output_dir"] = options.out
    if options.image_size is not None:
        set_image_size(cfg, options.image_size)
    elif record.config is not None:
        trained, tested = (image_size_of(each) for each in (record.config, cfg))
        if trained and tested and trained != tested:
            text = "The model was trained at --image-size {} {}, and is tested at {} {}"
            notes.append(Note(text.format(*trained, *tested)))
    if (options.show or options.show_dir) and not _draws_pictures_itself(cfg, options):
        _enable_pictures(cfg, options)
    if options.tta:
        enable_tta(cfg)
    return cfg, notes, validated_threshold(checkpoint, record)


def _draws_pictures_itself(cfg: Config, options: EvaluateOptions) -> bool:
    return not options.show and split_of(cfg, "test") is not None


class _StrictLoadHook(Hook):
    """mmengine would log a mismatch, and then report the figures of random weights."""

    def __init__(self, source: str | Path) -> None:
        self.source = source

    def after_load_checkpoint(self, runner: Any, checkpoint: dict[str, Any]) -> None:
        model = runner.model
        while is_model_wrapper(model) or isinstance(model, BaseTTAModel):
            model = model.module
        checkpoint["state_dict"] = fitting_weights(model, checkpoint, self.source)


class _FuseHook(Hook):
    def before_test(self, runner: Any) -> None:
        # A moving average is swapped in later, parameter by parameter.
        if not any(isinstance(hook, EMAHook) for hook in runner.hooks):
            fuse_backbones(runner.model)


def _output_folder(cfg: Config, checkpoint: Path, chosen: Path | None) -> Path:
    if chosen is not None:
        return chosen / "test" if work_dir.holds_run(chosen) else chosen
    if work_dir.holds_run(checkpoint.parent):
        return checkpoint.parent / "test"
    return Path("work_dirs", Path(cfg.filename).stem, "test")


def _enable_pictures(cfg: Config, options: EvaluateOptions) -> None:
    hook = cfg.get("default_hooks", {}).get("visualization")
    if hook is None:
        raise UserError("--show and --show-dir need default_hooks.visualization in the config")
    if is_classifier(cfg):
        hook.update(enable=True, interval=1, out_dir=options.show_dir)
        hook.update(show=options.show, wait_time=options.wait_time)
        return
    hook.update(draw=True, show=options.show, wait_time=options.wait_time)
    if not is_semantic(cfg):
        hook.update(test_out_dir=options.show_dir)
        return
    hook.update(interval=1)
    if options.show_dir:
        cfg.visualizer.save_dir = options.show_dir
