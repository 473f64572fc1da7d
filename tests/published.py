"""Stand-ins for the published checkpoints.

fixtures/official_keys.json has the names and shapes of the authors' model, and
fixtures/official_outputs.json what that model computes from weights filled by the rule here.
"""

import json
import zlib
from argparse import Namespace
from functools import cache
from pathlib import Path

import numpy as np
import torch

_FIXTURES = Path(__file__).with_name("fixtures")
SHAPES = json.loads((_FIXTURES / "official_keys.json").read_text())
OUTPUTS = json.loads((_FIXTURES / "official_outputs.json").read_text())


def noise(name, shape):
    generator = np.random.RandomState(zlib.crc32(name.encode()))
    return torch.tensor(generator.standard_normal(shape), dtype=torch.float32)


def _filled(name, shape):
    draw = noise(name, shape)
    match name.rpartition(".")[2], shape:
        case "num_batches_tracked", _:
            return torch.tensor(1)
        case "running_var", _:
            return (0.2 * draw).exp()
        case "weight", [_]:
            return 1 + 0.1 * draw
        case "weight", [_, 1, 3, 3]:
            return 0.1 * draw
        case "weight", _:
            return draw / draw[0].numel() ** 0.5
        case _, [_, _, _]:  # a bias table
            return 2 * draw
    return 0.1 * draw


@cache
def _weights(arch):
    return {name: _filled(name, shape) for name, shape in SHAPES[arch].items()}


def weights(arch):
    return dict(_weights(arch))


def save(path, state):
    extras = dict(model_ema=None, optimizer={}, lr_scheduler={}, epoch=299, args=Namespace(lr=0.1))
    torch.save({"model": state, **extras}, path)
    return str(path)


def recorded_values(output):
    return output.flatten()[[index * 1_000_003 % output.numel() for index in range(32)]]
