"""RTMDet's head for instances, at a cost that a CPU can bear."""

from collections.abc import Sequence
from copy import copy, deepcopy
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from mmdet.models.dense_heads import RTMDetInsSepBNHead
from mmengine.structures import InstanceData
from torch import Tensor


class SampledMaskHead(RTMDetInsSepBNHead):
    """mmdet's `RTMDetInsSepBNHead`, whose mask loss takes at most `most_masks` places an image.

    mmdet takes up to 13 for each object, which in a crowded mosaic is most of a step. As in the
    head for boxes alone, boxes have layers of their own here, and sides are exponentials: behind
    mmdet's ReLU, a side of 0 never grows. Masks have exactly the image's size.
    """

    def __init__(self, *args: Any, most_masks: int = 48, **options: Any) -> None:
        super().__init__(*args, **options)
        self.most_masks, self.reg_convs = most_masks, deepcopy(self.cls_convs)

    def init_weights(self) -> None:
        super().init_weights()
        for layer in self.rtm_reg:
            torch.nn.init.zeros_(layer.bias)

    def forward(self, levels: Sequence[Tensor]) -> tuple[Any, ...]:
        def branch(convolutions: Any, last: Any) -> list[Tensor]:
            parts = zip(convolutions, last, levels, strict=True)
            return [final(reduce(lambda x, layer: layer(x), own, x)) for own, final, x in parts]

        sides = zip(branch(self.reg_convs, self.rtm_reg), self.prior_generator.strides, strict=True)
        return (
            branch(self.cls_convs, self.rtm_cls),
            [logarithms.exp() * stride for logarithms, (stride, _) in sides],
            branch(self.kernel_convs, self.rtm_kernel),
            self.mask_head(levels),
        )

    def loss_mask_by_feat(
        self, features: Tensor, kernels: Tensor, samplings: list[Any], instances: list[Any]
    ) -> Tensor:
        sampled = list(map(copy, samplings))
        for each in sampled:
            rows = torch.randperm(len(each.pos_inds), device=features.device)[: self.most_masks]
            for name in ("pos_inds", "pos_priors", "pos_assigned_gt_inds"):
                setattr(each, name, getattr(each, name)[rows])
        loss = super().loss_mask_by_feat(features, kernels, sampled, instances)
        return loss + kernels.sum() * 0  # or a batch without objects would stop several processes

    def mask_logits(self, features: Tensor, kernels: Tensor, priors: Tensor) -> Tensor:
        """[objects, rows, columns], by matrix products in place of grouped convolutions."""
        rows, columns = features.shape[-2:]
        places = self.prior_generator.single_level_grid_priors(
            (rows, columns), 0, device=features.device
        )
        offsets = (priors[:, :2, None] - places.T) / (8 * priors[:, 2:3, None])
        shared = features.reshape(1, self.num_prototypes, -1).expand(priors.shape[0], -1, -1)
        x = torch.cat([offsets.to(shared), shared], dim=1)
        parts = kernels.split(self.weight_nums + self.bias_nums, dim=1)
        for layer, outputs in enumerate(self.bias_nums):
            weight = parts[layer].reshape(-1, outputs, self.weight_nums[layer] // outputs)
            x = weight @ (x.relu() if layer else x) + parts[len(self.bias_nums) + layer][..., None]
        return x.reshape(-1, rows, columns)

    _mask_predict_by_feat_single = mask_logits

    def pasted(self, logits: Tensor, seen: Any, size: Any) -> Tensor:
        """Masks of `size`, for an image that the model saw at (height, width) `seen`, unpadded."""
        stride = self.prior_generator.strides[0][0]
        logits = F.interpolate(logits[None].float(), scale_factor=stride, mode="bilinear")
        logits = F.interpolate(logits[..., : seen[0], : seen[1]], size, mode="bilinear")
        return logits[0].sigmoid() > self.test_cfg.mask_thr_binary

    def _bbox_mask_post_process(
        self,
        results: InstanceData,
        mask_feat: Tensor,
        cfg: Any,
        rescale: bool = False,
        with_nms: bool = True,
        img_meta: Any = None,
    ) -> InstanceData:
        results = self._bbox_post_process(results, cfg, rescale, with_nms, img_meta)
        seen = img_meta["img_shape"][:2]
        size = tuple(img_meta["ori_shape"][:2] if rescale else seen)
        results.masks = mask_feat.new_zeros((len(results), *size), dtype=torch.bool)
        for rows in torch.arange(len(results)).split(8) if len(results) else ():
            logits = self.mask_logits(mask_feat, results.kernels[rows], results.priors[rows])
            results.masks[rows] = self.pasted(logits, seen, size)
        return results
