"""The builds of the native library, one for each instruction set.

setup.py runs this file too, so it must import nothing from cmt_dense.
"""

import platform
import zlib
from pathlib import Path
from typing import NamedTuple

SOURCES = Path(__file__).with_name("native")


class Build(NamedTuple):
    name: str
    title: str
    lanes: int  # floats in a vector
    instructions: tuple[str, ...] = ()

    @property
    def flags(self) -> list[str]:
        # -ffast-math is left out, because NaN must propagate.
        common = "-std=c++17 -O3 -g0 -ffp-contract=fast -fno-math-errno -fno-exceptions -fno-rtti"
        ours = ["-fvisibility=hidden", f"-DSOURCE_CHECKSUM={source_checksum()}u"]
        return [*common.split(), *ours, *(f"-m{name}" for name in self.instructions)]


PORTABLE = Build("portable", "portable vectors", 4)
_X86 = (
    Build("avx512", "AVX-512", 16, ("avx512f", "avx512dq", "fma")),
    Build("avx2", "AVX2", 8, ("avx2", "fma")),
)
# Ordered from the widest vectors to the narrowest.
BUILDS = (*(_X86 if platform.machine().lower() in ("x86_64", "amd64") else ()), PORTABLE)


def source_files() -> list[Path]:
    return sorted(path for path in SOURCES.iterdir() if path.suffix in (".h", ".cpp"))


def source_checksum() -> int:
    """Returns a checksum of the C++ sources, which exposes a stale build in an editable install."""
    return zlib.crc32(b"".join(path.read_bytes() for path in source_files()))
