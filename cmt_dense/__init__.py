"""The CMT backbone for dense prediction on OpenMMLab."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from cmt_dense import compat
from cmt_dense.compat import deferred, environment, find_loader
from cmt_dense.errors import UserError
from cmt_dense.shipped import config

if TYPE_CHECKING:
    from cmt_dense.models.backbone import CMT

__version__ = "0.1.0"
__all__ = ["CMT", "UserError", "config"]

# Configs name these as "cmt_dense.X". They load on first use, so that CMT alone needs no mmdet.
_LAZY = {
    "CMT": "cmt_dense.models.backbone.cmt",
    "BFloat16OptimWrapper": "cmt_dense.compat.bfloat16",
    "Float32RoIExtractor": "cmt_dense.compat.roi_extractor",
    "BalancedLoss": "cmt_dense.models.losses.balanced",
    "ChunkedFocalLoss": "cmt_dense.models.losses.focal",
    "CMTHead": "cmt_dense.models.classifier",
    "DilatedConvHead": "cmt_dense.models.heads",
    "TransposedConvHead": "cmt_dense.models.heads",
    "LoadMask": "cmt_dense.data.datasets.masks",
    "MaskFolderDataset": "cmt_dense.data.datasets.masks",
    "IoUMetric": "cmt_dense.tasks.semantic.metric",
    "ClassFolderDataset": "cmt_dense.data.datasets.classes",
    "CifarDataset": "cmt_dense.data.datasets.classes",
    "Accuracy": "cmt_dense.tasks.classes.metric",
    "CocoDataset": "cmt_dense.data.datasets.objects",
    "CocoMetric": "cmt_dense.tasks.objects.metric",
    "GroupedOptimWrapperConstructor": "cmt_dense.engine.loop.optimizer",
    "Muon": "cmt_dense.engine.loop.muon",
    "ProgressHook": "cmt_dense.engine.loop.hooks",
    "Predictor": "cmt_dense.inference.predictor",
}


def __getattr__(name: str) -> Any:
    if name == "models":
        return import_module("cmt_dense.models")
    if name not in _LAZY:
        raise AttributeError(f"module 'cmt_dense' has no attribute {name!r}")
    environment.require_opencv()
    return getattr(import_module(_LAZY[name]), name)


def _join_openmmlab() -> None:
    environment.warn_if_broken()
    compat.install()
    import_module("cmt_dense.models.host").install()  # which imports CMT, and so registers it


find_loader.install()
environment.silence_idle_warnings()
# PyTorch takes seconds to import, which `--help` and `check` have no use for.
deferred.with_mmengine(_join_openmmlab)
