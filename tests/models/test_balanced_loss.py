import torch
import torch.nn.functional as F

from cmt_dense import BalancedLoss


def test_it_matches_its_formula(device):
    logits = torch.randn(2, 4, 9, 9, device=device)
    labels = torch.tensor([0, 0, 0, 1, 2, 255], device=device)[torch.randint(6, (2, 9, 9))]
    kept = labels != 255
    chances, truth = logits.softmax(1).movedim(1, -1)[kept], F.one_hot(labels[kept], 4)
    weights = truth.sum(0).clamp(min=1) ** -0.5
    overlap = (chances * truth).sum(0)
    soft_iou = (overlap / ((chances + truth).sum(0) - overlap))[:3].mean()  # class 3 is absent
    expected = F.cross_entropy(logits, labels, weights, ignore_index=255) + 1 - soft_iou
    torch.testing.assert_close(BalancedLoss(loss_weight=0.5)(logits, labels), 0.5 * expected)


def test_an_unlabelled_batch_teaches_nothing():
    logits = torch.randn(1, 3, 4, 4, requires_grad=True)
    loss = BalancedLoss()(logits, torch.full((1, 4, 4), 255))
    loss.backward()
    assert loss == logits.grad.abs().sum() == 0
