"""Each operator, through mmcv's public function, against a slow and obvious form."""

import math
from functools import partial
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from mmcv import ops
from mmcv.ops import multi_scale_deform_attn as deformable
from torch.testing import assert_close
from torch.utils.data import DataLoader
from torchvision.ops import box_iou

from cmt_dense.compat.roi_extractor import Float32RoIExtractor
from cmt_dense.errors import MissingOperatorError


def random_boxes(count):
    corners = torch.rand(count, 2) * 40
    return torch.cat([corners, corners + 2 + torch.rand(count, 2) * 30], dim=1), torch.rand(count)


def slow_nms(boxes, scores, decay, min_score, offset):
    def iou(a, b):
        sides = [min(a[i + 2], b[i + 2]) - max(a[i], b[i]) + offset for i in (0, 1)]
        overlap = max(sides[0], 0) * max(sides[1], 0)
        areas = [(box[2] - box[0] + offset) * (box[3] - box[1] + offset) for box in (a, b)]
        return overlap / (sum(areas) - overlap)

    boxes, live, kept = boxes.tolist(), dict(enumerate(scores.tolist())), {}
    while live:
        best = max(live, key=live.get)
        kept[best] = live.pop(best)
        live = {i: score * decay(iou(boxes[best], boxes[i])) for i, score in live.items()}
        live = {i: score for i, score in live.items() if score >= min_score}
    return kept


@pytest.mark.parametrize("offset", [0, 1])
def test_nms(device, offset):
    boxes, scores = random_boxes(80)
    _, kept = ops.nms(boxes.to(device), scores.to(device), 0.4, offset=offset)
    assert kept.tolist() == list(slow_nms(boxes, scores, lambda iou: iou <= 0.4, 1e-9, offset))


@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize(
    ("method", "decay"),
    [
        ("naive", lambda iou: iou < 0.3),
        ("linear", lambda iou: 1 if iou < 0.3 else 1 - iou),
        ("gaussian", lambda iou: math.exp(-(iou**2) / 0.5)),
    ],
)
def test_soft_nms(device, method, decay, offset):
    boxes, scores = random_boxes(80)
    dets, kept = ops.soft_nms(boxes.to(device), scores.to(device), 0.3, 0.5, 0.05, method, offset)
    expected = slow_nms(boxes, scores, decay, 0.05, offset)
    assert kept.tolist() == list(expected)
    assert dets[:, 4].tolist() == pytest.approx(list(expected.values()), abs=1e-5)
    assert torch.equal(dets[:, :4].cpu(), boxes[list(expected)])


@pytest.mark.parametrize("suppress", [ops.nms, ops.soft_nms])
def test_no_boxes(device, suppress):
    dets, kept = suppress(torch.zeros(0, 4, device=device), torch.zeros(0, device=device), 0.5)
    assert (dets.shape, kept.shape) == ((0, 5), (0,))


def test_nms_takes_bfloat16_scores(device):
    boxes, scores = (tensor.to(device) for tensor in random_boxes(20))
    scores = scores.bfloat16()
    assert torch.equal(ops.nms(boxes, scores, 0.4)[1], ops.nms(boxes, scores.float(), 0.4)[1])


def test_roi_align_and_its_gradient(device):
    features = torch.randn(2, 3, 16, 20, device=device, requires_grad=True)
    rois = torch.tensor([[0, 3.3, 4.1, 30.2, 25.7], [1, 10, 2, 17.5, 29]], device=device)
    found = ops.roi_align(features, rois, (3, 4), 0.5, 2, "avg", True)

    expected = []
    for image, left, top, right, bottom in rois.tolist():
        xs = left + (right - left) * (torch.arange(8, device=device) + 0.5) / 8
        ys = top + (bottom - top) * (torch.arange(6, device=device) + 0.5) / 6
        grid = torch.stack(torch.meshgrid(xs / 20 - 1, ys / 16 - 1, indexing="xy"), dim=-1)
        samples = F.grid_sample(features[None, int(image)], grid[None], align_corners=False)
        expected.append(F.avg_pool2d(samples, 2))
    assert_same_with_gradients(found, torch.cat(expected), [features])


def assert_same_with_gradients(found, expected, inputs):
    assert_close(found, expected, atol=1e-5, rtol=1e-4)
    upstream = torch.randn_like(found)
    grads = [torch.autograd.grad(output, inputs, upstream) for output in (found, expected)]
    assert_close(*grads, atol=1e-4, rtol=1e-4)


def test_nms_match_groups_each_box_under_the_first_that_suppresses_it():
    boxes, scores = random_boxes(60)
    groups = ops.nms_match(torch.cat([boxes, scores[:, None]], dim=1), 0.3)
    kept = ops.nms(boxes, scores, 0.3)[1]
    assert [group[0] for group in groups] == kept.tolist()
    assert sorted(torch.cat(groups).tolist()) == list(range(60))
    owners = (box_iou(boxes, boxes[kept]) >= 0.3).int().argmax(dim=1)
    assert all((owners[group] == number).all() for number, group in enumerate(groups))


def sampled(maps, x, y):
    """Bilinear samples of [batch, channels, height, width], with zeros outside."""
    height, width = maps.shape[2:]
    grid = torch.stack([2 * x / (width - 1) - 1, 2 * y / (height - 1) - 1], dim=-1)
    return F.grid_sample(maps, grid, align_corners=True)


@pytest.mark.parametrize("version", ["first", "modulated", "with a finer level's offsets"])
def test_deformable_convolution(device, version):
    more = 2 if "finer" in version else 1
    shapes = [(2, 4, 5, 6), (2, 18, 5 * more, 6), (3, 4, 3, 3), (2, 9, 5 * more, 6), (3,)]
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    x, offsets, weight, mask, bias = moved = [each.to(device) for each in inputs]
    if version == "first":
        found = ops.deform_conv2d(x, offsets, weight, 1, 1)
        inputs, mask, bias = inputs[:3], torch.ones_like(mask), torch.zeros_like(bias)
    else:
        found = ops.modulated_deform_conv2d(x, offsets, mask, weight, bias, 1, 1)
    offsets = moved[1].flatten(1)[:, : 18 * 30].view(2, 9, 2, 5, 6)
    mask = mask.flatten(1)[:, : 9 * 30].view(2, 9, 1, 5, 6)
    rows, columns = torch.arange(5, device=device)[:, None], torch.arange(6, device=device)
    expected = bias[:, None, None]
    for tap, (down, across) in enumerate(product(range(3), repeat=2)):
        places = columns + across - 1 + offsets[:, tap, 1], rows + down - 1 + offsets[:, tap, 0]
        values = sampled(x, *places) * mask[:, tap]
        expected = expected + torch.einsum("oc,bchw->bohw", weight[:, :, down, across], values)
    assert_same_with_gradients(found, expected, inputs)


@pytest.mark.parametrize("samples", [0, 2])
def test_deformable_pooling_is_roi_align_of_each_moved_bin(device, samples):
    features = torch.randn(2, 3, 9, 12, dtype=torch.float64, requires_grad=True)
    rois = torch.cat([torch.randint(2, (7, 1)), random_boxes(7)[0] - 6], dim=1).double()
    offsets = torch.randn(7, 2, 2, 3, dtype=torch.float64, requires_grad=True)

    def pool(features, offsets):
        moved = (each.to(device) for each in (features, rois, offsets))
        return ops.deform_roi_pool(*moved, (2, 3), 0.25, samples, 0.1).cpu()

    sizes = rois[:, 3:] - rois[:, 1:3]
    bins = sizes / torch.tensor([3, 2])
    expected = torch.empty(7, 3, 2, 3, dtype=torch.float64)
    for row, column in product(range(2), range(3)):
        start = rois[:, 1:3] + bins * torch.tensor([column, row])
        start = start + 0.1 * sizes * offsets[:, :, row, column].detach()
        boxes = torch.cat([rois[:, :1], start, start + bins], dim=1)
        expected[:, :, row, column] = ops.roi_align(features, boxes, 1, 0.25, samples)[:, :, 0, 0]
    assert_same_with_gradients(pool(features, offsets), expected, [features])
    assert torch.autograd.gradcheck(partial(pool, features.detach()), [offsets], fast_mode=True)


def test_carafe(device):
    inputs = [torch.randn(s, requires_grad=True) for s in ((2, 4, 3, 5), (2, 2 * 9, 6, 10))]
    features, kernels = inputs
    found = ops.carafe(features.to(device), kernels.to(device), 3, 2, 2).cpu()
    windows = F.interpolate(F.unfold(features, 3, padding=1).view(2, -1, 3, 5), scale_factor=2)
    weighted = windows.view(2, 2, 2, 9, 6, 10) * kernels.view(2, 2, 1, 9, 6, 10)
    assert_same_with_gradients(found, weighted.sum(dim=3).flatten(1, 2), inputs)


def test_masked_convolution(device):
    layer = ops.MaskedConv2d(3, 4, 3, padding=1).to(device)
    x, mask = torch.randn(1, 3, 5, 6, device=device), torch.rand(1, 5, 6, device=device) > 0.5
    assert_close(layer(x, mask), layer(x) * mask, atol=1e-3, rtol=0)


@pytest.mark.parametrize("kind", ["collect", "distribute"])
def test_psa_mask(device, kind):
    x = torch.randn(2, 3 * 4, 3, 4, requires_grad=True)
    expected = torch.zeros(2, 3, 4, 3, 4)
    for row, column, down, across in product(range(3), range(4), range(3), range(4)):
        own, other = (row, column), (row + down - 1, column + across - 1)
        if 0 <= other[0] < 3 and 0 <= other[1] < 4:
            place = (*other, *own) if kind == "collect" else (*own, *other)
            expected[:, *place] = x[:, 4 * down + across, row, column]
    found = ops.PSAMask(kind, (3, 4))(x.to(device)).cpu()
    assert_same_with_gradients(found, expected.flatten(1, 2), [x])


def test_rois_keep_their_precision_beside_bfloat16_features(device):
    layer = dict(type="RoIAlign", output_size=2, sampling_ratio=1)
    extractor = Float32RoIExtractor(layer, out_channels=1, featmap_strides=[1])
    features = torch.zeros(1, 1, 4, 1400, dtype=torch.bfloat16, device=device)
    features[..., 1300:1302] = 1
    rois = torch.tensor([[0, 1300.0, 0, 1302, 2]], device=device)
    assert extractor([features], rois).eq(1).all()


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("gamma", [0.0, 0.5, 2.0])
def test_focal_loss_and_its_gradient(device, gamma, weighted):
    logits = (3 * torch.randn(40, 5, dtype=torch.float64, device=device)).requires_grad_()
    labels = torch.arange(40, device=device) % 6  # 5 is background
    weight = torch.rand(5, dtype=torch.float64, device=device) if weighted else None
    found = ops.sigmoid_focal_loss(logits, labels, gamma, 0.25, weight, "none")

    p = logits.sigmoid()
    positive, negative = -0.25 * (1 - p) ** gamma * p.log(), -0.75 * p**gamma * (1 - p).log()
    expected = torch.where(F.one_hot(labels)[:, :5].bool(), positive, negative)
    if weighted:
        expected = expected * torch.cat([weight, weight.new_ones(1)])[labels, None]
    assert_same_with_gradients(found, expected, [logits])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_focal_loss_is_finite_for_confident_logits(device, dtype):
    logits = torch.tensor(
        [[200, -200], [-200, 200]], dtype=dtype, device=device, requires_grad=True
    )
    loss = ops.sigmoid_focal_loss(
        logits, torch.tensor([0, 0], device=device), 0.5, 0.25, None, "sum"
    )
    loss.backward()
    assert loss.item() == 200
    assert logits.grad.tolist() == [[0, 0], [-0.25, 0.75]]


def test_deformable_attention_and_its_gradient(device):
    shapes, starts = torch.tensor([[4, 5], [2, 3]]), torch.tensor([0, 20])
    inputs = [torch.randn(2, 26, 2, 4), torch.rand(2, 7, 2, 2, 3, 2), torch.rand(2, 7, 2, 2, 3)]
    inputs = [tensor.requires_grad_() for tensor in inputs]
    value, locations, weights = inputs
    moved = [tensor.to(device) for tensor in (value, shapes, starts, locations, weights)]
    found = deformable.MultiScaleDeformableAttnFunction.apply(*moved, 64).cpu()
    expected = deformable.multi_scale_deformable_attn_pytorch(value, shapes, locations, weights)
    assert_same_with_gradients(found, expected, inputs)


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda: ops.box_iou_rotated(torch.ones(1, 5), torch.ones(1, 5)), "box_iou_rotated"),
        (lambda: ops.RoIAlign(2, pool_mode="max")(torch.ones(1, 1, 4, 4), torch.ones(1, 5)), "max"),
    ],
)
def test_other_operators_say_what_they_need(call, name):
    with pytest.raises(NotImplementedError, match=f"{name}.*compiled mmcv"):
        call()


def test_a_spawned_worker_has_the_operators_without_importing_us():
    boxes, scores = random_boxes(30)
    # A worker unpickles only mmcv's function, which it calls with the "batch" as its threshold.
    suppress = partial(ops.nms, boxes, scores)
    loader = DataLoader(
        [0.4], batch_size=None, collate_fn=suppress, num_workers=1, multiprocessing_context="spawn"
    )
    assert_close(list(loader), [suppress(0.4)])


def test_the_message_for_a_missing_operator_is_not_nested_when_raised_anew():
    first = MissingOperatorError("carafe")
    assert str(MissingOperatorError(f"class `FPN` in fpn.py: {first}")) == str(first)
