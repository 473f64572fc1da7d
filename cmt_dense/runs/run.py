"""What a checkpoint says about the run that wrote it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, TypedDict

from cmt_dense.compat.checkpoint import read_checkpoint
from cmt_dense.runs.model_file import (
    ModelFile,
    is_card,
    is_model_file,
    parse_model_file,
    require_intact,
)
from cmt_dense.runs.record import RunRecord, Setup
from cmt_dense.runs.stored_config import FORMAT_VERSION, parse_config, require_known_format
from cmt_dense.runs.work_dir import METRICS_FILE

KEY = "cmt_dense"  # in a checkpoint's `meta`
THRESHOLD_KEYS = ("coco/bbox_threshold", "coco/segm_threshold")


class Progress(TypedDict, total=False):
    position: int  # the steps done in the current epoch
    seconds: float  # spent of --max-time
    left_out: int  # the steps that --max-time has passed over
    finished: bool
    best: dict[str, Any]  # in best.pth alone


@dataclass(frozen=True)
class CheckpointInfo:
    """Empty for a run from scratch. Checkpoints of other programs fill in only `meta`.

    A config can name any function, so one from a checkpoint is consulted but never built.
    """

    source: str = ""
    meta: Mapping[str, Any] = field(default_factory=dict)
    setup: Setup | None = None
    file: ModelFile | None = None  # if it is one

    @classmethod
    def of(cls, source: str | Path) -> Self:
        return cls.within(read_checkpoint(source), source)

    @classmethod
    def within(cls, contents: Any, source: str | Path) -> Self:
        if is_model_file(source) and is_card(contents["metadata"]):
            file = parse_model_file(contents["metadata"], Path(source))
            require_intact(file, contents["state_dict"], source)
            return cls(str(source), {"dataset_meta": file.card.metainfo}, file.setup, file)
        meta = contents.get("meta") if isinstance(contents, Mapping) else None
        meta = meta if isinstance(meta, Mapping) else {}
        if KEY not in meta:
            return cls(str(source), meta)
        require_known_format(meta[KEY].get("format"), source)
        return cls(str(source), meta, Setup.of(parse_config(meta[KEY].get("config"), Path(source))))

    @property
    def progress(self) -> Progress:
        return self.meta.get(KEY, {})

    @property
    def metainfo(self) -> Mapping[str, Any]:
        return self.meta.get("dataset_meta") or {}

    @property
    def record(self) -> RunRecord:
        return self.setup.record if self.setup else RunRecord()

    def validated_threshold(self) -> float | None:
        """From best.pth's own evaluation, or else from the latest one of the checkpoint's run."""
        if self.file is not None:
            return self.file.card.threshold
        figures = self.progress.get("best", {}).get("thresholds")
        if not figures:
            try:
                figures = json.loads(Path(self.source).with_name(METRICS_FILE).read_bytes())
            except (OSError, ValueError):
                return None
        return next((float(figures[key]) for key in THRESHOLD_KEYS if key in figures), None)


def describe_run(config: str, metainfo: Mapping[str, Any]) -> dict[str, Any]:
    """For a checkpoint's `meta[KEY]`. `config` is from `dump_config`."""
    classes = [str(name) for name in metainfo.get("classes") or ()]
    return {"format": FORMAT_VERSION, "config": config, "classes": classes}
