import pytest
import torch
from mmdet.models.task_modules import DynamicSoftLabelAssigner, MlvlPointGenerator
from mmengine.structures import InstanceData, PixelData
from mmseg.structures import SegDataSample
from torchvision.ops import generalized_box_iou

import cmt_dense
from cmt_dense.models.detection import assignment
from cmt_dense.models.detection.assignment import Objects, assign, overlaps_of, unfilled_share
from cmt_dense.models.detection.voting import voted

PRIORS = MlvlPointGenerator([8]).grid_priors([(12, 12)], device="cpu", with_stride=True)[0]


def guesses():
    sides = 8 + 16 * torch.rand(len(PRIORS), 4)
    return torch.cat([PRIORS[:, :2] - sides[:, :2], PRIORS[:, :2] + sides[:, 2:]], dim=1)


def objects(*by_image):
    boxes = [torch.tensor(each, dtype=torch.float32).view(-1, 4) for each in by_image]
    return Objects.joined(boxes, [torch.zeros(len(each), dtype=torch.long) for each in boxes])


@pytest.mark.parametrize("pairs", [1, 2**24])
def test_places_are_assigned_as_in_mmdet(monkeypatch, pairs):
    monkeypatch.setattr(assignment, "_MOST_PAIRS", pairs)
    truth = objects([[0, 0, 47, 47], [21, 21, 66, 66], [41, 41, 96, 96]], [], [[9, 30, 60, 88]])
    boxes, logits = torch.stack([guesses() for _ in range(3)]), torch.randn(3, len(PRIORS), 1)
    assigner = DynamicSoftLabelAssigner(iou_calculator=dict(type="mmdet.BboxOverlaps2D"))
    theirs = set()
    for image in range(3):
        rows = (truth.images == image).nonzero()[:, 0]
        given = InstanceData(bboxes=truth.boxes[rows], labels=truth.labels[rows])
        made = InstanceData(bboxes=boxes[image], scores=logits[image], priors=PRIORS)
        owners = assigner.assign(made, given).gt_inds.tolist()
        theirs |= {(int(rows[n - 1]), image * len(PRIORS) + p) for p, n in enumerate(owners) if n}
    places, is_taken = assign(PRIORS, boxes, logits.sigmoid(), truth, 13)
    assert len(theirs) > 12
    assert {(row, int(places[row, n])) for row, n in is_taken.nonzero().tolist()} == theirs


def test_an_object_between_the_points_gets_a_place_and_its_double_gets_none():
    truth, scores = objects([[30, 30, 34, 34]] * 2), torch.full((1, len(PRIORS), 1), 0.01)
    places, is_taken = assign(PRIORS, guesses()[None], scores, truth, 13)
    (place,) = places[is_taken]
    assert (PRIORS[place, :2] - 32).abs().max() <= 20


def test_the_generalised_overlap_is_torchvisions():
    first, second = guesses(), guesses()
    overlaps, union = overlaps_of(first[:, None], second)
    found = overlaps - unfilled_share(first[:, None], second, union)
    torch.testing.assert_close(found, generalized_box_iou(first, second))


def test_scores_in_an_ignored_region_are_left_alone():
    head, logits = cmt_dense.LightHead(1, 4, [8]), torch.zeros(2, 1, 4, 4, requires_grad=True)
    crowd = objects([], [[0, 0, 16, 32]])
    losses = head.loss_by_feat([logits], [torch.ones(2, 4, 4, 4)], objects([], []), crowd)
    sum(losses.values()).backward()
    assert logits.grad[0].all()
    assert (logits.grad[1, 0] != 0).tolist() == [[False, False, True, True]] * 4


def test_the_loss_reads_no_value_and_so_never_waits_for_a_gpu():
    head, truth = cmt_dense.LightHead(1, 4, [8]), objects([[0, 0, 16, 32]], [[4, 4, 9, 9]])
    truth = Objects(*(each.to("meta") for each in truth))  # which raises where a value is read
    maps = head.to("meta")([torch.zeros(2, 4, 4, 4, device="meta")])
    sum(head.loss_by_feat(*maps, truth, truth).values()).backward()
    assert head.to_sides.weight.grad.is_meta


@pytest.mark.parametrize(("stride", "tolerance"), [(1, 1e-5), (3, 0.1)])
def test_the_sampled_loss_follows_the_whole_one(stride, tolerance):
    options = dict(num_classes=3, loss_decode=dict(type="cmt_dense.BalancedLoss"))
    light = cmt_dense.LightSegHead([4, 4], 4, loss_stride=stride, **options)
    logits, sample = 3 * torch.randn(1, 3, 15, 21), SegDataSample()
    enlarged = torch.nn.functional.interpolate(logits, scale_factor=4, mode="bilinear")
    sample.gt_sem_seg = PixelData(data=enlarged.argmax(dim=1))
    whole = cmt_dense.DilatedConvHead([4, 4], 4, **options).loss_by_feat(logits, [sample])
    found = light.loss_by_feat(logits, [sample])["loss_balanced"]
    assert found.item() == pytest.approx(whole["loss_balanced"].item(), rel=tolerance)


VOTING = dict(box_voting=True, score_thr=0.1, nms=dict(iou_threshold=0.5))


def test_a_box_is_averaged_with_its_duplicates_alone():
    boxes = [[0, 0, 10, 10], [2, 0, 10, 12], [1, 1, 11, 11], [6, 6, 16, 16], [0, 1, 10, 11]]
    # The third has another class, the fourth overlaps too little, and the fifth scores too low.
    scores, labels = torch.tensor([0.2, 0.2, 0.9, 0.9, 0.1]), torch.tensor([0, 0, 1, 0, 0])
    candidates = torch.tensor(boxes).float(), scores, labels
    kept = tuple(each[[2, 3, 0]] for each in candidates)
    expected = torch.tensor([boxes[2], boxes[3], [1, 0, 10, 11]]).float()
    torch.testing.assert_close(voted(kept, candidates, VOTING), expected)
    assert voted(kept, candidates, VOTING | {"box_voting": False}) is kept[0]


def test_the_better_box_has_the_greater_say_and_a_crowd_keeps_every_box():
    lefts = torch.arange(400)[:, None] * 20.0
    best = torch.tensor([0, 0, 10, 10]) + lefts * torch.tensor([1, 0, 1, 0])
    kept = best, torch.full([400], 0.8), torch.zeros(400).long()
    worse = best + 1, kept[1] / 2, kept[2]
    moved = voted(kept, tuple(map(torch.cat, zip(kept, worse, strict=True))), VOTING) - best
    torch.testing.assert_close(moved[:300], torch.full([300, 4], 1 / 17), atol=1e-3, rtol=0)
    assert moved.shape == (400, 4)
