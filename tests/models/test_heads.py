import pytest
import torch
import torch.nn.functional as F
from mmengine.config import ConfigDict
from mmengine.registry import DefaultScope
from mmengine.structures import PixelData
from mmseg.registry import MODELS
from mmseg.structures import SegDataSample

from cmt_dense import DilatedConvHead, TransposedConvHead, UserError
from cmt_dense.models.heads import TransposedUpsample
from tests.helpers import TINY, WIDTHS

HEADS = {
    "transposed": dict(type="cmt_dense.TransposedConvHead"),
    "dilated": dict(type="cmt_dense.DilatedConvHead", dilations=(1, 2)),
    "both": dict(type="cmt_dense.DilatedConvHead", dilations=(1, 2), upsample="transposed"),
}
RESNET = dict(type="ResNet", depth=18, stem_channels=4, base_channels=4)
BACKBONES = {
    "cmt": (dict(type="cmt_dense.CMT", arch=TINY), WIDTHS),
    "resnet": (RESNET, [4, 8, 16, 32]),
    "resnet-d8": (dict(RESNET, strides=(1, 2, 1, 1), dilations=(1, 1, 2, 4)), [4, 8, 16, 32]),
    "swin": (
        dict(type="SwinTransformer", embed_dims=4, depths=(1,) * 4, num_heads=(1,) * 4),
        [4, 8, 16, 32],
    ),
}
pytestmark = pytest.mark.filterwarnings("ignore:DilatedConvHead")


def segmenter(head, backbone="cmt", head_options=(), **options):
    settings, widths = BACKBONES[backbone]
    decode_head = dict(HEADS[head], in_channels=widths, channels=8, num_classes=3)
    cfg = dict(backbone=settings, decode_head={**decode_head, **dict(head_options)})
    with DefaultScope.overwrite_default_scope("mmseg"):
        return MODELS.build(
            ConfigDict({"type": "EncoderDecoder", "test_cfg": {"mode": "whole"}, **cfg, **options})
        )


def labelled(*size):
    labels = torch.randint(3, (1, *size))
    labels[0, 1:2] = 255
    return [SegDataSample(gt_sem_seg=PixelData(data=labels))]


def randomised(module):
    for weight in module.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    return module


@pytest.mark.parametrize("head", HEADS)
def test_upsampling_starts_bilinear_even_after_init_weights(head):
    model = segmenter(head)
    model.init_weights()
    x = torch.randn(2, 8, 5, 3)
    for upsample in model.decode_head.upsamples:
        assert isinstance(upsample, TransposedUpsample) == (head != "dilated")
        torch.testing.assert_close(upsample(x), F.interpolate(x, scale_factor=2, mode="bilinear"))


def test_no_weights_make_a_checkerboard():
    constant = torch.randn(1, 4, 1, 1).expand(1, 4, 6, 7)
    assert randomised(TransposedUpsample(4))(constant).std(dim=(2, 3)).max() < 1e-5
    plain = randomised(torch.nn.ConvTranspose2d(4, 4, 4, stride=2, padding=1))
    assert plain(constant)[..., 2:-2, 2:-2].std(dim=(2, 3)).min() > 0.01


def test_a_constant_pyramid_stays_constant_away_from_the_borders():
    head = randomised(TransposedConvHead(WIDTHS, 8, num_classes=3)).eval()
    levels = [
        torch.randn(1, width, 1, 1).expand(-1, -1, 64 >> n, 64 >> n)
        for n, width in enumerate(WIDTHS)
    ]
    logits = head(levels)
    assert logits.shape == (1, 3, 64, 64)
    assert logits[..., 16:-16, 16:-16].std(dim=(2, 3)).max() < 1e-5 < logits.std(dim=(2, 3)).min()


def field_of(module, side, width):
    """The input cells that the middle output cell has a gradient to."""
    x = torch.randn(1, width, side, side, requires_grad=True)
    module(x)[0, :, side // 2, side // 2].sum().backward()
    return x.grad[0].abs().sum(0) > 0


@pytest.mark.parametrize("rates", [(1, 2, 4), (1, 2, 4, 8), (1, 2, 4, 8, 16), (1, 3, 9), (2, 1)])
def test_the_receptive_field_is_a_full_square(rates):
    # ReLU would hide cells by chance.
    head = DilatedConvHead(WIDTHS, 4, dilations=rates, num_classes=2, act_cfg=dict(type="Tanh"))
    context, reach = head.mixers[-1].eval().double(), sum(rates)
    field = field_of(lambda x: context(x.double()), 2 * reach + 5, 4)
    assert field[2:-2, 2:-2].all()
    assert field.sum() == (2 * reach + 1) ** 2


def test_rates_that_leave_holes_are_refused(monkeypatch):
    options = dict(dilations=(2, 4), num_classes=2, act_cfg=dict(type="Tanh"))
    with pytest.raises(UserError, match="leave holes"):
        DilatedConvHead(WIDTHS, 4, **options)
    monkeypatch.setattr("cmt_dense.models.heads._check_no_holes", lambda rates: None)
    assert not field_of(DilatedConvHead(WIDTHS, 4, **options).mixers[-1].eval(), 13, 4).all()


def test_a_rate_beyond_the_map_is_reported():
    model = segmenter("dilated", head_options=dict(dilations=(1, 2, 4)))
    with pytest.warns(UserWarning, match="rate of 4 reaches only padding on a map of 4×4"):
        model(torch.randn(2, 3, 64, 64))


@pytest.mark.parametrize("size", [(1, 1), (31, 2), (33, 97), (70, 45)])
@pytest.mark.parametrize("head", HEADS)
def test_one_image_of_any_size_trains_and_gets_a_prediction_of_that_size(head, size, device):
    model, image = segmenter(head).to(device), torch.randn(1, 3, *size, device=device)
    samples = [sample.to(device) for sample in labelled(*size)]
    model.parse_losses(model.loss(image, samples))[0].backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())
    assert model.eval().predict(image)[0].pred_sem_seg.shape == size


@pytest.mark.parametrize("backbone", ["resnet", "resnet-d8", "swin"])
@pytest.mark.parametrize("head", HEADS)
def test_other_backbones(head, backbone):
    model, image = segmenter(head, backbone), torch.randn(1, 3, 75, 98)
    model.parse_losses(model.loss(image, labelled(75, 98)))[0].backward()
    assert all(weight.grad.any() for weight in model.decode_head.parameters())
    assert model.eval().predict(image)[0].pred_sem_seg.shape == (75, 98)


@pytest.mark.parametrize("head", HEADS)
def test_mmsegs_losses_sampler_and_auxiliary_head(head):
    losses = [
        dict(type="CrossEntropyLoss", class_weight=[1.0, 2.0, 0.5]),
        dict(type="DiceLoss"),
        dict(type="LovaszLoss", reduction="none"),
        dict(type="FocalLoss"),
    ]
    auxiliary = dict(
        HEADS[head],
        in_channels=WIDTHS[1:],
        in_index=[1, 2, 3],
        channels=4,
        num_classes=3,
        sampler=dict(type="OHEMPixelSampler", min_kept=100),
    )
    model = segmenter(head, head_options=dict(loss_decode=losses), auxiliary_head=auxiliary)
    values = model.loss(torch.randn(1, 3, 64, 64), labelled(64, 64))
    names = {"aux.loss_ce", *(f"decode.loss_{n}" for n in ("ce", "dice", "lovasz", "focal"))}
    assert {name for name, value in values.items() if "loss" in name and value > 0} == names


@pytest.mark.parametrize("head", HEADS)
def test_sliding_windows(head):
    slide = ConfigDict(mode="slide", crop_size=(32, 32), stride=(32, 20))
    model, image = segmenter(head, test_cfg=slide).eval(), torch.randn(1, 3, 32, 70)
    logits = model.predict(image)[0].seg_logits.data
    first = model.predict(image[..., :32])[0].seg_logits.data
    assert logits.shape == (3, 32, 70)
    torch.testing.assert_close(logits[..., :20], first[..., :20])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (dict(in_channels=24), "must list each level's width"),
        (dict(in_index=3), "in_index must list 4"),
        (dict(upsample="nearest"), "upsample must be one of"),
        (dict(dilations=()), "positive integers"),
    ],
)
def test_bad_arguments(options, cause):
    with pytest.raises(UserError, match=cause):
        DilatedConvHead(**{"in_channels": WIDTHS, "num_classes": 2, **options})
