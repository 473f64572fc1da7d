"""The CMT backbone for dense prediction on OpenMMLab."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from cmt_dense import compat
from cmt_dense.compat import deferred, environment, find_loader
from cmt_dense.errors import Interrupted, UserError
from cmt_dense.shipped import config

__version__ = "0.1.0"
__all__ = [
    "CMT",
    "Classification",
    "Comparison",
    "Converted",
    "Detections",
    "Exported",
    "Interrupted",
    "Predictor",
    "Problem",
    "Report",
    "Result",
    "Review",
    "Run",
    "Segmentation",
    "Summary",
    "UserError",
    "check",
    "compare",
    "config",
    "convert",
    "evaluate",
    "export",
    "pretrain",
    "review",
    "train",
]

# Each loads on first use, so that `check` needs no PyTorch, and CMT alone no mmdet.
_LAZY = {
    "train": "cmt_dense.engine.training",
    "pretrain": "cmt_dense.engine.pretraining",
    "Run": "cmt_dense.engine.training",
    "evaluate": "cmt_dense.engine.evaluation",
    "review": "cmt_dense.inspection.review",
    "Review": "cmt_dense.inspection.review",
    "compare": "cmt_dense.inspection.compare",
    "Comparison": "cmt_dense.inspection.comparison",
    "check": "cmt_dense.data.checks.report",
    "Report": "cmt_dense.data.checks.report",
    "convert": "cmt_dense.data.converting",
    "Converted": "cmt_dense.data.converting",
    "Problem": "cmt_dense.data.problems",
    "export": "cmt_dense.inference.export.writing",
    "Exported": "cmt_dense.inference.export.writing",
    "Predictor": "cmt_dense.inference.predictor",
    "Detections": "cmt_dense.data.predictions",
    "Segmentation": "cmt_dense.data.predictions",
    "Classification": "cmt_dense.data.predictions",
    "Result": "cmt_dense.inference.writers.outputs",
    "Summary": "cmt_dense.inference.writers.outputs",
    "CMT": "cmt_dense.models.backbone.cmt",
    # Configs name these as "cmt_dense.X".
    "BFloat16OptimWrapper": "cmt_dense.compat.bfloat16",
    "Float32RoIExtractor": "cmt_dense.compat.roi_extractor",
    "BalancedLoss": "cmt_dense.models.losses.balanced",
    "ChunkedFocalLoss": "cmt_dense.models.losses.focal",
    "CMTHead": "cmt_dense.models.classifier",
    "DilatedConvHead": "cmt_dense.models.heads",
    "TransposedConvHead": "cmt_dense.models.heads",
    "TimmBackbone": "cmt_dense.models.timm_models",
    "SumNeck": "cmt_dense.models.detection.neck",
    "LightHead": "cmt_dense.models.detection.head",
    "LightMaskHead": "cmt_dense.models.detection.mask_head",
    "Distiller": "cmt_dense.models.distillation.students",
    "DistilledDetector": "cmt_dense.models.distillation.students",
    "FitTargetsHook": "cmt_dense.engine.pretraining.targets",
    "RandomViews": "cmt_dense.data.datasets.views",
    "Mosaic": "cmt_dense.data.datasets.mosaic",
    "ScaledCrop": "cmt_dense.data.datasets.scaled_crop",
    "LightSegHead": "cmt_dense.models.heads.light",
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
}

if TYPE_CHECKING:
    from cmt_dense import models as models
    from cmt_dense.compat.bfloat16 import BFloat16OptimWrapper as BFloat16OptimWrapper
    from cmt_dense.compat.roi_extractor import Float32RoIExtractor as Float32RoIExtractor
    from cmt_dense.data.checks.report import Report, check
    from cmt_dense.data.converting import Converted, convert
    from cmt_dense.data.datasets.classes import CifarDataset as CifarDataset
    from cmt_dense.data.datasets.classes import ClassFolderDataset as ClassFolderDataset
    from cmt_dense.data.datasets.masks import LoadMask as LoadMask
    from cmt_dense.data.datasets.masks import MaskFolderDataset as MaskFolderDataset
    from cmt_dense.data.datasets.mosaic import Mosaic as Mosaic
    from cmt_dense.data.datasets.objects import CocoDataset as CocoDataset
    from cmt_dense.data.datasets.scaled_crop import ScaledCrop as ScaledCrop
    from cmt_dense.data.datasets.views import RandomViews as RandomViews
    from cmt_dense.data.predictions import Classification, Detections, Segmentation
    from cmt_dense.data.problems import Problem
    from cmt_dense.engine.evaluation import evaluate
    from cmt_dense.engine.loop.hooks import ProgressHook as ProgressHook
    from cmt_dense.engine.loop.muon import Muon as Muon
    from cmt_dense.engine.loop.optimizer import (
        GroupedOptimWrapperConstructor as GroupedOptimWrapperConstructor,
    )
    from cmt_dense.engine.pretraining import pretrain
    from cmt_dense.engine.pretraining.targets import FitTargetsHook as FitTargetsHook
    from cmt_dense.engine.training import Run, train
    from cmt_dense.inference.export.writing import Exported, export
    from cmt_dense.inference.predictor import Predictor
    from cmt_dense.inference.writers.outputs import Result, Summary
    from cmt_dense.inspection.compare import compare
    from cmt_dense.inspection.comparison import Comparison
    from cmt_dense.inspection.review import Review, review
    from cmt_dense.models.backbone.cmt import CMT
    from cmt_dense.models.classifier import CMTHead as CMTHead
    from cmt_dense.models.detection.head import LightHead as LightHead
    from cmt_dense.models.detection.mask_head import LightMaskHead as LightMaskHead
    from cmt_dense.models.detection.neck import SumNeck as SumNeck
    from cmt_dense.models.distillation.students import DistilledDetector as DistilledDetector
    from cmt_dense.models.distillation.students import Distiller as Distiller
    from cmt_dense.models.heads import DilatedConvHead as DilatedConvHead
    from cmt_dense.models.heads import TransposedConvHead as TransposedConvHead
    from cmt_dense.models.heads.light import LightSegHead as LightSegHead
    from cmt_dense.models.losses.balanced import BalancedLoss as BalancedLoss
    from cmt_dense.models.losses.focal import ChunkedFocalLoss as ChunkedFocalLoss
    from cmt_dense.models.timm_models import TimmBackbone as TimmBackbone
    from cmt_dense.tasks.classes.metric import Accuracy as Accuracy
    from cmt_dense.tasks.objects.metric import CocoMetric as CocoMetric
    from cmt_dense.tasks.semantic.metric import IoUMetric as IoUMetric
else:

    def __getattr__(name: str) -> Any:
        if name == "models":
            return import_module("cmt_dense.models")
        if name not in _LAZY:
            raise AttributeError(f"module 'cmt_dense' has no attribute {name!r}")
        environment.require_opencv()
        return getattr(import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def _join_openmmlab() -> None:
    environment.warn_if_broken()
    compat.install()
    import_module("cmt_dense.models.host").install()  # which imports CMT, and so registers it


find_loader.install()
environment.silence_idle_warnings()
# PyTorch takes seconds to import, which `--help` and `check` have no use for.
deferred.with_mmengine(_join_openmmlab)
