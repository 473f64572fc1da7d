import os
import subprocess
import sys
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import pytest

from cmt_dense.compat import environment
from tests.helpers import ROOT

NO_LIBGL = "raise ImportError('libGL.so.1: cannot open shared object file')"
GONE = "import sys; sys.modules['mmcv'] = None"
LITE, HEADLESS = "--no-deps mmcv-lite==2.1.0", "--no-deps opencv-python-headless"


@pytest.mark.parametrize(
    ("files", "cause", "remedy"),
    [
        ({"cv2.py": NO_LIBGL}, "libGL.so.1", HEADLESS),
        ({"cv2.py": ""}, "OpenCV's files are gone", HEADLESS),
        ({"sitecustomize.py": GONE}, "mmcv's files are gone", LITE),
        ({"mmcv/__init__.py": "", f"mmcv/_ext{EXTENSION_SUFFIXES[0]}": "old"}, "compiled", LITE),
        ({"torchvision.py": "raise RuntimeError"}, "torchvision does not", "install torch torchv"),
    ],
    ids=["no libGL", "no cv2", "no mmcv", "a stale compiled mmcv", "a stale torchvision"],
)
def test_a_broken_install_gets_its_cause_and_the_line_that_mends_it(files, cause, remedy, tmp_path):
    for name, text in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])}
    command = [sys.executable, "-m", "cmt_dense", "train", "any"]
    done = subprocess.run(command, capture_output=True, text=True, env=variables)
    assert (done.returncode, "Traceback" in done.stderr) == (2, False), done.stderr
    assert cause in done.stderr
    assert remedy in done.stderr


def test_two_mmcv_distributions_get_a_warning(monkeypatch, tmp_path):
    for name in ("mmcv", "mmcv_lite"):
        Path(f"{name}-2.1.0.dist-info").mkdir()
        Path(f"{name}-2.1.0.dist-info/METADATA").write_text(f"Name: {name}\nVersion: 2.1.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.warns(UserWarning, match="Both mmcv and mmcv-lite"):
        environment.require_mmcv()
