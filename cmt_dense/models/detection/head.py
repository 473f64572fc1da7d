"""The light heads for boxes and instance masks, which learn fast from few images."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from mmdet.models.task_modules import DistancePointBBoxCoder, MlvlPointGenerator
from mmdet.models.utils import unpack_gt_instances
from mmdet.registry import MODELS
from mmdet.structures.bbox import bbox2roi
from mmdet.structures.mask import mask_target
from mmdet.utils import reduce_mean
from mmengine.config import ConfigDict
from torch import Tensor, nn

from cmt_dense.compat.checkpoint import read_checkpoint
from cmt_dense.compat.lone_values import BatchNorm
from cmt_dense.models.detection.assignment import (
    Objects,
    assign,
    covered,
    overlaps_of,
    unfilled_share,
)
from cmt_dense.models.detection.voting import voted
from cmt_dense.models.layers import as_map, as_tokens
from cmt_dense.models.weights import fill_part, pretrained_classes, weights_in

_FIRST_CHANCE = 0.01
_FIRST_LOG_SIDE = 0.5
_MOST_LOG_SIDE = 8
# The weights of the class loss and the GIoU loss. The edge loss has a weight of 1.
_SCORE_WEIGHT = 2
_OVERLAP_WEIGHT = 2
_JITTER = 0.08  # the std of each edge's noise in mask training, as a fraction of the box's side


class LightHead(BaseDenseHead):
    """RTMDet's head, cut down: classes, boxes and all levels share one stack of convolutions.

    Each level has BatchNorms of its own. It needs no anchors. A score learns the IoU of its box,
    by the quality focal loss, and a box learns by GIoU and by the distances of its edges.

    Args:
        num_classes: The number of classes.
        in_channels: The width of each of the neck's maps, and of the stack.
        strides: The stride of each map.
        stacked_convs: The number of 3×3 convolutions.
        most_places: The largest number of grid points that are assigned to one object.
        box_loss_weight: A factor on both of the boxes' losses.
        test_cfg: mmdet's settings. With `box_voting=True`, each box that NMS keeps is averaged
            with the boxes that it suppresses.
        init_cfg: Names weights that `pretrain` wrote, as `dict(type="Pretrained", checkpoint=…)`.
            It may list this head's class names as `classes`. A class that the weights already
            know then starts from its pretrained scores.
    """

    # mmdet's prediction code reads these two.
    use_sigmoid_cls = True
    loss_cls = None
    _FRESH_LAYERS: tuple[str, ...] = ("to_scores",)  # not copied as they are from `init_cfg`

    def __init__(
        self,
        num_classes: int,
        in_channels: int,
        strides: Sequence[int] = (8, 16, 32),
        stacked_convs: int = 2,
        most_places: int = 13,
        train_cfg: Any = None,
        test_cfg: Any = None,
        init_cfg: Mapping[str, Any] | None = None,
        box_loss_weight: float = 1,
    ) -> None:
        super().__init__(init_cfg)
        self.num_classes = self.cls_out_channels = num_classes
        self.strides = tuple(strides)
        self.most_places = most_places
        self.box_loss_weight = box_loss_weight
        self.test_cfg = test_cfg
        self.prior_generator = MlvlPointGenerator(self.strides)
        self.bbox_coder = DistancePointBBoxCoder()
        self.stack = nn.ModuleList(
            nn.Conv2d(in_channels, in_channels, 3, padding=1, bias=False)
            for _ in range(stacked_convs)
        )
        self.norms: Any = nn.ModuleList(
            nn.ModuleList(BatchNorm(in_channels) for _ in self.stack) for _ in strides
        )
        self.to_scores = _last_layer(in_channels, num_classes, math.log(_FIRST_CHANCE))
        self.to_sides = _last_layer(in_channels, 4, _FIRST_LOG_SIDE)

    def init_weights(self) -> None:
        """Applies `init_cfg`. Without one, the constructor's weights stay."""
        if not self.init_cfg:
            return
        source = self.init_cfg["checkpoint"]
        checkpoint = read_checkpoint(source)
        fill_part(self, "bbox_head", checkpoint, source, self._FRESH_LAYERS)
        state = weights_in(checkpoint, source)
        known = pretrained_classes(checkpoint) or []
        rows = {name.casefold(): row for row, name in enumerate(known)}
        names = self.init_cfg.get("classes") or [""] * self.num_classes
        with torch.no_grad():
            for key, ours in self.to_scores.named_parameters():
                theirs = state[f"bbox_head.to_scores.{key}"].float()
                for label, name in enumerate(names):
                    row = rows.get(name.casefold())
                    # The mean of the known classes responds to any object, and not to background.
                    ours[label] = theirs.mean(dim=0) if row is None else theirs[row]

    def forward(self, levels: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Returns each level's logits, and the distances from each place to its box's sides."""
        logits = []
        sides = []
        for x, norms, stride in zip(levels, self.norms, self.strides, strict=True):
            for convolution, norm in zip(self.stack, norms, strict=True):
                x = F.silu(norm(convolution(x)))
            logits.append(as_map(self.to_scores(as_tokens(x))).float())
            # In bfloat16, a side's length would move in steps of over 1%.
            with torch.autocast("cpu", enabled=False):
                logarithms = as_map(self.to_sides(as_tokens(x).to(self.to_sides.weight))).float()
            sides.append(logarithms.clamp(max=_MOST_LOG_SIDE).exp() * stride)
        return logits, sides

    def _bbox_post_process(
        self, results: Any, cfg: Any, rescale: bool = False, with_nms: bool = True, **options: Any
    ) -> Any:
        """Adds box voting after mmdet's NMS, which rescales `results` in place."""
        kept = super()._bbox_post_process(results, cfg, rescale, with_nms, **options)
        if with_nms:
            best, candidates = ((x.bboxes, x.scores, x.labels) for x in (kept, results))
            kept.bboxes = voted(best, candidates, cfg)
        return kept

    def loss(self, levels: Sequence[Tensor], samples: Sequence[Any]) -> dict[str, Tensor]:
        truths, unsure, _ = unpack_gt_instances(samples)
        truth = Objects.joined([each.bboxes for each in truths], [each.labels for each in truths])
        regions = [truth.boxes[:0] if each is None else each.bboxes for each in unsure]
        # mmdet's ignored regions may have no labels, so they get zeros.
        ignored = Objects.joined(regions, [truth.labels.new_zeros(len(each)) for each in regions])
        logits, sides = self(levels)
        return self.loss_by_feat(logits, sides, truth, ignored)

    def loss_by_feat(
        self, logit_maps: list[Tensor], side_maps: list[Tensor], truth: Objects, ignored: Objects
    ) -> dict[str, Tensor]:
        logits, sides = (
            torch.cat([as_tokens(x).flatten(1, 2) for x in maps], dim=1)
            for maps in (logit_maps, side_maps)
        )
        grids = [x.shape[2:] for x in logit_maps]
        priors = torch.cat(
            self.prior_generator.grid_priors(grids, device=logits.device, with_stride=True)
        )
        boxes = torch.cat([priors[:, :2] - sides[..., :2], priors[:, :2] + sides[..., 2:]], dim=-1)
        scores = logits.sigmoid()
        places, is_taken = assign(priors, boxes, scores, truth, self.most_places)

        # Unlike indexing, `index_select` sums a place's gradients in one order on every CPU run.
        found = boxes.flatten(0, 1).index_select(0, places.flatten()).view(*places.shape, 4)
        right = truth.boxes[:, None]
        overlaps, union = overlaps_of(found, right)
        weights = overlaps.detach() * is_taken
        wanted = _summed_into(logits, places * self.num_classes + truth.labels[:, None], weights)
        has_object = _summed_into(logits[..., 0], places, is_taken.long()) > 0
        counts = has_object | ~covered(priors, ignored, len(logits))

        entropy = F.binary_cross_entropy_with_logits(logits, wanted, reduction="none")
        focal = (entropy * (scores - wanted).square()).sum(dim=-1)
        misses = 1 - overlaps + unfilled_share(found, right, union)
        lengths = (right[..., 2:] - right[..., :2]).clamp(min=1).repeat(1, 1, 2)
        slips = ((found - right).abs() / lengths).mean(dim=-1)
        total = reduce_mean(weights.sum()).clamp(min=1)
        box_weights = self.box_loss_weight * weights / total
        return {
            "loss_cls": _SCORE_WEIGHT * (focal * counts).sum() / total,
            "loss_bbox": _OVERLAP_WEIGHT * (misses * box_weights).sum(),
            "loss_edges": (slips * box_weights).sum(),
        }


def _summed_into(like: Tensor, cells: Tensor, values: Tensor) -> Tensor:
    """Returns zeros in the shape of `like`, with `values` added at the flat indices `cells`."""
    totals = values.new_zeros(like.numel())
    return totals.index_add(0, cells.flatten(), values.flatten()).view(like.shape)


def _last_layer(inputs: int, outputs: int, bias: float) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.normal_(layer.weight, std=0.01)
    nn.init.constant_(layer.bias, bias)
    return layer


class LightMaskHead(LightHead):
    """Adds instance masks as Mask R-CNN does, with mmdet's `mask_roi_extractor` and `mask_head`.

    The masks train on jittered ground-truth boxes, so they need not wait for good predicted ones.
    At most `most_masks` objects of an image are used, which bounds the time for a crowded image.
    """

    _FRESH_LAYERS = ("to_scores", "mask_head")

    def __init__(
        self,
        *args: Any,
        mask_roi_extractor: Mapping[str, Any],
        mask_head: Mapping[str, Any],
        most_masks: int = 6,
        **options: Any,
    ) -> None:
        super().__init__(*args, **options)
        self.most_masks = most_masks
        self.mask_roi_extractor = MODELS.build(dict(mask_roi_extractor))
        self.mask_head = MODELS.build(dict(mask_head))

    def init_weights(self) -> None:
        super().init_weights()
        self.mask_head.init_weights()

    def loss(self, levels: Sequence[Tensor], samples: Sequence[Any]) -> dict[str, Tensor]:
        truths = [sample.gt_instances for sample in samples]
        rows = [torch.randperm(len(each))[: self.most_masks] for each in truths]
        boxes = [
            _jittered(each.bboxes[n], sample.img_shape)
            for each, n, sample in zip(truths, rows, samples, strict=True)
        ]
        logits = self._mask_logits(levels, boxes).float()
        size = ConfigDict(mask_size=logits.shape[-1])
        targets = mask_target(boxes, rows, [each.masks for each in truths], size)
        wrong = F.binary_cross_entropy_with_logits(logits[:, 0], targets, reduction="sum")
        return super().loss(levels, samples) | {"loss_mask": wrong / max(1, targets.numel())}

    def predict(
        self, levels: Sequence[Tensor], samples: Sequence[Any], rescale: bool = False
    ) -> Any:
        found = super().predict(levels, samples)
        logits = self._mask_logits(levels, [each.bboxes for each in found])
        by_image = logits.split(list(map(len, found)))
        facts = [x.metainfo for x in samples]
        return self.mask_head.predict_by_feat(by_image, found, facts, self.test_cfg, rescale)

    def _mask_logits(self, levels: Sequence[Tensor], boxes: Sequence[Tensor]) -> Tensor:
        extractor = self.mask_roi_extractor
        return self.mask_head(extractor(levels[: extractor.num_inputs], bbox2roi(boxes)))


def _jittered(boxes: Tensor, shape: Sequence[int]) -> Tensor:
    """Moves each edge at random, and clips the boxes to the image, as mmdet's mask targets do."""
    sides = (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2)
    moved = boxes + torch.randn_like(boxes) * sides * _JITTER
    return moved.clamp(min=0).minimum(boxes.new_tensor([shape[1], shape[0]] * 2))
