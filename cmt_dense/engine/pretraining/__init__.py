"""`cmt-dense pretrain`: distils a foundation model into CMT, on unlabelled images."""

import json
import math
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from cmt_dense import shipped
from cmt_dense.data.datasets.views import INDEX_FILE
from cmt_dense.engine.loop import ranks
from cmt_dense.engine.options.devices import device_for_run
from cmt_dense.engine.options.planning import USUAL_SECONDS, plan_epochs
from cmt_dense.engine.options.setup import load_config
from cmt_dense.engine.options.training import apply_options, load_for_training
from cmt_dense.engine.pretraining.features import list_media, store_features
from cmt_dense.engine.pretraining.teacher import Teacher
from cmt_dense.engine.scope import RunScope
from cmt_dense.engine.training import Run, run_training, start_of_command
from cmt_dense.errors import UserError
from cmt_dense.flags.calling import takes
from cmt_dense.flags.commands import PretrainOptions, TrainOptions
from cmt_dense.flags.wording import invocation
from cmt_dense.runs import work_dir
from cmt_dense.runs.record import RunRecord

FEATURES = "teacher"  # a folder in the work directory
_CONFIG = shipped.CONFIG_DIR / "_base_" / "distillation.py"
_TEACHERS_SHARE = 0.5  # of --max-time, at most
_PASSED_ON = ("max_time", "epochs", "batch_size", "seed", "amp", "device", "workers", "launcher")


@takes(PretrainOptions)
def pretrain(options: PretrainOptions) -> Run:
    """Teaches a backbone from unlabelled images, as `cmt-dense pretrain` does.

    `images` is a folder of images or videos, or a list of them. Pass the result to `train` as
    `pretrained`, or to `CMT.from_pretrained`. The keywords are the command's flags.
    """
    started, folder = start_of_command(), Path(options.work_dir)
    flags: dict[str, Any] = {name: getattr(options, name) for name in _PASSED_ON}
    flags |= {"work_dir": folder, "verbose": options.verbose}
    next_step = invocation("train", data="DIR", pretrained=folder)
    if options.resume and work_dir.holds_run(folder):
        flags["epochs"] = flags["batch_size"] = None  # which the run has stored
        return run_training(TrainOptions(folder, resume=True, **flags), started, next_step)
    if work_dir.holds_run(folder):
        raise UserError(
            f"{folder}: already holds a run. Continue it with --resume, or pass another --work-dir"
        )
    training, features = TrainOptions(_CONFIG, **flags), folder.resolve() / FEATURES
    files, cfg = list_media(options.paths), load_config(_CONFIG)
    until = started + _TEACHERS_SHARE * float(options.max_time or math.inf)
    with RunScope(training) as scope:
        scope.join(cfg)
        ranks.from_first(partial(work_dir.create, folder))
        device = device_for_run(options.device, cfg, options.launcher)
        store_features(
            files, features, options.teacher, partial(Teacher, options.teacher, device), until
        )
        width = json.loads((features / INDEX_FILE).read_bytes())["width"]
        changes = {"model.width": width, "train_dataloader.dataset.folder": str(features)}
        changes |= options.cfg_options or {}
        training = replace(training, arch=options.arch, cfg_options=changes)
        if options.epochs is None:
            deadline = started + float(options.max_time or USUAL_SECONDS)
            epochs = ranks.from_first(partial(_epochs, training, deadline))
            training = replace(training, epochs=epochs, cfg_options=changes | {"fills_time": True})
    return run_training(training, started, next_step)


def _epochs(options: TrainOptions, deadline: float) -> int:
    apply_options(setup := load_for_training(options), options, RunRecord())
    return plan_epochs(setup.cfg, deadline)
