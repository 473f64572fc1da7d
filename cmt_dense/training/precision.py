"""Mixed precision that turns itself on where it is known to be faster."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from mmengine.optim import OptimWrapper
from torch import nn

from cmt_dense.kernels.calling import has_fast_bfloat16


class AutoPrecisionOptimWrapper(OptimWrapper):
    """Trains in bfloat16 on a CPU that has instructions for it, and in float32 elsewhere.

    It decides at each step, so a run can be resumed on another machine.
    """

    @contextmanager
    def optim_context(self, model: nn.Module) -> Iterator[None]:
        with super().optim_context(model), ExitStack() as precision:
            if has_fast_bfloat16() and next(model.parameters()).is_cpu:
                precision.enter_context(torch.autocast("cpu", torch.bfloat16))
            yield
