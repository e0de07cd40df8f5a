"""Loaders for a replay, which leave the user's loader and datasets as they are."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from chunkdata.data.blend import Blend
from chunkdata.data.mixing import MixedDataset
from chunkdata.data.sampler import detached
from chunkdata.loader.loader import ChunkLoader, engine_of


def alone(blend: Blend, batch_size: int, adds_filler: bool, **options: Any) -> ChunkLoader:
    """A loader of this process only, whose batches are lists of rows."""
    fixed: dict[str, Any] = {"distributed": False, "pin_memory": False}
    loader = ChunkLoader(
        _Copy(blend), batch_size, collate_fn=list, track_origins=True, **fixed, **options
    )
    engine_of(loader).adds_filler = adds_filler  # It decides the last two steps.
    return loader


class _Copy(MixedDataset):
    """Shares readers and tasks with the datasets of a blend, but not their epoch or rank."""

    def __init__(self, blend: Blend) -> None:
        self.datasets = {name: copy.copy(dataset) for name, dataset in blend.sources.items()}
        for dataset in self.datasets.values():
            dataset.source().reader.refuse_one_shot()
            sampler = dataset.chunk_sampler = detached(dataset.chunk_sampler, 0)
            sampler.follows_group = True
        self._blend = replace(blend, sources=self.datasets)

    def blend(self) -> Blend:
        return self._blend

    def _iterate(self) -> Iterator[Any]:
        raise TypeError("Only a loader iterates over this dataset.")
