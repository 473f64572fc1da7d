"""Parsers for one option's value. Each takes a command-line word or a Python value."""

import math
import os
import re
from contextlib import suppress
from functools import partial
from typing import Any


def _whole(value: object, least: int, limit: float, wanted: str) -> int:
    value = int(value) if isinstance(value, float) and value.is_integer() else value
    if not (str(value).isdecimal() and least <= int(str(value)) < limit):
        raise ValueError(f"must be {wanted}")
    return int(str(value))


positive_int = partial(_whole, least=1, limit=math.inf, wanted="a whole number above 0")
count = partial(_whole, least=0, limit=math.inf, wanted="a whole number, 0 or more")
mask_value = partial(_whole, least=0, limit=2**16, wanted=f"from 0 to {2**16 - 1}")
band = partial(_whole, least=1, limit=2**16, wanted="the number of a band, counted from 1")
seed = partial(_whole, least=0, limit=2**31, wanted=f"from 0 to {2**31 - 1}")


def share(value: object) -> float:
    if not re.fullmatch(r"0?\.\d*[1-9]\d*", str(value)):
        raise ValueError("must be between 0 and 1, such as 0.2")
    return float(str(value))


def fraction(value: Any) -> float:
    with suppress(ValueError):
        if 0 <= float(value) <= 1:
            return float(value)
    raise ValueError("must be from 0 to 1")


def positive_float(value: Any) -> float:
    with suppress(ValueError):
        if 0 < float(value) < math.inf:
            return float(value)
    raise ValueError("must be a number above 0, such as 1e-4")


def pattern(value: object) -> str:
    try:
        return re.compile(str(getattr(value, "pattern", value))).pattern
    except re.error as error:
        raise ValueError(f"must be a regular expression ({error})") from None


def word(value: object) -> str:
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)


def duration(value: object) -> float:
    """Returns the seconds in a duration such as 90, 45m, 1h30m or 1:30:00."""
    text = str(value)
    number = r"(\d+(?:\.\d+)?)"
    match = re.fullmatch(rf"(?:{number}d)?(?:{number}h)?(?:{number}m(?:in)?)?(?:{number}s?)?", text)
    match = match or re.fullmatch(r"()(\d+):(\d\d):(\d\d)", text)
    parts = zip(match.groups(), (86400, 3600, 60, 1), strict=True) if match else ()
    seconds = sum(float(part or 0) * unit for part, unit in parts)
    if not seconds or re.search(r"[dhmn][\d.]+$", text):  # 1h30 lacks its last unit
        raise ValueError("must be a time such as 90s, 45m or 1h30m")
    return seconds
