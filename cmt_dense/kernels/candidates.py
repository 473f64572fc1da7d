"""Optional code paths that may be faster on CUDA. Each is off until a GPU has shown a gain."""

import os

import torch

from cmt_dense.errors import UserError

VARIABLE = "CMT_DENSE_CUDA"
CANDIDATES = ("triton", "narrow-values", "keep-maps", "channels-last", "batched-muon")


@torch.compiler.assume_constant_result
def is_on(name: str) -> bool:
    """Whether CMT_DENSE_CUDA turns this candidate on.

    All but "triton" apply on any device, so that a CPU can test them.
    """
    chosen = os.environ.get(VARIABLE, "").replace(",", " ").split()
    if unknown := [each for each in chosen if each not in CANDIDATES]:
        raise UserError(f"{VARIABLE} takes {', '.join(CANDIDATES)}, and not {unknown[0]!r}")
    return name in chosen
