"""The set-up, clean-up and final summary that `train` and `test` share."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from numbers import Real
from typing import Any, Self

from mmengine.config import Config
from mmengine.dist import is_main_process

from cmt_dense.compat.devices import running_on
from cmt_dense.console import FILE_ONLY, LibraryWarnings, say
from cmt_dense.models.backbone import compile_backbones
from cmt_dense.options.commands import RunOptions
from cmt_dense.runner.distributed import join_processes, stopping_together
from cmt_dense.runner.hooks import DisplayHook
from cmt_dense.runner.runner import Runner, build_runner
from cmt_dense.runs.record import Note
from cmt_dense.tasks import task_of
from cmt_dense.tasks.building import device_for_run


class RunScope(ExitStack):
    """Holds the device, the other processes, the log and the console until the command ends."""

    def __init__(self, options: RunOptions) -> None:
        super().__init__()
        self._options = options
        self._warnings = LibraryWarnings()

    def __enter__(self) -> Self:
        self.enter_context(self._warnings)
        return self

    def join(self, cfg: Config) -> None:
        device = self._options.device
        launcher = self._options.launcher
        self.enter_context(running_on(device_for_run(device, cfg, launcher)))
        join_processes(launcher, cfg.get("env_cfg"))
        self.enter_context(stopping_together())

    def build_runner(self, cfg: Config) -> Runner:
        runner = build_runner(cfg, self._options.verbose)
        self.callback(runner.close)
        self._warnings.send_to(runner.logger)
        if self._options.compile:
            compile_backbones(runner.model)
        return runner

    def report(self, runner: Runner, notes: Iterable[Note]) -> None:
        """Logs the notes and shows the progress. Call it once the other hooks are registered."""
        for note in dict.fromkeys(notes):
            extra = FILE_ONLY if note.is_caveat or note.was_said else None
            runner.logger.log(note.level, note.text, extra=extra)
            if note.is_shown and runner.rank == 0 and not self._options.verbose:
                say(note.text)
        if runner.rank == 0:
            runner.register_hook(display := DisplayHook(not self._options.verbose), "LOWEST")
            self.callback(display.close)


def conclude(
    cfg: Config, metrics: Mapping[str, Any], caveats: Iterable[str], lines: Iterable[str]
) -> None:
    """Prints a command's final summary: its metrics, any caveats, and then `lines`."""
    if is_main_process():
        numbers = (f"{name} {x:.4g}" for name, x in metrics.items() if isinstance(x, Real))
        figures = task_of(cfg).summary(metrics) or list(numbers)
        say("\n".join([*figures, *(f"Warning: {caveat}" for caveat in caveats), *lines]))
