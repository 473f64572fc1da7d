"""Lets a run choose its device. mmengine picks one as it is imported, and has no setting for it.

Can go when the Runner takes a device.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from mmengine.device import utils


@contextmanager
def running_on(device: torch.device) -> Iterator[None]:
    is_numbered = device.type == "cuda" and device.index is not None
    before, utils.DEVICE = utils.DEVICE, device.type
    try:
        with torch.cuda.device(device) if is_numbered else nullcontext():
            yield
    finally:
        utils.DEVICE = before
