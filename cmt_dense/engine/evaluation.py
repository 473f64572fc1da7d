"""Evaluates a checkpoint."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mmdet.evaluation import DumpDetResults
from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.model import BaseTTAModel, is_model_wrapper

from cmt_dense.compat.checkpoint import read_checkpoint
from cmt_dense.data.coco_file import read_coco
from cmt_dense.data.layout import find_split
from cmt_dense.engine import work_dir
from cmt_dense.engine.config_tree import dicts_in, load_config
from cmt_dense.engine.data_options import set_classes, set_image_size, set_split
from cmt_dense.engine.hooks import MetricsFileHook
from cmt_dense.engine.runner import build_runner
from cmt_dense.errors import UserError
from cmt_dense.models.weights import describe_mismatch, weights_in


@dataclass(frozen=True, kw_only=True)
class EvaluateOptions:
    """The flags of `cmt-dense test`. None leaves the config as it is."""

    work_dir: Path | None = None
    data: Path | None = None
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
    """Returns the folder it wrote to and the figures. Either argument may be a work directory."""
    cfg = load_config(config, options.cfg_options)
    if not cfg.get("test_dataloader"):
        raise UserError(f"{config}: has no test_dataloader")
    if checkpoint is None and not Path(config).is_dir():
        raise UserError(f"{config}: not a work directory, so a checkpoint must follow it")
    if options.out is not None and not options.out.endswith((".pkl", ".pickle")):
        raise UserError(f"--out {options.out}: must end in .pkl or .pickle")
    checkpoint = checkpoint or config
    if Path(checkpoint).is_dir():
        checkpoint = work_dir.last_checkpoint(Path(checkpoint))
    folder = _output_folder(cfg, Path(checkpoint), options.work_dir)
    cfg.update(work_dir=str(folder), launcher=options.launcher)
    cfg.update(load_from=str(checkpoint), resume=False)

    _set_data(cfg, _trained_classes(checkpoint), options.data)
    if options.image_size is not None:
        set_image_size(cfg, options.image_size)
    if options.show or options.show_dir:
        _enable_pictures(cfg, options)
    if options.tta:
        _enable_tta(cfg)

    runner = build_runner(cfg)
    runner.register_hook(_StrictLoadHook(checkpoint), priority="LOWEST")
    runner.register_hook(MetricsFileHook(), priority="LOWEST")
    if options.out is not None:
        runner.test_evaluator.metrics.append(DumpDetResults(out_file_path=options.out))
    return folder, runner.test()


class _StrictLoadHook(Hook):
    """mmengine would log a mismatch, and then report the figures of random weights."""

    def __init__(self, source: str | Path) -> None:
        self.source = source

    def after_load_checkpoint(self, runner: Any, checkpoint: dict[str, Any]) -> None:
        model = runner.model
        while is_model_wrapper(model) or isinstance(model, BaseTTAModel):
            model = model.module
        found = weights_in(checkpoint, self.source)
        if any(name.startswith("relative_pos") for name in found):
            raise UserError(
                f"{self.source}: holds an ImageNet classifier, not a trained detector. "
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


def _trained_classes(checkpoint: str | Path) -> Sequence[str] | None:
    contents = read_checkpoint(checkpoint)
    meta = contents.get("meta", {}) if isinstance(contents, Mapping) else {}
    return (meta.get("dataset_meta") or {}).get("classes")


def _set_data(cfg: Config, classes: Sequence[str] | None, data: Path | None) -> None:
    """The checkpoint's classes win over the data's, which may list them in another order."""
    if data is not None:
        split = find_split(data, "val")
        set_split(cfg, "test", split)
        classes = classes or list(read_coco(split.annotations).category_ids)
    uses_ours = any(d.get("type") == "cmt_dense.CocoDataset" for d in dicts_in(cfg.test_dataloader))
    if classes and uses_ours:
        set_classes(cfg, classes)


def _enable_pictures(cfg: Config, options: EvaluateOptions) -> None:
    hook = cfg.get("default_hooks", {}).get("visualization")
    if hook is None:
        raise UserError("--show and --show-dir need default_hooks.visualization in the config")
    hook.update(draw=True, show=options.show, wait_time=options.wait_time)
    hook.update(test_out_dir=options.show_dir)


def _enable_tta(cfg: Config) -> None:
    """Without `tta_model` and `tta_pipeline` in the config, merges an image with its mirror."""
    if "tta_model" not in cfg and any("mask_head" in part for part in dicts_in(cfg.model)):
        raise UserError("--tta: mmdet cannot merge masks across augmentations")
    merge = {"nms": {"type": "nms", "iou_threshold": 0.5}, "max_per_img": 100}
    tta_model = cfg.get("tta_model", {"type": "DetTTAModel", "tta_cfg": merge})
    cfg.model = {**tta_model, "module": cfg.model}

    dataset = next(node for node in dicts_in(cfg.test_dataloader) if "pipeline" in node)
    *steps, pack = dataset["pipeline"]
    flips = [{"type": "RandomFlip", "prob": chance} for chance in (1.0, 0.0)]
    pack = {**pack, "meta_keys": (*pack.get("meta_keys", ()), "flip", "flip_direction")}
    mirrored = [*steps, {"type": "TestTimeAug", "transforms": [flips, [pack]]}]
    dataset["pipeline"] = cfg.get("tta_pipeline", mirrored)
