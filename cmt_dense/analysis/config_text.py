"""Writes a config that states only what differs from its base."""

from collections.abc import Mapping
from keyword import iskeyword
from typing import Any

_LINE_LENGTH = 100
_INDENT = "    "


def differences(base: Mapping[str, Any], changed: Mapping[str, Any]) -> dict[str, Any]:
    """What mmengine must merge into `base` to give `changed`, which has all of its keys."""
    found = {}
    for key, value in changed.items():
        if key in base and base[key] == value:
            continue
        if isinstance(value, Mapping) and key in base:
            old = base[key]
            merges = isinstance(old, Mapping) and old.keys() <= value.keys()
            value = differences(old, value) if merges else {"_delete_": True, **value}
        found[key] = value
    return found


def assignments(values: Mapping[str, Any]) -> str:
    return "".join(f"{_wrapped(f'{name} = ', value, '')}\n" for name, value in values.items())


def literal(value: Any) -> str:
    if isinstance(value, str):
        # mmengine expands {{…}} anywhere in a config's text, even inside a string.
        text = ascii(value).replace("{", r"\x7b")
        return text if '"' in text else f'"{text[1:-1]}"'
    if not isinstance(value, Mapping | list | tuple):
        return repr(value)
    opening, items, closing = _taken_apart(value)
    comma = "," * (isinstance(value, tuple) and len(value) == 1)
    return opening + ", ".join(label + literal(item) for label, item in items) + comma + closing


def _wrapped(label: str, value: Any, indent: str) -> str:
    line = indent + label + literal(value)
    if len(line) < _LINE_LENGTH or not isinstance(value, Mapping | list | tuple):
        return line
    opening, items, closing = _taken_apart(value)
    body = "".join(f"{_wrapped(*item, indent + _INDENT)},\n" for item in items)
    return f"{indent}{label}{opening}\n{body}{indent}{closing}"


def _taken_apart(value: Any) -> tuple[str, list[tuple[str, Any]], str]:
    """The opening bracket, each item with what precedes it, and the closing bracket."""
    if not isinstance(value, Mapping):
        opening, closing = ("[", "]") if isinstance(value, list) else ("(", ")")
        return opening, [("", item) for item in value], closing
    if all(str(key).isidentifier() and not iskeyword(key) for key in value):
        return "dict(", [(f"{key}=", item) for key, item in value.items()], ")"
    return "{", [(f"{literal(key)}: ", item) for key, item in value.items()], "}"
