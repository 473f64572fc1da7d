"""Takes the package from the checkout around this folder, so that there is one copy of it."""

from setuptools import find_packages, setup

setup(
    packages=find_packages("..", include=["cmt_dense*"]),
    package_dir={"cmt_dense": "../cmt_dense"},
    package_data={"cmt_dense": ["py.typed", "serving/*.html"]},
    license_files=["../LICENSE"],
)
