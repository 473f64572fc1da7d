"""Writes a detector's results on a split without labels, as COCO's servers take them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any
from zipfile import ZIP_DEFLATED, ZipFile

from mmengine.dist import is_main_process
from mmengine.hooks import Hook

from cmt_dense.options.commands import TEST_DEV

_PREFIX = "results"


class SubmissionHook(Hook):
    """Names the metric's file for each of `kinds` of result, and zips those for test-dev."""

    def __init__(self, kinds: Sequence[str], split: str | None) -> None:
        self._is_zipped = split == TEST_DEV
        # The server reads the set's name from the file's.
        stem = (
            "detections_test-dev2017_cmt-{}_results.zip" if self._is_zipped else "results.{}.json"
        )
        self.names = {kind: stem.format(kind) for kind in kinds}

    def write_into(self, metric: Any, folder: Path) -> None:
        self._folder = folder
        metric["outfile_prefix"] = str(folder / _PREFIX)

    def after_test(self, runner: Any) -> None:
        if self._is_zipped and is_main_process():
            for kind, name in self.names.items():
                results = self._folder / f"{_PREFIX}.{kind}.json"
                with ZipFile(self._folder / name, "w", ZIP_DEFLATED) as archive:
                    archive.write(results, Path(name).with_suffix(".json").name)
                results.unlink()
