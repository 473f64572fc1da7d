"""For a `train` that names only its data: fills in the flags, and says what it chose."""

import os
import time
from copy import deepcopy
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from mmengine.device import get_device

from cmt_dense.compat.checkpoint import DownloadError, read_checkpoint
from cmt_dense.console import say
from cmt_dense.engine.data_checks import check_config_data
from cmt_dense.engine.options.bands import fit_pixels
from cmt_dense.engine.options.planning import USUAL_SECONDS, plan_epochs, plan_sizes
from cmt_dense.engine.options.tiles import holding_windows
from cmt_dense.engine.options.training import apply_options
from cmt_dense.engine.options.weights import PUBLISHED, weights_at
from cmt_dense.engine.resuming import checkpoint_to_resume
from cmt_dense.errors import UserError
from cmt_dense.flags.commands import TrainOptions
from cmt_dense.flags.wording import has_command_line, invocation
from cmt_dense.models.weights import variant_in
from cmt_dense.runs import work_dir
from cmt_dense.runs.record import RunRecord, Setup

# A recipe's rate is for random weights, which the neck and the head still have.
_GENTLER_BACKBONE = {"optim_wrapper.paramwise_cfg.custom_keys.backbone.lr_mult": 0.25}


def filled_in(setup: Setup, options: TrainOptions, started: float) -> TrainOptions:
    deadline = started + float(options.max_time or USUAL_SECONDS)

    def tried(options: TrainOptions) -> Setup:
        apply_options(trial := deepcopy(setup), options, RunRecord())
        return trial

    # Any refusal comes before a download.
    checkpoint_to_resume(setup.cfg, options.resume)
    tried(replace(options, arch=None, pretrained=None))
    options = replace(options, **_weights(options))
    if options.lr is None and os.fspath(options.pretrained or "").lower() != "none":
        options = replace(options, cfg_options={**_GENTLER_BACKBONE, **(options.cfg_options or {})})
        setup.cfg.merge_from_dict(options.cfg_options)
    options = replace(options, **plan_sizes(tried(options), options, deadline - time.monotonic()))
    if options.epochs is None:
        check_config_data(trial := tried(options), ["train", "val"], not options.skip_image_check)
        fit_pixels(trial, options, RunRecord(), is_resumed=False)
        with work_dir.claimed(Path(trial.cfg.work_dir)), holding_windows(trial):
            options = replace(options, epochs=plan_epochs(trial.cfg, deadline))
        setup.record.fills_time = True
    say(f"This is the same as:\n  {_command(Path(setup.cfg.filename).stem, options)}")
    return options


def _weights(options: TrainOptions) -> dict[str, Any]:
    """The variant and its starting weights."""
    source, on_cpu = os.fspath(options.pretrained or PUBLISHED), get_device() == "cpu"
    if source.lower() == "none":
        return {"arch": options.arch or ("n" if on_cpu else "ti")}
    arch = options.arch or ("ti" if on_cpu else "s")
    file = weights_at(source, arch)
    try:
        checkpoint = read_checkpoint(file)
    except DownloadError as error:
        raise UserError(
            f"{error}. Fetch CMT's ImageNet weights another way and pass --pretrained FILE, or "
            "train from scratch with --pretrained none"
        ) from error
    arch = options.arch or variant_in(checkpoint, file, "Name a config that fits it")
    return {"arch": arch, "pretrained": source}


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
