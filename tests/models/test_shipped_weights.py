"""The weights that ship with the package, and the parts that start from them."""

import pytest
import torch
from safetensors.torch import load_file

from cmt_dense import CMT, LightHead, SumNeck, UserError, shipped
from cmt_dense.compat.checkpoint import read_checkpoint
from cmt_dense.media.images import read_image
from cmt_dense.models.normalization import PUBLISHED
from cmt_dense.models.weights import pretrained_classes
from tests.helpers import SHARED_DATA, configured, needs_real_data, read

TRAINED_ON = (790, 12448, 32773)  # of the COCO images that a test below looks at
START = dict(type="Pretrained", checkpoint=shipped.WEIGHTS)


def loaded(part):
    part.init_weights()
    return part.eval()


def test_the_backbone_is_given_by_its_name():
    stored = load_file(shipped.weights_file(shipped.WEIGHTS))
    for name, parameter in CMT.from_pretrained("micro").named_parameters():
        assert parameter.dtype == torch.float32
        assert torch.equal(parameter, stored[f"backbone.{name}"].float())


@pytest.mark.parametrize("bands", [1, 2, 5])
def test_other_numbers_of_bands_see_a_grey_image_as_rgb_does(bands):
    grey = torch.randn(1, 1, 64, 96)
    expected = CMT.from_pretrained("micro").eval()(grey.expand(-1, 3, -1, -1))
    found = CMT.from_pretrained("micro", in_channels=bands).eval()(grey.expand(-1, bands, -1, -1))
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)


def test_a_known_class_keeps_its_scores_and_a_new_one_starts_from_their_mean():
    checkpoint = read_checkpoint(shipped.WEIGHTS)
    rows = checkpoint["state_dict"]["bbox_head.to_scores.weight"].float()
    head = loaded(LightHead(2, 64, init_cfg=dict(START, classes=["helmet", "Dog"])))
    dog = pretrained_classes(checkpoint).index("dog")
    torch.testing.assert_close(head.to_scores.weight, torch.stack([rows.mean(dim=0), rows[dog]]))


def test_a_neck_of_another_width_is_refused_with_the_way_on():
    with pytest.raises(UserError, match=r"does not fit this neck.*model\.neck\.init_cfg=None"):
        loaded(SumNeck([64, 128, 192], 32, init_cfg=START))


def test_a_config_for_coco_never_takes_them_unasked():
    with pytest.raises(UserError, match="Pass --pretrained shipped or none"):
        configured("retinanet_cmt_s_coco", arch="micro")
    model = configured("retinanet_cmt_s_coco", arch="micro", pretrained="shipped").cfg.model
    assert (model.backbone.init_cfg, model.neck.in_channels) == (START, [32, 64, 128, 192])


@pytest.mark.parametrize("flags", [dict(pretrained="none"), dict(arch="ti")])
def test_another_start_leaves_nothing_of_them_in_the_config(flags):
    model = configured("light_seg_cmt_micro", **flags).cfg.model
    assert shipped.WEIGHTS not in str(model)
    assert model.decode_head.in_channels == [model.neck.in_channels[0], 64, 64, 64]


@needs_real_data
def test_the_detector_tells_photographs_with_people_from_those_without():
    backbone = CMT.from_pretrained("micro", out_indices=(1, 2, 3)).eval()
    neck = loaded(SumNeck([64, 128, 192], 64, init_cfg=START))
    head = loaded(LightHead(1, 64, init_cfg=dict(START, classes=["person"])))
    coco = read(SHARED_DATA / "coco/annotations/instances_train2017.json")
    with_people = {row["image_id"] for row in coco["annotations"] if row["category_id"] == 1}
    mean, std = (torch.tensor(values) for values in PUBLISHED[:2])
    scores = {True: [], False: []}
    for image in (each for each in coco["images"] if each["id"] not in TRAINED_ON):
        rgb = torch.from_numpy(read_image(SHARED_DATA / "coco/train2017" / image["file_name"]))
        inputs = ((rgb[::2, ::2] - mean) / std).permute(2, 0, 1)[None]
        with torch.no_grad():
            logits, _ = head(neck(backbone(inputs)))
        scores[image["id"] in with_people].append(max(level.max() for level in logits))
    ordered = torch.stack(scores[True])[:, None] > torch.stack(scores[False])
    assert ordered.float().mean() > 0.7  # by chance, 0.5
