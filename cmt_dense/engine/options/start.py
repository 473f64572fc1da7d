"""Chooses the backbone and its weights, for a `train` that names no config."""

import os
from typing import Any

from mmengine.device import get_device

from cmt_dense import shipped
from cmt_dense.compat.checkpoint import DownloadError, read_checkpoint
from cmt_dense.console import say, warn
from cmt_dense.engine.options.planning import affordable_pixels
from cmt_dense.engine.options.recipes import starts_from_scratch
from cmt_dense.engine.options.weights import NONE, PUBLISHED, SHIPPED, variant_at, weights_at
from cmt_dense.errors import UserError
from cmt_dense.flags.commands import TrainOptions
from cmt_dense.models.variants import title_of

_LARGER = ("s", "ti")  # the authors' variants that the plan may take, largest first
# The pixels that one must be able to train on, to overtake the shipped detector.
_PIXELS_TO_OVERTAKE = 2e9


def choose_start(options: TrainOptions, seconds: float) -> dict[str, Any]:
    """The values of --arch and --pretrained, for a run of so many seconds."""
    if options.backbone:
        return {}
    if starts_from_scratch(options):
        if options.pretrained is None:
            say(f"{title_of(str(options.arch))} has no weights, so it starts from scratch")
        arch = options.arch or ("n" if get_device() == "cpu" else "ti")
        return {"arch": arch, "pretrained": options.pretrained or NONE}
    if options.pretrained is not None:
        return _as_asked(os.fspath(options.pretrained), options.arch)
    if options.arch not in (None, shipped.ARCH):
        return _as_asked(PUBLISHED, options.arch)
    if options.arch is None and (larger := _larger_start(seconds)):
        return larger
    say(f"Starting from the {title_of(shipped.ARCH)} weights that ship with cmt-dense")
    return {"arch": shipped.ARCH, "pretrained": SHIPPED}


def _as_asked(source: str, arch: str | None) -> dict[str, Any]:
    if source == PUBLISHED:
        arch = arch or ("ti" if get_device() == "cpu" else "s")
    try:
        if arch is None:
            arch = variant_at(source)
        else:
            read_checkpoint(weights_at(source, arch))
    except DownloadError as error:
        raise UserError(
            f"{error}. Fetch the weights another way and pass --pretrained FILE, or leave out "
            "--arch and --pretrained to start from the shipped ones"
        ) from error
    return {"arch": arch, "pretrained": source}


def _larger_start(seconds: float) -> dict[str, Any] | None:
    """The authors' largest variant that the device and the time favour, if it can be fetched."""
    arch = None
    for each in reversed(_LARGER):
        if affordable_pixels({"type": "CMT", "arch": each}, seconds) < _PIXELS_TO_OVERTAKE:
            break
        arch = each
    if arch is None:
        return None
    try:
        read_checkpoint(weights_at(PUBLISHED, arch))
    except DownloadError as error:
        warn(
            f"there is time for {title_of(arch)}, but its authors' weights cannot be fetched: "
            f"{error}. If you have the file, pass --pretrained FILE"
        )
        return None
    say(f"Starting from the ImageNet weights that {title_of(arch)}'s authors published")
    return {"arch": arch, "pretrained": PUBLISHED}
