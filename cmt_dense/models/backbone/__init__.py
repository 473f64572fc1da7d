"""The CMT backbone, one layer to a file."""

from cmt_dense.models.backbone.cmt import CMT, compile_backbones, fuse_backbones

__all__ = ["CMT", "compile_backbones", "fuse_backbones"]
