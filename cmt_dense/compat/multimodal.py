"""Keeps mmpretrain importable beside a current transformers.

If transformers is installed, mmpretrain 1.2.0 imports its multimodal models, which fail with a
TypeError. That breaks mmdet too, since it imports mmpretrain wherever that is installed. Can go
when mmpretrain has caught up with transformers.
"""

import sys
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

_PACKAGE = "mmpretrain.models.multimodal"
_DROPPED_NAME = b"apply_chunking_to_forward"


def install() -> None:
    """Replaces the multimodal package with an empty module, if transformers is too new for it.

    It reads the source of transformers to find out, since importing it would take seconds.
    """
    if _PACKAGE in sys.modules or find_spec("mmpretrain") is None:
        return
    if (spec := find_spec("transformers")) is None or spec.origin is None:
        return
    source = Path(spec.origin).with_name("modeling_utils.py")
    if source.is_file() and _DROPPED_NAME not in source.read_bytes():
        sys.modules[_PACKAGE] = ModuleType(_PACKAGE)
