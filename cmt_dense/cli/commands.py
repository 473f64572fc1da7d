"""The commands that mostly pass their arguments on to the function that Python users call.

Heavy modules are imported when a command runs, so that --help need not load PyTorch.
"""

import argparse
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cmt_dense
from cmt_dense import shipped
from cmt_dense.errors import UserError
from cmt_dense.files import head
from cmt_dense.options.commands import (
    CheckOptions,
    CompareOptions,
    ConvertOptions,
    DeviceOptions,
    EvaluateOptions,
    ExportOptions,
    PretrainOptions,
    ReviewOptions,
    TrainOptions,
)
from cmt_dense.options.declaring import add_flags
from cmt_dense.options.wording import invocation
from cmt_dense.run_files import POINTER_FILE, RUN_FILE

MODEL_HELP = "a work directory, a checkpoint in one, an exported file, or a config"
_STORED_HELP = "a work directory, a checkpoint in one, or a .safetensors file"
_FURTHER = "--+data"  # a hidden flag, spelled so that no abbreviation of another flag matches it


def add_demo(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--task",
        choices=["detection", "instance", "semantic"],
        default="detection",
        help="boxes, a mask for each object, or a label for each pixel",
    )
    parser.add_argument(
        "--work-dir", type=Path, metavar="DIR", help="by default, a new folder under work_dirs/"
    )
    add_flags(parser, DeviceOptions)


def demo(work_dir: Path | None, task: str, device: str | None) -> None:
    """Train, evaluate and draw a small model on generated images, offline."""
    from cmt_dense.demo import DEMOS, run_demo

    run = run_demo(work_dir, task, device)
    print(f"Predictions on unseen images: {run.work_dir / DEMOS[task].sheet}")


def add_check(parser: argparse.ArgumentParser) -> None:
    _add_data(parser)
    add_flags(parser, CheckOptions)


def check(data: list[Path], out: Path | None, **options: Any) -> None:
    """Report on a data set: its splits, classes, object sizes and problems, with sample images."""
    from cmt_dense.data.checks.report import JSON_FILE, REPORT_FILE, SHEET_FILE

    out = out or Path("work_dirs", "check", data[0].resolve().name)
    report = cmt_dense.check(data, out=out, **options)
    print(f"{report}\n\nThe whole report: {out / REPORT_FILE}, and {JSON_FILE} beside it")
    if report.sheet is not None:
        print(f"Samples with their labels: {out / SHEET_FILE}")
    if report.errors:
        raise UserError(
            f"{' + '.join(map(str, data))}: has {len(report.errors)} error(s), listed above"
        )


def add_convert(parser: argparse.ArgumentParser) -> None:
    _add_data(parser)
    add_flags(parser, ConvertOptions)


def convert(**options: Any) -> None:
    """Write one or more data sets again, merged and mended, as COCO, YOLO, VOC or masks."""
    print(cmt_dense.convert(**options))


def add_pretrain(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "images", type=Path, nargs="*", metavar="IMAGES", help="folders of images or videos"
    )
    add_flags(parser, PretrainOptions)
    _add_launch(parser)


def pretrain(local_rank: str, **options: Any) -> None:
    """Make starting weights: distil a backbone on unlabelled images, then train a detector."""
    os.environ.setdefault("LOCAL_RANK", local_rank)
    cmt_dense.pretrain(**options)


def add_train(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "config",
        nargs="?",
        help="a config file, a shipped or a stock one (mmdet::PATH), or a work directory; "
        "by default, one is chosen for --data",
    )
    add_flags(parser, TrainOptions)
    _add_further_data(parser)
    _add_launch(parser)


def train(local_rank: str, **options: Any) -> None:
    """Train a model."""
    os.environ.setdefault("LOCAL_RANK", local_rank)
    cmt_dense.train(**options)


def add_test(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help=MODEL_HELP)
    parser.add_argument("checkpoint", nargs="?", help="by default, the work directory's last")
    add_flags(parser, EvaluateOptions)
    _add_further_data(parser)
    _add_launch(parser)


def test(local_rank: str, **options: Any) -> None:
    """Evaluate a trained model."""
    os.environ.setdefault("LOCAL_RANK", local_rank)
    cmt_dense.evaluate(**options)


def add_review(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help=_STORED_HELP)
    add_flags(parser, ReviewOptions)
    _add_further_data(parser)


def review(**options: Any) -> None:
    """Find the labels that a trained model disagrees with."""
    print(cmt_dense.review(**options))


def add_compare(parser: argparse.ArgumentParser) -> None:
    text = f"{_STORED_HELP}; the first is the baseline"
    parser.add_argument("runs", nargs="+", metavar="WORK_DIR", help=text)
    add_flags(parser, CompareOptions)
    _add_further_data(parser)


def compare(**options: Any) -> None:
    """Compare trained models: their scores, costs and settings."""
    print(cmt_dense.compare(**options))


def add_export(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help=MODEL_HELP)
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.safetensors|FILE.onnx")
    add_flags(parser, ExportOptions)


def export(model: str, out: Path, **options: Any) -> None:
    """Write a trained model as one file: .safetensors for cmt-dense, .onnx for other runtimes."""
    if agreement := cmt_dense.export(model, out, **options).agreement:
        print(f"Checked against PyTorch {agreement}")
    print(f"Wrote {out} ({out.stat().st_size / 1e6:.1f} MB)")
    if options["portable"]:
        print("Its input is `images`: float32 [batch, 3, height, width], in RGB from 0 to 255")
        return
    if agreement:
        from cmt_dense.runs.model_file import is_model_file

        named = filter(None, (model, options["checkpoint"]))
        data = "DIR" if is_model_file(model) else None
        print(f"To score it: {invocation('test', *named, onnx=out, data=data)}")
    print(f"Next: {invocation('predict', out, 'IMAGES')}")


def _add_data(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "data", type=Path, nargs="+", metavar="DIR", help="what you would pass to --data"
    )


def _add_launch(parser: argparse.ArgumentParser) -> None:
    if "TORCHELASTIC_RUN_ID" in os.environ:  # which torchrun sets
        parser.set_defaults(launcher="pytorch")
    parser.add_argument("--local-rank", "--local_rank", default="0", help="set by launchers")


def _add_further_data(parser: argparse.ArgumentParser) -> None:
    """Adds the hidden flag for further --data paths. A second --data would replace the first."""
    parser.add_argument(_FURTHER, dest="data", action="append", type=Path, help=argparse.SUPPRESS)


def with_data_apart(words: Sequence[str]) -> list[str]:
    """Rewrites the arguments so that each path after --data has a flag of its own.

    Otherwise argparse would take a config or a checkpoint that follows for one more data path.
    """
    if not words or words[0] not in ("train", "test", "review", "compare"):
        return list(words)
    apart = list[str]()
    is_data = False
    for word in words:
        if apart[-1:] == ["--data"] and not word.startswith("-"):
            apart[-1] = f"--data={word}"
            is_data = True
            continue
        is_data = is_data and not word.startswith("-") and not _is_model(word)
        apart.append(f"{_FURTHER}={word}" if is_data else word)
    return apart


def _is_model(word: str) -> bool:
    path = Path(word)
    if path.is_dir():
        return (path / RUN_FILE).exists() or (path / POINTER_FILE).exists()
    if path.suffix in (".json", ".yaml", ".yml"):
        return bool(re.search(r"_base_|backbone", head(path))) or path.name == RUN_FILE
    is_file = path.suffix in (".py", ".pth", ".pt", ".safetensors", ".onnx")
    return is_file or word in shipped.config_names() or "://" in word or "::" in word
