"""Chooses and loads a build of the native library.

It does not import PyTorch, because `--version` uses it and must be quick.
"""

import ctypes
import os
from functools import cache
from pathlib import Path
from typing import NamedTuple

from cmt_dense.errors import UserError
from cmt_dense.kernels.builds import BUILDS, PORTABLE, Build, source_checksum

VARIABLE = "CMT_DENSE_KERNELS"
_FOLDER = Path(__file__).parent
_REINSTALL = "install cmt-dense again, with GCC or Clang on the path"


class Choice(NamedTuple):
    library: ctypes.CDLL | None
    description: str


@cache
def chosen() -> Choice:
    """Returns the build that CMT_DENSE_KERNELS names, or else the widest that can run here."""
    names = [build.name for build in BUILDS]
    if (wanted := os.environ.get(VARIABLE)) == "off":
        return _plain(f"{VARIABLE} is off")
    if wanted and wanted not in names:
        raise UserError(f"{VARIABLE} must be one of {', '.join(names)} and off, not {wanted!r}")
    try:
        builds = [build for build in runnable_builds() if build.name == (wanted or build.name)]
        if not builds:
            raise UserError(f"{VARIABLE}={wanted}: this processor or install cannot run that build")
        return Choice(_opened(builds[0]), f"native kernels ({builds[0].title})")
    except OSError as error:
        return _plain(f"{error}; {_REINSTALL}")


def runnable_builds() -> list[Build]:
    # Only the portable build is safe to call before we know what the processor supports.
    lanes = _opened(PORTABLE).usable_lanes()
    return [build for build in BUILDS if build.lanes <= lanes and file_of(build).exists()]


def file_of(build: Build) -> Path:
    return _FOLDER / f"_{build.name}.abi3.so"


def _opened(build: Build) -> ctypes.CDLL:
    if not (file := file_of(build)).exists():
        raise OSError("the native kernels were not built")
    library = ctypes.CDLL(str(file))
    library.source_checksum.restype = ctypes.c_uint32
    if library.source_checksum() != source_checksum():
        raise OSError("the native kernels were built from another version")
    return library


def _plain(reason: str) -> Choice:
    return Choice(None, f"PyTorch's operators ({reason})")
