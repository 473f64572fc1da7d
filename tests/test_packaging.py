import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from cmt_dense.shipped import config_names
from tests.helpers import ROOT, metrics_of, tiny_config


@pytest.fixture(scope="module")
def unpacked_wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    source = folder / "source"
    for name in ("cmt_dense", "configs"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    build = "from setuptools import build_meta as b; b.build_wheel('..'); b.build_editable('edit')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder / "site")
    return folder / "site"


def test_the_wheel_adds_one_file_to_mmcv_and_holds_the_configs(unpacked_wheel):
    assert [path.name for path in (unpacked_wheel / "mmcv").iterdir()] == ["_ext.py"]
    shipped = sorted(path.stem for path in (unpacked_wheel / "cmt_dense/configs").glob("*.py"))
    assert shipped == config_names()
    assert (unpacked_wheel / "cmt_dense/viz/report.html.jinja").is_file()


def test_the_wheel_trains_outside_the_checkout(unpacked_wheel, shapes, tmp_path):
    script = (
        f"import sys; sys.path.insert(0, {str(unpacked_wheel)!r}); import cmt_dense.cli;"
        "print(cmt_dense.config('retinanet_cmt_s_coco')); sys.exit(cmt_dense.cli.main())"
    )
    flags = ["--data", shapes, "--epochs", "1", "--image-size", "64", "64"]
    command = [sys.executable, "-c", script, "train", tiny_config(tmp_path), *flags]
    assert subprocess.check_output(command, text=True).startswith(str(unpacked_wheel))
    assert "coco/bbox_mAP" in metrics_of("work_dirs/tiny")


@pytest.mark.skipif(sys.platform == "win32", reason="needs symbolic links")
def test_type_checkers_can_see_an_editable_install_and_no_more_of_the_checkout(unpacked_wheel):
    source = unpacked_wheel.with_name("source")
    with zipfile.ZipFile(next(source.glob("edit/*.whl"))) as wheel:
        (shown,) = Path(wheel.read("cmt_dense_link.pth").decode().strip()).iterdir()
    assert shown.resolve() == source / "cmt_dense"
    assert (shown / "py.typed").is_file()
    assert not list(unpacked_wheel.glob("*.pth"))
