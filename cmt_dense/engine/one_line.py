"""For a `train` that names only its data: fills in the flags, and says what it chose."""

import time
from copy import deepcopy
from dataclasses import fields, replace
from pathlib import Path

from cmt_dense.console import say
from cmt_dense.engine.data_checks import check_config_data
from cmt_dense.engine.options.bands import fit_pixels
from cmt_dense.engine.options.planning import USUAL_SECONDS, plan_epochs, plan_sizes
from cmt_dense.engine.options.start import choose_start
from cmt_dense.engine.options.tiles import holding_windows
from cmt_dense.engine.options.training import apply_options
from cmt_dense.engine.resuming import checkpoint_to_resume
from cmt_dense.flags.commands import TrainOptions
from cmt_dense.flags.wording import has_command_line, invocation
from cmt_dense.runs import work_dir
from cmt_dense.runs.record import RunRecord, Setup


def filled_in(setup: Setup, options: TrainOptions, started: float) -> TrainOptions:
    deadline = started + float(options.max_time or USUAL_SECONDS)

    def tried(options: TrainOptions) -> Setup:
        apply_options(trial := deepcopy(setup), options, RunRecord())
        return trial

    # Any refusal comes before a download.
    checkpoint_to_resume(setup.cfg, options.resume)
    tried(replace(options, arch=None, pretrained=None, backbone=None))
    options = replace(options, **choose_start(options, deadline - time.monotonic()))
    options = replace(options, **plan_sizes(tried(options), options, deadline - time.monotonic()))
    if options.epochs is None:
        check_config_data(trial := tried(options), ["train", "val"], not options.skip_image_check)
        fit_pixels(trial, options, RunRecord(), is_resumed=False)
        with work_dir.claimed(Path(trial.cfg.work_dir)), holding_windows(trial):
            options = replace(options, epochs=plan_epochs(trial.cfg, deadline))
        setup.record.fills_time = True
    say(f"This is the same as:\n  {_command(Path(setup.cfg.filename).stem, options)}")
    return options


def _command(config: str, options: TrainOptions) -> str:
    """One that names all that was chosen."""
    given = {
        each.name: value
        for each in fields(options)
        if each.metadata and (value := getattr(options, each.name)) != each.default
    }
    if settings := given.get("cfg_options"):
        listed = [f"{key}={value}" for key, value in settings.items()]
        given["cfg_options"] = listed if has_command_line() else settings
    if options.max_time:
        given["max_time"] = f"{float(options.max_time):g}s"
    return invocation("train", config, **given)
