"""Finds where one pixel looks: its attention weights in each stage and head."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from cmt_dense.analysis.subject import ModelInput, load_subject, model_input
from cmt_dense.errors import UserError
from cmt_dense.media.images import read_image
from cmt_dense.models import CMT
from cmt_dense.models.backbone.key_pooling import pooled
from cmt_dense.models.backbone.lmhsa import LMHSA
from cmt_dense.models.backbone.position_bias import BiasFactors
from cmt_dense.models.layers import padded
from cmt_dense.models.variants import STRIDES
from cmt_dense.viz.plots import AttentionRow, plot_attention
from cmt_dense.viz.tables import table


@dataclass(frozen=True)
class StageAttention:
    stage: int  # from 1
    block: int  # from 1
    weights: np.ndarray  # [heads, key rows, key columns]; each head's sum to 1
    # The keys' borders, in the image's own pixels. Keys on padding lie outside the image.
    x_edges: np.ndarray
    y_edges: np.ndarray


@dataclass(frozen=True)
class Attention:
    image: np.ndarray
    pixel: tuple[int, int]
    stages: list[StageAttention]
    model: str
    has_random_weights: bool
    notes: list[str]

    def table(self) -> str:
        rows: list[list] = [
            ["stage", "block", "head", "strongest at", "its weight", "mean distance", "keys in use"]
        ]
        for stage in self.stages:
            xs, ys = ((edges[1:] + edges[:-1]) / 2 for edges in (stage.x_edges, stage.y_edges))
            distances = np.hypot(xs - self.pixel[0] - 0.5, ys[:, None] - self.pixel[1] - 0.5)
            for head, weights in enumerate(stage.weights, 1):
                row, column = np.unravel_index(weights.argmax(), weights.shape)
                used = np.exp(torch.special.entr(torch.tensor(weights)).sum().item())
                rows.append([stage.stage, stage.block, head, f"{xs[column]:.0f}, {ys[row]:.0f}"])
                rows[-1] += [f"{weights.max():.1%}", f"{(weights * distances).sum():.0f}"]
                rows[-1] += [f"{used:.1f} of {weights.size}"]
        title = (
            f"Where pixel {self.pixel} looks. Places and distances are in the image's own pixels.\n"
            "Keys in use is e to the weights' entropy: all of them, if attention is even."
        )
        return "\n".join([title, table(rows), *self.notes])

    def picture(self) -> Image.Image:
        rows = [
            AttentionRow(f"stage {s.stage}\nblock {s.block}", s.weights, s.x_edges, s.y_edges)
            for s in self.stages
        ]
        weights = ", with RANDOM weights" if self.has_random_weights else ""
        title = f"Where pixel {self.pixel} looks in {self.model}{weights}"
        return plot_attention(Image.fromarray(self.image), self.pixel, rows, title)


def attention_of(
    model: str | Path,
    image: str | Path | np.ndarray,
    pixel: Sequence[int] | None = None,
    *,
    checkpoint: str | Path | None = None,
    block: int | None = None,
    image_size: Sequence[int] | None = None,
    device: str | None = None,
    cfg_options: Mapping[str, Any] | None = None,
) -> Attention:
    """Returns one pixel's attention in each stage, as `cmt-dense analyze attention` shows it.

    `image` is a file or an RGB array, and `pixel` is (x, y) in it.
    """
    rgb = image if isinstance(image, np.ndarray) else read_image(Path(image))
    height, width = rgb.shape[:2]
    x, y = (width // 2, height // 2) if pixel is None else pixel
    if not (0 <= x < width and 0 <= y < height):
        raise UserError(
            f"--pixel {x} {y}: outside the image, whose X is from 0 to {width - 1}, "
            f"and Y from 0 to {height - 1}"
        )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        subject = load_subject(
            model, checkpoint, device=device, image_size=image_size, cfg_options=cfg_options
        )
    backbone = subject.backbone
    if not isinstance(backbone, CMT):
        raise UserError(f"{model}: this draws CMT's attention, but the backbone is {subject.name}")
    centre = np.add((x, y), 0.5)
    seen = model_input(subject, rgb, centre, image_size)
    _require_inside(seen, (x, y), (width, height))
    column, row = seen.from_image(centre).astype(int).tolist()

    # The keys, pooled or not, divide the padded input evenly.
    extent = padded(seen.tensor, STRIDES[-1]).shape[:1:-1]
    stages = []
    found = query_attention(backbone, seen.tensor, (column, row), block)
    for index, weights in zip(backbone.stages_with_blocks(), found, strict=True):
        _, rows, columns = weights.shape
        steps = np.divide(extent, (columns, rows))
        edges = seen.to_image(steps * np.arange(max(rows, columns) + 1)[:, None])
        number = _block_number(backbone, index, block)
        x_edges = edges[: columns + 1, 0]
        y_edges = edges[: rows + 1, 1]
        stages.append(StageAttention(index + 1, number, weights.cpu().numpy(), x_edges, y_edges))
    notes = ["The model saw {} by {} pixels.".format(*seen.size)]
    subject.has_random_heads = False  # the heads do not affect attention, so the note omits them
    notes.append(subject.describe())
    return Attention(rgb, (x, y), stages, subject.name, subject.weights is None, notes)


def query_attention(
    backbone: CMT, images: Tensor, pixel: Sequence[int], block: int | None = None
) -> list[Tensor]:
    """Returns the attention weights of the query at `pixel` (x, y), for each stage with blocks.

    Each tensor is [heads, key rows, key columns]. `images` is a normalised batch of one. Only that
    query's scores are built.
    """
    if block is not None and block < 1:
        raise UserError(f"--block {block}: blocks are counted from 1")
    backbone = copy(backbone)
    backbone.strides = STRIDES  # a dilated stage attends alike, only from more places
    found: list[Tensor] = []
    indices = backbone.stages_with_blocks()

    def keep(lmhsa: LMHSA, inputs: tuple[Tensor, BiasFactors]) -> None:
        stride = STRIDES[indices[len(found)]]
        found.append(_weights(lmhsa, *inputs, pixel[1] // stride, pixel[0] // stride))

    stages: Any = backbone.stages
    with ExitStack() as hooks, torch.no_grad():
        for index in indices:
            lmhsa = stages[index].blocks[_block_number(backbone, index, block) - 1].lmhsa
            hooks.enter_context(lmhsa.register_forward_pre_hook(keep))
        backbone(images)
    return found


def _weights(lmhsa: LMHSA, x: Tensor, bias: BiasFactors, row: int, column: int) -> Tensor:
    reduced = lmhsa.reduce(x)[0].permute(1, 2, 0)  # [key rows, key columns, C]
    if bias.pooling is not None:
        reduced = pooled(reduced[None], bias.pooling)[0]
    q = lmhsa.q(x[0, :, row, column]).unflatten(0, (lmhsa.heads, -1))  # [heads, d]
    k = lmhsa.k(reduced).flatten(0, 1).unflatten(1, (lmhsa.heads, -1))  # [keys, heads, d]
    scores = torch.einsum("hd,khd->hk", q, k) * q.shape[1] ** -0.5
    scores += bias.query[:, row * x.shape[3] + column] @ bias.key.T
    return scores.softmax(dim=1).unflatten(1, reduced.shape[:2])


def _block_number(backbone: CMT, stage: int, block: int | None) -> int:
    depth = backbone.arch.depths[stage]
    return min(block or depth, depth)


def _require_inside(seen: ModelInput, pixel: Sequence[int], size: Sequence[int]) -> None:
    first = np.ceil(seen.to_image(np.zeros(2)) - 0.5).astype(int)
    last = np.minimum(np.ceil(seen.to_image(seen.size) - 0.5), size).astype(int) - 1
    if (pixel < first).any() or (pixel > last).any():
        raise UserError(
            f"--pixel {pixel[0]} {pixel[1]}: the model crops it away. It sees X from {first[0]} "
            f"to {last[0]}, and Y from {first[1]} to {last[1]}"
        )
