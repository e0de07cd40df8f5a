"""Where a stream stands. A position names records by their number, so it fits any way of reading.

a window's chunks    slot 0: a a a a a a    slot 1: b b    slot 2: c c c c c
ranges of a fill     (0, 2, 2) (2, 3, 2)    and going on: (0, 4, UNFINISHED)
shuffled             c4 a2 | a3 c3          the second block has start=2 and stop=4
"""

import base64
import zlib
from collections.abc import Sequence

import numpy as np
from msgspec import Struct, field
from msgspec.structs import replace

from chunkdata.arrays import Ints
from chunkdata.tally import Tally

# Raise this when the same data and settings give another sequence of rows.
ALGORITHM = 2
# Of all states. Raise this too when a stored position means other records or rows.
FORMAT_VERSION = 3
# Before a check value: what is no longer the same starts over, instead of failing.
LENIENT = "?"
# Before one of an earlier release, whose rules may have been mended since: the same, but counted.
# Alone, it marks a window that starts over for that.
MENDED = "~"
# Progress is summed in whole numbers, so that it does not depend on how the steps were grouped.
EXTENT_SCALE = 1000


class Split(Struct, frozen=True):
    """The rest of a block that grew too heavy: up to `end`, in blocks of `records`."""

    end: int
    records: int


class EarlierRows(Struct, frozen=True):
    """What a block delivered at a length that the run has since left."""

    seq_len: int
    stride: int
    rows: int
    phase: int


class Position(Struct, frozen=True):
    """The next row of a window: `size` chunks, from number `first` of a seat's share of a deal."""

    deal: int
    seat: int = field(name="lane")  # as states have it
    first: int = 0
    size: int = 0  # 0 for the rest of the share, whose windows are not open yet
    piece: int = 0  # how much of a chunk the window reads at once
    fill: int = 0
    ranges: str = ""  # the fill's records; empty before the first fill
    # The block: its records among the fill's shuffled ones, and the number that seeds it.
    start: int = 0
    stop: int = 0
    block: int = 0
    splits: tuple[Split, ...] = ()  # that it lies in, the outermost first
    row: int = 0
    check: str = ""  # of the block's rows; empty until it has been built and counted
    # Under `group_by_length`: the rows in which lengths rise and fall, and where it begins in them.
    wave: int = 0
    phase: int = 0
    earlier: tuple[EarlierRows, ...] = ()

    @property
    def window(self) -> tuple[int, int, int, int]:
        return self.deal, self.seat, self.first, self.size

    @property
    def is_checked(self) -> bool:
        """Whether its block is open, and must come out as it did."""
        return self.start < self.stop and bool(self.check) and self.check[0] not in LENIENT + MENDED

    def lenient(self) -> "Position":
        check = self.check.lstrip(LENIENT + MENDED)
        return replace(self, check=LENIENT + check) if check else self

    def restarted(self, earlier: tuple[EarlierRows, ...] = ()) -> "Position":
        return replace(self.lenient(), row=0, earlier=earlier)

    def repacked(self, seq_len: int, stride: int) -> "Position":
        """For what is left of its block, which had these lengths so far."""
        delivered = (EarlierRows(seq_len, stride, self.row, self.phase),) if self.row else ()
        return self.restarted(self.earlier + delivered)


# A stream finishes its open windows in order. Its last position is the rest of its own share.
Route = tuple[Position, ...]
# For each row that has lost tokens to an exclusion: its number, those, and the documents that have
# no later row.
Blanks = tuple[tuple[int, int, int], ...]


class Mark(Struct, frozen=True):
    """What all ranks know of a block."""

    position: Position  # at its first row that has not been delivered
    # Of its fill:
    records: int = 0
    extent: int = 0  # its part of the reader's size, times EXTENT_SCALE
    is_last_fill: bool = False
    # Once it is built:
    tally: Tally | None = None  # None once counted
    end: int = 0  # its number of rows
    row_bytes: int = 0
    blanks: Blanks = ()  # They are counted as each row is delivered, so a resume counts none again.

    @property
    def left(self) -> int:
        return self.end - self.position.row

    def after(self, rows: int) -> "Mark":
        """Once so many more of its rows have been delivered, and its tally counted."""
        at = replace(self.position, row=self.position.row + rows)
        return replace(self, position=at, tally=None)

    def count_into(self, tally: Tally, rows: int) -> None:
        """What is due with so many more of its rows."""
        if self.tally:
            tally.add(self.tally)
        for row, tokens, documents in self.blanks:
            if 0 <= row - self.position.row < rows:
                tally.left_out.update(excluded=documents, excluded_tokens=tokens)

    def extents(self) -> Ints:
        """For each of the rows that are left, `extent_of` the rows up to and including it."""
        whole, row = replace(self, end=0).extent_of(0), self.position.row
        return whole * np.arange(row + 1, self.end + 1) // self.end - whole * row // self.end

    def extent_of(self, rows: int) -> int:
        """Of so many more of its rows."""
        at, extent = self.position, self.extent
        if self.records:
            extent = extent * at.stop // self.records - extent * at.start // self.records
        if not self.end:
            return extent
        return extent * (at.row + rows) // self.end - extent * at.row // self.end


def advance(route: Route, mark: Mark, rows: int) -> Route:
    """A stream's route after so many more rows of this block."""
    at, rest = mark.position, route[-1]
    if at is route[0] and at.size and rows < mark.left:  # The usual case, once for every round.
        return replace(at, row=at.row + rows), *route[1:]
    if at.deal == rest.deal and rest.first != at.first + at.size:
        rest = Position(rest.deal, rest.seat, at.first + at.size)
    windows = [each.window for each in route]
    later = route[windows.index(at.window) + 1 : -1] if at.window in windows else ()
    if rows < mark.left:
        return replace(at, row=at.row + rows), *later, rest
    if mark.is_last_fill and at.stop == mark.records:
        return *later, rest
    return replace(at, row=0, start=at.stop, earlier=()), *later, rest


# The columns of a fill's ranges. There is a row for each run of records, in the order in which
# they were read. Then each chunk that goes on after the fill has one with the count UNFINISHED.
CHUNK_SLOT, FIRST_RECORD, COUNT = range(3)
UNFINISHED = -1


def encode_ranges(rows: Sequence[Sequence[int]]) -> str:
    return encode_table(np.array(rows, np.int64).reshape(-1, 3))


def decode_ranges(ranges: str) -> Ints:
    return decode_table(ranges, 3)


def encode_table(table: Ints) -> str:
    """For columns whose numbers lie close to their neighbours."""
    steps = table.astype("<i8", order="C")
    steps[1:] -= table[:-1]
    planes = steps.view(np.uint8).T  # Bytes of one significance lie together, and most are equal.
    return base64.b64encode(zlib.compress(planes.tobytes())).decode()


def decode_table(text: str, columns: int) -> Ints:
    data = np.frombuffer(zlib.decompress(base64.b64decode(text)), np.uint8)
    return np.cumsum(data.reshape(8 * columns, -1).T.copy().view("<i8"), axis=0)
