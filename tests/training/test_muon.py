import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector as as_vector

from cmt_dense.training.optimizer import Muon, _batches, orthogonalised


@pytest.mark.parametrize("shape", [(8, 40), (40, 8)])
def test_orthogonalising_keeps_the_singular_vectors(shape, device):
    matrix = torch.randn(shape, device=device) * 1e3
    u, _, vh = torch.linalg.svd(matrix, full_matrices=False)
    core = u.T @ orthogonalised(matrix).float() @ vh.T
    assert 0.6 < core.diag().min() <= core.diag().max() < 1.25
    assert (core - core.diag().diag()).abs().max() < 0.15


def take_steps(model, optimizer, count):
    for _ in range(count):
        optimizer.zero_grad()
        model(torch.linspace(-1, 1, 400).view(2, 8, 5, 5)).sin().sum().backward()
        optimizer.step()


def test_only_weights_that_mix_channels_differ_from_adamw():
    ours = nn.Sequential(nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 3, groups=8), nn.Conv2d(8, 4, 1))
    plain = copy.deepcopy(ours)
    groups = [dict(params=ours[:2].parameters()), dict(params=ours[2].parameters(), muon=False)]
    take_steps(ours, Muon(groups, lr=0.01), 1)
    take_steps(plain, torch.optim.AdamW(plain.parameters(), lr=0.01, fused=True), 1)
    differing = [k for k, v in ours.state_dict().items() if not v.equal(plain.state_dict()[k])]
    assert differing == ["0.weight"]


def test_with_an_interval_the_matrices_take_turns_and_go_as_far():
    gradients = [torch.randn(8, 8), torch.randn(8, 12), torch.randn(8, 16)]

    def path(interval):
        weights = [nn.Parameter(torch.zeros_like(each)) for each in gradients]
        optimizer = Muon(weights, lr=0.01, weight_decay=0, interval=interval)
        for _ in range(3):
            for weight, gradient in zip(weights, gradients, strict=True):
                weight.grad = gradient.clone()
            optimizer.step()
            yield [weight.detach().clone() for weight in weights]

    in_turns, (*_, at_once) = list(path(3)), path(1)
    assert [sum(bool(weight.any()) for weight in step) for step in in_turns] == [1, 2, 3]
    torch.testing.assert_close(in_turns[-1], at_once, rtol=0, atol=1e-3)


@pytest.mark.parametrize("interval", [1, 3])
def test_a_stored_state_continues_exactly(interval):
    model = nn.Conv2d(8, 8, 3)
    optimizer = Muon(model.parameters(), lr=0.01, interval=interval)
    take_steps(model, optimizer, 2)
    resumed_model = copy.deepcopy(model)
    resumed = Muon(resumed_model.parameters(), interval=interval)
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    take_steps(model, optimizer, 2)
    take_steps(resumed_model, resumed, 2)
    torch.testing.assert_close(resumed_model.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_batches_of_matrices_take_the_same_steps(monkeypatch, device):
    layers = (nn.Conv2d(8, 16, 1), nn.Conv2d(16, 8, 1), nn.Conv2d(8, 16, 1), nn.Conv2d(16, 8, 1))
    start, moves = nn.Sequential(*layers), []
    # A CPU takes batches only where it has bfloat16.
    monkeypatch.setattr("cmt_dense.training.optimizer.has_fast_bfloat16", lambda: True)
    for batches in (lambda weights: [[each] for each in weights], _batches):
        monkeypatch.setattr("cmt_dense.training.optimizer._batches", batches)
        model = copy.deepcopy(start)
        torch.manual_seed(0)
        for parameter in model.to(device).parameters():
            parameter.grad = torch.randn_like(parameter)
        Muon(model.parameters(), lr=0.01).step()
        moves.append(as_vector(model.parameters()).cpu() - as_vector(start.parameters()))
    assert (moves[0] - moves[1]).norm() < 0.05 * moves[0].norm()
