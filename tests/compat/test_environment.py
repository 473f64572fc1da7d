from pathlib import Path

import pytest

from cmt_dense.compat import environment


def test_missing_libgl_gets_the_line_that_fixes_it(monkeypatch):
    def fail(name):
        raise ImportError("libGL.so.1: cannot open shared object file: No such file or directory")

    monkeypatch.setattr(environment, "import_module", fail)
    with pytest.raises(ImportError, match="pip install opencv-python-headless"):
        environment.require_opencv()


def test_two_mmcv_distributions_get_a_warning(monkeypatch, tmp_path):
    for name in ("mmcv", "mmcv_lite"):
        Path(f"{name}-2.1.0.dist-info").mkdir()
        Path(f"{name}-2.1.0.dist-info/METADATA").write_text(f"Name: {name}\nVersion: 2.1.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.warns(UserWarning, match="Both mmcv and mmcv-lite"):
        environment.warn_if_two_mmcv()
