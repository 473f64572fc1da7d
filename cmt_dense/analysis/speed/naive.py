"""CMT computed the obvious way: the benchmark's baseline and the tests' oracle.

It shares a backbone's parameters but none of its attention code. Each stage's whole bias is
resized, and each block's whole score matrix is built.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from cmt_dense.models import CMT
from cmt_dense.models.backbone.key_pooling import pooled_grid
from cmt_dense.models.variants import STRIDES


class NaiveCMT(nn.Module):
    def __init__(self, backbone: CMT) -> None:
        super().__init__()
        self.backbone = backbone

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        height, width = images.shape[2:]
        x = F.pad(images, (0, -width % 32, 0, -height % 32))
        for layer in self.backbone.stem:
            x = layer(x)
        maps = []
        for stage, stride in zip(self.backbone.stages, STRIDES, strict=False):
            x = _stage(stage, x, self.backbone.max_keys)
            maps.append(x[..., : math.ceil(height / stride), : math.ceil(width / stride)])
        return tuple(maps[index] for index in self.backbone.out_indices)


def _stage(stage: Any, x: Tensor, max_keys: int | None) -> Tensor:
    x = _layer_norm(stage.norm, stage.downsample(x))
    if not stage.blocks:
        return x
    bias = _whole_bias(stage.position_bias, *x.shape[2:])
    rows, columns = grid = tuple(side // stage.position_bias.reduction for side in x.shape[2:])
    if max_keys and rows * columns > max_keys:
        grid = pooled_grid(rows, columns, max_keys)
        bias = _averaged(bias.unflatten(2, (rows, columns)), grid).flatten(2)
    for block in stage.blocks:
        x = x + _conv(block.lpu, x)
        x = x + block.drop_path(_attention(block.lmhsa, _layer_norm(block.norm1, x), bias, grid))
        x = x + block.drop_path(_ffn(block.irffn, _layer_norm(block.norm2, x)))
    return x


def _whole_bias(position_bias: Any, height: int, width: int) -> Tensor:
    table = position_bias.table
    side = position_bias.native_side
    reduction = position_bias.reduction
    heads = len(table)
    key_side = side // reduction
    key_rows = height // reduction
    key_columns = width // reduction
    if position_bias.resize == "flat":
        return _bicubic(table[None], height * width, key_rows * key_columns)[0]
    over_keys = _bicubic(table.view(heads, -1, key_side, key_side), key_rows, key_columns)
    by_key = over_keys.view(heads, side, side, -1).permute(0, 3, 1, 2)
    return _bicubic(by_key, height, width).flatten(2).transpose(1, 2).contiguous()


def _attention(lmhsa: Any, x: Tensor, bias: Tensor, grid: Sequence[int]) -> Tensor:
    def project(linear: nn.Linear, source: Tensor) -> Tensor:
        tokens = linear(source.flatten(2).transpose(1, 2))
        return tokens.unflatten(2, (lmhsa.heads, -1)).transpose(1, 2)

    reduced = _averaged(lmhsa.reduce(x), grid)
    q = project(lmhsa.q, x)
    k = project(lmhsa.k, reduced)
    v = project(lmhsa.v, reduced)
    weights = (q @ k.transpose(2, 3) / math.sqrt(q.shape[-1]) + bias).softmax(dim=-1)
    tokens = lmhsa.proj((weights @ v).transpose(1, 2).flatten(2))
    return tokens.transpose(1, 2).reshape(x.shape)


def _ffn(irffn: Any, x: Tensor) -> Tensor:
    x = irffn.expand_norm(F.gelu(_conv(irffn.expand, x)))
    x = irffn.depthwise_norm(F.gelu(x + _conv(irffn.depthwise, x)))
    return irffn.project_norm(_conv(irffn.project, x))


def _conv(conv: nn.Conv2d, x: Tensor) -> Tensor:
    return F.conv2d(x, conv.weight, conv.bias, conv.stride, conv.padding, groups=conv.groups)


def _layer_norm(norm: nn.LayerNorm, x: Tensor) -> Tensor:
    tokens = F.layer_norm(x.movedim(1, -1), norm.normalized_shape, norm.weight, norm.bias, norm.eps)
    return tokens.movedim(-1, 1)


def _averaged(maps: Tensor, grid: Sequence[int]) -> Tensor:
    """Averages maps down to `grid`, so that each new cell is the mean of the area it covers."""
    for axis, new in zip((2, 3), grid, strict=True):
        if (old := maps.shape[axis]) != new:
            maps = maps.repeat_interleave(new, axis).unflatten(axis, (new, old)).mean(axis + 1)
    return maps


def _bicubic(maps: Tensor, height: int, width: int) -> Tensor:
    return F.interpolate(maps, (height, width), mode="bicubic", align_corners=False)
