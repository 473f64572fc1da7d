"""Makes the dependencies' complaints about their environment useful.

Can go when mmcv has one distribution that works with headless OpenCV, and mmengine has dropped
pkg_resources.
"""

import pkgutil
import shlex
import warnings
from functools import cache
from importlib import import_module, metadata
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.util import find_spec
from pathlib import Path

from cmt_dense.errors import UserError, first_line

# Each can be repeated, and mends whatever mixture of the two distributions it finds.
_OPENCV_REMEDY = "pip install --force-reinstall --no-deps opencv-python-headless"
_MMCV_REMEDY = "pip uninstall -y mmcv && pip install --force-reinstall --no-deps mmcv-lite==2.1.0"
_OPENCV_STAND_IN = Path(__file__).resolve().parents[2] / "tools" / "opencv-stand-in"


class BrokenInstall(UserError, ImportError):
    """The message gives the cause, and the command that mends it."""


@cache
def require_working() -> None:
    require_opencv()
    require_mmcv()


def warn_if_broken() -> None:
    """For a program that imports us, which may need none of mmcv's operators."""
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
    if _OPENCV_STAND_IN.is_dir():  # in a checkout; it keeps the desktop build away for good
        remedy = f"pip install {shlex.quote(str(_OPENCV_STAND_IN))} && {remedy}"
    raise BrokenInstall(f"{cause}. Its headless build needs no desktop:\n    {remedy}")


def require_mmcv() -> None:
    """mmcv and mmcv-lite share a folder, so installing or removing one damages the other."""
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
    """It takes a second or two, and only the commands are sure to need it."""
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
    """One built for another PyTorch may fail to load, or load and then misread every tensor."""
    torch = import_module("torch")  # whose libraries the extension links to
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


def require_onnx(purpose: str) -> None:
    if not (find_spec("onnx") and find_spec("onnxruntime")):
        raise UserError(
            f"{purpose} needs the `export` extra. Install it with: pip install onnx onnxruntime"
        )


def silence_idle_warnings() -> None:
    """Those that every run would print, and that call for nothing."""
    # Its advice is to pin setuptools below 81, which we do.
    warnings.filterwarnings("ignore", message="pkg_resources is deprecated")
    # mmdet's points rely on the default.
    warnings.filterwarnings("ignore", message="torch.meshgrid: in an upcoming release")
    # In a checkout, it takes our one file in mmcv for a second copy of that package.
    warnings.filterwarnings("ignore", message="Module mmcv was already imported")
    # Of every distributed run. The strides differ only along an axis of length one.
    warnings.filterwarnings("ignore", message="Grad strides do not match bucket view strides")
    warnings.filterwarnings("ignore", message="`broadcast_buffers` is deprecated")
    # On Python 3.14, whose default is no longer the fork that OpenMMLab's configs ask for.
    warnings.filterwarnings("ignore", message="Multi-processing start method `fork`")
    # Of mmengine's AmpOptimWrapper.
    warnings.filterwarnings("ignore", message=r"`torch\.cuda\.amp\.GradScaler")
    for message in (
        "``build_loss`` would be",
        "Default ``avg_non_ignore``",
        "The draw is False",
        "For binary segmentation",
    ):
        warnings.filterwarnings("ignore", message=message, module="mmseg")


# Gives Python 3.14 back `pkgutil.find_loader`, with which mmengine and mmcv look for `mmcv._ext`.
#
# Can go when both use `importlib.util.find_spec`.


def restore_find_loader() -> None:
    vars(pkgutil).setdefault("find_loader", lambda name: getattr(find_spec(name), "loader", None))
