"""Builds mmengine's Runner with our loops, atomic checkpoints and a quieter console.

It also tunes the loaders and the optimizer for CUDA, and allows distributed runs on CPUs.
"""

import io
import os
import shutil
from collections.abc import Mapping
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any
from uuid import uuid4

from mmengine import runner
from mmengine.config import Config
from mmengine.device import get_device
from mmengine.logging import MessageHub, MMLogger
from mmengine.model import MMDistributedDataParallel, is_model_wrapper, revert_sync_batchnorm
from mmengine.optim import OptimWrapperDict
from mmengine.registry import DefaultScope
from mmengine.visualization import Visualizer
from torch import nn

from cmt_dense.compat.configs import literal
from cmt_dense.compat.devices import PatientHub, log_norm_unread, send_without_waiting
from cmt_dense.compat.lone_values import tolerate_lone_values
from cmt_dense.compat.one_process import whole_sampler
from cmt_dense.errors import UserError
from cmt_dense.files import replacing
from cmt_dense.inference.base import Model
from cmt_dense.media.header import Size
from cmt_dense.runner.batches import for_recipe
from cmt_dense.runner.distributed import join_processes
from cmt_dense.runner.hooks import evaluations
from cmt_dense.runner.logs import close_files, prepare_handlers
from cmt_dense.runner.loops import EpochLoop, StepLoop
from cmt_dense.runner.whole_images import whole_image_loop
from cmt_dense.runs import work_dir
from cmt_dense.runs.config_tree import LOADERS, type_name
from cmt_dense.runs.run import KEY, describe_run
from cmt_dense.tasks import task_of

_MOST_WORKERS = {"train_dataloader": 8, "val_dataloader": 4, "test_dataloader": 4}
_SHARED_MEMORY = Path("/dev/shm")
_LEAST_SHARED_BYTES = 2**30  # workers pass batches through it, and Docker gives it 64 MB

_LOOPS = {"EpochBasedTrainLoop": EpochLoop, "IterBasedTrainLoop": StepLoop}


def set_for_cuda(cfg: Config) -> None:
    _tune_loaders(cfg)
    optimizer = (cfg.get("optim_wrapper") or {}).get("optimizer") or {}
    # The loss scaler waits for the GPU at each step, unless the optimizer is fused.
    if type_name(optimizer) in ("Adam", "AdamW") and "foreach" not in optimizer:
        optimizer.setdefault("fused", True)


def _tune_loaders(cfg: Config) -> None:
    counts = {name: workers_on_cuda(cfg, name) for name in LOADERS if cfg.get(name)}
    for name, workers in counts.items():
        loader = cfg[name]
        loader.setdefault("pin_memory", True)
        if workers > loader.get("num_workers", 0):
            loader.update(num_workers=workers, persistent_workers=True)


def workers_on_cuda(cfg: Config, loader: str) -> int:
    """Returns a loader's number of workers: as many as suit the machine, unless a user set it."""
    own = cfg[loader].get("num_workers", 0)
    # A shipped config repeats its `num_workers` as `default_workers`, so a user's change shows.
    stated = (cfg.get("train_dataloader") or {}).get("num_workers", 0)
    if cfg.get("default_workers") != stated or not _has_shared_memory():
        return own
    return max(own, min(_spare_cores(), _MOST_WORKERS[loader]))


def _spare_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return (cores or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)) - 1


def _has_shared_memory() -> bool:
    """Whether /dev/shm has room for data workers.

    It is false outside Linux, where each worker also takes many seconds to start.
    """
    return _SHARED_MEMORY.is_dir() and shutil.disk_usage(_SHARED_MEMORY).free >= _LEAST_SHARED_BYTES


class Runner(runner.Runner):
    stored_config: str | None = None  # the whole run's config, stored in every checkpoint
    recipe_devices: int | None = None  # as in `RunRecord`
    is_quiet = True

    # mmengine caches the scope, visualizer, message hub and logger by name, so each gets a unique
    # one. Otherwise a second run in one process would reuse the first's, and write into its folder.
    def __init__(self, *args: Any, default_scope: str | None = "mmengine", **kwargs: Any) -> None:
        scope = default_scope and DefaultScope.get_instance(uuid4().hex, scope_name=default_scope)
        super().__init__(*args, default_scope=None, **kwargs)
        self.default_scope = scope

    def build_visualizer(self, visualizer: dict[str, Any] | None = None) -> Visualizer:
        built = super().build_visualizer(visualizer and {**visualizer, "name": uuid4().hex})
        if self.rank != 0:
            return built
        for name, backend in built._vis_backends.items():
            try:
                backend.experiment  # noqa: B018 (starts it)
            except ImportError as error:
                raise UserError(f"{name} needs a package that is not installed: {error}") from error
        return built

    def build_message_hub(self, message_hub: dict[str, Any] | None = None) -> MessageHub:
        return PatientHub.get_instance(**{"name": uuid4().hex, **(message_hub or {})})

    def build_logger(self, *args: Any, **kwargs: Any) -> MMLogger:
        logger = super().build_logger(*args, **{"name": uuid4().hex, **kwargs})
        prepare_handlers(logger, self.is_quiet)
        return logger

    def build_train_loop(self, loop: Any) -> Any:
        if isinstance(loop, dict) and (ours := _LOOPS.get(_loop_name(loop))):
            options = {k: v for k, v in loop.items() if k not in ("type", "by_epoch", "_scope_")}
            loader = settings = self._train_dataloader
            if self.recipe_devices:
                loader = self.build_dataloader(settings, seed=self.seed)
                sampler = whole_sampler(
                    settings["sampler"], loader.dataset, self.cfg.randomness.seed
                )
                loader = for_recipe(loader, sampler, self.recipe_devices)
            return ours(self, loader, **options)
        return super().build_train_loop(loop)

    def build_evaluator(self, evaluator: Any) -> Any:
        built = super().build_evaluator(evaluator)
        if not self.distributed:
            return built
        for metric in built.metrics:
            # "gpu" gathers over the process group, on a CPU too. The default needs a shared folder.
            if getattr(metric, "collect_dir", None) is None:
                metric.collect_device = "gpu"
        return built

    def dump_config(self) -> None:
        """Does nothing, since a refused start must not touch a run's files.

        `work_dir.write_run_config` writes the config instead.
        """

    def setup_env(self, env_cfg: dict[str, Any]) -> None:
        join_processes(self.launcher, env_cfg)
        super().setup_env(env_cfg)

    def wrap_model(self, model_wrapper_cfg: dict[str, Any] | None, model: Any) -> nn.Module:
        if not self.distributed or get_device() != "cpu" or is_model_wrapper(model):
            model = super().wrap_model(model_wrapper_cfg, model)
        else:
            model = MMDistributedDataParallel(
                module=revert_sync_batchnorm(model),
                broadcast_buffers=False,
                find_unused_parameters=self.cfg.get("find_unused_parameters", False),
            )
        tolerate_lone_values(model)
        if get_device() == "cuda":
            send_without_waiting(
                (model.module if is_model_wrapper(model) else model).data_preprocessor
            )
        return model

    def build_optim_wrapper(self, optim_wrapper: Any) -> Any:
        built = super().build_optim_wrapper(optim_wrapper)
        if built is not optim_wrapper:
            wrappers = built.values() if isinstance(built, OptimWrapperDict) else [built]
            for wrapper in wrappers:
                log_norm_unread(wrapper)
                wrapper.optimizer.register_load_state_dict_pre_hook(_keep_own_kernels)
        return built

    def load_checkpoint(self, *args: Any, **options: Any) -> Any:
        with redirect_stdout(printed := io.StringIO()):
            checkpoint = super().load_checkpoint(*args, **options)
        self.logger.info(printed.getvalue().strip())
        return checkpoint

    def close(self) -> None:
        self.visualizer.close()
        close_files(self.logger)

    def resume(self, filename: str, *args: Any, **options: Any) -> None:
        # Read onto a GPU, AdamW's step counters would stay there, and each use would wait for it.
        super().resume(filename, *args, **{"map_location": "cpu", **options})

    def save_checkpoint(self, out_dir: str, filename: str, *args: Any, **options: Any) -> None:
        if self.rank != 0:
            return
        meta = options["meta"] = dict(options.get("meta") or {})
        if self.stored_config is not None:
            metainfo = getattr(self.train_dataloader.dataset, "metainfo", {})
            meta[KEY] = {**describe_run(self.stored_config, metainfo), **meta.get(KEY, {})}
        if "://" in str(out_dir) or options.get("backend_args"):
            super().save_checkpoint(out_dir, filename, *args, **options)
            return
        with replacing(Path(out_dir, filename)) as partial:
            super().save_checkpoint(out_dir, partial.name, *args, **options)

    def has_evaluated(self) -> bool:
        """Whether this step was already evaluated, before the run was resumed."""
        return self.iter in evaluations(self)

    def score_whole_images(
        self, phase: str, tile: Size | None, exported: Model | None = None
    ) -> None:
        """Makes the "val" or "test" loop predict in tiles, or with an ONNX file."""
        stock = getattr(self, f"{phase}_loop")
        setattr(self, f"_{phase}_loop", whole_image_loop(stock, phase, tile, exported))


class _VerboseRunner(Runner):
    is_quiet = False


def has_stock_loop(cfg: Config) -> bool:
    """Whether the config trains with one of mmengine's two loops, which ours replace."""
    return _loop_name(cfg.train_cfg) in _LOOPS


def build_runner(cfg: Config, is_verbose: bool = False) -> Runner:
    if cfg.get("runner_type", "Runner") != "Runner":
        raise UserError(
            f"{cfg.filename}: runner_type {cfg.runner_type!r} needs OpenMMLab's own scripts"
        )
    work_dir.create(Path(cfg.work_dir))
    task_of(cfg).patch_library()
    # The Runner prints its config for each log and checkpoint, and yapf takes a second each time.
    cfg = literal(cfg, formatted=False)
    if get_device() == "cuda":
        set_for_cuda(cfg)
    for loader in filter(None, map(cfg.get, LOADERS)):
        if not loader.get("num_workers"):  # so that num_workers=0 is enough
            loader.pop("persistent_workers", None)
    return (_VerboseRunner if is_verbose else Runner).from_cfg(cfg)


def _keep_own_kernels(optimizer: Any, state: dict[str, Any]) -> dict[str, Any]:
    """Keeps the optimizer's own `fused` setting, since a checkpoint may be from another device."""
    own = {"fused": optimizer.defaults["fused"]} if "fused" in optimizer.defaults else {}
    return {**state, "param_groups": [{**group, **own} for group in state["param_groups"]]}


def _loop_name(loop: Mapping[str, Any]) -> str:
    implied = "EpochBasedTrainLoop" if loop.get("by_epoch", True) else "IterBasedTrainLoop"
    return type_name(loop) or implied
