"""Where a stream stands. Positions are coordinates: they never name samples."""

import base64
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from chunkdata.arrays import Ints
from chunkdata.reporting import Tally

# Raise this when the same coordinates would mean other rows, and keep the old way for old states.
ALGORITHM = 1
# Before a check value: what is no longer the same starts over, instead of failing.
LENIENT = "?"
# Progress is summed in whole numbers, so that it does not depend on how the steps were grouped.
EXTENT_SCALE = 1000


class Geometry(NamedTuple):
    """The sizes under which a window is read: in bytes, or in samples for a custom reader."""

    cache: int
    piece: int
    block: int
    block_records: int  # the most records in a block; 0 for no limit
    wave: int = 512  # under `group_by_length`, the rows in which lengths rise and fall once
    small: bool = False  # one of many small windows, whose fills must stay large to pad little


class Position(NamedTuple):
    """The next row of a window: `size` chunks, from number `first` of a lane's share of a deal."""

    deal: int
    lane: int
    first: int = 0
    size: int = 0  # 0 for the rest of the share, whose windows are not open yet
    fill: int = 0
    block: int = 0
    row: int = 0
    check: str = ""  # of the block's rows; empty until it has been built and counted
    # The pieces of the fill, and the block's records among its shuffled ones. With these, the
    # place is found again although a file has gone. States of format 1 have none.
    layout: str = ""
    start: int = 0
    stop: int = 0
    phase: int = 0  # of the block's first row in its wave of lengths
    # For each seq_len that this block had before: that, the stride, the rows delivered, the phase.
    earlier: tuple[tuple[int, ...], ...] = ()

    @property
    def window(self) -> tuple[int, int, int, int]:
        return self[:4]

    @property
    def is_between_blocks(self) -> bool:
        return bool(self.layout) and self.start == self.stop


# A stream finishes its open windows in order. Its last position is the rest of its own share.
Route = tuple[Position, ...]


class Mark(NamedTuple):
    """What all ranks know of a block."""

    position: Position  # at its first row that has not been delivered
    closes_window: bool = False
    extent: int = 0  # its part of the reader's size, times EXTENT_SCALE
    tally: Tally | None = None  # None once counted
    end: int = 0  # its number of rows
    row_bytes: int = 0

    @property
    def left(self) -> int:
        return self.end - self.position.row

    def extent_of(self, rows: int) -> int:
        """Of so many more of its rows."""
        if not self.end:
            return self.extent
        row = self.position.row
        return self.extent * (row + rows) // self.end - self.extent * row // self.end


def advance(route: Route, mark: Mark, rows: int) -> Route:
    """A stream's route after so many more rows of this block."""
    at, rest = mark.position, route[-1]
    if at is route[0] and at.size and rows < mark.left:  # The usual case, once for every round.
        return Position(*at[:6], at.row + rows, *at[7:]), *route[1:]
    if at.deal == rest.deal and rest.first != at.first + at.size:
        rest = Position(rest.deal, rest.lane, at.first + at.size)
    windows = [each.window for each in route]
    later = route[windows.index(at.window) + 1 : -1] if at.window in windows else ()
    if rows < mark.left:
        return at._replace(row=at.row + rows), *later, rest
    if mark.closes_window:
        return *later, rest
    return at._replace(row=0, start=at.stop, earlier=()), *later, rest


def route_from_json(value: Sequence[Sequence[Any]]) -> Route:
    route = (Position(*each) for each in value)
    return tuple(each._replace(earlier=tuple(map(tuple, each.earlier))) for each in route)


def route_from_format_1(place: Any, deal: int, lane: int) -> Route:
    opened, cursors = place
    return *(Position(*window, *rest) for window, *rest in cursors), Position(deal, lane, opened)


# The columns of a layout. It has a row for each piece of a fill, and then for each chunk that goes
# on after it, with the count UNFINISHED.
SLOT, PIECE, FIRST_RECORD, COUNT = range(4)
UNFINISHED = -1


def encode_layout(rows: Sequence[Sequence[int]]) -> str:
    steps = np.diff(np.array(rows, "<i8"), axis=0, prepend=0)
    planes = steps.view(np.uint8).T  # Bytes of one significance lie together, and most are equal.
    return base64.b64encode(zlib.compress(planes.tobytes())).decode()


def decode_layout(layout: str) -> Ints:
    planes = np.frombuffer(zlib.decompress(base64.b64decode(layout)), np.uint8).reshape(32, -1)
    return np.cumsum(planes.T.copy().view("<i8"), axis=0)
