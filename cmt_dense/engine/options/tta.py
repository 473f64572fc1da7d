"""Turns on test-time augmentation."""

from mmengine.config import Config

from cmt_dense.runs.config_tree import tested_dataset
from cmt_dense.tasks import task_of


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
