"""Keeps a stage at the resolution of the one before, as dilation does in a ResNet.

A stage that halves its map can start at any of four offsets. Running it on all four, side by side
in the batch, and interleaving the results is the same as dilating all its layers. So the weights,
the kernels and the number of keys all stay as they are.
"""

from itertools import product

import torch
import torch.nn.functional as F
from mmcv.cnn.bricks import DropPath
from torch import Tensor

from cmt_dense.models.layers import as_map, as_tokens

OFFSETS = 4


def shifted_copies(x: Tensor, is_backwards: bool) -> Tensor:
    """Returns four copies of each map, a pixel apart, as [4 × batch, channels, height, width]."""
    _, channels, height, width = x.shape
    margins = (1, 0, 1, 0) if is_backwards else (0, 1, 0, 1)
    tokens = F.pad(as_tokens(x), (0, 0, *margins))
    copies = [tokens[:, y : y + height, x : x + width] for y, x in product(range(2), repeat=2)]
    return as_map(torch.stack(copies, dim=1).reshape(-1, height, width, channels))


def interleaved(x: Tensor) -> Tensor:
    """Joins each four maps that came from `shifted_copies` into one with twice their sides."""
    _, channels, height, width = x.shape
    tokens = as_tokens(x).reshape(-1, 2, 2, height, width, channels).permute(0, 3, 1, 4, 2, 5)
    return as_map(tokens.reshape(-1, 2 * height, 2 * width, channels))


class ImageDropPath(DropPath):
    """Drops a branch for all of an image's copies together, or its map would get a pattern."""

    def __init__(self, drop_prob: float, copies: int) -> None:
        super().__init__(drop_prob)
        self.copies = copies

    def forward(self, x: Tensor) -> Tensor:
        if self.copies == 1 or not self.training:
            return super().forward(x)
        return super().forward(x.unflatten(0, (-1, self.copies))).flatten(0, 1)
