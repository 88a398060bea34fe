"""What all datasets share: items that follow from a seed, and skipping of unreadable files.

A dataset is indexed by (index, seed) and keeps no random state, so the step alone says what
every rank and worker will read next.
"""

import itertools
import os
import sys
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from ..distributed import derive_seed, gather_by_index, ignore_stop_signals
from ..errors import BadFile, UserError, require
from ..files import find_files, read_file_list
from ..schemas.common import DataConfig

Item = dict[str, Tensor]
Key = tuple[int, int]  # index, seed

FILES_PROBED = 16
MAX_TRIES = 50
ITEMS_SHOWN = 4


def list_split(cfg: DataConfig, split: str, suffixes: Collection[str]) -> list[str]:
    folders, lists = cfg.sources(split)
    found = [path for folder in folders for path in find_files(folder, suffixes)]
    return found + [path for file_list in lists for path in read_file_list(file_list)]


def evenly_spaced(count: int, limit: int) -> list[int]:
    """At most `limit` indices, evenly over range(count)."""
    return [n * count // min(count, limit) for n in range(min(count, limit))]


class FileDataset(Dataset[Item]):
    """A subclass gives `load`, and calls this constructor last: it tries some of the files."""

    def __init__(self, paths: list[str], min_length: int = 1) -> None:
        # One array, as forked workers would each copy a list of a million strings.
        self.paths = np.array([os.fsencode(path) for path in paths])
        self.repeats = -(-min_length // len(paths))  # a small set still fills a global batch
        self.reported: set[str] = set()
        probed = evenly_spaced(len(paths), FILES_PROBED)
        errors = []
        for index in probed:
            try:
                self.load(index, np.random.default_rng(0))
            except BadFile as error:
                errors.append(f"\n  {error}")
        require(
            len(errors) <= len(probed) / 2,
            f"{len(errors)} of {len(probed)} files tried cannot be used:{''.join(errors[:5])}",
        )

    def load(self, index: int, rng: np.random.Generator) -> Item:
        """One item from file `index`, with all its randomness from `rng`. May raise BadFile."""
        raise NotImplementedError

    def path(self, index: int) -> str:
        return os.fsdecode(self.paths[index])

    def __len__(self) -> int:
        return len(self.paths) * self.repeats

    def try_load(self, index: int, rng: np.random.Generator) -> Item | None:
        try:
            return self.load(index, rng)
        except BadFile as error:
            if str(error) not in self.reported:
                self.reported.add(str(error))
                print(f"Skipping {error}", file=sys.stderr, flush=True)
            return None

    def fixed_items(self, count: int) -> list[Item]:
        """The same `count` items at any world size, for statistics of the data. A collective."""
        own = range(dist.get_rank(), count, dist.get_world_size())
        items = {n: self[derive_seed("file", n), derive_seed("item", n)] for n in own}
        return gather_by_index(items)

    def __getitem__(self, key: Key) -> Item:
        index = key[0] % len(self.paths)
        rng = np.random.default_rng(key[1])
        for skipped in range(MAX_TRIES):
            if item := self.try_load(index, rng):
                return item | {"skipped_files": torch.tensor(skipped)}
            index = int(rng.integers(len(self.paths)))
        raise UserError(f"{MAX_TRIES} training files in a row could not be read")


class ResumableBatchSampler:
    """Endless micro-batches of keys, from the step after `start`.

    An epoch ends on a whole optimizer step, so a step holds the same items however its global
    batch is divided among ranks and micro-batches.
    """

    def __init__(self, sampler: DistributedSampler, batch_size: int, accumulation: int) -> None:
        self.sampler = sampler
        self.batch_size = batch_size
        self.accumulation = accumulation
        self.start = 0

    def __iter__(self) -> Iterator[list[Key]]:
        per_step = self.batch_size * self.accumulation
        steps_per_epoch = len(self.sampler) // per_step
        first_epoch, done = divmod(self.start, steps_per_epoch)
        for epoch in itertools.count(first_epoch):
            self.sampler.set_epoch(epoch)
            indices = list(self.sampler)
            for at in range(done * per_step, steps_per_epoch * per_step, self.batch_size):
                batch = indices[at : at + self.batch_size]
                yield [(index, derive_seed(self.sampler.seed, epoch, index)) for index in batch]
            done = 0


def loader_options(cfg: DataConfig, device: torch.device) -> dict[str, Any]:
    return {
        "num_workers": cfg.num_workers,
        "pin_memory": device.type == "cuda",
        "worker_init_fn": ignore_stop_signals,
        "generator": torch.Generator(),  # or starting the workers draws from the step's numbers
    }


def to_device(batch: Item, device: torch.device) -> Item:
    return {name: tensor.to(device, non_blocking=True) for name, tensor in batch.items()}


class _Shard(Dataset[Item | None]):
    def __init__(self, dataset: FileDataset) -> None:
        self.dataset = dataset

    def __getitem__(self, index: int) -> Item | None:
        return self.dataset.try_load(index, np.random.default_rng(derive_seed("val", index)))


def validation_items(
    dataset: FileDataset, cfg: DataConfig, device: torch.device
) -> Iterator[tuple[int, Item]]:
    """This rank's share of a fixed set, numbered across ranks, one item at a time, unpadded."""
    chosen = evenly_spaced(len(dataset.paths), cfg.num_val_samples)
    numbers = range(dist.get_rank(), len(chosen), dist.get_world_size())
    indices = [chosen[index] for index in numbers]
    loader = DataLoader(_Shard(dataset), None, sampler=indices, **loader_options(cfg, device))
    for index, item in zip(numbers, loader, strict=True):
        if item:
            yield index, to_device(item, device)


def shown_items(dataset: FileDataset, cfg: DataConfig) -> list[int]:
    """The numbers of the few validation items that are saved to be seen or heard."""
    return evenly_spaced(min(len(dataset.paths), cfg.num_val_samples), ITEMS_SHOWN)
