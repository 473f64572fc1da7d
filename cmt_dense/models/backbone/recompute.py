"""Trades time for memory in training, by running layers again in the backward pass."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.checkpoint import checkpoint

from cmt_dense.models.backbone.norms import normalized

_SMALL_MAP = 2**19  # elements; below this, running again costs more time than the memory is worth


def recomputed(function: Callable[..., Tensor], owner: nn.Module, *inputs: Any) -> Tensor:
    """Returns function(*inputs), storing only `inputs` and recomputing in the backward pass.

    The second run does not update the running statistics of the BatchNorms in `owner`.
    """
    if torch.compiler.is_compiling():  # the compiler already updates the statistics only once
        return checkpoint(function, *inputs, use_reentrant=False)
    return checkpoint(
        function,
        *inputs,
        use_reentrant=False,
        context_fn=lambda: (nullcontext(), _StatisticsHeld(owner)),
    )


def keeping_one_map(function: Callable[[Tensor], Tensor], owner: nn.Module, x: Tensor) -> Tensor:
    """Returns function(x), storing only x for the backward pass where that is worthwhile.

    `function` must be cheap steps followed by one layer. Only the cheap steps run again, because
    PyTorch stops recomputing once it has the layer's input back.
    """
    # SyncBN would communicate a second time, and the compiler chooses what to recompute itself.
    if not x.requires_grad or _is_shared(owner) or torch.compiler.is_compiling():
        return function(x)
    # On CUDA, running again makes a step up to 1.6 times as long. `with_cp` saves memory there.
    if x.is_cuda or x.numel() < _SMALL_MAP:
        return function(x)
    return recomputed(function, owner, x)


def activate_then(norm: nn.Module, layer: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Returns layer(norm(gelu(x))), storing one map for the backward pass instead of three."""
    return keeping_one_map(lambda x: layer(normalized(norm, x, with_gelu=True)), norm, x)


def _is_shared(norm: nn.Module) -> bool:
    return isinstance(norm, nn.SyncBatchNorm) and norm.training


class _StatisticsHeld:
    """A context in which a module's BatchNorms do not update their running statistics.

    It is a class and not a generator, since a retained graph enters it for each backward pass.
    """

    def __init__(self, module: nn.Module) -> None:
        self.norms = [m for m in module.modules() if isinstance(m, _BatchNorm) and m.training]

    def __enter__(self) -> None:
        self.settings = [(norm.momentum, norm.num_batches_tracked) for norm in self.norms]
        for norm, (_, counter) in zip(self.norms, self.settings, strict=True):
            # SyncBatchNorm insists on a counter, so it gets one to throw away.
            spare = counter.clone() if counter is not None and _is_shared(norm) else None
            norm.momentum = 0.0
            norm.num_batches_tracked = spare

    def __exit__(self, *error: object) -> None:
        for norm, setting in zip(self.norms, self.settings, strict=True):
            norm.momentum, norm.num_batches_tracked = setting
