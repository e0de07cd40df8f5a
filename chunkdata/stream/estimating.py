"""How many rows a source makes in a pass: counted, estimated, or roughly guessed."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from chunkdata.readers.pieces import Piece
from chunkdata.readers.probing import probe
from chunkdata.stream.blocks import cut_blocks
from chunkdata.stream.geometry import (
    Division,
    Geometry,
)
from chunkdata.stream.position import EXTENT_SCALE, Position
from chunkdata.stream.source import Part, Source
from chunkdata.tasks.rows import TOKENS, Rows

_PROBES = 384
_PROBE_BYTES = 128 << 10
_PROBED_CHUNKS = 128  # of a custom reader
# Of records as they are unpacked, an estimate builds this much, and reads that much: unless it has
# got through so few stored bytes that a decompressor's read-ahead would blur their number.
_MOST_BUILT, _MOST_READ, _LEAST_EXTENT = 96 << 20, 768 << 20, 1 << 20

_GUESS_PROBES = 16
_GUESS_CHUNKS = 32
_MOST_GUESSED_SAMPLES = 200_000
_FEW_SOURCES = 4


class Volume(NamedTuple):
    rows: int
    tokens: int

    @classmethod
    def of(cls, rows: Rows) -> "Volume":
        return cls(len(rows), int(rows.counts[:, TOKENS].sum()))

    @classmethod
    def total(cls, sizes: Sequence["Volume"]) -> "Volume":
        return cls(sum(each.rows for each in sizes), sum(each.tokens for each in sizes))


def count_rows(
    source: Source,
    division: Division,
    epoch: int,
    streams: Sequence[int],
    advance: Callable[[float], object] = lambda _: None,
) -> Volume:
    """What these streams make in an epoch. `advance` hears of each block's stored size."""
    source.reader.refuse_one_shot()
    reading = source.reading(Part(division.streams, division.hand), division.geometry, epoch)
    volumes = []
    for stream in streams:
        for block in reading.blocks((Position(0, stream),)):
            volumes.append(Volume.of(block.rows))
            advance(block.mark.extent_of(block.mark.end) / EXTENT_SCALE)
    return Volume.total(volumes)


def estimate_rows(source: Source, division: Division, epoch: int, reach: int = 1) -> Volume:
    """Scale up what evenly spaced probes make. Data no larger than the probes is counted."""
    source.reader.refuse_one_shot()
    size, geometry = source.reader.size, division.geometry
    pieces: Iterable[Piece]
    if source.reader.is_custom:
        pieces = _probe_chunks(source, _PROBED_CHUNKS, geometry)
        is_small = size <= _PROBED_CHUNKS
    else:
        pieces, is_all = _thinned(_probe_bytes(source, _PROBES, _PROBE_BYTES, reach), _MOST_BUILT)
        is_small = is_all and size <= _PROBES * _PROBE_BYTES
    if is_small:
        return count_rows(source, division, epoch, range(division.streams))
    volumes, extent = [], 0.0
    for fill in _in_fills(pieces, geometry.cache):
        extent += sum(piece.extent for piece in fill)
        volumes.append(_volume_of(source, fill, geometry))
    return Volume(*(round(each * size / extent) for each in Volume.total(volumes)))


def guess_rows(source: Source, among: int = 1) -> float:
    """Rougher and quicker: the records of a few probes, and the rows that some of them make.

    Each `among` many sources gets smaller probes. Bad samples are left for the run to report.
    """
    if source.reader.is_one_shot:
        return source.cache
    source = replace(source, builder=replace(source.builder, on_error="skip"))
    geometry = source.geometry()
    if source.reader.is_custom:
        return _guess_from_chunks(source, geometry)
    width = _PROBE_BYTES // 4 if among > _FEW_SOURCES else _PROBE_BYTES
    built, _ = _thinned(_probe_bytes(source, _GUESS_PROBES, width), geometry.block)
    extent = sum(piece.extent for piece in built)
    return _volume_of(source, built, geometry).rows * source.reader.size / (extent or np.inf)


def _guess_from_chunks(source: Source, geometry: Geometry) -> float:
    built, records, extent, room = [], 0, 0.0, geometry.block
    for piece in _probe_chunks(source, _GUESS_CHUNKS, geometry):
        records, extent = records + len(piece.records), extent + piece.extent
        if room > 0:
            built.append(piece)
            room -= int(piece.sizes.sum())
        if records > _MOST_GUESSED_SAMPLES:
            break  # Chunks this long tell their size only by being read.
    if not records:
        return 0
    rows = _volume_of(source, built, geometry).rows
    density = rows / max(1, sum(len(each.records) for each in built))
    return records * density * source.reader.size / max(extent, 1)


def _probe_bytes(source: Source, probes: int, width: int, reach: int = 1) -> Iterator[Piece]:
    reader, builder = source.reader, source.builder
    pieces_of = partial(builder.pieces, reader, builder.needs(piece_bytes=width))
    return probe(pieces_of, reader.chunk_extents(), probes * width, probes, reach)


def _probe_chunks(source: Source, chunks: int, geometry: Geometry) -> Iterator[Piece]:
    """A custom reader's, which show their share of its size only once they are read whole."""
    reader, builder = source.reader, source.builder
    pieces_of = partial(builder.pieces, reader, builder.needs(piece_samples=geometry.piece))
    return probe(pieces_of, reader.chunk_extents(), chunks, chunks)


def _volume_of(source: Source, pieces: list[Piece], geometry: Geometry) -> Volume:
    """As one fill."""
    jobs = cut_blocks(Position(0, 0), pieces, True, geometry, True, 0)
    volumes = []
    while jobs:
        job = source.excluded.marked(jobs.pop()) if source.excluded else jobs.pop()
        block = source.builder.build(job)
        jobs += job.after(block.mark.position)
        volumes.append(Volume.of(block.rows))
    return Volume.total(volumes)


def _thinned(pieces: Iterator[Piece], room: int) -> tuple[list[Piece], bool]:
    """Evenly spread ones that fit in `room`, with their share of the extent; and if that is all."""
    kept, every, held, read, extent = list[Piece](), 1, 0, 0, 0.0
    for number, piece in enumerate(pieces):
        size = int(piece.sizes.sum())
        read, extent = read + size, extent + piece.extent
        if not number:
            first = read, extent
        if not number % every:
            if held > room and len(kept) % 2 == 0:
                kept, every = kept[::2], 2 * every
                held = sum(int(each.sizes.sum()) for each in kept)
            kept.append(piece)
            held += size
        if read > _MOST_READ and extent > _LEAST_EXTENT + first[1]:
            read, extent = read - first[0], extent - first[1]  # It was charged for the read-ahead.
            break
    if every > 1:
        kept = [replace(each, extent=extent * int(each.sizes.sum()) / read) for each in kept]
    return kept, every == 1


def _in_fills(pieces: Iterable[Piece], budget: int) -> Iterator[list[Piece]]:
    fill, used = [], 0
    for piece in pieces:
        fill.append(piece)
        used += int(piece.sizes.sum())
        if used >= budget:
            yield fill
            fill, used = [], 0
    if fill:
        yield fill
