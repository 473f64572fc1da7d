"""The builds of the native library. setup.py reads this file too, so it imports nothing of ours."""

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
        # Not -ffast-math, which would lose NaN.
        common = "-std=c++17 -O3 -g0 -ffp-contract=fast -fno-math-errno -fno-exceptions -fno-rtti"
        ours = ["-fvisibility=hidden", f"-DSOURCE_CHECKSUM={source_checksum()}u"]
        return [*common.split(), *ours, *(f"-m{name}" for name in self.instructions)]


PORTABLE = Build("portable", "portable vectors", 4)
_X86 = (
    Build("avx512", "AVX-512", 16, ("avx512f", "avx512dq", "fma")),
    Build("avx2", "AVX2", 8, ("avx2", "fma")),
)
# The widest first.
BUILDS = (*(_X86 if platform.machine().lower() in ("x86_64", "amd64") else ()), PORTABLE)


def source_files() -> list[Path]:
    return sorted(path for path in SOURCES.iterdir() if path.suffix in (".h", ".cpp"))


def source_checksum() -> int:
    """Tells a build from one that an editable install made of other sources."""
    return zlib.crc32(b"".join(path.read_bytes() for path in source_files()))
