"""Where a sample came from, and naming that place in an error."""

import os
from typing import NamedTuple

import numpy as np

from chunkdata.arrays import Ints
from chunkdata.errors import BadSample, ChunkDataError, Doubtful
from chunkdata.storage.files import File, local_file
from chunkdata.tally import Tally

_LINE_COUNT_LIMIT = 1 << 30
_COUNTED_BYTES = 4 << 20


class Origin(NamedTuple):
    """A file (or a custom reader's chunk), and a position in it."""

    source: str
    unit: str  # "byte", "line", "row", "token", "sample", ...; empty for a whole file
    position: int

    def __str__(self) -> str:
        return f"{self.source}, {self.unit} {self.position}" if self.unit else self.source

    def with_line(self) -> str:
        line = in_lines(self)
        return str(self) if line == self else f"{line} (byte {self.position})"


def in_lines(origin: Origin) -> Origin:
    """A byte range is read with no scan, so lines are counted only now, and only where cheap."""
    if origin.position > _LINE_COUNT_LIMIT or not os.path.isfile(origin.source):
        return origin
    return LineCounter(local_file(origin.source, named=True)).locate(origin)


class LineCounter:
    """Turns a file's byte offsets, in rising order, into line numbers with one pass over it."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._end = 0  # of the block that was read last
        self._line, self._breaks = 1, np.zeros(0, np.int64)  # its first line, and its newlines

    def locate(self, origin: Origin) -> Origin:
        if origin.unit != "byte":
            return origin
        return Origin(origin.source, "line", int(self.lines_at(np.array([origin.position]))[0]))

    def lines_at(self, offsets: Ints) -> Ints:
        lines, done = np.empty(len(offsets), np.int64), 0
        while True:
            is_last = self._end >= self._file.size
            known = len(offsets) if is_last else int(offsets.searchsorted(self._end, "right"))
            lines[done:known] = self._line + self._breaks.searchsorted(offsets[done:known])
            if (done := known) == len(offsets):
                return lines
            block = np.frombuffer(self._file.read(self._end, self._end + _COUNTED_BYTES), np.uint8)
            self._line += len(self._breaks)
            self._breaks = self._end + np.flatnonzero(block == ord("\n"))
            self._end += len(block)


def reject(error: BadSample, origin: Origin, on_error: str, tally: Tally) -> None:
    """Raise for a bad sample, or count it. A doubtful one is always counted."""
    if isinstance(error, Doubtful):
        tally.doubts[error.reason] += 1
    elif on_error == "raise":
        raise ChunkDataError(
            f'{origin.with_line()}: {error} To skip and count such samples, pass on_error="skip".'
        ) from error
    tally.left_out[error.reason] += 1
    tally.examples.setdefault(error.reason, f"{origin}: {error}")
