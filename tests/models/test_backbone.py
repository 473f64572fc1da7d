import copy
import gc
import math
from importlib import import_module

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from cmt_dense import CMT, UserError
from cmt_dense.analysis.speed.naive import NaiveCMT
from cmt_dense.models.backbone.stem import Stem
from tests.helpers import TINY, using_kernels


def tiny(**options):
    """With bias tables and projections strong enough that a mistake in them shows."""
    backbone = CMT(TINY, **options)
    for name, parameter in backbone.named_parameters():
        if name.endswith("table"):
            nn.init.normal_(parameter, std=2)
        elif ".lmhsa." in name and parameter.dim() == 2:
            nn.init.normal_(parameter, std=0.3)
    return backbone


def outputs_and_gradients(model, images):
    images = images.clone().requires_grad_()
    maps = model(images)
    loss = sum(level.sin().sum() for level in maps)
    return maps, torch.autograd.grad(loss, [images, *model.parameters()])


@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(
    height=st.integers(1, 150),
    width=st.integers(1, 150),
    batch=st.integers(1, 2),
    resize=st.sampled_from(["grid", "flat"]),
    training=st.booleans(),
    max_keys=st.sampled_from([None, 1, 6]),
)
@example(height=1, width=1, batch=1, resize="grid", training=True, max_keys=None)
@example(height=1, width=1, batch=1, resize="flat", training=False, max_keys=1)
@example(height=33, width=300, batch=2, resize="grid", training=True, max_keys=7)
@example(height=161, width=95, batch=2, resize="flat", training=True, max_keys=8)
def test_any_size_matches_the_naive_form(height, width, batch, resize, training, max_keys):
    backbone = tiny(bias_resize=resize, max_keys=max_keys).double().train(training)
    images = torch.randn(batch, 3, height, width, dtype=torch.float64)
    before = copy.deepcopy(backbone)
    expected = outputs_and_gradients(NaiveCMT(copy.deepcopy(backbone)), images)

    assert_close(outputs_and_gradients(backbone, images), expected, atol=1e-6, rtol=1e-6)
    with torch.no_grad():
        maps = before(images)
    assert_close(maps, expected[0])
    for level, channels, stride in zip(maps, TINY["widths"], (4, 8, 16, 32), strict=True):
        assert level.shape == (batch, channels, *(math.ceil(s / stride) for s in (height, width)))
        assert level.is_contiguous()


def test_a_first_stage_without_blocks_matches_the_naive_form():
    backbone = CMT({**TINY, "depths": (0, 1, 1, 1)}).double()
    images = torch.randn(2, 3, 40, 70, dtype=torch.float64)
    expected = outputs_and_gradients(NaiveCMT(copy.deepcopy(backbone)), images)
    assert_close(outputs_and_gradients(backbone, images), expected, atol=1e-6, rtol=1e-6)


def test_an_odd_size_is_the_crop_of_its_zero_padded_image():
    backbone, image = tiny().eval(), torch.randn(1, 3, 37, 70)
    padded = torch.zeros(1, 3, 64, 96)
    padded[..., :37, :70] = image
    assert_close(backbone(image)[0], backbone(padded)[0][..., :10, :18])


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        sizes = [leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        self.elements = max([self.elements, *sizes])
        return result


@pytest.mark.parametrize("resize", ["grid", "flat"])
@pytest.mark.parametrize("training", [False, True])
def test_no_tensor_grows_faster_than_the_pixels(resize, training):
    def growth(model):
        sizes = []
        for side in (256, 512):
            with LargestTensor() as largest, torch.set_grad_enabled(training):
                maps = model(torch.randn(1, 3, side, side))
                if training:
                    maps[-1].sum().backward()
            sizes.append(largest.elements)
        return sizes[1] / sizes[0]

    backbone = tiny(bias_resize=resize).train(training)
    assert growth(backbone) <= 4
    assert growth(NaiveCMT(backbone)) > 10


def test_changing_sizes_leave_nothing_behind():
    def live_tensors():
        gc.collect()
        return sum(type(thing) is torch.Tensor for thing in gc.get_objects())

    backbone = tiny().eval()
    backbone(torch.randn(1, 3, 32, 32))
    before = live_tensors()
    for side in range(64, 200, 32):
        backbone(torch.randn(1, 3, side, side + 32))
    assert live_tensors() <= before


@pytest.mark.parametrize("norm", ["BN", "SyncBN"])
def test_with_cp_keeps_less_and_changes_nothing(norm):
    options = dict(drop_path_rate=0.3, norm_cfg=dict(type=norm))
    images, plain = torch.randn(2, 3, 64, 96), tiny(**options)
    checkpointed = tiny(**options, with_cp=True)
    checkpointed.load_state_dict(plain.state_dict())
    results, kept = [], []
    for model in (plain, checkpointed):
        torch.manual_seed(1)
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor, sizes=sizes: sizes.append(tensor.numel()) or tensor, lambda t: t
        ):
            results.append(outputs_and_gradients(model, images))
        kept.append(sum(sizes))
    assert_close(*results)
    assert_close(checkpointed.state_dict(), plain.state_dict())  # BatchNorm counted the batch once
    assert kept[1] < 0.7 * kept[0]


@pytest.mark.parametrize("frozen", range(-1, 5))
def test_frozen_stages_do_not_change_in_training(frozen):
    backbone = tiny(frozen_stages=frozen).train()
    before = copy.deepcopy(backbone.state_dict())
    if frozen < 4:
        sum(level.sin().sum() for level in backbone(torch.randn(2, 3, 64, 64))).backward()
        torch.optim.SGD(backbone.parameters(), lr=0.1).step()
    after = backbone.state_dict()
    for position, part in enumerate(["stem", "stages.0", "stages.1", "stages.2", "stages.3"]):
        same = all(torch.equal(before[n], after[n]) for n in before if n.startswith(part))
        assert same == (position <= frozen)


def test_norm_eval_fixes_the_statistics_but_trains_the_gains():
    backbone = tiny(norm_eval=True).train()
    before = copy.deepcopy(dict(backbone.named_buffers()))
    backbone(torch.randn(2, 3, 64, 64))[-1].sum().backward()
    assert_close(dict(backbone.named_buffers()), before)
    assert backbone.stem.norm1.weight.grad.abs().sum() > 0


def test_fewer_outputs_leave_no_parameter_without_a_gradient():
    backbone = tiny(out_indices=(0, 2))
    maps = backbone(torch.randn(2, 3, 64, 64))
    assert tuple(level.shape[1] for level in maps) == backbone.out_channels == (6, 16)
    sum(level.sum() for level in maps).backward()
    assert all(parameter.grad is not None for parameter in backbone.parameters())


def test_drop_path_rises_linearly_with_depth():
    stages = CMT(TINY, drop_path_rate=0.4).stages
    rates = [block.drop_path.drop_prob for stage in stages for block in stage.blocks]
    assert rates == pytest.approx([0, 0.1, 0.2, 0.3, 0.4])


@pytest.mark.parametrize(
    ("norm_cfg", "layer"),
    [(dict(type="GN", num_groups=2), nn.GroupNorm), (dict(type="SyncBN"), nn.SyncBatchNorm)],
)
def test_norm_cfg_replaces_every_batch_norm(norm_cfg, layer):
    backbone = tiny(norm_cfg=norm_cfg).eval()
    count = sum(isinstance(module, nn.BatchNorm2d) for module in tiny().modules())
    assert sum(isinstance(module, layer) for module in backbone.modules()) == count
    assert backbone(torch.randn(1, 3, 64, 64))[-1].isfinite().all()


@pytest.mark.parametrize("grad", [False, True])
def test_bfloat16_autocast_stays_near_float32(grad):
    backbone, images = tiny().eval(), torch.randn(1, 3, 96, 128)
    with torch.set_grad_enabled(grad), torch.autocast("cpu", torch.bfloat16):
        coarse = backbone(images)
    for level, exact in zip(coarse, backbone(images), strict=True):
        assert (level - exact).norm() < 0.1 * exact.norm()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(arch="small"), "arch must be one of"),
        (dict(arch={**TINY, "width": 3}), "got the fields"),
        (dict(arch={**TINY, "widths": (6, 13, 16, 24)}), "multiples of heads"),
        (dict(arch={**TINY, "depths": (1, 1)}), "four positive integers"),
        (dict(arch={**TINY, "native_size": 50}), "multiple of 32"),
        (dict(arch={**TINY, "reductions": (8, 8, 2, 1)}), "must divide"),
        (dict(bias_resize="nearest"), "bias_resize"),
        (dict(max_keys=0), "max_keys"),
        (dict(max_keys=16.0), "max_keys"),
        (dict(out_indices=(4,)), "out_indices"),
        (dict(frozen_stages=5), "frozen_stages"),
        (dict(drop_path_rate=1), "drop_path_rate"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(UserError, match=message):
        CMT(**options)


def test_a_channels_last_array_is_explained():
    with pytest.raises(UserError, match=r"takes \[batch, 3, height, width\]"):
        tiny()(torch.zeros(1, 64, 64, 3))


@pytest.mark.parametrize("library", ["mmengine", "mmdet", "mmseg"])
@pytest.mark.parametrize("name", ["CMT", "cmt_dense.CMT"])
def test_every_registry_builds_it(library, name):
    registry = import_module(f"{library}.registry").MODELS
    assert isinstance(registry.build(dict(type=name, arch=TINY)), CMT)


@pytest.mark.usefixtures("plain")
def test_training_keeps_two_wide_maps_of_a_block_and_counts_the_batch_once():
    irffn, x = tiny().stages[3].blocks[0].irffn, torch.randn(2, 24, 5, 5, requires_grad=True)
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: shapes.append(t.shape) or t, lambda t: t
    ):
        loss = irffn(x).sum()
    for _ in range(2):
        loss.backward(retain_graph=True)
    assert shapes.count((2, 48, 5, 5)) == 2
    assert irffn.expand_norm.num_batches_tracked == irffn.depthwise_norm.num_batches_tracked == 1


@pytest.mark.parametrize(("small_map", "runs"), [(2 * 48 * 5 * 5, 2), (2 * 48 * 5 * 5 + 1, 1)])
def test_training_does_not_recompute_a_small_map(monkeypatch, small_map, runs):
    monkeypatch.setattr("cmt_dense.models.backbone.recompute._SMALL_MAP", small_map)
    irffn, calls = tiny().stages[3].blocks[0].irffn, []
    irffn.expand_norm.register_forward_pre_hook(lambda *_: calls.append(None))
    irffn(torch.randn(2, 24, 5, 5)).sum().backward()
    assert len(calls) == runs


@pytest.mark.parametrize(("small_map", "is_kept"), [(0, False), (2**10, True)])
@pytest.mark.usefixtures("plain")
def test_training_keeps_the_joined_heads_of_a_small_map_only(monkeypatch, small_map, is_kept):
    monkeypatch.setattr("cmt_dense.models.backbone.recompute._SMALL_MAP", small_map)
    backbone, joined, kept = tiny(), [], []
    backbone.stages[3].blocks[0].lmhsa.proj.register_forward_pre_hook(
        lambda _, inputs: joined.append(inputs[0])
    )
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        backbone(torch.randn(2, 3, 64, 64))
    assert (joined[0].data_ptr() in {tensor.data_ptr() for tensor in kept}) == is_kept


@pytest.mark.parametrize(
    ("mode", "kernels", "max_keys"),
    [
        pytest.param("fused", "", 9, marks=pytest.mark.full),
        pytest.param("train", "off", None, marks=pytest.mark.full),
        ("with_cp", "", None),
    ],
)
def test_it_compiles_as_one_graph_for_all_sizes(mode, kernels, max_keys):
    backbone, graphs = tiny(with_cp=mode == "with_cp", out_indices=(0, 1), max_keys=max_keys), []
    torch.compiler.reset()
    if mode == "fused":
        backbone.eval().fuse()
    compiled = torch.compile(
        backbone,
        backend=lambda graph, _: graphs.append(graph) or graph,
        fullgraph=True,
        dynamic=True,
    )
    for size in [(130, 200), (97, 161), (256, 160)]:
        images = torch.randn(2, 3, *size)
        with using_kernels(kernels):
            assert_close(compiled(images), backbone(images), atol=1e-4, rtol=1e-4)
    assert len(graphs) == 1


def test_compiled_blocks_share_their_code_and_keep_their_names():
    arch = {**TINY, "depths": (1, 1, 8, 1)}
    backbone, graphs = CMT(arch, out_indices=(2,), drop_path_rate=0.2).double(), []
    compiled = copy.deepcopy(backbone).compile_blocks(
        backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True
    )
    for size in [(130, 200), (97, 161)]:
        results = []
        for model in (compiled, backbone):
            torch.manual_seed(1)
            results.append(outputs_and_gradients(model, torch.randn(2, 3, *size).double()))
        assert_close(*results, atol=1e-6, rtol=1e-6)
    assert_close(compiled.state_dict(), backbone.state_dict())
    assert len(graphs) == 3  # for ten blocks and two sizes


def test_a_replaced_activation_of_the_stem_is_used():
    stem = Stem(3, 4, dict(type="BN")).eval()
    stem.act1 = torch.nn.Hardtanh(0, 1e-9)
    torch.testing.assert_close(*(stem(torch.randn(1, 3, 8, 8)) for _ in range(2)))
