"""Decoder heads for mmseg. Importing this package imports mmseg, which the backbone never does."""

from cmt_dense.compat import install_for_mmseg
from cmt_dense.models.heads.dilated import DilatedConvHead
from cmt_dense.models.heads.transposed import TransposedConvHead

__all__ = ["DilatedConvHead", "TransposedConvHead"]

install_for_mmseg()
