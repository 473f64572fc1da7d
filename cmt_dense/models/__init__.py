"""The CMT backbone, one layer to a file."""

from cmt_dense.models import host
from cmt_dense.models.backbone import CMT
from cmt_dense.models.variants import VARIANTS, Arch

__all__ = ["CMT", "VARIANTS", "Arch"]

host.install()
