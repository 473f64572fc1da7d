"""What a work directory holds: the run's config, as data, and its checkpoints."""

import json
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

from mmengine.config import Config

from cmt_dense.errors import UserError

RUN_FILE = "run.json"
FORMAT_VERSION = 1
_POINTER_FILE = "last_checkpoint"


def holds_run(folder: Path) -> bool:
    return (folder / _POINTER_FILE).is_file()


def last_checkpoint(folder: Path) -> Path:
    if not holds_run(folder):
        raise UserError(f"{folder}: holds no checkpoint of a run")
    # mmengine records an absolute path, which is stale once the folder is moved or copied.
    # A Windows path splits at either kind of slash.
    return folder / PureWindowsPath((folder / _POINTER_FILE).read_text().strip()).name


def write_run_config(folder: Path, cfg: Config) -> None:
    document = {
        "format": FORMAT_VERSION,
        "name": Path(cfg.filename).stem,
        "config": _encode(cfg.to_dict()),
    }
    # A resumed run writes this again, and must not lose it to a crash halfway.
    partial = folder / f"{RUN_FILE}.partial"
    partial.write_text(json.dumps(document, indent=1) + "\n")
    partial.replace(folder / RUN_FILE)
    # A copy for people and for OpenMMLab's own tools, unless it is the user's config itself.
    copy = folder / f"{document['name']}.py"
    if copy.resolve() != Path(cfg.filename).resolve():
        cfg.dump(str(copy))


def read_run_config(folder: Path) -> Config:
    """Unlike the .py copy beside it, this is never executed and expands no `{{…}}`."""
    path = folder / RUN_FILE
    if not path.is_file():
        raise UserError(f"{folder}: not a work directory of cmt-dense; it has no {RUN_FILE}")
    try:
        document = json.loads(path.read_bytes(), object_hook=_decode)
        version, name, values = document["format"], document["name"], document["config"]
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path}: damaged ({error!r})") from error
    if version != FORMAT_VERSION:
        raise UserError(f"{path}: has format {version}, from a newer cmt-dense. Please upgrade")
    values["work_dir"] = str(folder)  # wherever it was when the run began
    return Config(values, cfg_text="\n", filename=str(folder / f"{Path(name).name}.py"))


def _encode(value: Any) -> Any:
    """Marks what JSON would change: mmcv's transforms tell a tuple from a list."""
    if isinstance(value, Mapping):
        if all(isinstance(key, str) for key in value):
            return {key: _encode(item) for key, item in value.items()}
        return {"__dict__": [[_encode(key), _encode(item)] for key, item in value.items()]}
    if isinstance(value, tuple | range):
        return {"__tuple__": [_encode(item) for item in value]}
    if isinstance(value, list):
        return [_encode(item) for item in value]
    if isinstance(value, Path):
        return str(value)
    if value is None or isinstance(value, str | int | float):
        return value
    raise UserError(f"the config holds {value!r}, which is not plain data and cannot be stored")


def _decode(value: dict[str, Any]) -> Any:
    if "__tuple__" in value:
        return tuple(value["__tuple__"])
    return dict(value["__dict__"]) if "__dict__" in value else value
