"""Coordinates: how far one lane has come. They name positions, never samples."""

from typing import Any, NamedTuple

# Raise this when the same coordinates would mean other rows, and keep the old way for old states.
ALGORITHM = 1
# Before a check value: if the block is no longer the same, start it over instead of failing.
LENIENT = "?"


class Geometry(NamedTuple):
    """The sizes under which coordinates hold: in bytes, or in samples for a custom reader."""

    cache: int
    piece: int
    block: int
    block_records: int  # the most records in a block; 0 for no limit


class Window(NamedTuple):
    """`size` consecutive chunks of one lane's share of one deal."""

    deal: int
    lane: int
    first: int
    size: int


class Cursor(NamedTuple):
    """The next row of an open window."""

    window: Window
    fill: int
    block: int
    row: int
    check: str  # of the block's rows; empty before the block is built


class Place(NamedTuple):
    """A lane finishes its `cursors` in order, then opens its share from chunk `opened` on."""

    opened: int = 0
    cursors: tuple[Cursor, ...] = ()

    def moved_to(self, cursor: Cursor, closed: bool, deal: int) -> "Place":
        """The place at `cursor`, or past its window if that is `closed`."""
        windows = [each.window for each in self.cursors]
        window = cursor.window
        later = self.cursors[windows.index(window) + 1 :] if window in windows else ()
        opened = window.first + window.size if window.deal == deal else self.opened
        return Place(opened, later if closed else (cursor, *later))

    @classmethod
    def from_json(cls, value: Any) -> "Place":
        opened, cursors = value
        return cls(opened, tuple(Cursor(Window(*window), *rest) for window, *rest in cursors))
