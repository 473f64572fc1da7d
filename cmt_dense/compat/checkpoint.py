"""Reads checkpoints without running anything that they hold.

mmengine 0.10.7 cannot read its own checkpoints under PyTorch's `weights_only=True` default, and
runs whatever a downloaded one holds. Can go when mmengine has an allow-list of its own.
"""

import argparse
import hashlib
import pickle
import re
import socket
import zipfile
from collections.abc import Callable
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

import numpy as np
import torch
from mmengine.config import ConfigDict
from mmengine.logging import HistoryBuffer
from mmengine.runner import checkpoint as mmengine_checkpoint
from safetensors import SafetensorError, safe_open
from safetensors.torch import load

from cmt_dense import shipped
from cmt_dense.errors import UserError, is_out_of_memory

_DOWNLOAD_TIMEOUT_SECONDS = 30
_MODEL_ZOOS = ("https://download.openmmlab.com/", "https://download.pytorch.org/")


class DownloadError(UserError):
    """A checkpoint's URL could not be fetched."""


class DamagedCheckpoint(UserError):
    """The file is there, but is not what was saved."""


def is_url(source: str) -> bool:
    return source.startswith(("http://", "https://"))


def read_checkpoint(source: str | Path, map_location: Any = "cpu") -> Any:
    """Returns the tensors and plain data in a file, or at a URL by way of PyTorch's cache."""
    if is_url(str(source)):
        return _read_url(str(source), map_location=map_location)
    return _read_file(source, map_location)


def safetensors_metadata(path: Path) -> dict[str, str]:
    if not path.is_file():
        raise UserError(f"{path}: no such model file")
    try:
        path.open("rb").close()  # safetensors would report an unreadable file as missing
        with safe_open(path, "pt") as file:
            return file.metadata() or {}
    except OSError as error:
        raise UserError(f"{path}: {error.strerror or error}") from error
    except SafetensorError as error:
        message = f"{path}: not a safetensors file, or damaged or cut short ({error})"
        raise DamagedCheckpoint(message) from error


def install() -> None:
    """Makes every mmengine load, `--resume` and `load_from` included, use this reader."""
    schemes = ["", shipped.WEIGHTS_SCHEME]
    mmengine_checkpoint.CheckpointLoader.register_scheme(schemes, _read_file, force=True)
    # All of mmengine's URL schemes (https://, torchvision://, open-mmlab://) call this function.
    mmengine_checkpoint.load_url = _read_url


def _read_file(filename: str | Path, map_location: Any = "cpu") -> Any:
    is_shipped = str(filename).startswith(shipped.WEIGHTS_SCHEME)
    path = shipped.weights_file(str(filename)) if is_shipped else Path(filename).expanduser()
    if not path.is_file():
        raise UserError(f"{path}: no such checkpoint file")
    if path.suffix.lower() == ".safetensors":
        metadata = safetensors_metadata(path)
        return {"state_dict": load(path.read_bytes()), "metadata": metadata}
    try:
        _require_checksums(path)
        with torch.serialization.safe_globals(_allowed_globals()):
            checkpoint = torch.load(path, map_location=map_location, weights_only=True)
    except (DamagedCheckpoint, torch.OutOfMemoryError):
        raise
    except PermissionError as error:
        raise UserError(f"{path}: {error.strerror}") from error
    except Exception as error:  # A damaged pickle can raise nearly anything.
        if is_out_of_memory(error):
            raise
        if culprit := re.search(r"GLOBAL (\S+)", str(error)):
            raise UserError(
                f"{path}: refused, because it holds code ({culprit[1]}) and not only weights and "
                "plain data. Nothing was run."
            ) from error
        if "zipfile format" in str(error) and _has_old_format(path):
            raise UserError(
                f"{path}: is in the format from before PyTorch 1.6, which PyTorch "
                f"{torch.__version__} cannot read safely. If you trust the file, load it with "
                "torch.load(FILE, weights_only=False), and save it again with torch.save"
            ) from error
        message = f"{path}: not a PyTorch checkpoint, or damaged or cut short"
        raise DamagedCheckpoint(message) from error
    if isinstance(checkpoint, dict) and isinstance(checkpoint.get("meta"), dict):
        # Runner.resume would execute this text as Python.
        checkpoint["meta"].pop("config", None)
    return checkpoint


def _has_old_format(path: Path) -> bool:
    with path.open("rb") as file:
        return torch.serialization.MAGIC_NUMBER.to_bytes(10, "little") in file.read(32)


def _require_checksums(path: Path) -> None:
    """Raises if a checksum in the zip archive is wrong, which torch.load does not check.

    Checksums are optional, and files from before PyTorch 1.6 have none.
    """
    with path.open("rb") as file:
        if file.read(2) != b"PK":
            return
        with zipfile.ZipFile(file) as archive:
            if any(entry.CRC for entry in archive.infolist()) and (spoiled := archive.testzip()):
                raise DamagedCheckpoint(f"{path}: damaged; the checksum of {spoiled!r} is wrong")


def _read_url(
    url: str, model_dir: str | None = None, map_location: Any = "cpu", progress: bool = True
) -> Any:
    cache = Path(model_dir) if model_dir else Path(torch.hub.get_dir(), "checkpoints")
    path = cache / _cached_name(url)
    if path.is_file():
        return _read_file(path, map_location)
    _download(url, path, progress)
    try:
        return _read_file(path, map_location)
    except UserError as error:
        path.unlink()  # A proxy's error page must not stay in the cache as the weights.
        raise DownloadError(f"{url} did not give a usable checkpoint ({error})") from error


def _cached_name(url: str) -> str:
    """Names a download so that no other URL shares the file.

    The authors' files and those of the model zoos already have unique names. They keep them, so
    that an existing copy in the cache is found.
    """
    name = Path(urlparse(url).path).name
    if url.startswith((shipped.PUBLISHED_URL, *_MODEL_ZOOS)):
        return name
    return f"{hashlib.sha256(url.encode()).hexdigest()[:16]}-{name}"


def _download(url: str, path: Path, progress: bool) -> None:
    # torch.hub takes no timeout, and a firewall that drops packets would hang it for ever.
    previous_timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_DOWNLOAD_TIMEOUT_SECONDS)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.hub.download_url_to_file(url, str(path), progress=progress)
    except (OSError, HTTPException) as error:
        raise DownloadError(f"could not download {url} ({error})") from error
    finally:
        socket.setdefaulttimeout(previous_timeout)


def _history_statistic(owner: object, name: str) -> Callable[..., Any]:
    """Stands in for `getattr`, which HistoryBuffer pickles but which could reach anything."""
    if owner is not HistoryBuffer or name not in ("min", "max", "mean", "current"):
        raise pickle.UnpicklingError("GLOBAL builtins.getattr is allowed for log statistics only")
    return getattr(HistoryBuffer, name)


def _allowed_globals() -> list[Any]:
    numpy_constructors = {
        "_reconstruct": np.empty(0).__reduce__()[0],
        "scalar": np.float64(0).__reduce__()[0],
    }
    return [
        argparse.Namespace,
        ConfigDict,
        HistoryBuffer,
        (_history_statistic, "builtins.getattr"),
        np.ndarray,
        np.dtype,
        *{type(np.dtype(code)) for code in "?bhilqBHILQefdSU"},
        *(
            (constructor, f"numpy.{core}.multiarray.{name}")
            for name, constructor in numpy_constructors.items()
            for core in ("core", "_core")  # as NumPy 1 and NumPy 2 write them
        ),
    ]
