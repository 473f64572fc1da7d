import warnings
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from cmt_dense import CMT, UserError
from cmt_dense.models.weights import convert_published
from tests import published
from tests.helpers import TINY, serving


def load(source, arch="ti", prefix=None, **options):
    init_cfg = dict(type="Pretrained", checkpoint=source, prefix=prefix)
    backbone = CMT(arch, init_cfg=init_cfg, **options)
    backbone.init_weights()
    return backbone


@pytest.fixture
def state():
    return published.weights("ti")


def prefixed(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


@pytest.mark.parametrize(
    "layout",
    [
        lambda state: state,
        lambda state: {"model": prefixed("module.", state)},
        lambda state: {"model": state, "model_ema": {n: t * 0 for n, t in state.items()}},
        lambda state: {
            "state_dict": {
                **prefixed("backbone.", convert_published(state)),
                "neck.w": torch.ones(1),
            }
        },
    ],
    ids=["bare", "saved under DDP", "with EMA", "whole detector"],
)
def test_layouts(state, layout):
    torch.save(layout(state), "weights.pth")
    assert_close(dict(load("weights.pth").state_dict()), convert_published(state))


def test_prefix_picks_a_part(state):
    torch.save(prefixed("teacher.", state), "weights.pth")
    assert_close(load("weights.pth", prefix="teacher").stem.conv1.bias, state["stem_conv1.bias"])


def test_stages_that_are_not_built_are_not_needed(state):
    backbone = load(published.save("weights.pth", state), out_indices=(1,))
    assert_close(backbone.stages[1].position_bias.table, state["relative_pos_b"])


def test_url_is_fetched_once(state, tmp_path):
    published.save("cmt_tiny.pth", state)
    with serving(tmp_path) as url:
        load(f"{url}/cmt_tiny.pth")
        Path("cmt_tiny.pth").unlink()
        assert_close(load(f"{url}/cmt_tiny.pth").stem.conv1.bias, state["stem_conv1.bias"])


def test_failed_download_names_the_flag(tmp_path):
    with (
        serving(tmp_path) as url,
        pytest.raises(UserError, match=r"absent\.pth.*404.*--pretrained"),
    ):
        load(f"{url}/absent.pth")


def test_an_error_page_does_not_stay_in_the_cache(state, tmp_path):
    Path("cmt_tiny.pth").write_text("<html>Please sign in</html>")
    with serving(tmp_path) as url:
        with pytest.raises(UserError, match="--pretrained"):
            load(f"{url}/cmt_tiny.pth")
        published.save("cmt_tiny.pth", state)
        assert_close(load(f"{url}/cmt_tiny.pth").stem.conv1.bias, state["stem_conv1.bias"])


def test_another_variant_is_named(state):
    with pytest.raises(UserError, match=r"tiny\.pth: holds CMT-Ti .* the model is CMT-XS"):
        load(published.save("tiny.pth", state), arch="xs")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: s.pop("blocks_c.3.attn.k.weight"), r"1 missing \(stages.2.blocks.3.lmhsa.k"),
        (lambda s: s.update(extra=torch.ones(1)), r"1 unexpected \(extra\)"),
        (lambda s: s.update(relative_pos_d=torch.ones(8, 9, 9)), r"is \[8, 9, 9\], not \[8, 25"),
    ],
)
def test_a_partial_fit_is_an_error_and_loads_nothing(state, change, message):
    change(state)
    backbone = CMT(
        "ti", init_cfg=dict(type="Pretrained", checkpoint=published.save("w.pth", state))
    )
    before = backbone.stem.conv1.weight.clone()
    with pytest.raises(UserError, match=f"w.pth: holds CMT-Ti.*{message}"):
        backbone.init_weights()
    assert torch.equal(backbone.stem.conv1.weight, before)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"layer1.0.conv1.weight": torch.ones(1)}, "not CMT weights.*layer1.0.conv1.weight"),
        ({"epoch": 3}, "holds no weights, only epoch"),
        ([1, 2], "holds a list"),
    ],
)
def test_other_files_are_described(contents, message):
    torch.save(contents, "other.pth")
    with pytest.raises(UserError, match=f"other.pth: {message}"):
        load("other.pth")


@pytest.mark.parametrize("source", ["ti", "file", "flag"])
def test_one_call_gives_a_loaded_backbone(source, state):
    cache = Path(torch.hub.get_dir(), "checkpoints")  # where a download would be
    cache.mkdir(parents=True)
    file = Path(published.save(cache / "cmt_tiny.pth", state))
    if source == "flag":
        (backbone := CMT("ti", pretrained=True)).init_weights()
    else:
        backbone = CMT.from_pretrained(file if source == "file" else source, out_indices=(0,))
    assert torch.equal(backbone.stem.conv2.weight, state["stem_conv2.weight"])
    with warnings.catch_warnings(action="error"):
        backbone(torch.zeros(2, 3, 32, 32))


@pytest.mark.parametrize("pretrained", ["weights.pth", Path("weights.pth"), True])
def test_weights_that_were_named_but_never_loaded_get_one_warning(pretrained):
    backbone, images = CMT("ti", pretrained=pretrained, out_indices=(0,)), torch.zeros(2, 3, 32, 32)
    with pytest.warns(UserWarning, match="running on random weights.*init_weights"):
        backbone(images)
    with warnings.catch_warnings(action="error"):
        backbone(images)


@pytest.mark.parametrize("channels", [1, 2, 4, 7])
def test_other_channel_counts_see_grey_as_rgb_does(channels):
    file = published.save("weights.pth", published.weights("ti"))
    rgb, other = (
        CMT.from_pretrained(file, in_channels=count, out_indices=(0,)).eval()
        for count in (3, channels)
    )
    grey = torch.randn(1, 1, 32, 32)
    found, expected = other(grey.expand(1, channels, 32, 32)), rgb(grey.expand(1, 3, 32, 32))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert other.stem.conv1.weight.abs().sum(dim=(0, 2, 3)).min() > 0  # no band is ignored
    torch.save(other.state_dict(), "own.pth")
    assert CMT.from_pretrained("own.pth", out_indices=(0,)).in_channels == channels


def test_feature_info_describes_the_maps_that_are_returned():
    backbone = CMT(TINY, out_indices=(1, 3))
    maps, info = backbone(torch.zeros(2, 3, 64, 64)), backbone.feature_info
    assert info.channels() == [level.shape[1] for level in maps]
    assert info.reduction() == [64 // level.shape[2] for level in maps]
    assert (info.channels(0), info[-1]["reduction"], len(info)) == (6, 32, 4)
    assert list(map(backbone.get_submodule, info.module_name())) == list(backbone.stages[1::2])
