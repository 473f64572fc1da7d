import time

from mmengine.registry import DefaultScope

from cmt_dense.runner.runner import build_runner
from tests.helpers import configured, tiny_config


def test_two_runs_of_one_name_in_one_second_keep_their_own_scopes(shapes, masks, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1e9)
    scopes = []
    for base, data in (("retinanet_cmt_ti_small", shapes), ("transposed_cmt_ti_small", masks)):
        build_runner(configured(tiny_config(".", base), data=data).cfg)
        scopes.append(DefaultScope.get_current_instance().scope_name)
    assert scopes == ["mmdet", "mmseg"]
