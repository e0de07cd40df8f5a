"""How many steps an epoch has: estimated from a sample of the data, or counted."""

from collections.abc import Iterator, Sequence

import numpy as np

from chunkdata.common.arrays import Floats
from chunkdata.dataset import ChunkDataset
from chunkdata.errors import ChunkDataError
from chunkdata.mixing.blend import Blend, source_size
from chunkdata.readers.base import as_piece_reader
from chunkdata.readers.memory import IterableReader
from chunkdata.readers.pieces import Piece
from chunkdata.shuffling.blocks import cut_jobs
from chunkdata.shuffling.chunks import OpenChunks
from chunkdata.shuffling.places import Place, Window
from chunkdata.shuffling.windows import Fill

_PROBES = 384
_PROBE_BYTES = 128 << 10
_STREAM_PROBE_BYTES = 4 << 20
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
    if size <= (_PROBED_CHUNKS if reader is None else _PROBES * _PROBE_BYTES):
        return count_rows(dataset, share, ranks, range(ranks))
    if reader is None:
        quotas = np.zeros(size)
        quotas[(np.arange(_PROBED_CHUNKS) * 2 + 1) * size // (2 * _PROBED_CHUNKS)] = 1
    else:
        quotas = _probed_bytes(reader.chunk_extents())
    recipe = dataset.recipe()
    geometry = recipe.geometry(share)
    probed = _probe(
        recipe.open_chunks(), quotas, geometry.piece if reader is None else _PROBE_BYTES
    )
    rows, extent = 0, 0.0
    for pieces in _in_fills(probed, geometry.cache):
        extent += sum(piece.extent for piece in pieces)
        jobs = cut_jobs(Fill(Window(0, 0, 0, 0), 0, pieces, True), geometry, True, 0)
        rows += sum(len(recipe.builder.build(job()).rows) for _, job in jobs)
    return round(rows * size / extent)


def _probed_bytes(extents: Floats) -> Floats:
    """How much of each chunk lies under the probes, if all chunks are laid end to end."""
    edges = np.append(0, np.cumsum(extents))
    periods, within = np.divmod(edges, edges[-1] / _PROBES)
    return np.asarray(
        np.diff(periods * _PROBE_BYTES + np.minimum(within, _PROBE_BYTES)), np.float64
    )


def _probe(chunks: OpenChunks, quotas: Floats, piece_size: int) -> Iterator[Piece]:
    owed = 0.0
    for index in np.flatnonzero(quotas > 0).tolist():
        # Pieces are coarse, so what one chunk gives too much is taken off the next.
        owed += quotas[index]
        if owed <= 0:
            continue
        pieces = chunks.pieces(index, piece_size)
        first = piece = next(pieces, Piece.empty())
        read = first.extent
        # A stream compresses worse at its start, so a short probe of it misleads.
        least = _STREAM_PROBE_BYTES if first.held else 0
        while not piece.last and read < max(owed, least):
            piece = next(pieces, Piece.empty())
            read += piece.extent
            yield piece
        owed -= read
        # A stream's first piece is charged for the read-ahead, which only its end repays.
        if piece.last or piece is first or not first.held:
            yield first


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
