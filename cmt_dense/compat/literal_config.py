"""Keeps text such as `{{fileDirname}}` as it is, in a config that is written out as Python.

mmengine expands it on loading, even inside a string. Can go when `Config.dump` escapes it.
"""

import re
from copy import deepcopy

from mmengine.config import Config


class _LiteralConfig(Config):
    @property
    def pretty_text(self) -> str:
        # Outside a string, two braces never meet: a dict cannot be a key.
        return re.sub(r"\{(?=\{)", r"\\x7b", super().pretty_text)


def literal(cfg: Config, formatted: bool = True) -> Config:
    """A copy whose text loads as the same values. Formatting that text takes a second."""
    copy: Config = _LiteralConfig.__new__(_LiteralConfig)
    vars(copy).update(vars(deepcopy(cfg)), _format_python_code=formatted)
    return copy
