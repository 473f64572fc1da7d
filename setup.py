"""The two parts of the layout that pyproject.toml cannot express."""

from setuptools import find_packages, setup

setup(
    packages=[
        *find_packages(include=["cmt_dense*"]),
        "cmt_dense.configs",
        "cmt_dense.configs._base_",
    ],
    # A real mmcv/_ext.py serves every process, stock scripts and spawned workers included.
    py_modules=["mmcv._ext"],
    package_dir={"cmt_dense.configs": "configs", "mmcv": "cmt_dense/compat/mmcv_shim"},
    package_data={"cmt_dense": ["py.typed", "viz/*.jinja"]},
)
