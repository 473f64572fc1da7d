"""Makes new variants by the paper's compound scaling rule, and writes them as Python configs."""

import math
import os
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import asdict, dataclass, replace
from keyword import iskeyword
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config

from cmt_dense import shipped
from cmt_dense.analysis.cost import model_cost
from cmt_dense.analysis.sizes import usual_size
from cmt_dense.errors import UserError
from cmt_dense.files import write_atomically, writing_to
from cmt_dense.models import CMT, VARIANTS, Arch
from cmt_dense.models.variants import STRIDES, resolve_arch
from cmt_dense.run_files import RUN_FILE
from cmt_dense.runs.config_tree import type_name
from cmt_dense.tasks import task_of
from cmt_dense.tasks.setup import load_config
from cmt_dense.tasks.wiring import set_backbone_widths
from cmt_dense.training.weights import set_pretrained
from cmt_dense.viz.tables import table

_LINE_LENGTH = 100
_INDENT = "    "

DEFAULT_BASE = "classifier_cmt_s_imagenet"
_DEPTH = 1.2
_WIDTH = 1.3
_RESOLUTION = 1.15
_OF_THE_BASE_ALONE = ("load_from", "published_weights", "work_dir")
_LARGEST_PHI = 16  # where CMT-S passes 10^12 parameters


def differences(base: Mapping[str, Any], changed: Mapping[str, Any]) -> dict[str, Any]:
    """Returns what mmengine must merge into `base` to give `changed`, which has all its keys."""
    found = {}
    for key, value in changed.items():
        if key in base and base[key] == value:
            continue
        if isinstance(value, Mapping) and key in base:
            old = base[key]
            merges = isinstance(old, Mapping) and old.keys() <= value.keys()
            value = differences(old, value) if merges else {"_delete_": True, **value}
        found[key] = value
    return found


def assignments(values: Mapping[str, Any]) -> str:
    return "".join(f"{_wrapped(f'{name} = ', value, '')}\n" for name, value in values.items())


def literal(value: Any) -> str:
    if isinstance(value, str):
        # mmengine expands {{…}} anywhere in a config's text, even inside a string.
        text = ascii(value).replace("{", r"\x7b")
        return text if '"' in text else f'"{text[1:-1]}"'
    if not isinstance(value, Mapping | list | tuple):
        return repr(value)
    opening, items, closing = _taken_apart(value)
    comma = "," if isinstance(value, tuple) and len(value) == 1 else ""
    return opening + ", ".join(label + literal(item) for label, item in items) + comma + closing


def _wrapped(label: str, value: Any, indent: str) -> str:
    line = indent + label + literal(value)
    if len(line) < _LINE_LENGTH or not isinstance(value, Mapping | list | tuple):
        return line
    opening, items, closing = _taken_apart(value)
    body = "".join(f"{_wrapped(*item, indent + _INDENT)},\n" for item in items)
    return f"{indent}{label}{opening}\n{body}{indent}{closing}"


def _taken_apart(value: Any) -> tuple[str, list[tuple[str, Any]], str]:
    """Returns a container's opening bracket, its (prefix, item) pairs and its closing bracket."""
    if not isinstance(value, Mapping):
        opening, closing = ("[", "]") if isinstance(value, list) else ("(", ")")
        return opening, [("", item) for item in value], closing
    if all(str(key).isidentifier() and not iskeyword(key) for key in value):
        return "dict(", [(f"{key}=", item) for key, item in value.items()], ")"
    return "{", [(f"{literal(key)}: ", item) for key, item in value.items()], "}"


@dataclass(frozen=True)
class Scaled:
    phi: float
    base: Arch
    arch: Arch


def scale_arch(base: str | Mapping[str, Any] | Arch, phi: float, groups: int = 1) -> Arch:
    """Scales depth by 1.2^φ, width by 1.3^φ and resolution by 1.15^φ, rounded to suit CMT.

    `groups` is the number of groups of a GroupNorm, which must divide every width.
    """
    if not abs(phi) <= _LARGEST_PHI:
        raise UserError(f"--phi {phi:g}: must be from -{_LARGEST_PHI} to {_LARGEST_PHI}")
    arch = resolve_arch(base)

    def widened(width: int, heads: int) -> int:
        # Rounding one head's width keeps the stages' proportions. An even one stays even.
        head_width = width // heads
        multiple = math.gcd(head_width, math.lcm(2, groups))
        multiple = math.lcm(multiple, groups // math.gcd(groups, heads))
        return heads * _rounded(head_width * _WIDTH**phi, multiple)

    return replace(
        arch,
        stem_width=widened(arch.stem_width, 1),
        widths=tuple(map(widened, arch.widths, arch.heads)),
        depths=tuple(depth and _rounded(depth * _DEPTH**phi) for depth in arch.depths),
        native_size=_rounded(arch.native_size * _RESOLUTION**phi, STRIDES[-1]),
    )


def write_scaled_config(
    out: str | Path, phi: float, base: str | Path = DEFAULT_BASE, *, overwrite: bool = False
) -> Scaled:
    """Writes a config that inherits `base` and trains its scaled CMT from scratch."""
    out = Path(out)
    cfg = load_config(base)
    _check_files(out, base, cfg, overwrite)
    changed = deepcopy(cfg)
    scaled = _scale_config(changed, phi, base)
    text = (
        f"# Its base's CMT, scaled by the compound rule with phi = {phi:g}. Trains from scratch.\n"
        f"_base_ = {_reference(Path(cfg.filename), out)}\n\n"
        f"{assignments(differences(cfg.to_dict(), changed.to_dict()))}"
    )
    with writing_to(f"--out {out}"):
        out.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(out, text)
    try:
        load_config(out)
    except UserError as error:
        out.unlink()
        raise UserError(f"--config {base}: no config can inherit from it ({error})") from error
    return scaled


def scaling_table(scaled: Scaled) -> str:
    """Returns a table of the new backbone, its base and the variants, each at its native size."""
    names = {arch: name for name, arch in VARIANTS.items()}
    names[scaled.base] = f"{names[scaled.base]} (base)" if scaled.base in names else "base"
    rows: list[list] = [["backbone", "stem", "widths", "depths", "size", "parameters, M", "GMAC"]]
    for arch, name in [(scaled.arch, f"φ = {scaled.phi:g}"), *names.items()]:
        with torch.device("meta"):
            backbone = CMT(arch)
        cost = model_cost(backbone, [arch.native_size] * 2).total
        lists = (", ".join(map(str, values)) for values in (arch.widths, arch.depths))
        rows.append([name, arch.stem_width, *lists, arch.native_size])
        rows[-1] += [f"{cost.parameters / 1e6:,.2f}", f"{cost.macs / 1e9:,.2f}"]
    return f"{table(rows)}\nEach is the backbone alone, at its native size."


def _rounded(value: float, multiple: int = 1) -> int:
    return multiple * max(1, math.floor(value / multiple + 0.5))


def _check_files(out: Path, base: str | Path, cfg: Config, overwrite: bool) -> None:
    if Path(base).name == RUN_FILE or Path(base, RUN_FILE).is_file():
        raise UserError(
            f"--config {base}: a config cannot inherit from a work directory. "
            "Pass the config that it was trained from"
        )
    if out.suffix != ".py" or out.is_dir():
        raise UserError(f"--out {out}: must be a file whose name ends in .py")
    if out.resolve() == Path(cfg.filename).resolve():
        raise UserError(f"--out {out}: is the base, which the new config inherits from")
    if out.exists() and not overwrite:
        raise UserError(f"--out {out}: exists. Choose another name, or pass --overwrite")


def _scale_config(cfg: Config, phi: float, source: str | Path) -> Scaled:
    backbone = cfg.model.get("backbone") or {}
    if type_name(backbone) != "CMT":
        found = type_name(backbone) or "missing"
        raise UserError(f"--config {source}: the rule scales CMT, but its backbone is {found}")
    base = resolve_arch(backbone.get("arch", "s"))
    arch = scale_arch(base, phi, (backbone.get("norm_cfg") or {}).get("num_groups", 1))
    backbone["arch"] = asdict(arch)
    stages = backbone.get("out_indices", range(4))
    set_backbone_widths(cfg.model, *([a.widths[i] for i in stages] for a in (base, arch)))
    set_pretrained(cfg, "none")
    (cfg.get("optim_wrapper") or {}).get("paramwise_cfg", {}).pop("backbone_lr_mult", None)
    cfg.update({name: None for name in _OF_THE_BASE_ALONE if cfg.get(name)})
    if cfg.model.get("init_cfg") and type_name(cfg.model.init_cfg) == "Pretrained":
        cfg.model.init_cfg = None
    if size := usual_size(cfg):
        task_of(cfg).scale_with_backbone(cfg, size, arch.native_size / base.native_size)
    return Scaled(phi, base, arch)


def _reference(base: Path, out: Path) -> str:
    """Returns the `_base_` expression for `out`, which still works if both files move together."""
    if base.resolve().parent == shipped.CONFIG_DIR:
        return f'__import__("cmt_dense").config({literal(base.stem)})'
    return literal(os.path.relpath(base.resolve(), out.parent.resolve()))
