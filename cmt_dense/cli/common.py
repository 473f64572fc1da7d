"""What several commands share."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path

from cmt_dense import shipped
from cmt_dense.data.tree import head

_FURTHER = "--+data"  # which no abbreviation of another flag can mean
MODEL_HELP = "a work directory, a checkpoint in one, an exported file, or a config"


def add_local_rank(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--local-rank", "--local_rank", default="0", help="set by launchers")


def add_further_data(parser: argparse.ArgumentParser) -> None:
    """What `with_data_apart` needs. A second --data would replace the first."""
    parser.add_argument(_FURTHER, dest="data", action="append", type=Path, help=argparse.SUPPRESS)


def with_data_apart(words: Sequence[str]) -> list[str]:
    """--data takes several paths, and a config or a checkpoint may still follow it."""
    if not words or words[0] not in ("train", "test", "review", "compare"):
        return list(words)
    apart, is_data = list[str](), False
    for word in words:
        if apart[-1:] == ["--data"] and not word.startswith("-"):
            apart[-1], is_data = f"--data={word}", True
            continue
        is_data = is_data and not word.startswith("-") and not _is_model(word)
        apart.append(f"{_FURTHER}={word}" if is_data else word)
    return apart


def _is_model(word: str) -> bool:
    path = Path(word)
    if path.is_dir():
        return (path / "run.json").exists() or (path / "last_checkpoint").exists()
    if path.suffix in (".json", ".yaml", ".yml"):
        return bool(re.search(r"_base_|backbone", head(path))) or path.name == "run.json"
    is_file = path.suffix in (".py", ".pth", ".pt", ".safetensors", ".onnx")
    return is_file or word in shipped.config_names() or "://" in word
