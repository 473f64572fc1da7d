from importlib import import_module

import pytest
from mmengine.config import config as stock


@pytest.mark.parametrize(
    "base", ["mmdet::_base_/default_runtime.py", "mmseg::_base_/default_runtime.py"]
)
def test_a_base_is_found_where_mmengine_would_find_it_without_the_index(base, monkeypatch):
    scope, _, name = base.partition("::")
    expected = stock._get_external_cfg_base_path(import_module(scope).__path__[0], name)
    monkeypatch.setattr(stock, "_get_external_cfg_path", pytest.fail)
    assert stock.Config._get_cfg_path(base, "mine.py") == (expected, scope)


def test_a_missing_base_is_still_mmengines_error():
    with pytest.raises(FileNotFoundError, match="nothing"):
        stock.Config._get_cfg_path("mmseg::_base_/nothing.py", "mine.py")
