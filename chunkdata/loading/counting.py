"""How many steps an epoch has: estimated from a sample of the data, or counted."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from chunkdata.dataset import ChunkDataset
from chunkdata.errors import ChunkDataError
from chunkdata.mixing.blend import Blend, source_size
from chunkdata.readers.base import as_piece_reader
from chunkdata.readers.memory import IterableReader
from chunkdata.readers.pieces import Piece
from chunkdata.readers.probes import probe
from chunkdata.shuffling.blocks import cut_jobs
from chunkdata.shuffling.places import Place, Window
from chunkdata.shuffling.windows import Fill

_PROBES = 384
_PROBE_BYTES = 128 << 10
_PROBED_CHUNKS = 128


def count_rows(dataset: ChunkDataset, share: float, ranks: int, lanes: Sequence[int]) -> int:
    """The rows that these ranks make in the current epoch."""
    _refuse_one_shot(dataset)
    recipe = dataset.recipe()
    geometry, epoch = recipe.geometry(share), dataset.epoch
    routes = (
        dataset.route(
            recipe, geometry, epoch, 0, ranks=ranks, lanes=ranks, lane=lane, place=Place()
        )
        for lane in lanes
    )
    return sum(len(block.rows) for route in routes for block in route.blocks())


def estimate_rows(dataset: ChunkDataset, share: float, ranks: int) -> int:
    """Scale up the rows of evenly spaced probes. Data no larger than the probes is counted."""
    _refuse_one_shot(dataset)
    size, reader = source_size(dataset), as_piece_reader(dataset.chunk_reader)
    recipe = dataset.recipe()
    geometry = recipe.geometry(share)
    if reader is None:
        extents, probes, width, piece_size = np.ones(size), _PROBED_CHUNKS, 1, geometry.piece
    else:
        extents, probes, width = reader.chunk_extents(), _PROBES, _PROBE_BYTES
        piece_size = width
    if size <= probes * width:
        return count_rows(dataset, share, ranks, range(ranks))
    pieces_of = partial(recipe.open_chunks().pieces, piece_size=piece_size)
    probed = probe(pieces_of, extents, probes * width, probes)
    rows, extent = 0, 0.0
    for pieces in _in_fills(probed, geometry.cache):
        extent += sum(piece.extent for piece in pieces)
        jobs = cut_jobs(Fill(Window(0, 0, 0, 0), 0, pieces, True), geometry, True, 0)
        rows += sum(len(recipe.builder.build(job()).rows) for _, job in jobs)
    return round(rows * size / extent)


def _in_fills(pieces: Iterator[Piece], budget: int) -> Iterator[list[Piece]]:
    fill, used = [], 0
    for piece in pieces:
        fill.append(piece)
        used += int(piece.sizes.sum())
        if used >= budget:
            yield fill
            fill, used = [], 0
    if fill:
        yield fill


def _refuse_one_shot(dataset: ChunkDataset) -> None:
    reader = dataset.chunk_reader
    if isinstance(reader, IterableReader) and isinstance(reader.samples, Iterator):
        raise ChunkDataError(
            "Counting would use up this one-shot iterator. Set the steps yourself."
        )


def count_steps(
    blend: Blend, rows: Sequence[int], ranks: int, batch_size: int, drop_last: bool, first_step: int
) -> int:
    """The steps of an epoch whose sources have so many rows."""
    step_rows = ranks * batch_size

    def steps(count: int) -> int:
        return count // step_rows if drop_last else -(-count // step_rows)

    if blend.method == "parallel":
        return steps(min(rows))
    most = steps(sum(rows)) if blend.method == "stratified" else sum(map(steps, rows))
    if blend.until == "all":
        return most
    left = np.array(rows if blend.method == "stratified" else [steps(n) * step_rows for n in rows])
    for start in range(0, most, 1024):
        numbers = np.arange(start, start + 1024)
        weights = blend.weights(first_step + numbers)
        drawn = blend.quotas(weights, numbers, np.full(ranks, batch_size)).sum(2)
        # A step is not taken if one of its sources has run out before it.
        stops = ((drawn.cumsum(0) - drawn >= left) & (weights > 0)).any(1)
        if stops.any():
            return min(most, start + int(stops.argmax()))
        left -= drawn.sum(0)
    return most
