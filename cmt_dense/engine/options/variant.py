"""Applies --arch, which puts another variant of CMT into a config."""

from mmengine.config import Config

from cmt_dense.errors import UserError
from cmt_dense.models.variants import resolve_arch
from cmt_dense.models.weights import PUBLISHED_FILES
from cmt_dense.runs.config_tree import dicts_in, type_name


def set_arch(cfg: Config, arch: str) -> None:
    """The parts that read the backbone are sized to match, and published weights follow."""
    model, backbone = cfg.model, cfg.model.get("backbone", {})
    if type_name(backbone) != "CMT":
        raise UserError(f"--arch {arch}: the backbone of {cfg.filename} is not CMT")
    old, new = (resolve_arch(each).widths for each in (backbone.get("arch", "s"), arch))
    widths, backbone["arch"] = dict(zip(old, new, strict=True)), arch
    heads = [part for name, part in model.items() if name.endswith("head")]
    for reader in dicts_in(model.get("neck") or heads):
        if isinstance(given := reader.get("in_channels"), list | tuple):
            reader["in_channels"] = [widths.get(width, width) for width in given]
        elif given in widths:
            reader["in_channels"] = widths[given]
    if (backbone.get("init_cfg") or {}).get("checkpoint") in PUBLISHED_FILES.values():
        if arch not in PUBLISHED_FILES:
            raise UserError(f"--arch {arch}: has no published weights. Pass --pretrained none too")
        backbone["init_cfg"]["checkpoint"] = PUBLISHED_FILES[arch]
