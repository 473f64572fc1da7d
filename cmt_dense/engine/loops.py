"""mmengine's two training loops, able to stop between any two steps and to go on from there."""

import shlex
import signal
import time
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from mmengine.dist import is_main_process
from mmengine.runner import EpochBasedTrainLoop, IterBasedTrainLoop
from torch.utils.data import DataLoader

from cmt_dense.engine import batches, ranks
from cmt_dense.engine.accumulation import train_step_in_parts
from cmt_dense.engine.checkpoints import Checkpoints
from cmt_dense.engine.divergence import Diverged, LossWatch, require_finite
from cmt_dense.engine.stopping import StopRequest
from cmt_dense.engine.time_budget import TimeBudget
from cmt_dense.errors import Interrupted, UserError

SAVE_EVERY_SECONDS = 600
_TIMED_VAL_BATCHES = 3


class ResumableLoop:
    """`train` sets the public attributes below before it runs."""

    checkpoints: Checkpoints | None = None
    budget: TimeBudget | None = None
    saved: Path | None = None  # the newest checkpoint
    position = 0  # the steps behind it in this epoch

    # mmengine's.
    runner: Any
    dataloader: DataLoader
    _iter: int
    _max_iters: int
    _decide_current_val_interval: Any

    def run(self) -> Any:
        runner = self.runner
        self._stop, self._watch = StopRequest(), LossWatch(runner.optim_wrapper)
        self._saved_at = time.monotonic()
        self._to_skip = self._skipped = self._unsaved = 0
        runner.call_hook("before_train")
        try:
            with self._stop.listening():
                if self.budget and runner.val_loop is not None:
                    self.budget.evaluation_seconds = self._estimate_evaluation()
                if self._iter and not self.position:
                    self._evaluate_if_due()  # a checkpoint is written before its evaluation
                self._train()
        except Diverged as fault:
            good = f"The last good checkpoint is {self.saved}" if self.saved else "None was saved"
            raise UserError(
                f"training diverged {self._where()}: {fault}. {good}. Look at those labels, or "
                "start again at a lower rate: --cfg-options optim_wrapper.optimizer.lr=RATE"
            ) from None
        if self._skipped:
            runner.logger.info(
                f"To keep to --max-time, {self._skipped} of {self._max_iters} steps were left out"
            )
        if self.budget and (over := self.budget.spent - self.budget.seconds) > 0:
            runner.logger.warning(f"The run took {over:.0f} seconds more than --max-time")
        runner.call_hook("after_train")
        return runner.model

    def _train(self) -> None:
        raise NotImplementedError

    def _is_evaluation_due(self) -> bool:
        raise NotImplementedError

    def _where(self) -> str:
        return f"after step {self._iter} of {self._max_iters}"

    def _advance(self, source: batches.Batches, index: int) -> bool:
        """Takes the schedule's next step, or passes over it. False once `source` is empty."""
        if self._to_skip:
            self._to_skip, self._skipped = self._to_skip - 1, self._skipped + 1
            for scheduler in self.runner.param_schedulers or ():
                if not scheduler.by_epoch:
                    scheduler.step()
        else:
            batch = self._fetch(source)
            if batch is None and not self._stop.signal:
                return False
            self._act_on_clock_and_signals()
            self._step(batch, index)
        self._iter += 1
        return True

    def _fetch(self, source: batches.Batches) -> Any:
        try:
            return None if self._stop.signal else next(source, None)
        except Exception:
            if self._stop.signal:  # which has also ended the data workers
                return None
            raise

    def _act_on_clock_and_signals(self) -> None:
        is_overdue = time.monotonic() - self._saved_at > SAVE_EVERY_SECONDS
        to_skip = 0
        if self.budget and is_main_process():
            to_skip = self.budget.steps_to_skip(self._max_iters - self._iter)
        stop, must_save, self._to_skip = ranks.greatest(self._stop.signal, is_overdue, to_skip)
        if stop or must_save:
            self._save(is_regular=False)
        if stop:
            self._stop.signal = stop
            self._raise_interrupted()

    def _step(self, batch: Any, index: int) -> None:
        runner, parts = self.runner, self.runner.cfg.get("accumulate", 1)
        batches.seed_model(runner.seed, self._iter)
        runner.call_hook("before_train_iter", batch_idx=index, data_batch=batch)
        if parts > 1:
            logged = train_step_in_parts(runner.model, batch, runner.optim_wrapper, parts)
        else:
            logged = runner.model.train_step(batch, optim_wrapper=runner.optim_wrapper)
        self._unsaved += 1
        self._watch.check(logged, batch)
        runner.call_hook("after_train_iter", batch_idx=index, data_batch=batch, outputs=logged)

    def _save_if_due(self, epoch: int | None) -> None:
        is_due = self.checkpoints and self._unsaved and self.checkpoints.is_due(epoch, self._iter)
        if is_due or self._is_finished():
            self._save(is_regular=True)

    def _is_finished(self) -> bool:
        return self._iter >= self._max_iters

    def _save(self, is_regular: bool) -> None:
        ranks.average_statistics(self.runner.model)
        self._saved_at = time.monotonic()
        if self.checkpoints is None or not (is_regular or self._unsaved):
            return
        require_finite(self.runner.model)
        progress = {
            "position": self.position,
            "seconds": self.budget.spent if self.budget else 0,
            "finished": self._is_finished(),
        }
        self.saved = self.checkpoints.save(self.runner, is_regular, progress)
        self._unsaved = 0
        ranks.greatest(0)  # no process may leave, and be taken for a crash, during the write
        self.runner.logger.info(f"Saved {self.saved.name}")

    def _evaluate_if_due(self) -> None:
        self._decide_current_val_interval()
        if self.runner.val_loop is None or not self._is_evaluation_due():
            return
        if not self._is_finished():
            is_allowed = self.budget is None or self.budget.allows_evaluation()
            if self.runner.has_evaluated() or ranks.greatest(not is_allowed)[0]:
                return
        if self._unsaved:
            self._save(is_regular=False)
        started = time.monotonic()
        with self._stop.at_once(self._raise_interrupted):
            self.runner.val_loop.run()
        if self.budget:
            self.budget.add_evaluation(time.monotonic() - started)

    def _estimate_evaluation(self) -> float:
        loader, model = self.runner.val_dataloader, self.runner.model
        model.eval()
        times = [time.monotonic()]
        with torch.no_grad():
            for batch in islice(loader, _TIMED_VAL_BATCHES):
                model.val_step(batch)
                times.append(time.monotonic())
        # Scoring takes time too, and a trained model finds more to score.
        return 1.5 * len(loader) * (times[-1] - times[-2])

    def _raise_interrupted(self) -> None:
        command = shlex.join(["cmt-dense", "train", self.runner.work_dir, "--resume"])
        if self.runner.distributed:
            command = "repeat the command with --resume"
        name = signal.Signals(self._stop.signal).name
        message = f"stopped by {name} {self._where()}. To go on:\n  {command}"
        raise Interrupted(message, self._stop.signal)


class EpochLoop(ResumableLoop, EpochBasedTrainLoop):
    _epoch: int

    def _train(self) -> None:
        runner, length = self.runner, len(self.dataloader)
        while self._epoch < self._max_epochs and not self.stop_training:
            runner.call_hook("before_train_epoch")
            runner.model.train()
            source = batches.one_epoch(self.dataloader, runner.seed, self._iter, self.position)
            with closing(source):
                while self.position < length and self._advance(source, self.position):
                    self.position += 1
                    if self.position < length:
                        self._save_if_due(None)
            runner.call_hook("after_train_epoch")
            self._epoch, self.position = self._epoch + 1, 0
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
        # Given the real one, mmengine would start its workers and use up its first batches.
        super().__init__(runner, DataLoader(loader.dataset), **options)
        self.dataloader = loader

    def _train(self) -> None:
        runner = self.runner
        runner.call_hook("before_train_epoch")
        with closing(batches.endless(self.dataloader, runner.seed, self._iter)) as source:
            while not self._is_finished() and not self.stop_training:
                runner.model.train()
                self._advance(source, self._iter)
                self._save_if_due(None)
                self._evaluate_if_due()
        runner.call_hook("after_train_epoch")

    def _is_evaluation_due(self) -> bool:
        is_round = self._iter % self.val_interval == 0 or self._is_finished()
        return is_round and self._iter >= self.val_begin
