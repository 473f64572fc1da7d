"""Evaluates a checkpoint."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mmdet.evaluation import DumpDetResults
from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.model import BaseTTAModel, is_model_wrapper

from cmt_dense.data.choice import HoldoutOptions
from cmt_dense.data.holdout import Holdout
from cmt_dense.data.once import reading_once
from cmt_dense.engine import ranks, work_dir
from cmt_dense.engine.anchors import use_anchors
from cmt_dense.engine.config_tree import dicts_in, is_semantic, load_config
from cmt_dense.engine.data_checks import Note, check_config_data, split_of
from cmt_dense.engine.data_options import require_data, set_data, stored_folder
from cmt_dense.engine.hooks import MetricsFileHook
from cmt_dense.engine.image_size import resize_step, set_image_size
from cmt_dense.engine.max_objects import set_max_objects
from cmt_dense.engine.pictures import PicturesHook
from cmt_dense.engine.record import Record
from cmt_dense.engine.runner import build_runner
from cmt_dense.engine.tta import enable_tta
from cmt_dense.errors import UserError
from cmt_dense.models.weights import describe_mismatch, has_published_names, weights_in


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
    launcher: str = "none"
    cfg_options: Mapping[str, Any] = field(default_factory=dict)


def evaluate(
    config: str | Path, checkpoint: str | Path | None, options: EvaluateOptions
) -> tuple[Path, dict[str, Any]]:
    """Returns the folder it wrote to and the figures.

    Either argument may be a work directory. A checkpoint that lies in one may stand for both.
    """
    if checkpoint in (None, config) and Path(config).suffix == ".pth":
        config, checkpoint = Path(config).parent, config
        if not (config / work_dir.RUN_FILE).is_file():
            raise UserError(
                f"{checkpoint}: lies in no work directory, so name its config before it"
            )
    cfg = load_config(config, options.cfg_options)
    if not cfg.get("test_dataloader"):
        raise UserError(f"{config}: has no test_dataloader")
    if checkpoint is None and not Path(config).is_dir():
        raise UserError(f"{config}: not a work directory, so a checkpoint must follow it")
    pickles = None if is_semantic(cfg) else options.out
    if pickles is not None and not pickles.endswith((".pkl", ".pickle")):
        raise UserError(f"--out {options.out}: must end in .pkl or .pickle")

    ranks.join(options.launcher, cfg.get("env_cfg"))
    with reading_once():
        cfg, notes = ranks.from_first(lambda: _plan(cfg, checkpoint or config, options))
        runner = build_runner(cfg)
        runner.test_loop  # noqa: B018 (built now, while the annotations are still parsed)
    for note in notes:
        runner.logger.log(note.level, note.text)
    runner.register_hook(_StrictLoadHook(cfg.load_from), priority="LOWEST")
    runner.register_hook(MetricsFileHook(), priority="LOWEST")
    if options.show_dir and _draws_pictures_itself(cfg, options):
        # Where the stock scripts put them.
        folder = Path(runner.log_dir, options.show_dir)
        folder = Path(options.show_dir, "vis_data", "vis_image") if is_semantic(cfg) else folder
        stock = cfg.get("default_hooks", {}).get("visualization") or {}
        runner.register_hook(PicturesHook(folder, stock.get("score_thr", 0.3)))
    if pickles is not None:
        runner.test_evaluator.metrics.append(DumpDetResults(out_file_path=pickles))
    with closing(runner.visualizer):
        return Path(cfg.work_dir), runner.test()


def _plan(
    cfg: Config, checkpoint: str | Path, options: EvaluateOptions
) -> tuple[Config, list[Note]]:
    if Path(checkpoint).is_dir():
        checkpoint = work_dir.last_checkpoint(Path(checkpoint))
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
    notes = check_config_data(cfg, ["test"], images=not options.skip_image_check)
    if record.ours.get("finished") is False:
        notes.append(
            Note(f"{checkpoint} is from the middle of its run, at step {record.meta['iter']}")
        )
    if options.out is not None and is_semantic(cfg):
        next(dicts_in(cfg.test_evaluator))["output_dir"] = options.out
    if options.image_size is not None:
        set_image_size(cfg, options.image_size)
    elif record.config is not None:
        trained, tested = (resize_step(each) for each in (record.config, cfg))
        if trained and tested and list(trained["scale"]) != list(tested["scale"]):
            text = "The model was trained at --image-size {} {}, and is tested at {} {}"
            notes.append(Note(text.format(*trained["scale"], *tested["scale"])))
    if (options.show or options.show_dir) and not _draws_pictures_itself(cfg, options):
        _enable_pictures(cfg, options)
    if options.tta:
        enable_tta(cfg)
    return cfg, notes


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
        found = weights_in(checkpoint, self.source)
        if has_published_names(found):
            raise UserError(
                f"{self.source}: holds an ImageNet classifier, not a whole trained model. "
                "Give it to train as --pretrained"
            )
        if mismatch := describe_mismatch(model.state_dict(), found):
            raise UserError(f"{self.source}: does not fit the config's model: {mismatch}")
        checkpoint.setdefault("state_dict", found)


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
    hook.update(draw=True, show=options.show, wait_time=options.wait_time)
    if not is_semantic(cfg):
        hook.update(test_out_dir=options.show_dir)
        return
    hook.update(interval=1)
    if options.show_dir:
        cfg.visualizer.save_dir = options.show_dir
