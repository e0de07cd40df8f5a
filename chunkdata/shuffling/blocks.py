"""Blocks: a fill's shuffled records in portions, and the marks that the ledger keeps of them."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from chunkdata.common.arrays import Ints
from chunkdata.common.seeding import derive, permutation
from chunkdata.common.tally import Tally
from chunkdata.errors import ChunkDataError, warn
from chunkdata.readers.records import gatherer
from chunkdata.shuffling.building import Built, Job
from chunkdata.shuffling.places import LENIENT, Cursor, Geometry, Place
from chunkdata.shuffling.windows import Fill
from chunkdata.tasks.rows import Rows

# Progress is summed in whole numbers, so that it does not depend on how the steps were grouped.
EXTENT_SCALE = 1000


class Mark(NamedTuple):
    """What the ledger knows of a block."""

    cursor: Cursor  # at its first row that has not been delivered
    end: int = 0  # its number of rows
    closes_window: bool = False
    extent: int = 0  # its part of the reader's size, times EXTENT_SCALE
    row_bytes: int = 0
    tally: Tally | None = None  # None once counted

    @property
    def left(self) -> int:
        return self.end - self.cursor.row

    def extent_before(self, row: int) -> int:
        return self.extent * row // self.end if self.end else self.extent

    @property
    def counted(self) -> int:
        """The extent of the rows that have been delivered."""
        return self.extent_before(self.cursor.row) if self.end else 0

    def advance(self, place: Place, rows: int, deal: int) -> Place:
        """A lane's place after so many more of this block's rows."""
        cursor = self.cursor._replace(row=self.cursor.row + rows)
        return place.moved_to(cursor, self.closes_window and rows == self.left, deal)


class Block(NamedTuple):
    mark: Mark
    rows: Rows


# Whoever builds a block calls the function, which copies its records out of the cache.
Jobs = Iterator[tuple[Mark, Callable[[], Job]]]


def cut_jobs(fill: Fill, geometry: Geometry, shuffle: bool, key: int) -> Jobs:
    """The jobs of a fill from its resume point on, each with a mark for `finish_block`."""
    pieces = fill.pieces
    key = derive(key, *fill.window, fill.number)
    owners = np.repeat(np.arange(len(pieces)), [len(piece.records) for piece in pieces])
    order = permutation(len(owners), key) if shuffle else np.arange(len(owners))
    gather = gatherer([piece.records for piece in pieces])
    positions = np.concatenate([piece.positions for piece in pieces])
    headers = [(piece.source, piece.unit, piece.decoder) for piece in pieces]
    cuts = _cuts(np.concatenate([piece.sizes for piece in pieces])[order], geometry)
    count = len(cuts) - 1
    extent = int(sum(piece.extent for piece in pieces) * EXTENT_SCALE) // count
    tally = Tally()
    for piece in pieces:
        if piece.tally:
            tally.add(piece.tally)

    def job(block: int) -> Job:
        chosen = order[cuts[block] : cuts[block + 1]]
        return Job(gather(chosen), owners[chosen], positions[chosen], headers, derive(key, block))

    resume = fill.resume_at
    if resume and resume.block >= count:
        raise _changed(resume, f"{count} blocks", f"more than {resume.block}")
    for block in range(resume.block if resume else 0, count):
        cursor = Cursor(fill.window, fill.number, block, 0, "")
        mark = Mark(
            resume if resume and block == resume.block else cursor,
            closes_window=fill.closes_window and block == count - 1,
            extent=extent,
            tally=Tally() if block else tally,
        )
        yield mark, partial(job, block)


def _cuts(sizes: Ints, geometry: Geometry) -> list[int]:
    ends = np.cumsum(sizes)
    total = int(sizes.sum())
    count = max(1, total // geometry.block)
    if geometry.block_records:
        count = max(count, -(-len(sizes) // geometry.block_records))
    inner = np.searchsorted(ends, total * np.arange(1, count) // count, "right")
    return [0, *inner.tolist(), len(sizes)]


def finish_block(mark: Mark, built: Built) -> Block:
    """Join a built block to its mark, and leave out what was delivered before a resume."""
    cursor = mark.cursor
    tally: Tally | None = None
    if not cursor.check:
        tally = built.tally
        tally.add(mark.tally or Tally())
    elif cursor.check.removeprefix(LENIENT) != built.check:
        if not cursor.check.startswith(LENIENT):
            raise _changed(cursor, f"check value {built.check}", cursor.check)
        warn("A block that was open in the state has changed. It starts over, so samples repeat.")
        cursor = cursor._replace(row=0)
    mark = mark._replace(
        cursor=cursor._replace(check=built.check),
        end=len(built.rows),
        row_bytes=built.row_bytes,
        tally=tally or None,
    )
    return Block(mark, built.rows[cursor.row :])


def _changed(cursor: Cursor, found: str, saved: str) -> ChunkDataError:
    return ChunkDataError(
        f"The rows that were open when the state was saved are not the same now ({cursor.window}, "
        f"block {cursor.block}): now {found}, saved {saved}. The data, reader or transform has "
        "changed, or is random. Restore them, let a random transform take `rngs`, or load the "
        "state with force_override_state_dict=True."
    )
