"""The two ways to double a map's size."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class TransposedUpsample(nn.Module):
    """A 4×4 transposed convolution of stride 2 that cannot make a checkerboard.

    A checkerboard appears when the four output phases sum different taps. Here the kernel is a
    learned 3×3 one convolved with a 2×2 box, so every phase sums all nine, whatever is learned.
    The parameter is the difference from bilinear upsampling, where weight decay then leads back.
    """

    tent: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.channels = channels
        self.offset = nn.Parameter(torch.zeros(channels, channels, 3, 3))
        taps = torch.tensor([0.25, 0.5, 0.25])
        tent = torch.eye(channels)[:, :, None, None] * torch.outer(taps, taps)
        self.register_buffer("tent", tent, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        kernel = F.pad(self.tent + self.offset, (1, 1, 1, 1))
        kernel = kernel[..., 1:, :] + kernel[..., :-1, :]
        kernel = kernel[..., 1:] + kernel[..., :-1]
        kernel = kernel.view(self.channels, self.channels, 4, 4)  # the ONNX exporter must know this
        # Repeating the edge, as bilinear resizing does, keeps the borders from fading.
        x = F.pad(x, (1, 1, 1, 1), mode="replicate")
        return F.conv_transpose2d(x, kernel, stride=2, padding=3)


class BilinearUpsample(nn.Upsample):
    def __init__(self, channels: int) -> None:
        super().__init__(scale_factor=2, mode="bilinear")


UPSAMPLERS = {"bilinear": BilinearUpsample, "transposed": TransposedUpsample}


def fit(x: Tensor, level: Tensor) -> Tensor:
    """A doubled map at the size of the `level` it joins."""
    rows, columns = level.shape[2] - x.shape[2], level.shape[3] - x.shape[3]
    if rows == columns == 0 and not torch.jit.is_tracing():  # a trace must serve odd sizes too
        return x
    if abs(rows) <= 1 and abs(columns) <= 1:
        # The backbone rounded an odd size. Resizing would shift the whole map against the level.
        x = F.pad(x, (0, 1, 0, 1), mode="replicate")
        return x[..., : level.shape[2], : level.shape[3]]
    return F.interpolate(x, level.shape[2:], mode="bilinear")  # as for a dilated ResNet
