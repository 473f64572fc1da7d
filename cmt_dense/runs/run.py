"""Opens whatever a user has stored: a work directory, a checkpoint, a model file or a config."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from mmengine.config import Config

from cmt_dense import shipped
from cmt_dense.compat.checkpoint import read_checkpoint
from cmt_dense.compat.configs import stock_config
from cmt_dense.compat.environment import require_mmpretrain
from cmt_dense.errors import UserError
from cmt_dense.options.declaring import StrPath
from cmt_dense.run_files import BEST_FILE, METRICS_FILE, RUN_FILE, last_checkpoint
from cmt_dense.runs.model_file import facts_of_model_file, is_model_file, read_model_file
from cmt_dense.runs.record import Facts, Progress, Setup
from cmt_dense.runs.safety import vet
from cmt_dense.runs.stored_config import FORMAT_VERSION, parse_config, require_known_format
from cmt_dense.runs.upgrade import CARD_KEY
from cmt_dense.runs.work_dir import read_run_config

KEY = "cmt_dense"  # in a checkpoint's `meta`
THRESHOLD_KEYS = ("coco/bbox_threshold", "coco/segm_threshold")


@dataclass(frozen=True)
class Run:
    """A model with its config and its weights. Pass it wherever a work directory is taken.

    `train` and `pretrain` return one. Nothing is read until it is needed.
    """

    source: Path  # a work directory, an exported file, a config, or a shipped config's name
    chosen: str | None = None  # the weights, if they are not the source's own
    metrics: dict[str, float] = field(default_factory=dict)  # of a training's last evaluation
    warnings: list[str] = field(default_factory=list)  # caveats about those metrics

    @classmethod
    def open(cls, source: StrPath, checkpoint: StrPath | None = None) -> Self:
        """Opens a model. `source` may also be a checkpoint that lies in a work directory."""
        path = Path(source).expanduser()
        if path.name == RUN_FILE:
            path = path.parent
        if path.suffix == ".pth" and (checkpoint is None or Path(checkpoint) == Path(source)):
            if not path.with_name(RUN_FILE).is_file():
                raise UserError(
                    f"{source}: lies in no work directory, so name its config before it"
                )
            return cls(path.parent, str(path))
        return cls(path, None if checkpoint is None else os.fspath(checkpoint))

    @property
    def work_dir(self) -> Path:
        return self.source

    @property
    def best_checkpoint(self) -> Path | None:
        """The weights that scored best on validation, which may be earlier than the last."""
        path = self.source / BEST_FILE
        return path if path.is_file() else None

    @property
    def is_onnx(self) -> bool:
        return self.source.suffix.lower() == ".onnx"

    @property
    def is_work_dir(self) -> bool:
        return (self.source / RUN_FILE).is_file()

    def __fspath__(self) -> str:
        if self.chosen is None:
            return str(self.source)
        if Path(self.chosen).parent != self.source:
            raise UserError(f"{self.source}: pass this config and its checkpoint as two arguments")
        return self.chosen

    def config(self) -> tuple[Config, list[str]]:
        """Returns a config to build from, and a warning for each third-party module it imports.

        A stored config may be a stranger's, so it is vetted first.
        """
        path = self.source
        if is_model_file(path):
            facts = read_model_file(path)
            return Setup(facts.cfg, facts.record).stored(), []
        if self.is_work_dir or (path.is_dir() and str(path) not in shipped.config_names()):
            cfg = read_run_config(path)
            return cfg, vet(cfg.to_dict(), path / RUN_FILE)
        return _read_file(path if path.is_file() else _named(path)), []

    @property
    def has_weights(self) -> bool:
        return self.chosen is not None or self.is_work_dir or is_model_file(self.source)

    @cached_property
    def checkpoint(self) -> str:
        """The file or the URL of the weights."""
        if not self.has_weights:
            raise UserError(f"{self.source}: not a work directory, so a checkpoint must follow it")
        weights = self.chosen or str(self.source)
        return str(last_checkpoint(Path(weights))) if Path(weights).is_dir() else weights

    @cached_property
    def facts(self) -> Facts:
        return facts_in(self._contents, self.checkpoint)

    def take_weights(self) -> Any:
        """Returns the checkpoint's contents, and stops holding them in memory."""
        self.facts  # noqa: B018 (cache it before the contents are dropped)
        contents = self._contents
        del vars(self)["_contents"]
        return contents

    def require_data(self, data: object) -> None:
        """Raises if the source is a model file, which names no data, and --data is missing."""
        if is_model_file(self.source) and data is None:
            raise UserError(f"{self.source}: a model file holds no data. Pass --data DIR")

    @cached_property
    def _contents(self) -> Any:
        return read_checkpoint(self.checkpoint)


def read_facts(checkpoint: str | Path) -> Facts:
    return facts_in(read_checkpoint(checkpoint), checkpoint)


def facts_in(contents: Any, source: str | Path) -> Facts:
    """Returns the facts of a checkpoint or a model file that has been read."""
    if is_model_file(source) and CARD_KEY in contents["metadata"]:
        return facts_of_model_file(contents["metadata"], Path(source), contents["state_dict"])
    meta = contents.get("meta") if isinstance(contents, Mapping) else None
    meta = meta if isinstance(meta, Mapping) else {}
    progress = meta.get(KEY, {})
    facts = Facts(str(source), meta.get("dataset_meta") or {}, meta=meta, progress=progress)
    if KEY in meta:
        require_known_format(progress.get("format"), source)
        trained = Setup.of(parse_config(progress.get("config"), Path(source)))
        recipe = Path(trained.cfg.filename).stem
        facts = replace(facts, cfg=trained.cfg, record=trained.record, recipe=recipe)
    return replace(facts, threshold=_validated_threshold(progress, Path(source)))


def _validated_threshold(progress: Progress, checkpoint: Path) -> float | None:
    """Returns the best threshold of best.pth's own evaluation, or else of the run's latest."""
    figures = progress.get("best", {}).get("thresholds")
    if not figures:
        try:
            figures = json.loads(checkpoint.with_name(METRICS_FILE).read_bytes())
        except (OSError, ValueError):
            return None
    return next((float(figures[key]) for key in THRESHOLD_KEYS if key in figures), None)


def describe_run(config: str, metainfo: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the value of a checkpoint's `meta[KEY]`. `config` is from `dump_config`."""
    classes = [str(name) for name in metainfo.get("classes") or ()]
    return {"format": FORMAT_VERSION, "config": config, "classes": classes}


def _named(path: Path) -> Path:
    """Returns the file of a shipped or a stock config."""
    if stock := stock_config(path.as_posix()):
        if not (stock := stock.with_name(f"{stock.name.removesuffix('.py')}.py")).is_file():
            package, _, name = path.as_posix().partition("::")
            root = stock_config(f"{package}::") or stock
            names = [file.relative_to(root).as_posix() for file in root.rglob("*.py")]
            nearest = ", ".join(get_close_matches(name, names, cutoff=0))
            raise UserError(f"{path}: {package} has no such config. The nearest are {nearest}")
        return stock
    # The docs write configs/NAME.py, which should work outside a checkout too.
    return Path(shipped.config(path.name if path.parent == Path("configs") else str(path)))


def _read_file(path: Path) -> Config:
    if path.suffix.lower() == ".onnx":
        raise UserError(
            f"{path}: an ONNX file only predicts. Name its work directory or its .safetensors "
            "file. To score the ONNX file, give one of those to `test`, with --onnx FILE"
        )
    if path.suffix not in (".py", ".json", ".yaml", ".yml"):
        raise UserError(f"{path}: not a config, which is a .py, .json or .yaml file")
    try:
        return Config.fromfile(str(path))
    except Exception as error:  # A config is the user's own code, and can raise anything.
        if isinstance(error, ImportError) and "mmpretrain" in str(error):
            require_mmpretrain(path)
        raise UserError(f"{path}: {type(error).__name__}: {error}") from error
