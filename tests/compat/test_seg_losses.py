import torch
import torch.nn.functional as F
from mmseg.models import losses
from torchvision.ops import sigmoid_focal_loss

from cmt_dense import compat


def batch(device):
    compat.install_for_mmseg()
    labels = torch.tensor([0, 1, 2, 255])[torch.randint(4, (2, 5, 6))]
    return torch.randn(2, 3, 5, 6, device=device), labels.to(device)


def test_class_weights_with_ignored_pixels(device):
    logits, labels = batch(device)
    weights = [1.0, 2.0, 0.5]
    expected = F.cross_entropy(logits, labels, logits.new_tensor(weights), ignore_index=255)
    loss = losses.CrossEntropyLoss(class_weight=weights)(logits, labels, ignore_index=255)
    torch.testing.assert_close(loss, expected)


def test_focal_loss_with_ignored_pixels(device):
    logits, labels = batch(device)
    kept = labels != 255
    terms = sigmoid_focal_loss(logits.movedim(1, -1)[kept], F.one_hot(labels[kept], 3).float(), 0.3)
    loss = losses.FocalLoss(alpha=0.3)(logits, labels, ignore_index=255)
    torch.testing.assert_close(loss, terms.sum() / logits.numel())
