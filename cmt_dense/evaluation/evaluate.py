"""`cmt-dense test`: evaluates a checkpoint, or its ONNX export, on one split of the data."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.hooks import EMAHook, Hook
from mmengine.model import BaseTTAModel, is_model_wrapper

from cmt_dense.compat.environment import require_onnx
from cmt_dense.data.cache import reading_once
from cmt_dense.errors import UserError
from cmt_dense.evaluation.report import REPORT_FILE, PicturesHook, ReportHook, picture_name
from cmt_dense.evaluation.submission import SubmissionHook
from cmt_dense.files import OutputFolder, require_writable
from cmt_dense.inference.base import Model
from cmt_dense.models.backbone import fuse_backbones
from cmt_dense.models.weights import fitting_weights
from cmt_dense.options.commands import EvaluateOptions, PredictorOptions
from cmt_dense.options.declaring import StrPath
from cmt_dense.options.wording import invocation, takes
from cmt_dense.run_files import METRICS_FILE
from cmt_dense.runner.distributed import from_rank_zero
from cmt_dense.runner.hooks import MetricsFileHook
from cmt_dense.runner.runner import Runner
from cmt_dense.runner.scope import RunScope, conclude
from cmt_dense.runner.time_budget import describe_left_out
from cmt_dense.runs import work_dir
from cmt_dense.runs.config_tree import tested_dataset, type_name
from cmt_dense.runs.record import Note, Setup
from cmt_dense.runs.run import Run
from cmt_dense.structures import USUAL_THRESHOLD
from cmt_dense.tasks import task_named, task_of
from cmt_dense.tasks.data import (
    check_config_data,
    check_pixels,
    data_of,
    data_side,
    set_test_data,
    set_workers,
)
from cmt_dense.tasks.data.lineage import check_unseen
from cmt_dense.tasks.setup import fit_to_weights, load_for_inference
from cmt_dense.tasks.wiring import use_pixels


@takes(EvaluateOptions)
def evaluate(options: EvaluateOptions) -> dict[str, float]:
    """Scores a model, as `cmt-dense test` does, and returns the figures of metrics.json.

    `model` is what `train` returned, a work directory, a checkpoint in one, a .safetensors file,
    or a config that `checkpoint` fits. The keywords are the command's flags.
    """
    with RunScope(options) as scope:
        exported = _onnx_model(options)
        setup, run = load_for_inference(Run.open(options.model, options.checkpoint), options)
        run.require_data(options.data)
        scope.join(setup.cfg)
        scores = MetricsFileHook(is_test=True)
        with reading_once():
            setup, threshold, steps = from_rank_zero(lambda: _prepare(setup, run, options))
            submission = _submission(setup.cfg, options, scope)
            runner = _build(
                setup, options, scope, ReportHook(setup.notes, threshold, steps), exported
            )
        runner.register_hook(submission or scores, priority="LOWEST")
        scope.report(runner, setup.notes)
        runner.test()
    caveats = (note.text for note in setup.notes if note.is_caveat)
    if submission is None:
        conclude(setup.cfg, scores.latest, caveats, _next_steps(runner, options))
    else:
        files = (f"Wrote {Path(setup.cfg.work_dir, name)}" for name in submission.names.values())
        conclude(setup.cfg, {}, caveats, ["The split has no labels, so nothing is scored", *files])
    return scores.latest


def _submission(cfg: Config, options: EvaluateOptions, scope: RunScope) -> SubmissionHook | None:
    """Returns the hook that writes the results of a split without labels, unless a user's does."""
    if not (kinds := data_of(cfg).results_to_write(cfg)) or cfg.test_evaluator.get(
        "outfile_prefix"
    ):
        return None
    hook = SubmissionHook(kinds, options.split)
    staged = _staged(scope, "--work-dir", Path(cfg.work_dir), list(hook.names.values()))
    hook.write_into(cfg.test_evaluator, staged)
    return hook


def _onnx_model(options: EvaluateOptions) -> Model | None:
    if options.onnx is None:
        return None
    require_onnx("--onnx")
    if options.tta or options.image_size or options.max_objects:
        raise UserError("--onnx: the file fixes what --tta, --image-size and --max-objects set")
    from cmt_dense.inference.onnx_model import OnnxModel

    return OnnxModel(Path(options.onnx), PredictorOptions())


def _next_steps(runner: Runner, options: EvaluateOptions) -> Iterator[str]:
    folder = Path(runner.cfg.work_dir)
    yield f"Results are in {folder}"
    if (folder / REPORT_FILE).is_file():
        yield f"The report is {folder / REPORT_FILE}"
    dataset = runner.test_dataloader.dataset
    first = dataset.get_data_info(0) if hasattr(dataset, "get_data_info") else {}
    model = options.onnx or options.model
    checkpoint = None if options.onnx else options.checkpoint
    image = first.get("img_path") or "IMAGE"
    yield f"Next: {invocation('predict', model, image, checkpoint=checkpoint)}"


def _prepare(setup: Setup, run: Run, options: EvaluateOptions) -> tuple[Setup, float | None, int]:
    """Applies the options and checks the data.

    Returns the setup, the validated threshold, and the steps that the model was trained for.
    """
    cfg = setup.cfg
    folder = _output_folder(cfg, Path(run.checkpoint), options.work_dir)
    OutputFolder(folder, "--work-dir").require_replaceable(METRICS_FILE, REPORT_FILE)
    cfg.update(work_dir=str(folder), launcher=options.launcher)
    cfg.update(load_from=run.checkpoint, resume=False)
    run.take_weights()  # the Runner reads them again
    facts = run.facts
    set_test_data(setup, options, options.split, facts)
    fit_to_weights(setup, run, options)
    record = setup.record
    if options.bands is not None:
        record.pixels = record.pixels.picking(options.bands)
    use_pixels(cfg, record.pixels)
    if options.tta and "horizontal" in (record.unsafe_augmentations or ()):
        raise UserError("--tta: mirrors the images, which this model was trained never to see")
    if record.tile and options.tta:
        raise UserError("--tta: a model that was trained with --tile is scored on tiles alone")
    if options.workers is not None:
        set_workers(cfg, options.workers)
    if data_of(cfg).results_to_write(cfg):
        cfg.test_evaluator.format_only = True
        cfg.work_dir = str(folder / (options.split or "unlabelled"))  # beside earlier scores
    check_config_data(setup, ["test"], images=not options.skip_image_check)
    check_pixels(setup, ["test"], images=not options.skip_image_check)
    if not options.skip_image_check:
        setup.notes += check_unseen(cfg, facts)
    if (left_out := facts.progress.get("left_out")) and not facts.record.fills_time:
        setup.notes.append(Note(describe_left_out(left_out, facts.meta["iter"])))
    if facts.progress.get("finished") is False:
        step = facts.meta["iter"]
        setup.notes.append(Note(f"{run.checkpoint} is from the middle of its run, at step {step}"))
    if _needs_stock_pictures(cfg, options):
        hook = cfg.get("default_hooks", {}).get("visualization")
        if hook is None:
            raise UserError("--show and --show-dir need default_hooks.visualization in the config")
        hook.update(show=options.show, wait_time=options.wait_time)
    if options.tta:
        enable_tta(cfg)
    return setup, facts.threshold, facts.meta.get("iter", 0) if facts.cfg else 0


def _build(
    setup: Setup,
    options: EvaluateOptions,
    scope: RunScope,
    report: ReportHook,
    exported: Model | None,
) -> Runner:
    cfg = setup.cfg
    task = task_of(cfg)
    split = data_side(task).split_of(cfg, "test")
    images = split.files() if split and (options.out or options.show_dir) else []
    if options.out is not None:
        out = os.fspath(options.out)
        task.keep_output(cfg, out, _staged(scope, "--out", *task.output_files(out, images)))
    runner = scope.build_runner(cfg)
    runner.test_loop  # noqa: B018 (built now, while the annotations are still parsed)
    for metric in runner.test_evaluator.metrics:
        if hasattr(metric, "reserve_names"):
            metric.reserve_names(images)
    if exported is not None:
        _require_same_classes(exported, runner)
        runner.cfg.load_from = exported.checkpoint  # which the report names
    if exported is not None or setup.record.tile:
        runner.score_whole_images("test", setup.record.tile, exported)
    for hook in (_StrictLoadHook(cfg.load_from), _FuseHook(), report):
        runner.register_hook(hook, priority="LOWEST")
    pictures = None
    if options.show_dir:
        pictures = _pictures_folder(scope, runner, os.fspath(options.show_dir), images)
    if _needs_stock_pictures(cfg, options):
        kind = type_name(cfg.default_hooks.visualization)
        task.show_with(runner, next(x for x in runner.hooks if type(x).__name__ == kind), pictures)
    elif pictures is not None:
        stock = cfg.get("default_hooks", {}).get("visualization") or {}
        least = stock.get("score_thr", report.threshold or USUAL_THRESHOLD)
        runner.register_hook(PicturesHook(pictures, least, images))
    return runner


def _pictures_folder(scope: RunScope, runner: Runner, show_dir: str, images: list[Path]) -> Path:
    """Returns the folder that the pictures of --show-dir are to be drawn into."""
    folder = task_of(runner.cfg).pictures_folder(runner.log_dir, show_dir)
    if folder.resolve().is_relative_to(Path(runner.log_dir).resolve()):  # which is new
        require_writable(folder, "--show-dir cannot write there")
        return folder
    # The manifest goes above any subfolders, so that the pictures' own folder holds only them.
    root = Path(show_dir) if folder.is_relative_to(show_dir) else folder
    inner = folder.relative_to(root)
    names = [(inner / picture_name(image.name)).as_posix() for image in images]
    staged = _staged(scope, "--show-dir", root, names) / inner
    staged.mkdir(parents=True, exist_ok=True)
    return staged


def _staged(scope: RunScope, flag: str, folder: Path, names: Sequence[str]) -> Path:
    """Returns a folder for OpenMMLab to write into. Its files move to `folder` at the end."""
    output = OutputFolder(folder, flag)
    output.require_replaceable(*names)
    require_writable(folder, f"{flag} cannot write there")
    return scope.enter_context(output.staging())


def _require_same_classes(exported: Model, runner: Runner) -> None:
    classes = tuple(map(str, runner.test_dataloader.dataset.metainfo["classes"]))
    if (task_named(exported.facts.task), exported.classes) != (task_of(runner.cfg), classes):
        raise UserError(f"{exported.checkpoint}: was not exported for this run's task and classes")


def _needs_stock_pictures(cfg: Config, options: EvaluateOptions) -> bool:
    """Whether OpenMMLab's hook must draw: into a window, or from a stock data set."""
    is_stock = data_of(cfg).split_of(cfg, "test") is None
    return options.show or bool(options.show_dir and is_stock)


class _StrictLoadHook(Hook):
    """Refuses weights that do not fit. mmengine would only log that, and score random weights."""

    def __init__(self, source: str | Path) -> None:
        self.source = source

    def after_load_checkpoint(self, runner: Any, checkpoint: dict[str, Any]) -> None:
        model = runner.model
        while is_model_wrapper(model) or isinstance(model, BaseTTAModel):
            model = model.module
        checkpoint["state_dict"] = fitting_weights(model, checkpoint, self.source)


class _FuseHook(Hook):
    def before_test(self, runner: Any) -> None:
        # An EMA's weights are swapped in later, one by one, so its model must stay unfused.
        if not any(isinstance(hook, EMAHook) for hook in runner.hooks):
            fuse_backbones(runner.model)


def _output_folder(cfg: Config, checkpoint: Path, chosen: StrPath | None) -> Path:
    if chosen is not None:
        return Path(chosen, "test") if work_dir.holds_run(Path(chosen)) else Path(chosen)
    if work_dir.holds_run(checkpoint.parent):
        return checkpoint.parent / "test"
    return Path("work_dirs", Path(cfg.filename).stem, "test")


def enable_tta(cfg: Config) -> None:
    """Turns on test-time augmentation: the config's own, or else a horizontal flip.

    A config gives its own as `tta_model` and `tta_pipeline`.
    """
    dataset = tested_dataset(cfg)
    *steps, pack = dataset["pipeline"]
    tta_model, last = task_of(cfg).flip_tta(cfg, steps, pack)
    steps = [step for step in steps if step not in last]
    flips = [{"type": "RandomFlip", "prob": chance} for chance in (1.0, 0.0)]
    augment = {"type": "TestTimeAug", "transforms": [flips, *([step] for step in last)]}
    dataset["pipeline"] = cfg.get("tta_pipeline") or [*steps, augment]
    cfg.model = {**cfg.get("tta_model", tta_model), "module": cfg.model}
