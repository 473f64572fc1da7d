from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cmt_dense.analysis.scaling import scale_arch
from cmt_dense.models import VARIANTS
from cmt_dense.tasks import task_of
from cmt_dense.tasks.setup import load_config
from tests.helpers import cli, metrics_of, quick_train


@settings(max_examples=100, derandomize=True)
@given(st.sampled_from(list(VARIANTS)), st.floats(-8, 8))
def test_any_phi_gives_a_valid_variant_within_rounding_of_the_rule(name, phi):
    base, arch = VARIANTS[name], scale_arch(name, phi)  # Arch checks itself
    assert scale_arch(name, 0) == base
    assert abs(arch.widths[3] - base.widths[3] * 1.3**phi) <= arch.heads[3]
    assert abs(arch.depths[2] - base.depths[2] * 1.2**phi) <= 0.5
    assert abs(arch.native_size - base.native_size * 1.15**phi) <= 16


@pytest.mark.parametrize(
    ("base", "data", "figure"),
    [
        ("classifier_cmt_ti_small", "cells", "accuracy/top1"),
        ("retinanet_cmt_ti_small", "shapes", "coco/bbox_mAP"),
        ("transposed_cmt_ti_small", "masks", "mIoU"),
    ],
)
def test_a_scaled_config_trains(base, data, figure, request):
    assert cli("analyze", "scale", "--phi", -6.5, "--config", base, "--out", "new.py") == 0
    assert load_config("new.py").model.backbone.arch.widths == (8, 16, 32, 64)
    assert quick_train("new.py", request.getfixturevalue(data), "run") == 0
    assert figure in metrics_of("run")


def test_a_scaled_classifier_takes_its_size_and_drops_the_published_weights(capsys):
    assert cli("analyze", "scale", "--phi", 2, "--out", "new.py") == 0
    cfg, text = load_config("new.py"), Path("new.py").read_text()
    assert (task_of(cfg).image_size(cfg), cfg.published_weights) == ((288, 288), None)
    assert cli("analyze", "scale", "--phi", 1, "--out", "new.py") == 2
    assert "--overwrite" in capsys.readouterr().err
    assert Path("new.py").read_text() == text
