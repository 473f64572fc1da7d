"""Makes the dependencies' complaints about their environment useful.

Can go when mmcv has one distribution that works with headless OpenCV, and mmengine has dropped
pkg_resources.
"""

import warnings
from importlib import import_module, metadata
from importlib.util import find_spec

from cmt_dense.errors import UserError


def require_opencv() -> None:
    try:
        import_module("cv2")
    except ImportError as error:
        if "cannot open shared object file" not in str(error):
            raise
        raise ImportError(
            f"OpenCV needs a desktop library that this machine lacks ({error}). Fix it with:\n"
            "    pip uninstall -y opencv-python && pip install opencv-python-headless"
        ) from None


def require_mmpretrain(source: object) -> None:
    if find_spec("mmpretrain") is None:
        raise UserError(
            f"{source}: is a classifier, which needs the `classifier` extra. Install it with: "
            "pip install mmpretrain==1.2.0"
        )


def require_onnx(purpose: str) -> None:
    if not (find_spec("onnx") and find_spec("onnxruntime")):
        raise UserError(
            f"{purpose} needs the `export` extra. Install it with: pip install onnx onnxruntime"
        )


def warn_if_two_mmcv() -> None:
    if all(any(metadata.distributions(name=name)) for name in ("mmcv", "mmcv-lite")):
        warnings.warn(
            "Both mmcv and mmcv-lite are installed, and each overwrites the other's files. "
            "Uninstall both, then install the one you want.",
            stacklevel=2,
        )


def silence_idle_warnings() -> None:
    """Those that every run would print, and that call for nothing."""
    # Its advice is to pin setuptools below 81, which we do.
    warnings.filterwarnings("ignore", message="pkg_resources is deprecated")
    # In a checkout, it takes our one file in mmcv for a second copy of that package.
    warnings.filterwarnings("ignore", message="Module mmcv was already imported")
    # Of every distributed run. The strides differ only along an axis of length one.
    warnings.filterwarnings("ignore", message="Grad strides do not match bucket view strides")
    warnings.filterwarnings("ignore", message="`broadcast_buffers` is deprecated")
    for message in (
        "``build_loss`` would be",
        "Default ``avg_non_ignore``",
        "The draw is False",
        "For binary segmentation",
    ):
        warnings.filterwarnings("ignore", message=message, module="mmseg")
