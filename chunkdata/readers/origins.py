"""Where a sample came from, and naming that place in an error."""

import os
from typing import NamedTuple

from chunkdata.errors import BadSample, ChunkDataError, Doubtful
from chunkdata.reporting import Tally
from chunkdata.storage.files import File, local_file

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
        self._line = 1
        self._block, self._start, self._counted = b"", 0, 0

    def locate(self, origin: Origin) -> Origin:
        if origin.unit != "byte":
            return origin
        while True:
            end = min(origin.position - self._start, len(self._block))
            self._line += self._block.count(b"\n", self._counted, end)
            self._counted = end
            if self._start + end >= min(origin.position, self._file.size):
                return Origin(origin.source, "line", self._line)
            self._start, self._counted = self._start + end, 0
            self._block = self._file.read(self._start, self._start + _COUNTED_BYTES)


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
