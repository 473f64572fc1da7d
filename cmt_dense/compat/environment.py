"""Checks the installed dependencies, explains how to mend them, and silences needless warnings.

The checks of mmcv and OpenCV can go when mmcv has one distribution that works with headless
OpenCV. The filter for pkg_resources can go when mmengine has dropped it.
"""

import os
import pkgutil
import shlex
import warnings
from functools import cache
from importlib import import_module, metadata
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.util import find_spec
from pathlib import Path

from cmt_dense.errors import UserError, first_line

# Each command is safe to repeat, and mends any mixture of the package's two distributions.
_OPENCV_REMEDY = "pip install --force-reinstall --no-deps opencv-python-headless"
_MMCV_REMEDY = "pip uninstall -y mmcv && pip install --force-reinstall --no-deps mmcv-lite==2.1.0"
_OPENCV_STAND_IN = Path(__file__).resolve().parents[2] / "tools" / "opencv-stand-in"


class BrokenInstall(UserError, ImportError):
    """A dependency is damaged. The message gives the cause, and the command that mends it."""


def has_full_install() -> bool:
    return all(map(find_spec, ("torch", "mmengine")))


def require_full(purpose: object) -> None:
    """Raises in the small install, which only runs ONNX files."""
    if not has_full_install():
        raise BrokenInstall(
            f"{purpose} needs the full install, and this one only runs ONNX files. In a fresh "
            "environment, and in a checkout, run:\n"
            "    pip install ./tools/opencv-stand-in opencv-python-headless ."
        )


@cache
def require_working() -> None:
    require_opencv()
    require_mmcv()


def warn_if_broken() -> None:
    """Warns of a broken install without raising, since the program may not need mmcv's ops."""
    try:
        require_working()
    except BrokenInstall as error:
        warnings.warn(str(error), stacklevel=2)


def require_opencv() -> None:
    try:
        if hasattr(import_module("cv2"), "imdecode"):
            return
        cause = "OpenCV's files are gone, as happens when one of its two builds is uninstalled"
    except ImportError as error:
        cause = f"OpenCV cannot be loaded ({error})"
    remedy = _OPENCV_REMEDY
    if _OPENCV_STAND_IN.is_dir():  # in a checkout; it stops pip reinstalling the desktop build
        remedy = f"pip install {shlex.quote(str(_OPENCV_STAND_IN))} && {remedy}"
    raise BrokenInstall(f"{cause}. Its headless build needs no desktop:\n    {remedy}")


def require_mmcv() -> None:
    """Raises if mmcv is missing or broken, and warns if both mmcv and mmcv-lite are installed.

    The two share a folder, so installing or removing one damages the other.
    """
    spec = find_spec("mmcv")
    if spec is None or spec.origin is None:
        raise BrokenInstall(
            "mmcv's files are gone, as happens when one of mmcv and mmcv-lite is uninstalled. "
            f"Put them back with:\n    {_MMCV_REMEDY}"
        )
    if any(Path(spec.origin).with_name(f"_ext{end}").is_file() for end in EXTENSION_SUFFIXES):
        _require_compiled_operators()
    if all(any(metadata.distributions(name=name)) for name in ("mmcv", "mmcv-lite")):
        warnings.warn(
            "Both mmcv and mmcv-lite are installed, and each has overwritten files of the other. "
            f"To keep mmcv-lite, run `{_MMCV_REMEDY}`. To keep the compiled one, uninstall "
            "mmcv-lite and install mmcv again.",
            stacklevel=2,
        )


def require_torchvision() -> None:
    """Raises if torchvision does not load.

    This is a separate check, since it takes a second or two and only the commands always need it.
    """
    torch = import_module("torch")
    try:
        import_module("torchvision")
    except (ImportError, RuntimeError, AttributeError, OSError) as error:
        raise BrokenInstall(
            f"torchvision does not load with PyTorch {torch.__version__} ({error}). That happens "
            "when pip upgrades one and leaves the other, as in a conda environment. Use a fresh "
            "environment, or install a matching pair:\n"
            "    pip uninstall -y torch torchvision && pip install torch torchvision"
        ) from None


def _require_compiled_operators() -> None:
    """Raises unless mmcv's compiled extension can run NMS.

    An extension built for another PyTorch may fail to load, or load and then misread every tensor.
    """
    torch = import_module("torch")  # first, because the extension links to its libraries
    try:
        boxes = torch.ones(1, 4, device="cpu")
        scores = torch.ones(1, device="cpu")
        import_module("mmcv._ext").nms(boxes, scores, iou_threshold=0.5, offset=0)
    except (ImportError, RuntimeError, TypeError) as error:
        raise BrokenInstall(
            f"the compiled mmcv does not work with PyTorch {torch.__version__}, most likely "
            f"because installing cmt-dense changed PyTorch ({first_line(error)}). Build mmcv "
            f"again, or use our operators in its place:\n    {_MMCV_REMEDY}"
        ) from None


def require_mmpretrain(source: object) -> None:
    if find_spec("mmpretrain") is None:
        raise UserError(
            f"{source}: is a classifier, which needs the `classifier` extra. Install it with: "
            "pip install mmpretrain==1.2.0"
        )


def require_onnx(purpose: str, writes: bool = False) -> None:
    if not (find_spec("onnxruntime") and (find_spec("onnx") or not writes)):
        raise UserError(
            f"{purpose} needs the `export` extra. Install it with: pip install onnx onnxruntime"
        )


def silence_idle_warnings() -> None:
    """Silences the warnings that every run would print, and that need no action."""
    # Its advice is to pin setuptools below 81, which we do.
    warnings.filterwarnings("ignore", message="pkg_resources is deprecated")
    # mmdet's point generator relies on the default indexing.
    warnings.filterwarnings("ignore", message="torch.meshgrid: in an upcoming release")
    # In a checkout, our mmcv/_ext.py is mistaken for a second copy of mmcv.
    warnings.filterwarnings("ignore", message="Module mmcv was already imported")
    # Every distributed run prints these. The strides differ only along an axis of length one.
    warnings.filterwarnings("ignore", message="Grad strides do not match bucket view strides")
    warnings.filterwarnings("ignore", message="`broadcast_buffers` is deprecated")
    # OpenMMLab's configs ask for fork, which is no longer the default on Python 3.14.
    warnings.filterwarnings("ignore", message="Multi-processing start method `fork`")
    # mmengine's AmpOptimWrapper uses this deprecated class.
    warnings.filterwarnings("ignore", message=r"`torch\.cuda\.amp\.GradScaler")
    # mmcv's masked convolution calls it so.
    warnings.filterwarnings("ignore", message="This overload of addmm is deprecated")
    for message in (
        "``build_loss`` would be",
        "Default ``avg_non_ignore``",
        "The draw is False",
        "For binary segmentation",
    ):
        warnings.filterwarnings("ignore", message=message, module="mmseg")


def restore_find_loader() -> None:
    """Restores `pkgutil.find_loader`, which Python 3.14 removed.

    mmengine and mmcv look for `mmcv._ext` with it. Can go when both use `importlib.util.find_spec`.
    """
    vars(pkgutil).setdefault("find_loader", lambda name: getattr(find_spec(name), "loader", None))


def turn_off_telemetry() -> None:
    """ONNX Runtime reports its use to Microsoft, unless this is set before it starts."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
