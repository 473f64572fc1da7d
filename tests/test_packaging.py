import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from cmt_dense.kernels import library
from cmt_dense.shipped import config_names
from tests.helpers import ROOT, metrics_of, tiny_config


def build(hook, source, **variables):
    script = f"from setuptools import build_meta; build_meta.{hook}('..')"
    options = dict(cwd=source, env=os.environ | variables, check=True, capture_output=True)
    subprocess.run([sys.executable, "-c", script], **options)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """As a source distribution holds it."""
    folder = tmp_path_factory.mktemp("source")
    ignored = shutil.ignore_patterns("__pycache__", "*.so")
    for name in ("cmt_dense", "configs", "tools"):
        shutil.copytree(ROOT / name, folder / "checkout" / name, ignore=ignored)
    for name in (
        "pyproject.toml",
        "setup.py",
        "README.md",
        "LICENSE",
        "MANIFEST.in",
        "model-index.yml",
    ):
        shutil.copy(ROOT / name, folder / "checkout")
    build("build_sdist", folder / "checkout")
    shutil.unpack_archive(next(folder.glob("*.tar.gz")), folder / "unpacked")
    return next((folder / "unpacked").iterdir())


@pytest.fixture(scope="module")
def unpacked_wheel(source):
    """Built with no compiler. CI's own install has one."""
    build("build_wheel", source, CC="false", CXX="false")
    with zipfile.ZipFile(next(source.parent.glob("*-abi3-*.whl"))) as wheel:
        wheel.extractall(source.parent / "site")
    return source.parent / "site"


def version_of(site):
    command = [sys.executable, "-m", "cmt_dense", "--version"]
    return subprocess.check_output(command, cwd=site, text=True)


def test_a_wheel_says_why_it_has_no_kernels_and_takes_only_its_own(unpacked_wheel, tmp_path):
    assert "PyTorch's operators (the native kernels were not built;" in version_of(unpacked_wheel)
    if library.chosen().library is None:
        pytest.skip("needs the native kernels")
    kernels = shutil.copytree(unpacked_wheel, tmp_path / "site") / "cmt_dense/kernels"
    for built in (ROOT / "cmt_dense/kernels").glob("*.so"):
        shutil.copy(built, kernels)
    assert "uses native kernels" in version_of(tmp_path / "site")
    (kernels / "native/gelu.h").write_text("// changed")
    assert "built from another version" in version_of(tmp_path / "site")


def test_the_wheel_adds_one_file_to_mmcv_and_holds_the_configs(unpacked_wheel):
    assert [path.name for path in (unpacked_wheel / "mmcv").iterdir()] == ["_ext.py"]
    home = unpacked_wheel / "cmt_dense/.mim"  # where mim looks
    assert sorted(path.stem for path in home.glob("configs/*.py")) == config_names()
    assert sorted(path.name for path in home.glob("tools/*")) == ["test.py", "train.py"]
    command = [sys.executable, "-m", "cmt_dense", "configs"]
    assert "retinanet_cmt_s_coco" in subprocess.check_output(command, cwd=unpacked_wheel, text=True)
    assert (unpacked_wheel / "cmt_dense/viz/report.html.jinja").is_file()


def test_the_wheel_gives_its_weights_offline(unpacked_wheel):
    files = list((unpacked_wheel / "cmt_dense/weights").iterdir())
    assert 0 < sum(file.stat().st_size for file in files) < 10**7
    script = (
        "import socket, cmt_dense; socket.socket.connect = None;"
        "print(cmt_dense.__file__, cmt_dense.CMT.from_pretrained('micro').out_channels)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=unpacked_wheel, text=True)
    assert printed.split(maxsplit=1) == [
        str(unpacked_wheel / "cmt_dense/__init__.py"),
        "(32, 64, 128, 192)\n",
    ]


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
def test_type_checkers_can_see_an_editable_install_and_no_more_of_the_checkout(
    source, unpacked_wheel
):
    build("build_editable", source, CC="false", CXX="false")
    with zipfile.ZipFile(next(source.parent.glob("*editable*.whl"))) as wheel:
        (shown,) = Path(wheel.read("cmt_dense_link.pth").decode().strip()).iterdir()
    assert shown.resolve() == source / "cmt_dense"
    assert (shown / "py.typed").is_file()
    assert not list(unpacked_wheel.glob("*.pth"))
