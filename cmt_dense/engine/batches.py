"""Training batches that depend on the seed and the step alone.

So a run resumes exactly from any step, with any number of workers and no random state to store.
"""

import random
from collections.abc import Generator, Iterable, Iterator
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from mmengine.dist import get_rank
from torch.utils.data import DataLoader, Dataset

from cmt_dense.errors import UserError

Batches = Generator[Any, None, None]

_DATA, _MODEL = range(2)


def seed_model(seed: int, step: int) -> None:
    """For dropout, stochastic depth and the sampling of boxes."""
    value = _seed_cpu(seed, get_rank(), step, _MODEL)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(value)


def one_epoch(loader: DataLoader, seed: int, step: int, done: int) -> Batches:
    """The rest of the sampler's epoch, after the first `done` batches, which are not loaded."""
    # Drawn to the end: mmdet's batch sampler keeps stale indices if it is left partway.
    indices = list(islice(loader.batch_sampler or (), len(loader) + 1))
    yield from _load(loader, indices[done : len(loader)], seed, step)


def endless(loader: DataLoader, seed: int, step: int) -> Batches:
    def indices() -> Iterator[list[int]]:
        sampler = getattr(loader.batch_sampler, "sampler", None)
        for epoch in count():
            if sampler is not None and hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
            yield from loader.batch_sampler or ()

    return _load(loader, islice(indices(), step, None), seed, step)


def _load(loader: DataLoader, indices: Iterable[list[int]], seed: int, step: int) -> Batches:
    settings = ("num_workers", "pin_memory", "prefetch_factor", "timeout", "worker_init_fn")
    batches = DataLoader(
        _WholeBatches(loader, seed),
        batch_size=None,
        sampler=enumerate(indices, step),
        collate_fn=_unchanged,
        multiprocessing_context=loader.multiprocessing_context,
        **{name: getattr(loader, name) for name in settings},
    )
    for batch in batches:
        if isinstance(batch, UserError):
            raise batch
        yield batch


class _WholeBatches(Dataset):
    def __init__(self, loader: DataLoader, seed: int) -> None:
        self.samples, self.collate = loader.dataset, loader.collate_fn
        self.seed, self.rank = seed, get_rank()

    def __getitem__(self, job: tuple[int, list[int]]) -> Any:
        step, indices = job
        _seed_cpu(self.seed, self.rank, step, _DATA)
        try:
            return self.collate([self.samples[index] for index in indices])
        except UserError as error:
            return error  # raised in a worker, it would gain a traceback


def _unchanged(batch: Any) -> Any:
    return batch


def _seed_cpu(*key: int) -> int:
    value = int(np.random.SeedSequence(key).generate_state(1)[0])
    random.seed(value)
    np.random.seed(value)
    torch.default_generator.manual_seed(value)
    return value
