"""Gives Python 3.14 back `pkgutil.find_loader`, with which mmengine and mmcv look for `mmcv._ext`.

Can go when both use `importlib.util.find_spec`.
"""

import pkgutil
from importlib.util import find_spec


def install() -> None:
    vars(pkgutil).setdefault("find_loader", lambda name: getattr(find_spec(name), "loader", None))
