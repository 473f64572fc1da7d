"""What a checkpoint says about the run that wrote it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from mmengine.config import Config

from cmt_dense.compat.checkpoint import read_checkpoint
from cmt_dense.data.holdout import Holdout
from cmt_dense.engine.stored_config import FORMAT_VERSION, parse_config, require_known_format

KEY = "cmt_dense"  # in a checkpoint's `meta`


@dataclass(frozen=True)
class Record:
    """Empty for a run from scratch. Checkpoints of other programs fill in only `meta`.

    A config can name any function, so one from a checkpoint is consulted but never built.
    """

    meta: Mapping[str, Any] = field(default_factory=dict)
    config: Config | None = None

    @classmethod
    def of(cls, source: str | Path) -> Self:
        return cls.within(read_checkpoint(source), source)

    @classmethod
    def within(cls, contents: Any, source: str | Path) -> Self:
        meta = contents.get("meta") if isinstance(contents, Mapping) else None
        meta = meta if isinstance(meta, Mapping) else {}
        if KEY not in meta:
            return cls(meta)
        require_known_format(meta[KEY].get("format"), source)
        return cls(meta, parse_config(meta[KEY].get("config"), Path(source)))

    @property
    def ours(self) -> Mapping[str, Any]:
        return self.meta.get(KEY, {})

    @property
    def metainfo(self) -> Mapping[str, Any]:
        return self.meta.get("dataset_meta") or {}

    @property
    def holdout(self) -> Holdout | None:
        return Holdout.from_config(self.setting("holdout"))

    def setting(self, name: str) -> Any:
        return None if self.config is None else self.config.get(name)


def describe_run(config: str, metainfo: Mapping[str, Any]) -> dict[str, Any]:
    """For a checkpoint's `meta[KEY]`. `config` is from `dump_config`."""
    classes = [str(name) for name in metainfo.get("classes") or ()]
    return {"format": FORMAT_VERSION, "config": config, "classes": classes}
