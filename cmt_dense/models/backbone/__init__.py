"""The CMT backbone, one layer to a file."""

from cmt_dense.models.backbone.cmt import CMT, fuse_backbones

__all__ = ["CMT", "fuse_backbones"]
