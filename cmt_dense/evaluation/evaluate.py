"""Evaluates a checkpoint."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.hooks import EMAHook, Hook
from mmengine.model import BaseTTAModel, is_model_wrapper

from cmt_dense.compat.environment import require_onnx
from cmt_dense.data.cache import reading_once
from cmt_dense.data.splitting import HoldoutOptions
from cmt_dense.errors import UserError
from cmt_dense.evaluation.report import REPORT_FILE, PicturesHook, ReportHook
from cmt_dense.files import require_writable
from cmt_dense.models.backbone import fuse_backbones
from cmt_dense.models.weights import fitting_weights
from cmt_dense.options.commands import EvaluateOptions
from cmt_dense.options.declaring import StrPath
from cmt_dense.options.wording import invocation, takes
from cmt_dense.runner.distributed import from_rank_zero
from cmt_dense.runner.hooks import MetricsFileHook
from cmt_dense.runner.runner import Runner
from cmt_dense.runner.scope import RunScope, conclude
from cmt_dense.runner.time_budget import describe_left_out
from cmt_dense.runner.whole_images import TiledScoringHook
from cmt_dense.runs import work_dir
from cmt_dense.runs.config_tree import tested_dataset
from cmt_dense.runs.model_file import USUAL_THRESHOLD, require_data_for
from cmt_dense.runs.record import Note, Setup
from cmt_dense.runs.run import CheckpointInfo
from cmt_dense.tasks import task_of
from cmt_dense.tasks.data import check_config_data, check_pixels, set_data, set_workers
from cmt_dense.tasks.setup import setup_and_checkpoint
from cmt_dense.tasks.wiring import use_pixels


@takes(EvaluateOptions)
def evaluate(options: EvaluateOptions) -> dict[str, float]:
    """Scores a model, as `cmt-dense test` does, and returns the figures of metrics.json.

    `model` is what `train` returned, a work directory, a checkpoint in one, a .safetensors file,
    or a config that `checkpoint` fits. The keywords are the command's flags.
    """
    with RunScope(options) as scope:
        scores = MetricsFileHook()
        hooks = [*_onnx_hooks(options), scores]
        setup, weights = setup_and_checkpoint(
            options.model, options.checkpoint, options.cfg_options
        )
        require_data_for(options.model, options.data)
        if options.out is not None:
            folder = task_of(setup.cfg).folder_of_output(os.fspath(options.out))
            require_writable(folder, "--out cannot write there")
        scope.join(setup.cfg)
        with reading_once():
            setup, threshold = from_rank_zero(lambda: _plan(setup, weights, options))
            runner = _build(setup, options, scope, threshold, hooks)
        scope.report(runner, setup.notes)
        runner.test()
    caveats = (note.text for note in setup.notes if note.is_caveat)
    conclude(setup.cfg, scores.latest, caveats, _next_steps(runner, options))
    return scores.latest


def _onnx_hooks(options: EvaluateOptions) -> list[Hook]:
    if options.onnx is None:
        return []
    require_onnx("--onnx")
    if options.tta or options.image_size or options.max_objects:
        raise UserError("--onnx: the file fixes what --tta, --image-size and --max-objects set")
    from cmt_dense.runner.whole_images import ExportedModelHook

    return [ExportedModelHook(Path(options.onnx))]


def _next_steps(runner: Runner, options: EvaluateOptions) -> Iterator[str]:
    folder = Path(runner.cfg.work_dir)
    yield f"Results are in {folder}"
    if (folder / REPORT_FILE).is_file():
        yield f"The report is {folder / REPORT_FILE}"
    dataset = runner.test_dataloader.dataset
    first = dataset.get_data_info(0) if hasattr(dataset, "get_data_info") else {}
    model, checkpoint = (
        (options.onnx, None) if options.onnx else (options.model, options.checkpoint)
    )
    image = first.get("img_path") or "IMAGE"
    yield f"Next: {invocation('predict', model, image, checkpoint=checkpoint)}"


def _plan(setup: Setup, checkpoint: str, options: EvaluateOptions) -> tuple[Setup, float | None]:
    cfg, task, notes = setup.cfg, task_of(setup.cfg), setup.notes
    cfg.update(work_dir=str(_output_folder(cfg, Path(checkpoint), options.work_dir)))
    cfg.update(launcher=options.launcher, load_from=checkpoint, resume=False)
    info = CheckpointInfo.of(checkpoint)
    holdout = HoldoutOptions(recorded=info.record.holdouts or setup.record.holdouts)
    splits, flag = {"test": options.split or "val"}, "--split" if options.split else None
    set_data(setup, options, splits, holdout, info.metainfo, needs_data=flag)
    record, trained_with = setup.record, info.record.over(setup.record)
    record.pixels, record.tile = trained_with.pixels, trained_with.tile
    if options.bands is not None:
        record.pixels = record.pixels.picking(options.bands)
    use_pixels(cfg, record.pixels)
    if record.tile and options.tta:
        raise UserError("--tta: a model that was trained with --tile is scored on tiles alone")
    task.restore(setup, info.record)
    if options.workers is not None:
        set_workers(cfg, options.workers)
    if options.max_objects is not None:
        task.set_max_objects(cfg, options.max_objects)
    check_config_data(setup, ["test"], images=not options.skip_image_check)
    check_pixels(setup, ["test"], images=not options.skip_image_check)
    if (left_out := info.progress.get("left_out")) and not info.record.fills_time:
        notes.append(Note(describe_left_out(left_out, info.meta["iter"])))
    if info.progress.get("finished") is False:
        step = info.meta["iter"]
        notes.append(Note(f"{checkpoint} is from the middle of its run, at step {step}"))
    if options.out is not None:
        task.keep_output(cfg, os.fspath(options.out))
    if options.size is not None:
        task.set_image_size(cfg, options.size)
    elif info.setup is not None:
        trained, tested = map(task.image_size, (info.setup.cfg, cfg))
        if trained and record.tile:  # or the tiles would be seen at another scale
            task.set_image_size(cfg, trained)
        elif trained and tested and trained != tested:
            text = "The model was trained at --image-size {} {}, and is tested at {} {}"
            notes.append(Note(text.format(*trained, *tested)))
    if (options.show or options.show_dir) and not _draws_pictures_itself(cfg, options):
        if (hook := cfg.get("default_hooks", {}).get("visualization")) is None:
            raise UserError("--show and --show-dir need default_hooks.visualization in the config")
        hook.update(show=options.show, wait_time=options.wait_time)
        task.show_with(cfg, hook, os.fspath(options.show_dir) if options.show_dir else None)
    if options.tta:
        enable_tta(cfg)
    return setup, info.validated_threshold()


def _build(
    setup: Setup,
    options: EvaluateOptions,
    scope: RunScope,
    threshold: float | None,
    hooks: Sequence[Hook],
) -> Runner:
    cfg, runner = setup.cfg, scope.build_runner(setup.cfg)
    runner.test_loop  # noqa: B018 (built now, while the annotations are still parsed)
    report = ReportHook(setup.notes, threshold)
    if setup.record.tile:
        exported = hooks[0].predict_tiles if options.onnx else None
        hooks = [*hooks, TiledScoringHook(setup.record.tile, "test", exported)]
    for hook in (_StrictLoadHook(cfg.load_from), _FuseHook(), *hooks, report):
        runner.register_hook(hook, priority="LOWEST")
    if options.show_dir and _draws_pictures_itself(cfg, options):
        folder = task_of(cfg).pictures_folder(runner.log_dir, os.fspath(options.show_dir))
        require_writable(folder, "--show-dir cannot write there")
        stock = cfg.get("default_hooks", {}).get("visualization") or {}
        least = stock.get("score_thr", threshold or USUAL_THRESHOLD)
        runner.register_hook(PicturesHook(folder, least))
    return runner


def _draws_pictures_itself(cfg: Config, options: EvaluateOptions) -> bool:
    return not options.show and task_of(cfg).split_of(cfg, "test") is not None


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


def _output_folder(cfg: Config, checkpoint: Path, chosen: StrPath | None) -> Path:
    if chosen is not None:
        return Path(chosen, "test") if work_dir.holds_run(Path(chosen)) else Path(chosen)
    if work_dir.holds_run(checkpoint.parent):
        return checkpoint.parent / "test"
    return Path("work_dirs", Path(cfg.filename).stem, "test")


def enable_tta(cfg: Config) -> None:
    """Without `tta_model` and `tta_pipeline` in the config, merges an image with its mirror."""
    dataset = tested_dataset(cfg)
    *steps, pack = dataset["pipeline"]
    tta_model, last = task_of(cfg).mirroring(cfg, steps, pack)
    steps = [step for step in steps if step not in last]
    flips = [{"type": "RandomFlip", "prob": chance} for chance in (1.0, 0.0)]
    augment = {"type": "TestTimeAug", "transforms": [flips, *([step] for step in last)]}
    dataset["pipeline"] = cfg.get("tta_pipeline") or [*steps, augment]
    cfg.model = {**cfg.get("tta_model", tta_model), "module": cfg.model}
