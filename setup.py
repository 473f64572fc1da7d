"""The parts of the layout that pyproject.toml cannot express."""

import runpy
import shutil
from contextlib import suppress
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_py import build_py

CHECKOUT = Path(__file__).resolve().parent
FOR_MIM = ("model-index.yml", "configs/**/*.py", "tools/train.py", "tools/test.py")


class Build(build_py):
    def run(self) -> None:
        super().run()
        if self.editable_mode:
            self.link_for_type_checkers()
        else:
            self.copy_for_mim()

    def link_for_type_checkers(self) -> None:
        """Shows an editable install to type checkers, which do not follow its import hook.

        The checkout must stay off the path, or its configs/ and tools/ would shadow a user's. So
        the path gets a folder that holds only a link to the package.
        """
        folder = CHECKOUT / "build" / "editable"
        folder.mkdir(parents=True, exist_ok=True)
        with suppress(OSError):  # it is there already, or Windows allows no links
            (folder / "cmt_dense").symlink_to(Path("..", "..", "cmt_dense"))
        installed = Path(self.get_finalized_command("install").install_lib)
        (installed / "cmt_dense_link.pth").write_text(f"{folder}\n", encoding="utf-8")

    def copy_for_mim(self) -> None:
        home = Path(self.build_lib, "cmt_dense", ".mim")
        shutil.rmtree(home, ignore_errors=True)  # an earlier build's
        for file in (file for pattern in FOR_MIM for file in CHECKOUT.glob(pattern)):
            target = home / file.relative_to(CHECKOUT)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, target)


def kernels() -> list[Extension]:
    """One plain C++ library for each instruction set, with no header of Python's or PyTorch's.

    They are optional: without a compiler that takes them, the install goes on.
    """
    builds = runpy.run_path(str(CHECKOUT / "cmt_dense" / "kernels" / "builds.py"))
    files = [path.relative_to(CHECKOUT).as_posix() for path in builds["source_files"]()]
    return [
        Extension(
            f"cmt_dense.kernels._{build.name}",
            [file for file in files if file.endswith(".cpp")],
            depends=files,
            extra_compile_args=build.flags,
            optional=True,
            py_limited_api=True,
        )
        for build in builds["BUILDS"]
    ]


setup(
    packages=find_packages(include=["cmt_dense*"]),
    # A real mmcv/_ext.py serves every process, stock scripts and spawned workers included.
    py_modules=["mmcv._ext"],
    package_dir={"mmcv": "cmt_dense/compat/mmcv_shim"},
    package_data={
        "cmt_dense": ["py.typed", "serving/*.html", "viz/*.jinja", "weights/*"],
        "cmt_dense.kernels": ["native/*"],
    },
    ext_modules=kernels(),
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
    cmdclass={"build_py": Build},
)
