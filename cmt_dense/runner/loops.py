"""mmengine's two training loops, able to stop between any two steps and to go on from there."""

import signal
import time
from collections.abc import Mapping
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import torch
from mmengine.dist import is_main_process
from mmengine.runner import EpochBasedTrainLoop, IterBasedTrainLoop
from torch.utils.data import DataLoader

from cmt_dense.console import FILE_ONLY, StopRequest
from cmt_dense.errors import Interrupted, UserError
from cmt_dense.options.wording import invocation
from cmt_dense.runner import batches
from cmt_dense.runner.checkpoints import Checkpoints
from cmt_dense.runner.distributed import average_statistics, max_over_ranks
from cmt_dense.runner.hooks import evaluations_since_best
from cmt_dense.runner.steps import Diverged, LossWatch, require_finite, train_step_in_parts
from cmt_dense.runner.time_budget import TimeBudget, describe_left_out, estimate_passes
from cmt_dense.runs.record import Progress

SAVE_EVERY_SECONDS = 600


class ResumableLoop:
    """The logic that both loops share. `train` sets the public attributes before it runs."""

    checkpoints: Checkpoints | None = None
    budget: TimeBudget | None = None
    patience: int | None = None  # evaluations
    parts = 1  # of each batch
    saved: Path | None = None  # the newest checkpoint
    position = 0  # the steps already taken in this epoch
    left_out = 0  # the schedule's steps that `budget` has skipped and not made up
    device: str | None = None  # --device, for the suggested command to resume with

    # Set by mmengine's loop classes.
    runner: Any
    dataloader: DataLoader
    stop_training: bool
    _iter: int
    _max_iters: int
    _decide_current_val_interval: Any

    def run(self) -> Any:
        runner = self.runner
        self._stop = StopRequest()
        self._watch = LossWatch(runner.optim_wrapper)
        self._saved_at = time.monotonic()
        self._to_skip = 0
        self._unsaved = 0
        self._devices = batches.devices_of(self.dataloader)
        keeps_workers = not runner.cfg.get("custom_hooks")
        self._source = batches.BatchSource(self.dataloader, runner.seed, keeps_workers)
        runner.call_hook("before_train")
        try:
            with closing(self._source), self._stop.listening():
                self._time_evaluation_if_due()
                if self._iter and not self.position:
                    self._evaluate_if_due()  # a checkpoint is written before its evaluation
                self._train()
        except Diverged as fault:
            good = f"The last good checkpoint is {self.saved}" if self.saved else "None was saved"
            raise UserError(
                f"training diverged {fault.where or self._where()}: {fault}. {good}. Look at those "
                "labels, or start again at a lower learning rate: --lr RATE"
            ) from None
        if self.left_out:
            runner.logger.warning(
                describe_left_out(self.left_out, self._max_iters), extra=FILE_ONLY
            )
        if self.budget and (over := self.budget.spent - self.budget.seconds) > 0:
            runner.logger.warning(f"The run took {over:.0f} seconds more than --max-time")
        runner.call_hook("after_train")
        return runner.model

    def is_out_of_patience(self) -> bool:
        if self.patience is None or self._is_finished():
            return False
        return (evaluations_since_best(self.runner) or 0) >= self.patience

    def _train(self) -> None:
        raise NotImplementedError

    def _is_evaluation_due(self) -> bool:
        raise NotImplementedError

    def _where(self) -> str:
        return f"after step {self._iter} of {self._max_iters}"

    def _advance(self, source: batches.Batches, index: int) -> bool:
        """Takes or skips the schedule's next step. Returns False once `source` is empty."""
        if self._to_skip:
            self._to_skip -= 1
            self.left_out += 1
            for scheduler in self.runner.param_schedulers or ():
                if not scheduler.by_epoch:
                    scheduler.step()
            self._iter += 1
            return True
        while True:
            batch = self._fetch(source)
            if batch is None and not self._stop.signal:
                return False
            if stride := self._act_on_clock_and_signals():
                break
            self.left_out -= 1
            self._learn(batch)  # makes up a skipped step; hooks would advance the schedule
        self._to_skip = stride - 1
        self._step(batch, index)
        self._iter += 1
        return True

    def _fetch(self, source: batches.Batches) -> Any:
        try:
            return None if self._stop.signal else next(source, None)
        except Exception:
            if self._stop.signal:  # the signal has also killed the data workers
                return None
            raise

    def _act_on_clock_and_signals(self) -> int:
        """Saves or stops if that is due, and returns how far the next step moves the schedule."""
        is_overdue = time.monotonic() - self._saved_at > SAVE_EVERY_SECONDS
        stride = 0 if self.budget else 1
        if self.budget and is_main_process():
            self._time_evaluation_if_due()
            stride = self.budget.stride(self._iter, self.left_out, self._max_iters)
        stop, must_save, stride = max_over_ranks(self._stop.signal, is_overdue, stride)
        if stop or must_save:
            self._save(is_regular=False)
        if stop:
            self._stop.signal = stop
            self._raise_interrupted()
        return stride

    def _step(self, batch: Any, index: int) -> None:
        runner = self.runner
        batches.seed_model(runner.seed, self._iter, min(self._devices))
        runner.call_hook("before_train_iter", batch_idx=index, data_batch=batch)
        logged = self._learn(batch)
        runner.call_hook("after_train_iter", batch_idx=index, data_batch=batch, outputs=logged)

    def _learn(self, batch: Any) -> Any:
        while True:
            try:
                logged = self._train_step(batch)
                break
            except torch.OutOfMemoryError:
                if not self._can_split(batch):
                    raise
            self._split_further(batch)  # outside the handler, which holds the failed step's tensors
        self._unsaved += 1
        self._watch.add(logged, batch, self._where())
        return logged

    def _train_step(self, batch: Any) -> Any:
        runner = self.runner
        if self.parts > 1:
            seed = partial(batches.seed_model, runner.seed, self._iter)
            return train_step_in_parts(
                runner.model, batch, runner.optim_wrapper, self.parts, self._devices, seed
            )
        return runner.model.train_step(batch, optim_wrapper=runner.optim_wrapper)

    def _can_split(self, batch: Any) -> bool:
        """Whether a step that ran out of memory can be retried in more parts.

        A distributed one cannot: the other processes would be left waiting in the middle of it.
        """
        joins_batches = getattr(self.runner.optim_wrapper, "_accumulative_counts", 1) > 1
        return not (self.runner.distributed or joins_batches) and self.parts < _images_in(batch)

    def _split_further(self, batch: Any) -> None:
        self.runner.optim_wrapper.zero_grad()
        self.parts = min(2 * self.parts, _images_in(batch))
        self.runner.logger.warning(
            f"A step did not fit in the device's memory, so each batch now passes through the "
            f"model in {self.parts} parts, as with --accumulate {self.parts}"
        )

    def _save_if_due(self, epoch: int | None) -> None:
        is_due = self.checkpoints and self._unsaved and self.checkpoints.is_due(epoch, self._iter)
        if is_due or self._is_finished():
            self._save(is_regular=True)

    def _is_finished(self) -> bool:
        return self._iter >= self._max_iters

    def _save(self, is_regular: bool) -> None:
        average_statistics(self.runner.model)
        self._saved_at = time.monotonic()
        self._watch.check()
        if self.checkpoints is None or not (is_regular or self._unsaved):
            return
        require_finite(self.runner.model)
        progress: Progress = {
            "position": self.position,
            "seconds": self.budget.spent if self.budget else 0,
            "left_out": self.left_out,
            "finished": self._is_finished() or self.is_out_of_patience(),
        }
        self.saved = self.checkpoints.save(self.runner, is_regular, progress)
        self._unsaved = 0
        max_over_ranks(0)  # a barrier: an exit during the write would look like a crash
        self.runner.logger.info(f"Saved {self.saved.name}")

    def _evaluate_if_due(self) -> None:
        self._decide_current_val_interval()
        if self.runner.val_loop is None or not self._is_evaluation_due():
            return
        if not (self._is_finished() or self.is_out_of_patience()):
            is_allowed = self.budget is None or self.budget.allows_evaluation()
            if self.runner.has_evaluated() or max_over_ranks(not is_allowed)[0]:
                return
        if self._unsaved:
            self._save(is_regular=False)
        started = time.monotonic()
        with self._stop.at_once(self._raise_interrupted):
            self.runner.val_loop.run()
        if self.budget:
            self.budget.add_evaluation(time.monotonic() - started)
        if self.is_out_of_patience():
            self.stop_training = True
            self._save(is_regular=True)
        elif self.patience and evaluations_since_best(self.runner) is None:
            self.runner.logger.warning("--patience does nothing: it knows none of these metrics")
            self.patience = None

    def _time_evaluation_if_due(self) -> None:
        budget = self.budget
        if budget and not self._stop.signal and budget.should_time_evaluation(self.left_out):
            budget.time_evaluation(self._estimate_evaluation)

    def _estimate_evaluation(self) -> float:
        model = self.runner.model
        loop = self.runner.val_loop
        if loop is None:
            return 0
        return estimate_passes(model, getattr(loop, "step", model.val_step), loop.dataloader)

    def _raise_interrupted(self) -> None:
        command = invocation("train", self.runner.work_dir, resume=True, device=self.device)
        if self.runner.distributed:
            command = "repeat the command with --resume"
        name = signal.Signals(self._stop.signal).name
        message = f"stopped by {name} {self._where()}. To go on:\n  {command}"
        raise Interrupted(message, self._stop.signal)


def _images_in(batch: Any) -> int:
    return len(batch.get("data_samples") or ()) if isinstance(batch, Mapping) else 0


class EpochLoop(ResumableLoop, EpochBasedTrainLoop):
    _epoch: int

    def _train(self) -> None:
        runner = self.runner
        length = len(self.dataloader)
        while self._epoch < self._max_epochs and not self.stop_training:
            runner.call_hook("before_train_epoch")
            runner.model.train()
            source = self._source.one_epoch(self._iter, self.position, self.budget is not None)
            with closing(source):
                while self.position < length and self._advance(source, self.position):
                    self.position += 1
                    if self.position < length:
                        self._save_if_due(None)
            runner.call_hook("after_train_epoch")
            self._epoch += 1
            self.position = 0
            self._save_if_due(self._epoch)
            self._evaluate_if_due()

    def _is_finished(self) -> bool:
        return self._epoch >= self._max_epochs

    def _is_evaluation_due(self) -> bool:
        is_round = self._epoch % self.val_interval == 0 or self._is_finished()
        return is_round and self._epoch >= self.val_begin

    def _where(self) -> str:
        return f"{super()._where()}, in epoch {min(self._epoch + 1, self._max_epochs)}"


class StepLoop(ResumableLoop, IterBasedTrainLoop):
    def __init__(self, runner: Any, dataloader: Any, **options: Any) -> None:
        loader = runner.build_dataloader(dataloader, seed=runner.seed)
        # Given the real loader, mmengine would start its workers and use up its first batches.
        super().__init__(runner, DataLoader(loader.dataset), **options)
        self.dataloader = loader

    def _train(self) -> None:
        runner = self.runner
        runner.call_hook("before_train_epoch")
        with closing(self._source.endless(self._iter)) as source:
            while not self._is_finished() and not self.stop_training:
                runner.model.train()
                self._advance(source, self._iter)
                self._save_if_due(None)
                self._evaluate_if_due()
        runner.call_hook("after_train_epoch")

    def _is_evaluation_due(self) -> bool:
        is_round = self._iter % self.val_interval == 0 or self._is_finished()
        return is_round and self._iter >= self.val_begin
