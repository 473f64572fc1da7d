"""Keeps a run's last checkpoints and its best one.

mmengine's hook deletes old checkpoints before it saves the new one. It also stores absolute paths,
so in a copied run it would delete the original's files.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.dist import is_main_process
from mmengine.hooks import Hook

from cmt_dense.compat.checkpoint import DamagedCheckpoint
from cmt_dense.run_files import BEST_FILE
from cmt_dense.runs import work_dir
from cmt_dense.runs.config_tree import type_name
from cmt_dense.runs.record import Progress
from cmt_dense.runs.run import KEY, THRESHOLD_KEYS, read_facts
from cmt_dense.tasks import task_of

_OWN_FIELDS = (
    "interval",
    "by_epoch",
    "max_keep_ckpts",
    "save_begin",
    "filename_tmpl",
    "save_optimizer",
    "save_param_scheduler",
)
_ELSEWHERE_FIELDS = ("out_dir", "backend_args", "file_client_args", "published_keys")


def take_over_checkpoints(cfg: Config) -> "Checkpoints | None":
    """Returns our replacement for the config's CheckpointHook, or None if it has no such hook.

    The stock hook stays in the config for what ours does not do, such as `save_best` or `out_dir`.
    """
    hooks = cfg.get("default_hooks") or {}
    stock = hooks.get("checkpoint", {"type": "CheckpointHook", "interval": 1})
    if stock is None or type_name(stock) != "CheckpointHook":
        return None
    ours = Checkpoints(**{name: stock[name] for name in _OWN_FIELDS if name in stock})
    if not any(stock.get(name) for name in _ELSEWHERE_FIELDS):
        only_best = {**stock, "interval": -1, "save_last": False, "max_keep_ckpts": -1}
        cfg.default_hooks = {**hooks, "checkpoint": only_best if stock.get("save_best") else None}
        ours.shares_folder_with_stock = True
    return ours


class Checkpoints(Hook):
    """Writes and prunes checkpoints. The loop calls `save` between steps.

    The arguments are those of mmengine's CheckpointHook.
    """

    priority = "LOW"
    shares_folder_with_stock = False

    def __init__(
        self,
        interval: int = -1,
        by_epoch: bool = True,
        max_keep_ckpts: int = -1,
        save_begin: int = 0,
        filename_tmpl: str | None = None,
        **contents: bool,
    ) -> None:
        self.interval = interval
        self.by_epoch = by_epoch
        self.begin = save_begin
        self.kept = max_keep_ckpts
        self.template = filename_tmpl or ("epoch_{}.pth" if by_epoch else "iter_{}.pth")
        self.contents = contents
        self.best: dict[str, Any] = {}

    def before_train(self, runner: Any) -> None:
        folder = Path(runner.work_dir)
        if is_main_process() and (folder / BEST_FILE).is_file():
            try:
                self.best = read_facts(folder / BEST_FILE).progress.get("best", {})
            except DamagedCheckpoint as error:
                runner.logger.warning(f"{error}. The next evaluation's weights will replace it")
        for name, path in list(runner.message_hub.runtime_info.items()):
            if name.startswith("best_ckpt") and path and self.shares_folder_with_stock:
                runner.message_hub.update_info(name, str(folder / Path(path).name))

    def is_due(self, epoch: int | None, step: int) -> bool:
        """Whether a regular checkpoint is due. `epoch` counts finished ones; None is mid-epoch."""
        number = epoch if self.by_epoch else step
        if number is None or self.interval <= 0 or number < self.begin:
            return False
        return (number - self.begin) % self.interval == 0

    def save(self, runner: Any, is_regular: bool, progress: Progress) -> Path:
        """Saves a checkpoint and returns its path.

        One that is not regular only guards against lost work, and the next checkpoint replaces it.
        """
        number = runner.epoch if self.by_epoch else runner.iter
        name = self.template.format(number) if is_regular else f"step_{runner.iter}.pth"
        path = Path(runner.work_dir, name)
        meta = {"epoch": runner.epoch, "iter": runner.iter, KEY: progress}
        contents = self.contents if is_regular else {}
        if is_main_process():
            runner.save_checkpoint(runner.work_dir, name, meta=meta, **contents)
            work_dir.point_to(path)
            self._prune(path, number)
        return path

    def after_val_epoch(self, runner: Any, metrics: Mapping[str, float] | None = None) -> None:
        figures = task_of(runner.cfg).figures_in(metrics or {})
        if not (metrics and figures and is_main_process()):
            return
        key = figures[0].key
        if metrics[key] > self.best.get("score", -1):
            self.best = {"metric": key, "score": float(metrics[key]), "step": runner.iter}
            self.best["thresholds"] = {k: metrics[k] for k in THRESHOLD_KEYS if k in metrics}
            ours = {"best": self.best, "left_out": runner.train_loop.left_out}
            meta = {"epoch": runner.epoch, "iter": runner.iter, KEY: ours}
            lean = {"save_optimizer": False, "save_param_scheduler": False}
            runner.save_checkpoint(runner.work_dir, BEST_FILE, meta=meta, **lean)

    def after_train(self, runner: Any) -> None:
        if self.best:
            runner.logger.info(
                "The best {metric} was {score:.4g}, with ".format(**self.best)
                + str(Path(runner.work_dir, BEST_FILE))
            )

    def _prune(self, newest: Path, number: int) -> None:
        pattern = r"(\d+)".join(map(re.escape, re.split(r"\{.*?\}", self.template)))
        regular = {}
        for path in newest.parent.iterdir():
            if re.fullmatch(r"step_\d+\.pth", path.name) and not re.fullmatch(pattern, path.name):
                if path != newest:
                    path.unlink()
            elif (match := re.fullmatch(pattern, path.name)) and match.groups():
                regular[int(match[1])] = path
        # Later ones are from before the run was taken back to an earlier checkpoint.
        earlier = [regular[each] for each in sorted(regular) if each <= number]
        if self.kept > 0:
            for path in earlier[: -self.kept]:
                path.unlink()
