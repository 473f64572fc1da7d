"""Ultralytics' data.yaml and Darknet's obj.data, which name the classes and the splits."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import yaml

from cmt_dense.data.files import existing, read_bytes, read_lines, tails
from cmt_dense.data.names import split_called, split_named_in
from cmt_dense.errors import UserError

YAML_SUFFIXES = (".yaml", ".yml")
SETTINGS_SUFFIXES = (*YAML_SUFFIXES, ".data")
_MOST_CLASSES = 100_000


@dataclass(frozen=True)
class Settings:
    path: Path
    values: dict[str, Any]

    @classmethod
    def read(cls, path: Path) -> Self:
        if path.suffix.lower() not in YAML_SUFFIXES:
            pairs = (line.partition("=") for line in read_lines(path) if not line.startswith("#"))
            return cls(path, {key.strip(): value.strip() for key, _, value in pairs})
        try:
            # Every scalar stays text, so classes named `no` and `007` keep their names.
            values = yaml.load(read_bytes(path), yaml.BaseLoader)
        except (yaml.YAMLError, RecursionError) as error:
            cause = " ".join(str(error).split())
            raise UserError(f"{path}: not readable as YAML ({cause})") from error
        if not isinstance(values, dict):
            raise UserError(f"{path}: not a YOLO data file, which maps `train`, `val` and `names`")
        return cls(path, values)

    def split_keys(self) -> dict[str, str]:
        listed = (key for key, value in self.values.items() if value not in ("", "null", "~", []))
        return {split: key for key in listed if (split := split_named_in(key))}

    def names_file(self) -> Path | None:
        names = self.values.get("names")
        return self.require("names", names) if names and isinstance(names, str) else None

    def names(self) -> dict[int, str] | None:
        names, field = self.values.get("names"), "nc" if "nc" in self.values else "classes"
        count = str(self.values.get(field, ""))
        if file := self.names_file():
            names = {str(label): name for label, name in read_names(file).items()}
        if not names:
            is_counted = count.isdecimal() and int(count) <= _MOST_CLASSES
            return {label: str(label) for label in range(int(count))} if is_counted else None
        if isinstance(names, list):
            names = {str(label): name for label, name in enumerate(names)}
        if not all(key.isdecimal() and isinstance(name, str) for key, name in names.items()):
            raise UserError(
                f"{self.path}: `names` must list the classes, or map their numbers to them"
            )
        if count.isdecimal() and int(count) != len(names):
            raise UserError(
                f"{self.path}: `{field}` is {count}, but `names` has {len(names)} classes"
            )
        return {int(key): name for key, name in names.items()}

    def entries(self, key: str) -> list[str]:
        entries = self.values.get(key, [])
        entries = entries if isinstance(entries, list) else [entries]
        if not all(isinstance(entry, str) for entry in entries):
            raise UserError(f"{self.path}: `{key}` must be a path, or a list of paths")
        return entries

    def require(self, key: str, entry: str) -> Path:
        if (found := self.resolve(entry)) is None:
            under = f" under {root}" if (root := self.values.get("path")) else ""
            raise UserError(f"{self.path}: `{key}` names {entry}, which does not exist{under}")
        return found

    def resolve(self, entry: str) -> Path | None:
        """`path` wins, as in Ultralytics. Where it is another machine's, the file's folder does."""
        root = str(self.values.get("path") or "").replace("\\", "/")
        if root and (base := existing(Path(os.path.normpath(self.path.parent / root)))):
            found = resolve(base, entry)
            # `path: ..` or `path: ../datasets` may lead somewhere by chance.
            if found or base.is_relative_to(self.path.parent):
                return found
        return resolve(self.path.parent, entry)


def resolve(folder: Path, entry: str) -> Path | None:
    """Roboflow puts a needless ../ in front, and other tools the path on their own machine."""
    entry = entry.replace("\\", "/")
    for candidate in (entry.removeprefix("../"), entry):
        if found := existing(Path(os.path.normpath(folder / candidate))):
            return found
    for tail in tails(entry):
        if found := existing(folder / tail):
            return found
        # A shorter tail would be a guess, at another split's images or at a namesake.
        if split_called(tail.partition("/")[0]) or existing(folder / Path(tail).parent):
            break
    return None


def read_names(path: Path) -> dict[int, str]:
    """A class's number is its line's, so a blank line uses one up."""
    return {label: name for label, name in enumerate(read_lines(path)) if name}
