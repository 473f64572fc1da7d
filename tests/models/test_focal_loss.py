import pytest
import torch
from mmdet.models.losses import FocalLoss

from cmt_dense import ChunkedFocalLoss

ANCHORS, CLASSES = 30_001, 80  # two chunks and part of a third


@pytest.fixture
def batch():
    torch.manual_seed(0)
    logits = torch.randn(ANCHORS, CLASSES, requires_grad=True)
    return logits, torch.randint(CLASSES + 1, (ANCHORS,))


@pytest.mark.parametrize(
    ("weights", "options"),
    [
        (ANCHORS, dict(avg_factor=7)),
        (ANCHORS, {}),
        (ANCHORS, dict(avg_factor=7, reduction_override="none")),
        (ANCHORS * CLASSES, dict(avg_factor=7)),
        (None, dict(avg_factor=7)),
    ],
)
def test_the_loss_and_its_gradient_are_mmdets(batch, weights, options):
    weight = weights and torch.rand(weights)
    results = []
    for kind in (ChunkedFocalLoss, FocalLoss):
        loss = kind(gamma=1.5, alpha=0.3, loss_weight=2.0)(*batch, weight, **options)
        results.append((loss, *torch.autograd.grad(loss.sum(), batch[0])))
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-9)


def test_it_keeps_little_but_the_logits(batch):
    def kept_bytes(loss):
        kept = {}

        def keep(tensor):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            loss(*batch, torch.ones(ANCHORS), avg_factor=7)
        return sum(storage.nbytes() for storage in kept.values())

    assert kept_bytes(ChunkedFocalLoss()) < 1.1 * batch[0].nbytes
    assert kept_bytes(FocalLoss()) > 5 * batch[0].nbytes
