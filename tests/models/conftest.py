import pytest


@pytest.fixture(autouse=True)
def _tiny_maps_are_recomputed(monkeypatch):
    # So that these tests take the path of full-size images.
    monkeypatch.setattr("cmt_dense.models.backbone.recompute._SMALL_MAP", 0)
