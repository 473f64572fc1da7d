"""The CMT backbone, its variants and weights, and the necks, heads and losses that go with it."""

from typing import TYPE_CHECKING, Any

import cmt_dense
from cmt_dense.models.variants import VARIANTS, Arch

if TYPE_CHECKING:
    from cmt_dense.models.backbone import CMT

__all__ = ["CMT", "VARIANTS", "Arch"]


def __getattr__(name: str) -> Any:
    """Imports `CMT` lazily, so that the variants can be read without importing PyTorch."""
    if name != "CMT":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return cmt_dense.CMT
