import sys
from pathlib import Path

import pytest

from cmt_dense.compat import multimodal


@pytest.mark.parametrize(
    ("source", "is_left_out"), [("", True), ("apply_chunking_to_forward", False)]
)
def test_mmpretrains_multimodal_models_are_left_out_only_where_they_would_fail(
    source, is_left_out, tmp_path, monkeypatch
):
    Path("transformers").mkdir()
    Path("transformers/__init__.py").touch()
    Path("transformers/modeling_utils.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(multimodal, "_PACKAGE", "a_stand_in")
    multimodal.install()
    assert bool(sys.modules.pop("a_stand_in", None)) == is_left_out
