"""From paths to a dataset or a loader in one call."""

import difflib
import inspect
from collections.abc import Callable, Sized
from typing import Any

from chunkdata.data.dataset import ChunkDataset
from chunkdata.data.sampler import DistributedChunkSampler
from chunkdata.loader.loader import ChunkLoader
from chunkdata.readers.base import ChunkDataReader
from chunkdata.readers.filters import Filters
from chunkdata.readers.opening import open_for, open_reader
from chunkdata.readers.tables import Table
from chunkdata.storage.files import Paths
from chunkdata.tasks.custom import AnyTask


def open_dataset(
    paths_or_reader: Paths | Table | ChunkDataReader,
    task: AnyTask | None = None,
    *,
    shuffle: bool = True,
    seed: int = 0,
    num_chunks: int | None = None,
    **options: Any,
) -> ChunkDataset:
    """A dataset whose ranks follow torch.distributed. Takes reader and dataset options too.

    `num_chunks` is only for a reader with no `__len__`.
    """
    _refuse_misspelt(options)
    dataset_options = _take_options(options, ChunkDataset)
    shuffle_cache = options.pop("shuffle_cache", shuffle)
    reader: Any = paths_or_reader
    if not callable(reader):
        on_error = dataset_options.get("on_error") or "raise"
        filters = Filters.of(dataset_options.get("filters"))
        reader = open_for(reader, filters, on_error=on_error, **options)
    elif options:
        raise TypeError(
            f"Unknown options {sorted(options)}. Those of a reader go to its own constructor."
        )
    if num_chunks is None:
        if not isinstance(reader, Sized):
            raise ValueError(
                f"{type(reader).__name__} has no __len__. Add one, or pass num_chunks."
            )
        num_chunks = len(reader)
    sampler = DistributedChunkSampler(None, num_chunks=num_chunks, shuffle=shuffle, seed=seed)
    return ChunkDataset(sampler, reader, shuffle_cache, task=task, **dataset_options)


def load(
    paths_or_reader: Paths | Table | ChunkDataReader,
    task: AnyTask | None = None,
    *,
    batch_size: int,
    shuffle: bool = True,
    seed: int = 0,
    **options: Any,
) -> ChunkLoader:
    """A loader whose ranks follow torch.distributed.

    Takes the keyword options of `open_reader`, `ChunkDataset` and `ChunkLoader` too.

    Args:
        paths_or_reader: A file, folder, glob or URL, or a list of them; a `datasets.Dataset`, a
            pandas `DataFrame` or a pyarrow `Table`; a list of dicts; or a reader.
        task: Makes rows of tokens, such as `Pretrain`. Without one, batches hold the samples.
        batch_size: The rows, or samples, in one batch of one rank.
    """
    loader_options = _take_options(options, ChunkLoader)
    dataset = open_dataset(paths_or_reader, task, shuffle=shuffle, seed=seed, **options)
    return ChunkLoader(dataset, batch_size, **loader_options)


def _take_options(options: dict[str, Any], receiver: Callable[..., Any]) -> dict[str, Any]:
    return {name: options.pop(name) for name in _options_of(receiver) & options.keys()}


def _options_of(receiver: Callable[..., Any]) -> set[str]:
    parameters = inspect.signature(receiver).parameters.values()
    return {each.name for each in parameters if each.kind is each.KEYWORD_ONLY}


def _refuse_misspelt(options: dict[str, Any]) -> None:
    """Whatever is left goes to the reader, whose own error would list only a reader's options."""
    ours = _options_of(open_dataset) | _options_of(ChunkDataset) | _options_of(ChunkLoader)
    ours.add("shuffle_cache")
    for name in options.keys() - ours - _options_of(open_reader):
        if close := difflib.get_close_matches(name, ours, 1, cutoff=0.8):
            raise TypeError(f"There is no option {name!r}. Did you mean {close[0]!r}?")
