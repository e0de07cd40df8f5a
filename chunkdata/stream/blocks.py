"""Blocks: a fill's records, shuffled and cut into portions that are each built in one go."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from chunkdata.arrays import Ints
from chunkdata.randomness import derive, permutation
from chunkdata.readers.origins import Origin
from chunkdata.readers.pieces import Decoder, Piece
from chunkdata.readers.records import Records, pick
from chunkdata.stream.geometry import Geometry
from chunkdata.stream.position import EXTENT_SCALE, Mark, Position, Split
from chunkdata.tally import Tally


class Job(NamedTuple):
    """All that a thread or worker process needs to build one block."""

    mark: Mark
    records: Records
    # Of each record: its place among the fill's shuffled ones, its piece, and where in its file.
    places: Ints
    pieces: Ints
    positions: Ints
    headers: list[tuple[str, str, Decoder | None]]  # source, unit and decoder of each piece
    fill_key: int
    made_bytes: int = 0
    pass_key: int = 0  # the same for all blocks of a pass, however it is divided
    excluded: frozenset[Origin] = frozenset()

    @classmethod
    def of(cls, piece: Piece, key: int) -> "Job":
        """A piece as it is, outside any stream."""
        header, places = (piece.source, piece.unit, piece.decoder), np.arange(len(piece.records))
        mark = Mark(Position(0, 0, stop=len(places)))
        return cls(mark, piece.records, places, 0 * places, piece.positions, [header], key)

    @property
    def key(self) -> int:
        return derive(self.fill_key, self.mark.position.block)

    def origin(self, index: int) -> Origin:
        source, unit, _ = self.headers[self.pieces[index]]
        return Origin(source, unit, int(self.positions[index]))

    def part(self, at: Position) -> "Job":
        """For the block at this position, whose records are among these."""
        own = slice(*self.places.searchsorted((at.start, at.stop)).tolist())
        mark = replace(self.mark, position=at, tally=None if at.start else self.mark.tally)
        places, pieces, positions = self.places[own], self.pieces[own], self.positions[own]
        return self._replace(
            mark=mark, records=self.records[own], places=places, pieces=pieces, positions=positions
        )

    def ending_after(self, records: int) -> "Job":
        """The others follow in blocks of half the size, which seldom have to end early again."""
        at = self.mark.position
        splits = *at.splits, Split(at.stop, max(1, records // 2))
        return self.part(replace(at, stop=int(self.places[records]), splits=splits))

    def after(self, at: Position) -> list["Job"]:
        """What is left of this job, whose block was built up to `at.stop`."""
        own = len(self.mark.position.splits)
        return [self.part(each) for each in _rest_of_splits(at, own)]


def cut_blocks(
    at: Position,
    parts: Sequence[Piece | int],
    is_last_fill: bool,
    geometry: Geometry,
    shuffle: bool,
    key: int,
    pass_key: int = 0,
) -> deque[Job]:
    """The jobs of a fill: all, or from the block on that `at` has open.

    A number in place of a piece stands for so many records of a file that has been removed. They
    keep their places in the shuffle, so that the other records do.
    """
    whole, sizes = _shuffled(at, parts, is_last_fill, shuffle, key)
    whole = whole._replace(made_bytes=geometry.made_bytes, pass_key=pass_key)
    blocks = [at] if at.start < at.stop else []
    blocks += _rest_of_splits(at, 0)
    start, fresh = max([at.stop, *(each.stop for each in blocks)]), replace(at, wave=geometry.wave)
    cuts = [start, *(cut for cut in _cuts(sizes, geometry) if cut > start)]
    blocks += (_block(fresh, *ends, ()) for ends in pairwise(cuts))
    if not len(sizes) and not at.check:
        blocks = [fresh]  # It still carries counts and progress.
    return deque(map(whole.part, blocks))


def _shuffled(
    at: Position, parts: Sequence[Piece | int], is_last_fill: bool, shuffle: bool, key: int
) -> tuple[Job, Ints]:
    """A whole fill as one job, and the size of the record at each place."""
    pieces = [part for part in parts if isinstance(part, Piece)] or [Piece.empty()]
    counts = [len(part.records) if isinstance(part, Piece) else part for part in parts]
    places = np.arange(sum(counts))
    chosen = permutation(len(places), key) if shuffle else places
    sizes = np.concatenate([piece.sizes for piece in pieces])
    if len(sizes) == len(places):
        sizes = sizes[chosen]
    else:
        exists = np.repeat([isinstance(part, Piece) for part in parts], counts)
        order = np.where(exists, exists.cumsum() - 1, -1)[chosen]
        sizes, places = np.append(sizes, 0)[order], places[order >= 0]
        chosen = order[places]
    tally = Tally()
    for piece in pieces:
        if piece.tally:
            tally.add(piece.tally)
    extent = int(sum(piece.extent for piece in pieces) * EXTENT_SCALE)
    job = Job(
        Mark(at, len(sizes), extent, is_last_fill, tally or None),
        pick([piece.records for piece in pieces], chosen),
        places,
        np.arange(len(pieces)).repeat([len(piece.records) for piece in pieces])[chosen],
        np.concatenate([piece.positions for piece in pieces])[chosen],
        [(piece.source, piece.unit, piece.decoder) for piece in pieces],
        key,
    )
    return job, sizes


def _cuts(sizes: Ints, geometry: Geometry) -> list[int]:
    """Where blocks end."""
    total = int(sizes.sum())
    count = max(1, total // geometry.block)
    if geometry.block_records:
        count = max(count, -(-len(sizes) // geometry.block_records))
    if count == 1:
        return [len(sizes)]
    inner = sizes.cumsum().searchsorted(total * np.arange(1, count) // count, "right")
    return sorted({*inner.tolist(), len(sizes)})


def _rest_of_splits(at: Position, outermost: int) -> Iterator[Position]:
    start = at.stop
    for depth in reversed(range(outermost, len(at.splits))):
        split = at.splits[depth]
        for ends in pairwise([*range(start, split.end, split.records), split.end]):
            yield _block(at, *ends, at.splits[: depth + 1])
        start = split.end


def _block(of: Position, start: int, stop: int, splits: tuple[Split, ...]) -> Position:
    """Another block of the same fill."""
    unbuilt = {"row": 0, "check": "", "phase": 0, "earlier": ()}
    return replace(of, start=start, stop=stop, block=start, splits=splits, **unbuilt)
