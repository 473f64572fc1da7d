import pytest
import torch
from mmdet.models.task_modules import DynamicSoftLabelAssigner, MlvlPointGenerator
from mmengine.structures import InstanceData, PixelData
from mmseg.structures import SegDataSample

import cmt_dense
from cmt_dense.models.detection.assignment import assign

PRIORS = MlvlPointGenerator([8]).grid_priors([(12, 12)], device="cpu", with_stride=True)[0]


def guesses():
    sides = 8 + 16 * torch.rand(len(PRIORS), 4)
    return torch.cat([PRIORS[:, :2] - sides[:, :2], PRIORS[:, :2] + sides[:, 2:]], dim=1)


def test_places_are_assigned_as_in_mmdet():
    boxes, logits = guesses(), torch.randn(len(PRIORS), 1)
    truth = InstanceData(bboxes=torch.tensor([[0.0, 0, 47, 47], [41, 41, 96, 96]]))
    truth.labels = torch.tensor([0, 0])
    made = InstanceData(bboxes=boxes, scores=logits, priors=PRIORS)
    theirs = DynamicSoftLabelAssigner(iou_calculator=dict(type="mmdet.BboxOverlaps2D")).assign(
        made, truth
    )
    ours = assign(PRIORS, boxes, logits.sigmoid(), truth.bboxes, truth.labels, 13)
    assert len(ours.places) > 6
    assert ours.places.tolist() == theirs.gt_inds.nonzero()[:, 0].tolist()
    assert ours.objects.tolist() == (theirs.gt_inds[ours.places] - 1).tolist()


def test_an_object_between_the_points_gets_a_place():
    truth, scores = torch.tensor([[30.0, 30, 34, 34]]), torch.full((len(PRIORS), 1), 0.01)
    (place,) = assign(PRIORS, guesses(), scores, truth, torch.tensor([0]), 13).places
    assert (PRIORS[place, :2] - 32).abs().max() <= 20


def test_scores_in_an_ignored_region_are_left_alone():
    head, logits = cmt_dense.LightHead(1, 4, [8]), torch.zeros(1, 1, 4, 4, requires_grad=True)
    nothing = InstanceData(bboxes=torch.zeros(0, 4), labels=torch.zeros(0, dtype=torch.long))
    crowd = InstanceData(bboxes=torch.tensor([[0.0, 0, 16, 32]]))
    losses = head.loss_by_feat([logits], [torch.ones(1, 4, 4, 4)], [nothing], [crowd])
    sum(losses.values()).backward()
    assert (logits.grad[0, 0] != 0).tolist() == [[False, False, True, True]] * 4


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
