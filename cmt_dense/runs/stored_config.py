"""Stores a config as JSON, for run.json and every checkpoint. Reading it executes nothing."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cmt_dense.errors import UserError

if TYPE_CHECKING:  # the small install has no OpenMMLab
    from mmengine.config import Config

FORMAT_VERSION = 1


def dump_config(cfg: "Config", folder: Path) -> str:
    document = {
        "format": FORMAT_VERSION,
        "name": Path(cfg.filename or "config").stem,
        "folder": str(folder.resolve()),
        "config": encode(cfg.to_dict()),
    }
    return json.dumps(document, indent=1) + "\n"


def parse_config(text: str | bytes, source: Path) -> "Config":
    """Parses a stored config. If the run has moved, its paths follow it to `source`'s folder."""
    from mmengine.config import Config

    with blaming_damage(source):
        document = json.loads(text, object_hook=decode)
        require_known_format(document["format"], source)
        name = Path(document["name"]).name
        values = dict(document["config"])
    old = document.get("folder")
    new = source.parent.resolve()
    if old and old != str(new):
        values = _moved(values, old, str(new))
        # If the data moved together with the run, it has the same path relative to the run.
        for data in (values.get("data_folder"), *(values.get("more_data") or ())):
            if data and not Path(data).exists():
                nearby = os.path.normpath(new / os.path.relpath(data, old))
                values = _moved(values, data, nearby) if Path(nearby).exists() else values
    values["work_dir"] = str(source.parent)
    return Config(values, cfg_text="\n", filename=str(source.parent / f"{name}.py"))


@contextmanager
def blaming_damage(source: object) -> Iterator[None]:
    """Reports an error from parsing stored JSON as a `UserError` that calls `source` damaged."""
    try:
        yield
    except UserError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise UserError(f"{source}: damaged ({error!r})") from error


def require_known_format(version: object, source: object, known: int = FORMAT_VERSION) -> None:
    if version != known:
        raise UserError(f"{source}: has format {version}, from a newer cmt-dense. Please upgrade")


def _moved(value: Any, old: str, new: str) -> Any:
    if isinstance(value, dict):
        return {key: _moved(item, old, new) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_moved(item, old, new) for item in value)
    if isinstance(value, str) and (value == old or value.startswith(old + os.sep)):
        return new + value.removeprefix(old)
    return value


def encode(value: Any) -> Any:
    """Returns `value` as JSON data, with tags on tuples and on dicts whose keys are not strings.

    JSON would turn a tuple into a list, and mmcv's transforms tell the two apart.
    """
    if isinstance(value, Mapping):
        if all(isinstance(key, str) for key in value):
            return {key: encode(item) for key, item in value.items()}
        return {"__dict__": [[encode(key), encode(item)] for key, item in value.items()]}
    if isinstance(value, tuple | range):
        return {"__tuple__": [encode(item) for item in value]}
    if isinstance(value, list):
        return [encode(item) for item in value]
    if isinstance(value, Path):
        return str(value)
    if value is None or isinstance(value, str | int | float):
        return value
    raise UserError(f"the config holds {value!r}, which is not plain data and cannot be stored")


def decode(value: dict[str, Any]) -> Any:
    if "__tuple__" in value:
        return tuple(value["__tuple__"])
    return dict(value["__dict__"]) if "__dict__" in value else value
