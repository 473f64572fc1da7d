"""Runs the twins' tests again, on builds that stop at any access outside an array."""

import os
import shutil
import subprocess
import sys

import pytest

from cmt_dense.kernels import library
from cmt_dense.kernels.builds import SOURCES
from tests.helpers import ROOT

SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-O1", "-g"]


def test_no_kernel_reaches_outside_its_arrays(request, tmp_path):
    if not request.config.getoption("--sanitize"):
        pytest.skip("takes minutes, and needs GCC on Linux; pass --sanitize")
    for name in ("cmt_dense", "configs", "tests"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("*.so"))
    for build in library.runnable_builds():
        target = tmp_path / "cmt_dense/kernels" / library.file_of(build).name
        flags = ["-shared", "-fPIC", *build.flags, *SANITIZERS]
        subprocess.run(["g++", *flags, SOURCES / "library.cpp", "-o", target], check=True)
    runtimes = (
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    )
    variables = {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    variables |= {"PYTHONPATH": str(tmp_path)}
    command = [sys.executable, "-m", "pytest", "-qs", "tests/kernels/test_twins.py"]
    printed = subprocess.check_output(command, env=os.environ | variables, text=True)
    assert " passed" in printed
