"""The CMT backbone for dense prediction on OpenMMLab."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from cmt_dense import compat
from cmt_dense.compat import deferred, environment
from cmt_dense.compat.environment import restore_find_loader
from cmt_dense.errors import Interrupted, UserError
from cmt_dense.shipped import config

__version__ = "0.2.0"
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
    "with_cmt",
]

# Each loads on first use, so that `check` needs no PyTorch, and CMT alone no mmdet.
_LAZY = {
    "train": "cmt_dense.training.train",
    "pretrain": "cmt_dense.training.pretrain",
    "with_cmt": "cmt_dense.training.swap",
    "Run": "cmt_dense.runs.run",
    "evaluate": "cmt_dense.evaluation.evaluate",
    "review": "cmt_dense.evaluation.review",
    "Review": "cmt_dense.evaluation.review",
    "compare": "cmt_dense.evaluation.compare",
    "Comparison": "cmt_dense.evaluation.comparison",
    "check": "cmt_dense.data.checks.report",
    "Report": "cmt_dense.data.checks.report",
    "convert": "cmt_dense.data.convert",
    "Converted": "cmt_dense.data.convert",
    "Problem": "cmt_dense.data.problems",
    "export": "cmt_dense.inference.export",
    "Exported": "cmt_dense.inference.export",
    "Predictor": "cmt_dense.inference.predictor",
    "Detections": "cmt_dense.structures",
    "Segmentation": "cmt_dense.structures",
    "Classification": "cmt_dense.structures",
    "Result": "cmt_dense.inference.outputs",
    "Summary": "cmt_dense.inference.outputs",
    "CMT": "cmt_dense.models.backbone.cmt",
    # Configs name these as "cmt_dense.X".
    "AutoPrecisionOptimWrapper": "cmt_dense.training.precision",
    "BFloat16OptimWrapper": "cmt_dense.compat.bfloat16",
    "Float32RoIExtractor": "cmt_dense.compat.roi_extractor",
    "BalancedLoss": "cmt_dense.models.balanced_loss",
    "ChunkedFocalLoss": "cmt_dense.models.focal_loss",
    "CMTHead": "cmt_dense.models.classifier",
    "DilatedConvHead": "cmt_dense.models.heads",
    "TransposedConvHead": "cmt_dense.models.heads",
    "TimmBackbone": "cmt_dense.models.timm_models",
    "SumNeck": "cmt_dense.models.detection.neck",
    "LightHead": "cmt_dense.models.detection.head",
    "LightMaskHead": "cmt_dense.models.detection.head",
    "Distiller": "cmt_dense.models.distillation",
    "DistilledDetector": "cmt_dense.models.distillation",
    "FitTargetsHook": "cmt_dense.training.pretrain",
    "RandomViews": "cmt_dense.data.mm.views",
    "Mosaic": "cmt_dense.data.mm.mosaic",
    "ScaledCrop": "cmt_dense.data.mm.jitter",
    "LightSegHead": "cmt_dense.models.heads",
    "LoadMask": "cmt_dense.data.mm.masks",
    "MaskFolderDataset": "cmt_dense.data.mm.masks",
    "IoUMetric": "cmt_dense.evaluation.iou_metric",
    "ClassFolderDataset": "cmt_dense.data.mm.classes",
    "CifarDataset": "cmt_dense.data.mm.classes",
    "Accuracy": "cmt_dense.evaluation.accuracy",
    "CocoDataset": "cmt_dense.data.mm.objects",
    "CocoMetric": "cmt_dense.evaluation.coco_metric",
    "GroupedOptimWrapperConstructor": "cmt_dense.training.optimizer",
    "Muon": "cmt_dense.training.optimizer",
    "ProgressHook": "cmt_dense.runner.hooks",
}

_IN_SMALL_INSTALL = (
    "Predictor",
    "Detections",
    "Segmentation",
    "Classification",
    "Result",
    "Summary",
)

if TYPE_CHECKING:
    from cmt_dense import models as models
    from cmt_dense.compat.bfloat16 import BFloat16OptimWrapper as BFloat16OptimWrapper
    from cmt_dense.compat.roi_extractor import Float32RoIExtractor as Float32RoIExtractor
    from cmt_dense.data.checks.report import Report, check
    from cmt_dense.data.convert import Converted, convert
    from cmt_dense.data.mm.classes import CifarDataset as CifarDataset
    from cmt_dense.data.mm.classes import ClassFolderDataset as ClassFolderDataset
    from cmt_dense.data.mm.jitter import ScaledCrop as ScaledCrop
    from cmt_dense.data.mm.masks import LoadMask as LoadMask
    from cmt_dense.data.mm.masks import MaskFolderDataset as MaskFolderDataset
    from cmt_dense.data.mm.mosaic import Mosaic as Mosaic
    from cmt_dense.data.mm.objects import CocoDataset as CocoDataset
    from cmt_dense.data.mm.views import RandomViews as RandomViews
    from cmt_dense.data.problems import Problem
    from cmt_dense.evaluation.accuracy import Accuracy as Accuracy
    from cmt_dense.evaluation.coco_metric import CocoMetric as CocoMetric
    from cmt_dense.evaluation.compare import compare
    from cmt_dense.evaluation.comparison import Comparison
    from cmt_dense.evaluation.evaluate import evaluate
    from cmt_dense.evaluation.iou_metric import IoUMetric as IoUMetric
    from cmt_dense.evaluation.review import Review, review
    from cmt_dense.inference.export import Exported, export
    from cmt_dense.inference.outputs import Result, Summary
    from cmt_dense.inference.predictor import Predictor
    from cmt_dense.models.backbone.cmt import CMT
    from cmt_dense.models.balanced_loss import BalancedLoss as BalancedLoss
    from cmt_dense.models.classifier import CMTHead as CMTHead
    from cmt_dense.models.detection.head import LightHead as LightHead
    from cmt_dense.models.detection.head import LightMaskHead as LightMaskHead
    from cmt_dense.models.detection.neck import SumNeck as SumNeck
    from cmt_dense.models.distillation import DistilledDetector as DistilledDetector
    from cmt_dense.models.distillation import Distiller as Distiller
    from cmt_dense.models.focal_loss import ChunkedFocalLoss as ChunkedFocalLoss
    from cmt_dense.models.heads import DilatedConvHead as DilatedConvHead
    from cmt_dense.models.heads import LightSegHead as LightSegHead
    from cmt_dense.models.heads import TransposedConvHead as TransposedConvHead
    from cmt_dense.models.timm_models import TimmBackbone as TimmBackbone
    from cmt_dense.runner.hooks import ProgressHook as ProgressHook
    from cmt_dense.runs.run import Run
    from cmt_dense.structures import Classification, Detections, Segmentation
    from cmt_dense.training.optimizer import (
        GroupedOptimWrapperConstructor as GroupedOptimWrapperConstructor,
    )
    from cmt_dense.training.optimizer import Muon as Muon
    from cmt_dense.training.precision import AutoPrecisionOptimWrapper as AutoPrecisionOptimWrapper
    from cmt_dense.training.pretrain import FitTargetsHook as FitTargetsHook
    from cmt_dense.training.pretrain import pretrain
    from cmt_dense.training.swap import with_cmt
    from cmt_dense.training.train import train
else:

    def __getattr__(name: str) -> Any:
        if name == "models":
            return import_module("cmt_dense.models")
        if name not in _LAZY:
            raise AttributeError(f"module 'cmt_dense' has no attribute {name!r}")
        if name not in _IN_SMALL_INSTALL:
            environment.require_full(f"cmt_dense.{name}")
            environment.require_opencv()
        return getattr(import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def _join_openmmlab() -> None:
    environment.warn_if_broken()
    compat.install()
    import_module("cmt_dense.models.host").install()  # importing this also registers CMT


restore_find_loader()
environment.silence_idle_warnings()
environment.turn_off_telemetry()
# PyTorch takes seconds to import, which `--help` and `check` have no use for.
deferred.with_mmengine(_join_openmmlab)
