"""The ids that the data's own labels use, so that predictions can be scored against them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

from cmt_dense.data.media.header import Size

Known = dict[Path, dict[str, Any]]  # each input's record in an annotation file


@dataclass
class Identities:
    category_ids: Sequence[int]  # by label
    known: Known = field(default_factory=dict)
    annotations: Path | None = None  # where the known images are listed
    unused_ids: Iterator[int] = field(default_factory=lambda: count(1))

    def labelled_size(self, path: Path | None) -> Size | None:
        record = self.known.get(path) if path else None
        return (record["width"], record["height"]) if record else None

    def image(self, path: Path | None, name: str) -> dict[str, Any]:
        """Its `id` and `file_name`. Each call for an image outside the data takes a new id."""
        record = self.known.get(path, {}) if path else {}
        if "id" in record:
            return {"id": record["id"], "file_name": record["file_name"]}
        return {"id": next(self.unused_ids), "file_name": name}
