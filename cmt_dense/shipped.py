"""Finds the configs and the weights that ship with the package."""

from pathlib import Path

from cmt_dense.errors import UserError

_PACKAGE = Path(__file__).resolve().parent
# A wheel holds the configs inside the package; a checkout holds them beside it.
CONFIG_DIR = (
    _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
)
WEIGHTS_SCHEME = "cmt_dense://"  # in a config, as OpenMMLab has torchvision://
PUBLISHED_URL = "https://github.com/ggjy/CMT.pytorch/releases/"  # of the authors' weights
ARCH = "micro"  # the variant that has them
WEIGHTS = WEIGHTS_SCHEME + ARCH


def weights_file(source: str) -> Path:
    """The path that a name such as `WEIGHTS` stands for."""
    if source != WEIGHTS:
        raise UserError(f"{source}: no such weights ship with cmt-dense. It has {WEIGHTS}")
    return _PACKAGE / "weights" / f"cmt_{ARCH}.safetensors"


def config_names() -> list[str]:
    return sorted(path.stem for path in CONFIG_DIR.glob("*.py"))


def config(name: str) -> str:
    """The path of a shipped config, named with or without `.py`, for use as a `_base_`."""
    stem = name.removesuffix(".py")
    if stem not in config_names():
        raise UserError(
            f"{name}: no such file or shipped config. Shipped: {', '.join(config_names())}"
        )
    return str(CONFIG_DIR / f"{stem}.py")
