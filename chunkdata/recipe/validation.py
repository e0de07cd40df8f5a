"""A recipe's held-out rows: that there are some, that no source trains them, and their loader."""

import os
from collections.abc import Mapping
from itertools import permutations
from typing import Any

import numpy as np

from chunkdata.data.combined import CombinedDataset
from chunkdata.data.dataset import ChunkDataset
from chunkdata.loader.loader import ChunkLoader, engine_of
from chunkdata.readers.files import FileReader
from chunkdata.readers.subset import unsplit
from chunkdata.recipe.options import blaming
from chunkdata.recipe.sources import RecipeSource
from chunkdata.stream.blocks import Job
from chunkdata.stream.geometry import USUAL_STREAMS
from chunkdata.stream.order import SeededOrder
from chunkdata.tally import Tally

_PIECE_BYTES = 128 << 10
# A stream reads this much data for its first rows. To fill the usual cache from one row in a
# thousand, it would read gigabytes.
_READ_BYTES = 16 << 20
_LEAST_BYTES_PER_POSITION = 32


def validation_loader(
    name: str, dataset: ChunkDataset, share: float, batch_size: int, **options: Any
) -> ChunkLoader:
    """Every iteration gives the first epoch, from its start."""
    assert dataset.task is not None
    least = _LEAST_BYTES_PER_POSITION * dataset.task.seq_len
    dataset.cache_bytes = max(least, int(share * _READ_BYTES))
    # A chosen number of streams would follow the ranks, from 65 on.
    options = {"streams": USUAL_STREAMS} | options
    loader = ChunkLoader(CombinedDataset({name: dataset}), batch_size, **options)
    engine_of(loader).repeats_first_epoch = True
    return loader


def refuse_empty_sides(name: str, source: RecipeSource, sides: Mapping[str, ChunkDataset]) -> None:
    node = source.nodes["validation"]
    for side, dataset in sides.items():
        with blaming(source.nodes["paths"], {}):
            tally = _tally_if_empty(dataset)
        if tally is not None:
            remedy = "Lower it" if side == "train" else "Raise it"
            raise node.error(
                f"validation={node.text()} leaves the source {name!r} no row on its {side} side. "
                f"{remedy}, or add data. Rows with the same prompt or text go to one side. "
                f"{tally.describe()}"
            )


def _tally_if_empty(dataset: ChunkDataset) -> Tally | None:
    """Reads as far as the first row, from all over the data, since that may be sorted."""
    source, tally = dataset.source(), Tally()
    reader, builder = source.reader, source.builder
    for chunk in SeededOrder(len(reader), 0)[np.arange(len(reader))].tolist():
        for piece in builder.pieces(reader, builder.needs(_PIECE_BYTES), chunk):
            block = builder.build(Job.of(piece, 0))
            if len(block.rows):
                return None
            tally.add(piece.tally)
            tally.add(block.mark.tally or Tally())
    return tally


def refuse_leaks(sources: Mapping[str, RecipeSource], trained: Mapping[str, ChunkDataset]) -> None:
    """Sources of the same rows must hold out the same share, and so the same rows."""
    if len({each.held_out_share for each in sources.values()}) == 1:
        return
    files = {name: _files_of(dataset) for name, dataset in trained.items()}
    for (name, source), (other_name, other) in permutations(sources.items(), 2):
        if source.held_out_share <= other.held_out_share:
            continue
        if source.filters and other.filters and not source.filters.may_overlap(other.filters):
            continue
        if shared := files[name].keys() & files[other_name].keys():
            node = source.nodes["validation"]
            raise node.error(
                f"The source {other_name!r} also reads {files[name][min(shared)]}, and would train "
                f"on rows that {name!r} holds out. Give both `validation: {node.text()}`."
            )


def _files_of(dataset: ChunkDataset) -> dict[str, str]:
    """Their paths, by the place that each leads to."""
    reader = unsplit(dataset.chunk_reader)
    assert isinstance(reader, FileReader)
    return {
        os.path.realpath(file.path) if file.is_local else file.identity: file.path
        for file, _ in reader.files
    }
