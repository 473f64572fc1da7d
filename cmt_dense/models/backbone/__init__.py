"""The CMT backbone and the layers that it is built from."""

from cmt_dense.models.backbone.cmt import CMT, compile_backbones, fuse_backbones

__all__ = ["CMT", "compile_backbones", "fuse_backbones"]
