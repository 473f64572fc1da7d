"""Finds the configs and the weights that ship with the package."""

from pathlib import Path

from cmt_dense.errors import UserError

_PACKAGE = Path(__file__).resolve().parent
# A wheel holds these where mim looks for them. A checkout holds them beside the package.
_HOME = _PACKAGE / ".mim" if (_PACKAGE / ".mim").is_dir() else _PACKAGE.parent
CONFIG_DIR = _HOME / "configs"
MODEL_INDEX = _HOME / "model-index.yml"
WEIGHTS_SCHEME = "cmt_dense://"  # for use in a config, like OpenMMLab's torchvision://
PUBLISHED_URL = "https://github.com/ggjy/CMT.pytorch/releases/"  # of the authors' weights
ARCH = "micro"  # the variant whose weights ship with the package
WEIGHTS = WEIGHTS_SCHEME + ARCH


def weights_file(source: str) -> Path:
    """Returns the path of the shipped weights that `source` names."""
    if source != WEIGHTS:
        raise UserError(f"{source}: no such weights ship with cmt-dense. It has {WEIGHTS}")
    return _PACKAGE / "weights" / f"cmt_{ARCH}.safetensors"


def config_names() -> list[str]:
    return sorted(path.stem for path in CONFIG_DIR.glob("*.py"))


def config(name: str) -> str:
    """Returns the path of a shipped config, named with or without `.py`, for use as a `_base_`."""
    stem = name.removesuffix(".py")
    if stem not in config_names():
        raise UserError(
            f"{name}: no such file or shipped config. Shipped: {', '.join(config_names())}"
        )
    return str(CONFIG_DIR / f"{stem}.py")
