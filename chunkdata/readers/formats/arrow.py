"""Arrow IPC. Files (Feather) split by record batch. Streams, as `datasets` saves them, do not."""

from collections.abc import Iterable, Iterator
from typing import Any

from chunkdata.readers.content import Content, Head
from chunkdata.readers.format import (
    Format,
    RangedFormat,
    SequentialFormat,
    count_ranges,
    damaged,
    part_range,
)
from chunkdata.readers.formats.arrow_rows import arrow, table_pieces
from chunkdata.readers.needs import Needs
from chunkdata.readers.options import FormatOptions
from chunkdata.readers.pieces import Piece
from chunkdata.storage.files import File

_READ_BYTES = 64 << 20


class ArrowFileFormat(RangedFormat):
    name = "arrow"

    def count_parts(self, file: File, chunk_bytes: int) -> int:
        with ArrowErrors(file):
            batches: int = _open_file(file).num_record_batches
        return max(1, min(batches, count_ranges(file.size, chunk_bytes)))

    def pieces(self, file: File, part: int, parts: int, needs: Needs) -> Iterator[Piece]:
        with ArrowErrors(file):
            reader = _open_file(file)
            first, end = part_range(reader.num_record_batches, part, parts)
            extent = file.size / max(1, reader.num_record_batches)
            batches = (
                _selected(reader.get_batch(each), extent, needs) for each in range(first, end)
            )
            for piece in table_pieces(file, batches, 0, self.limits, needs):
                # The footer does not say how many rows come before a batch.
                piece.unit = f"from record batch {first} on, row" if first else "row"
                yield piece


class ArrowStreamFormat(SequentialFormat):
    name = "arrow"
    suffixes = (".arrow", ".arrows", ".feather", ".ipc")
    magic = rb"ARROW1\0\0|\xff{4}...\0.\0\0\0"

    @classmethod
    def from_head(cls, head: Head, options: FormatOptions) -> Format:
        arrow()  # If it is not installed, that shows at the start.
        if head.content(6) == b"ARROW1":
            return ArrowFileFormat.from_head(head, options)
        return super().from_head(head, options)

    def read(self, file: File, content: Content, needs: Needs) -> Iterator[Piece]:
        with ArrowErrors(file):
            batches = _stream_batches(file, content, needs)
            yield from table_pieces(file, batches, 0, self.limits, needs)


def _stream_batches(file: File, content: Content, needs: Needs) -> Iterator[tuple[Any, float, int]]:
    given = _ArrowInput(content)
    for batch in arrow("pyarrow.ipc").open_stream(given, options=_options()):
        cost = content.account(Piece.empty(), last=False)
        batch, extent, held = _selected(batch, cost.extent, needs)
        yield batch, extent, held + cost.held
    if given.ran_out:
        raise damaged(file.path, "the Arrow stream has no end marker")
    if content.read(1):
        raise damaged(file.path, "more follows the end of the Arrow stream")


def _options() -> Any:
    return arrow("pyarrow.ipc").IpcReadOptions(use_threads=False)


def _open_file(file: File) -> Any:
    return arrow("pyarrow.ipc").open_file(RangeFile(file), options=_options())


def _selected(batch: Any, extent: float, needs: Needs) -> tuple[Any, float, int]:
    chosen = batch.select(needs.among(batch.schema.names))
    # Unlike Parquet's, these buffers are used as they lie in the file, offsets and all.
    chosen.validate(full=True)
    return chosen, extent, int(extent)


class _ArrowInput:
    closed = False
    ran_out = False

    def __init__(self, content: Content) -> None:
        self._content = content

    def read(self, size: int) -> bytes:
        # In steps, since a corrupt header may ask for any size.
        parts = []
        while size and not self.ran_out:
            parts.append(self._content.read(min(size, _READ_BYTES)))
            self.ran_out = len(parts[-1]) < min(size, _READ_BYTES)
            size -= len(parts[-1])
        return b"".join(parts)

    def close(self) -> None:
        pass


class ArrowErrors:
    """No `contextmanager`: in Python 3.10 it ties a generator that is closed early into a cycle."""

    def __init__(self, file: File) -> None:
        # Not imported on leaving, which a generator also does when it is closed at exit.
        self._file, self._kinds = file, (arrow().ArrowException, OSError, ValueError, OverflowError)

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        # Arrow's MemoryError is one of its exceptions too, but says nothing of the file.
        if isinstance(error, self._kinds) and not isinstance(error, MemoryError):
            raise damaged(self._file.path, str(error).strip().rstrip(".")) from error


class RangeFile:
    """A file for pyarrow, in which ranges that lie close together cost one request."""

    closed = False

    def __init__(self, file: File) -> None:
        self._file = file
        self._position = 0
        self._loaded: list[tuple[int, memoryview]] = []

    def load(self, ranges: Iterable[tuple[int, int]], gap: int = 0) -> None:
        """Read these ranges ahead, in place of those before."""
        merged: list[list[int]] = []
        for start, stop in sorted(ranges):
            if merged and start <= merged[-1][1] + gap:
                merged[-1][1] = max(merged[-1][1], stop)
            else:
                merged.append([start, stop])
        self._loaded = [(start, memoryview(self._file.read(start, stop))) for start, stop in merged]

    def read(self, size: int) -> bytes | memoryview:
        start = self._position
        self._position = stop = min(start + size, self._file.size)
        for base, data in self._loaded:
            if base <= start and stop <= base + len(data):
                return data[start - base : stop - base]
        return self._file.read(start, stop)

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def close(self) -> None:
        self._loaded = []
