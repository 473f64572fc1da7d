"""The `analyze` command, and each of its analyses.

Each analysis is imported when it runs, so that --help need not load mmdet.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from shlex import quote
from typing import Any

from cmt_dense.errors import UserError
from cmt_dense.files import OutputFolder
from cmt_dense.options.commands import ConfigOptions, DeviceOptions
from cmt_dense.options.declaring import add_flags, for_argparse
from cmt_dense.options.values import positive_int, seed

_COUNT = for_argparse(positive_int)
_MODEL_HELP = "a work directory, a checkpoint, a config, or a variant such as s"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    analyses = parser.add_subparsers(dest="analysis", required=True)
    for name, (add, analysis) in _ANALYSES.items():
        add(analyses.add_parser(name, help=analysis.__doc__, description=analysis.__doc__))


def run(analysis: str, **options: Any) -> None:
    """Count a model's cost, scale it, or see its receptive fields and its attention."""
    _ANALYSES[analysis][1](**options)


def _add_cost(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "config", help="a config file or name, a work directory, or a variant such as s"
    )
    add_flags(parser, ConfigOptions, ["image_size"], help="by default, the config's")
    add_flags(parser, ConfigOptions, ["cfg_options"])


def _cost(**options: Any) -> None:
    """Parameters and MACs, by stage and by part, beside the paper's formulas."""
    from cmt_dense.analysis.cost import config_cost, cost_tables

    print(cost_tables(config_cost(**options)))


def _add_scale(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--phi", type=float, required=True, metavar="F", help="0 is the base; below 0 is smaller"
    )
    parser.add_argument(
        "--config", metavar="BASE", help="any config on CMT; by default, classifier_cmt_s_imagenet"
    )
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.py")
    parser.add_argument("--overwrite", action="store_true", help="replace that file if it exists")


def _scale(phi: float, config: str | None, out: Path, overwrite: bool) -> None:
    """Write the config of a new variant, by the paper's compound scaling rule."""
    from cmt_dense.analysis.scaling import DEFAULT_BASE, scaling_table, write_scaled_config

    scaled = write_scaled_config(out, phi, config or DEFAULT_BASE, overwrite=overwrite)
    print(scaling_table(scaled))
    print(f"Wrote {out}, which trains from scratch: cmt-dense train {quote(str(out))} --data DIR")


def _add_receptive_field(parser: argparse.ArgumentParser) -> None:
    _add_model(parser, "receptive_field.png")
    parser.add_argument(
        "--images", nargs="+", type=Path, metavar="PATH", help="files or folders; by default, noise"
    )
    parser.add_argument(
        "--samples",
        type=_COUNT,
        default=8,
        metavar="N",
        help="the most images to average over; by default, 8",
    )
    add_flags(
        parser,
        ConfigOptions,
        ["image_size"],
        help="by default, the config's, cut to 512 512 at most",
    )
    parser.add_argument(
        "--resnet",
        default="50",
        metavar="DEPTH|FILE|URL|WORK_DIR|none",
        help="its weights, or a depth for random ones; by default, 50",
    )
    parser.add_argument(
        "--attention-heads", action="store_true", help="also each head of a stage's last block"
    )
    parser.add_argument("--seed", type=for_argparse(seed), default=0, metavar="N")


def _receptive_field(out: Path, **options: Any) -> None:
    """The effective receptive field of each stage and head, beside a ResNet's."""
    _check_picture_path(out)
    from cmt_dense.analysis.receptive_field import compare_fields

    _report(compare_fields(**options), out)


def _add_attention(parser: argparse.ArgumentParser) -> None:
    _add_model(parser, "attention.png")
    parser.add_argument("image", type=Path)
    parser.add_argument(
        "--pixel",
        nargs=2,
        type=int,
        metavar=("X", "Y"),
        help="from the top left of the image as it is displayed; by default, its centre",
    )
    add_flags(
        parser,
        ConfigOptions,
        ["image_size"],
        help="the size that the image is scaled to fit; by default, the config's",
    )
    parser.add_argument(
        "--block",
        type=_COUNT,
        metavar="N",
        help="of each stage, from 1; by default, and in a stage with fewer, the last",
    )


def _attention(out: Path, **options: Any) -> None:
    """Where one pixel looks, in each stage and head, drawn over the image."""
    _check_picture_path(out)
    from cmt_dense.analysis.attention_maps import attention_of

    _report(attention_of(**options), out)


def _add_model(parser: argparse.ArgumentParser, picture: str) -> None:
    parser.add_argument("model", help=_MODEL_HELP)
    parser.add_argument(
        "--checkpoint", metavar="FILE|URL", help="weights for a config: whole, or a backbone's"
    )
    add_flags(parser, DeviceOptions, help="by default, cuda if there is one, or else cpu")
    add_flags(parser, ConfigOptions, ["cfg_options"])
    default = Path("work_dirs", "analyze", picture)
    parser.add_argument(
        "--out", type=Path, default=default, metavar="FILE.png", help=f"by default, {default}"
    )


def _check_picture_path(out: Path) -> None:
    if out.suffix.lower() != ".png" or out.is_dir():
        raise UserError(f"--out {out}: must be a file whose name ends in .png")
    OutputFolder(out.parent).require_replaceable(out.name)


def _report(result: Any, out: Path) -> None:
    print(result.table())
    with OutputFolder(out.parent).writing(out.name) as path:
        result.picture().save(path)
    print(f"The picture: {out}")


_ANALYSES: dict[str, tuple[Callable[..., None], Callable[..., None]]] = {
    "cost": (_add_cost, _cost),
    "scale": (_add_scale, _scale),
    "receptive-field": (_add_receptive_field, _receptive_field),
    "attention": (_add_attention, _attention),
}
