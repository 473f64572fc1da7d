"""Counts parameters and multiply-accumulates (MACs), by stage and by part.

The count is of the architecture: convolutions, linear layers and attention's two products, for
one image at inference. It runs on tensors without storage where it can, so any size is quick.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config
from torch import nn

from cmt_dense.analysis.mac_counter import MacCount, counting, run_inference
from cmt_dense.analysis.sizes import usual_size, windows
from cmt_dense.errors import UserError
from cmt_dense.media.header import MAX_PIXELS, Size
from cmt_dense.models import CMT, VARIANTS
from cmt_dense.models.variants import STRIDES
from cmt_dense.tasks.building import build_model, quietly
from cmt_dense.tasks.setup import load_config
from cmt_dense.viz.tables import table

BLOCK_PARTS = ("LPU", "LMHSA", "IRFFN")
REST = "the rest"
_FEW_PIXELS = 320**2

Part = tuple[str, ...]  # such as ("backbone", "stage 3", "LMHSA") or ("neck",)

_FORMULAS = """\
CMT block:         10nd²(1 + 0.2/k²) + 2n²d/k² + 45nd
Transformer block: 12nd² + 2n²d
The first assumes an FFN ratio of 4, and leaves out the nd that reduces the keys."""


__all__ = ["config_cost", "model_cost"]


def build(cfg: Config) -> Any:
    try:
        with quietly():
            return build_model(cfg).eval()
    except UserError:
        raise
    except (KeyError, TypeError, ValueError, AssertionError, ImportError) as error:
        raise UserError(
            f"{cfg.filename}: its model cannot be built: {type(error).__name__}: {error}"
        ) from error


@dataclass(frozen=True)
class Cost:
    parameters: int = 0
    macs: int = 0
    attention_macs: int = 0  # the part of `macs` in q·k and weights·v

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(
            self.parameters + other.parameters,
            self.macs + other.macs,
            self.attention_macs + other.attention_macs,
        )


@dataclass(frozen=True)
class BlockCost:
    """The cost of one block of a stage, in one pass through the backbone."""

    stage: int  # from 1
    positions: int
    width: int
    reduction: int
    macs: int

    @property
    def paper_macs(self) -> int:
        """The paper's formula for a CMT block, which takes the FFN's ratio to be 4."""
        n = self.positions
        d = self.width
        k = self.reduction
        return 10 * n * d**2 + (2 * n * d**2 + 2 * n**2 * d) // k**2 + 45 * n * d

    @property
    def transformer_macs(self) -> int:
        """The paper's formula for a plain transformer block of the same width."""
        n = self.positions
        d = self.width
        return 12 * n * d**2 + 2 * n**2 * d


@dataclass(frozen=True)
class Breakdown:
    image_size: Size
    parts: dict[Part, Cost]  # none overlaps another, and together they are the model
    blocks: list[BlockCost]  # empty without CMT
    notes: list[str]  # what the count assumes

    @property
    def total(self) -> Cost:
        return self.of()

    def of(self, *names: str) -> Cost:
        """Returns the total cost of the parts with all these names, as in `of("stage 3")`.

        `of("LMHSA")` sums that layer over every stage.
        """
        found = [cost for part, cost in self.parts.items() if {*names} <= {*part}]
        if not found:
            raise UserError(f"the model has no part {names}; it has {list(self.parts)}")
        return sum(found, Cost())


def config_cost(
    config: str | Path,
    image_size: Sequence[int] | None = None,
    cfg_options: Mapping[str, Any] | None = None,
) -> Breakdown:
    """Returns the cost of a config file, shipped config, work directory or variant's backbone.

    `image_size` is (width, height); by default, the config's own. No weights are read.
    """
    if config in VARIANTS:
        if cfg_options:
            raise UserError(f"--cfg-options needs a config, and {config} is a bare backbone")
        with torch.device("meta"):
            backbone = CMT(str(config))
        return model_cost(backbone, image_size or [backbone.arch.native_size] * 2)
    cfg = load_config(config, cfg_options)
    if not (size := image_size or usual_size(cfg)):
        raise UserError(f"{config}: its test pipeline has no fixed size. Pass --image-size W H")
    model = build(cfg)
    multiple = getattr(model.data_preprocessor, "pad_size_divisor", None) or 1
    padded = [side + -side % multiple for side in size]
    breakdown = model_cost(model, padded)
    if padded != list(size):
        breakdown.notes.insert(0, f"The model pads {size[0]} by {size[1]} to this size.")
    return breakdown


def model_cost(model: nn.Module, image_size: Sequence[int]) -> Breakdown:
    """Returns the cost of a detector, segmenter, classifier or backbone.

    `image_size` is (width, height).
    """
    width, height = image_size
    if min(width, height) < 1 or width * height > MAX_PIXELS:
        raise UserError(f"--image-size {width} {height}: must have 1 to {MAX_PIXELS:,} pixels")
    passes = windows(getattr(model, "test_cfg", None), image_size)
    left, top, right, bottom = passes[0]
    tally, notes = _count(model, (right - left, bottom - top))
    if len(passes) > 1:
        notes.append(f"It slides {len(passes)} windows of {right} by {bottom} over the image.")
    parts = _parts(model, tally, len(passes))
    if idle := [".".join(part) for part, cost in parts.items() if _is_head(part) and not cost.macs]:
        notes.append(f"Not run at inference: {', '.join(idle)}.")
    return Breakdown((width, height), parts, list(_blocks(model, tally)), notes)


def _count(model: nn.Module, size: Size) -> tuple[MacCount, list[str]]:
    # A model that looks at its values, as DINO and Mask2Former do, needs tensors with storage.
    # Those are also the quicker way through a small model and image.
    is_small = size[0] * size[1] <= _FEW_PIXELS and sum(map(torch.numel, model.parameters())) < 1e8
    for device in ("cpu",) if is_small else ("meta", "cpu"):
        copy = _copy_to(model, device)
        copy.eval()  # not chained, because mmdet's ResNet returns None from it
        try:
            with quietly(), counting(copy) as tally:
                notes = run_inference(copy, size, device)
            return tally, notes
        except (RuntimeError, AssertionError, TypeError, ValueError) as error:
            failure = error
    raise UserError(
        f"{type(model).__name__} does not run on an image {size[0]} wide and {size[1]} high: "
        f"{type(failure).__name__}: {failure}"
    ) from failure


def _copy_to(model: nn.Module, device: str) -> nn.Module:
    """Returns a copy of the model on `device`, which shares its tensors' storage where it can."""

    def placed(tensor: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(tensor, device=device) if tensor.is_meta else tensor.to(device)

    moved: dict[int, Any] = {id(buffer): placed(buffer) for buffer in model.buffers()}
    moved |= {id(weight): nn.Parameter(placed(weight)) for weight in model.parameters()}
    return deepcopy(model, moved)


def _parts(model: nn.Module, tally: MacCount, passes: int) -> dict[Part, Cost]:
    costs = chain(
        ((name, Cost(tensor.numel())) for name, tensor in model.named_parameters()),
        (
            (name, Cost(0, passes * macs, passes * tally.attention_macs[name]))
            for name, macs in tally.macs.items()
        ),
    )
    found: dict[Part, Cost] = defaultdict(Cost)
    for name, cost in costs:
        found[_part_of(model, name)] += cost
    parts: dict[Part, Cost] = defaultdict(Cost)
    for part, cost in found.items():
        # Norms and embeddings need no rows of their own.
        parts[part if cost.macs or _is_head(part) else (*part[:-1], REST)] += cost
    return dict(parts)


def _part_of(model: nn.Module, name: str) -> Part:
    """Returns the part, a row of the table, that the named module or parameter belongs to."""
    backbone = getattr(model, "backbone", model)
    path = name.split(".")
    if backbone is model:
        path.insert(0, "backbone")
    match path:
        case ["backbone", "stages", index, *inner] if isinstance(backbone, CMT):
            layer = "".join(inner[2:3]).upper()
            return "backbone", f"stage {int(index) + 1}", layer if layer in BLOCK_PARTS else REST
        case ["backbone", "stages" | "layers" | "blocks", index, *_]:
            return "backbone", f"{path[1]}.{index}"
        case ["backbone" | "roi_head", child, *_] if child:
            return path[0], child
        case ["backbone", *_]:
            return "backbone", REST
    return (path[0] if isinstance(getattr(model, path[0], None), nn.Module) else REST,)


def _is_head(part: Part) -> bool:
    return part[-1].endswith("head")


def _blocks(model: nn.Module, tally: MacCount) -> Iterator[BlockCost]:
    backbone = getattr(model, "backbone", model)
    if not isinstance(backbone, CMT):
        return
    for index in backbone.stages_with_blocks():
        block = f"{'' if backbone is model else 'backbone.'}stages.{index}.blocks.0."
        copies = (STRIDES[index] // backbone.strides[index]) ** 2  # a dilated block runs on each
        yield BlockCost(
            index + 1,
            tally.positions[f"{block}lmhsa"],
            backbone.arch.widths[index],
            backbone.arch.reductions[index],
            sum(macs for name, macs in tally.macs.items() if name.startswith(block)) // copies,
        )


def cost_tables(breakdown: Breakdown) -> str:
    width, height = breakdown.image_size
    sections = [
        f"One image, {width} wide and {height} high. MACs are those of convolutions, linear "
        "layers and\nattention's two products, q·k and weights·v, which are also shown alone.",
        _parts_table(breakdown),
        *breakdown.notes,
    ]
    if breakdown.blocks:
        sections.append("\nOne block of each stage, in MMAC, beside the paper's formulas:")
        sections += [_blocks_table(breakdown.blocks), _FORMULAS]
    return "\n".join(sections)


def _parts_table(breakdown: Breakdown) -> str:
    total = breakdown.total
    named = [*_tree(breakdown.parts, ()), ("total", total)]
    if breakdown.blocks:
        named += [(f"  in every {name}", breakdown.of(name)) for name in BLOCK_PARTS]
    rows = [["part", "parameters", "MMAC", "share", "MMAC in attention"]]
    rows += [
        [
            name,
            f"{cost.parameters:,}",
            _millions(cost.macs),
            f"{cost.macs / total.macs:.1%}",
            _millions(cost.attention_macs) if cost.attention_macs else "",
        ]
        for name, cost in named
    ]
    return (
        f"{table(rows)}\n{total.parameters / 1e6:.2f} M parameters and {total.macs / 1e9:.2f} "
        f"GMAC, {total.attention_macs / 1e9:.2f} of them in attention."
    )


def _tree(parts: dict[Part, Cost], parent: Part) -> Iterator[tuple[str, Cost]]:
    """Yields each group's name and total cost, and then its members, indented."""
    depth = len(parent)
    inside = {part: cost for part, cost in parts.items() if part[:depth] == parent != part}
    names = dict.fromkeys(part[depth] for part in inside)
    for name in sorted(names, key=lambda name: name == REST):
        costs = (cost for part, cost in inside.items() if part[depth] == name)
        yield "  " * depth + name, sum(costs, Cost())
        yield from _tree(inside, (*parent, name))


def _blocks_table(blocks: list[BlockCost]) -> str:
    rows: list[list] = [
        ["stage", "n", "d", "k", "counted", "CMT block", "transformer block", "its / counted"]
    ]
    for block in blocks:
        rows.append([block.stage, f"{block.positions:,}", block.width, block.reduction])
        rows[-1] += map(_millions, (block.macs, block.paper_macs, block.transformer_macs))
        rows[-1] += [f"{block.transformer_macs / block.macs:.1f}"]
    return table(rows)


def _millions(count: int) -> str:
    return f"{count / 1e6:,.1f}"
