"""Training batches that depend on the seed and the step alone.

So a run resumes exactly from any step, with any number of workers and no random state to store.
"""

import math
import random
from collections.abc import Generator, Iterable, Iterator
from itertools import chain, count, cycle, islice
from typing import Any

import numpy as np
import torch
from mmengine.device import get_device
from mmengine.dist import get_rank, get_world_size
from mmengine.structures import BaseDataElement
from torch.utils.data import DataLoader, Dataset
from torch.utils.data._utils.pin_memory import pin_memory

from cmt_dense.errors import UserError

Batches = Generator[Any, None, None]

_DATA, _MODEL = range(2)
_WORKER_SETTINGS = (
    *("num_workers", "pin_memory", "prefetch_factor", "timeout", "worker_init_fn"),
    "multiprocessing_context",
)


class RecipeBatches:
    """A batch sampler that gives each step the batches of a recipe's `devices`, however many run.

    Each process stands in for some of those devices, and gets their batches end to end. `batches`
    must range over the whole data set. So a step holds the same images on any number of processes.
    """

    def __init__(self, batches: Any, devices: int) -> None:
        self._batches = batches
        self._count = devices
        self.sampler = batches.sampler  # mmengine tells it the epoch
        self.batch_size = batches.batch_size
        # All make equally many passes, since SyncBN and some losses wait for the other processes.
        turns = math.ceil(devices / get_world_size())
        self.devices = [get_rank() + get_world_size() * turn for turn in range(turns)]
        # DDP averages over the processes. A pass beyond the recipe's devices counts for nothing.
        self.weights = [(each < devices) * get_world_size() / devices for each in self.devices]

    def __len__(self) -> int:
        return math.ceil(len(self._batches) / self._count)

    def __iter__(self) -> Iterator[list[int]]:
        batches = iter(self._batches)
        first: list[list[int]] = []
        while step := list(islice(batches, self._count)):
            first = first or step
            step = list(islice(chain(step, cycle(first)), self._count))  # fills the epoch's last
            own = (step[device % self._count] for device in self.devices)
            yield [index for batch in own for index in islice(cycle(batch), self.batch_size)]


def for_recipe(loader: DataLoader, sampler: Any, devices: int) -> DataLoader:
    """Returns a loader like `loader` that has `RecipeBatches`, drawn by `sampler`."""
    batches: Any = loader.batch_sampler
    batches.sampler = sampler
    return DataLoader(
        loader.dataset,
        batch_sampler=RecipeBatches(batches, devices),
        collate_fn=loader.collate_fn,
        persistent_workers=loader.persistent_workers,
        **{name: getattr(loader, name) for name in _WORKER_SETTINGS},
    )


def devices_of(loader: DataLoader) -> dict[int, float]:
    """Returns the devices that this process stands in for, each with the weight of its loss."""
    if isinstance(batches := loader.batch_sampler, RecipeBatches):
        return dict(zip(batches.devices, batches.weights, strict=True))
    return {get_rank(): 1}


def seed_model(seed: int, step: int, device_number: int) -> None:
    """Seeds the model's randomness for one step: dropout, stochastic depth and box sampling."""
    value = seed_cpu(seed, device_number, step, _MODEL)
    if (device := get_device()) in ("cuda", "mps"):
        torch.get_device_module(device).manual_seed(value)


class BatchSource:
    """Loads the batches of `loader`, starting from any step.

    With `keeps_workers`, the workers need not start again for each epoch, but they miss any change
    that a hook makes to the data set.
    """

    def __init__(self, loader: DataLoader, seed: int, keeps_workers: bool = False) -> None:
        self._loader = loader
        self._jobs = _Jobs()
        self._endless: Iterator[list[int]] | None = None
        self._batches = DataLoader(
            _WholeBatches(loader, seed),
            batch_size=None,
            sampler=self._jobs,
            collate_fn=_Parcel,
            persistent_workers=keeps_workers and loader.persistent_workers,
            **{name: getattr(loader, name) for name in _WORKER_SETTINGS},
        )

    def one_epoch(self, step: int, done: int, goes_round: bool = False) -> Batches:
        """Yields the rest of the epoch, skipping the first `done` batches without loading them."""
        # Exhaust the sampler: mmdet's batch sampler keeps stale indices if it is left partway.
        length = len(self._loader)
        indices = list(islice(self._loader.batch_sampler or (), length + 1))[:length]
        return self._load(chain(indices[done:], cycle(indices) if goes_round else ()), step)

    def endless(self, step: int) -> Batches:
        def indices() -> Iterator[list[int]]:
            sampler = getattr(self._loader.batch_sampler, "sampler", None)
            for epoch in count():
                if sampler is not None and hasattr(sampler, "set_epoch"):
                    sampler.set_epoch(epoch)
                yield from self._loader.batch_sampler or ()

        # A second call continues the first one's iterator: an InfiniteSampler cannot restart.
        self._endless = self._endless or islice(indices(), step, None)
        return self._load(self._endless, step)

    def close(self) -> None:
        del self._batches  # this ends any persistent workers

    def _load(self, indices: Iterable[list[int]], step: int) -> Batches:
        self._jobs.pending = enumerate(indices, step)
        for parcel in self._batches:
            if isinstance(parcel.batch, UserError):
                raise parcel.batch
            yield parcel.batch


class _Jobs:
    pending: Iterator[tuple[int, list[int]]]

    def __iter__(self) -> Iterator[tuple[int, list[int]]]:
        return self.pending


class _Parcel:
    """Wraps a batch to pin the labels inside its data samples too. PyTorch pins only images."""

    def __init__(self, batch: Any) -> None:
        self.batch = batch

    def pin_memory(self) -> "_Parcel":
        batch = pin_memory(self.batch)
        if isinstance(batch, dict):
            for sample in batch.get("data_samples") or ():
                _pin_fields(sample)
        return _Parcel(batch)


def _pin_fields(sample: Any) -> None:
    if not isinstance(sample, BaseDataElement):
        return
    for name, value in list(sample.items()):
        if isinstance(value, torch.Tensor):
            setattr(sample, name, value.pin_memory())
        _pin_fields(value)


class _WholeBatches(Dataset):
    def __init__(self, loader: DataLoader, seed: int) -> None:
        self.samples = loader.dataset
        self.collate = loader.collate_fn
        self.seed = seed
        self.devices = list(devices_of(loader))

    def __getitem__(self, job: tuple[int, list[int]]) -> Any:
        step, indices = job
        size = len(indices) // len(self.devices)
        samples = []
        try:
            for turn, device in enumerate(self.devices):
                seed_cpu(self.seed, device, step, _DATA)
                samples += [self.samples[index] for index in indices[turn * size :][:size]]
            return self.collate(samples)
        except UserError as error:
            return error  # if raised in a worker, its message would gain a traceback


def seed_cpu(*key: int) -> int:
    value = int(np.random.SeedSequence(key).generate_state(1)[0])
    random.seed(value)
    np.random.seed(value)
    torch.default_generator.manual_seed(value)
    return value
