"""A model's cost as text."""

from collections.abc import Iterator

from cmt_dense.analysis.cost.counting import BLOCK_PARTS, REST, BlockCost, Breakdown, Cost, Part
from cmt_dense.viz.tables import table

_FORMULAS = """\
CMT block:         10nd²(1 + 0.2/k²) + 2n²d/k² + 45nd
Transformer block: 12nd² + 2n²d
The first assumes an FFN ratio of 4, and leaves out the nd that reduces the keys."""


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
    """Each group's sum, and then its members, indented."""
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
