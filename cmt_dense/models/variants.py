"""The variants of CMT, as data."""

from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields
from typing import Any

from cmt_dense.errors import UserError

STRIDES = (4, 8, 16, 32)
OUTPUT_STRIDES = (32, 16, 8)
DESIGN_CHOICES: dict[str, tuple[Any, ...]] = {
    "lpu": (True, False),
    "ffn": ("irffn", "no_shortcut", "plain"),
    "position_bias": (True, False),
    "stem": ("conv", "patch"),
}


@dataclass(frozen=True)
class Arch:
    """One CMT architecture. Tuples have an entry per stage."""

    stem_width: int
    widths: tuple[int, ...]
    depths: tuple[int, ...]
    ffn_ratio: float
    native_size: int  # the side of the square input that the bias tables are laid out for
    heads: tuple[int, ...] = (1, 2, 4, 8)
    reductions: tuple[int, ...] = (8, 4, 2, 1)  # the stride of keys within a stage's map

    def __post_init__(self) -> None:
        for name in ("widths", "depths", "heads", "reductions"):
            values = getattr(self, name)
            is_four = isinstance(values, tuple) and len(values) == 4
            # The first stage, whose attention costs the most, may have no blocks.
            first = int(is_four and name == "depths" and values[0] == 0)
            if not (is_four and all(map(_is_count, values[first:]))):
                raise UserError(f"arch: {name} must be four positive integers, not {values!r}")
        if not _is_count(self.stem_width):
            raise UserError(f"arch: stem_width must be a positive integer, not {self.stem_width!r}")
        if not _is_count(self.native_size) or self.native_size % STRIDES[-1]:
            raise UserError(f"arch: native_size must be a multiple of 32, not {self.native_size!r}")
        if not isinstance(self.ffn_ratio, int | float) or min(self.widths) * self.ffn_ratio < 1:
            raise UserError(f"arch: ffn_ratio {self.ffn_ratio!r} leaves the FFN no channels")
        if any(width % heads for width, heads in zip(self.widths, self.heads, strict=True)):
            raise UserError(f"arch: widths {self.widths} must be multiples of heads {self.heads}")
        if any(STRIDES[-1] % (s * k) for s, k in zip(STRIDES, self.reductions, strict=True)):
            raise UserError(f"arch: reductions {self.reductions} must divide (8, 4, 2, 1)")


@dataclass(frozen=True)
class Design:
    """The parts of CMT that the paper's ablations take out. The defaults are CMT itself."""

    lpu: bool = True
    ffn: str = "irffn"
    position_bias: bool = True
    stem: str = "conv"

    def __post_init__(self) -> None:
        for name, choices in DESIGN_CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise UserError(f"{name} must be one of {choices}, not {value!r}")


def _is_count(value: object) -> bool:
    return isinstance(value, int) and value > 0


VARIANTS = {
    # Our own small variants, for CPUs.
    "n": Arch(8, (16, 48, 96, 160), (1, 1, 3, 1), 3, 160),
    "micro": Arch(16, (32, 64, 128, 192), (0, 1, 3, 2), 3, 160, heads=(1, 1, 2, 3)),
    # The paper's variants.
    "ti": Arch(16, (46, 92, 184, 368), (2, 2, 10, 2), 3.6, 160),
    "xs": Arch(16, (52, 104, 208, 416), (3, 3, 12, 3), 3.77, 192),
    "s": Arch(32, (64, 128, 256, 512), (3, 3, 16, 3), 4, 224),
    "b": Arch(38, (76, 152, 304, 608), (4, 4, 20, 4), 4, 256),
}


def strides_of(output_stride: int) -> tuple[int, ...]:
    """Returns the stride of each stage's map."""
    if output_stride not in OUTPUT_STRIDES:
        raise UserError(f"output_stride must be one of {OUTPUT_STRIDES}, not {output_stride!r}")
    return tuple(min(stride, output_stride) for stride in STRIDES)


def title_of(variant: str) -> str:
    """Returns a variant's name as it is written in prose, such as CMT-Ti."""
    return f"CMT-{variant.upper() if variant == 'xs' else variant.capitalize()}"


def resolve_arch(arch: str | Mapping[str, Any] | Arch) -> Arch:
    if isinstance(arch, Arch):
        return arch
    if isinstance(arch, Mapping):
        names = [field.name for field in fields(Arch)]
        required = [field.name for field in fields(Arch) if field.default is MISSING]
        if not set(required) <= set(arch) <= set(names):
            raise UserError(
                f"arch: got the fields {list(arch)}; it needs {required}, "
                f"and may have {names[len(required) :]}"
            )
        values: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value for name, value in arch.items()
        }
        return Arch(**values)
    if not isinstance(arch, str) or arch not in VARIANTS:
        raise UserError(f"arch must be one of {list(VARIANTS)} or a dict, not {arch!r}")
    return VARIANTS[arch]
