"""What adapters read of a loader's sources: their tasks, first rows and files."""

import os
from collections.abc import Iterator, Mapping
from itertools import chain, islice
from typing import Any

from chunkdata.errors import ChunkDataError
from chunkdata.loader.loader import ChunkLoader
from chunkdata.readers.files import FileReader
from chunkdata.readers.origins import Origin
from chunkdata.readers.subset import unsplit
from chunkdata.storage.files import File
from chunkdata.stream.beginning import first_blocks

_FIRST_ITEMS = 32


def sources_of(loader: ChunkLoader) -> list[Any]:
    """Its dataset, or those that it mixes."""
    return list(getattr(loader.dataset, "datasets", {"": loader.dataset}).values())


def tasks_of(loader: ChunkLoader) -> list[Any]:
    """Of the sources that have one."""
    return [source.task for source in sources_of(loader) if source.task]


def fields_of(loader: ChunkLoader) -> frozenset[str]:
    """The names in its tasks' `fields`."""
    return frozenset().union(*(task.carried.names for task in tasks_of(loader)))


def loaders_in(evaluation: object) -> list[ChunkLoader]:
    """A trainer evaluates on one loader, on a dict of them, or on data of its own kind."""
    given = evaluation.values() if isinstance(evaluation, Mapping) else [evaluation]
    return [each for each in given if isinstance(each, ChunkLoader)]


def first_items(loader: ChunkLoader) -> Iterator[tuple[Any, list[Origin]]]:
    """Some of each source's first rows, the same on all ranks. The loader stays where it is."""
    for dataset in sources_of(loader):
        source = dataset.source(track_origins=True)
        blocks = (block.rows for block, _ in first_blocks(source.reader, source.builder))
        pairs = (zip(dataset.task.items(e), e.columns["origins"], strict=True) for e in blocks)
        yield from islice(chain.from_iterable(pairs), _FIRST_ITEMS)


def refuse_trained_files(train: ChunkLoader, evaluation: object) -> None:
    """Those of an evaluation loader, or of a dict of them, that a folder or glob gave `train`."""
    for loader in loaders_in(evaluation):
        held_out = [file for source in sources_of(loader) for file in _files_of(source)]
        sizes = {file.size for file in held_out}
        for source in sources_of(train):
            files = _files_of(source)
            places = {_place_of(file) for file in files if file.size in sizes and not file.named}
            both = [file.path for file in held_out if _place_of(file) in places]
            # With the very same files, the two differ by a split or a filter, or are meant not to.
            if both and not (len(both) == len(files) or _is_split(source, loader)):
                raise ChunkDataError(
                    f"{both[0]} is evaluated on, but the training loader's folder or glob holds it "
                    "too, so it is not held out. Move it or narrow the glob. To train on it all "
                    "the same, list the training files by name."
                )


def _files_of(source: Any) -> list[File]:
    reader = unsplit(source.chunk_reader)
    return [file for file, _ in reader.files] if isinstance(reader, FileReader) else []


def _place_of(file: File) -> str:
    return os.path.realpath(file.path) if file.is_local else file.identity


def _is_split(source: Any, loader: ChunkLoader) -> bool:
    datasets = source, *sources_of(loader)
    return all(
        each.filters or unsplit(each.chunk_reader) is not each.chunk_reader for each in datasets
    )
