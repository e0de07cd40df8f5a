"""Arrow IPC: files (Feather), which split by record batch, and streams, as `datasets` saves."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from chunkdata.readers.files import Format, count_ranges, damaged, part_range
from chunkdata.readers.options import Limits
from chunkdata.readers.pieces import Needs, Piece
from chunkdata.readers.streams import Stream, StreamedFormat
from chunkdata.readers.tables import RangeFile, arrow, arrow_errors, needed_columns, table_pieces
from chunkdata.storage.files import File

_READ_BYTES = 64 << 20


@dataclass(frozen=True)
class ArrowFileFormat(Format):
    name = "arrow"

    limits: Limits

    def count_parts(self, file: File, chunk_bytes: int) -> int:
        with arrow_errors(file):
            batches: int = _open_file(file).num_record_batches
        return max(1, min(batches, count_ranges(file.size, chunk_bytes)))

    def pieces(self, file: File, part: int, parts: int, needs: Needs) -> Iterator[Piece]:
        with arrow_errors(file):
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


class ArrowStreamFormat(StreamedFormat):
    name = "arrow"

    def read(self, file: File, stream: Stream, needs: Needs) -> Iterator[Piece]:
        with arrow_errors(file):
            batches = _stream_batches(file, stream, needs)
            yield from table_pieces(file, batches, 0, self.limits, needs)


def _stream_batches(file: File, stream: Stream, needs: Needs) -> Iterator[tuple[Any, float, int]]:
    source = _Forward(stream)
    for batch in arrow("pyarrow.ipc").open_stream(source, options=_options()):
        cost = stream.account(Piece.empty(), last=False)
        batch, extent, held = _selected(batch, cost.extent, needs)
        yield batch, extent, held + cost.held
    if source.ran_out:
        raise damaged(file.path, "the Arrow stream has no end marker")
    if stream.read(1):
        raise damaged(file.path, "more follows the end of the Arrow stream")


def _options() -> Any:
    return arrow("pyarrow.ipc").IpcReadOptions(use_threads=False)


def _open_file(file: File) -> Any:
    return arrow("pyarrow.ipc").open_file(RangeFile(file), options=_options())


def _selected(batch: Any, extent: float, needs: Needs) -> tuple[Any, float, int]:
    chosen = batch.select(needed_columns(batch.schema.names, needs))
    # Unlike Parquet's, these buffers are used as they lie in the file, offsets and all.
    chosen.validate(full=True)
    return chosen, extent, int(extent)


class _Forward:
    closed = False
    ran_out = False

    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def read(self, size: int) -> bytes:
        # In steps, since a corrupt header may ask for any size.
        parts = []
        while size and not self.ran_out:
            parts.append(self._stream.read(min(size, _READ_BYTES)))
            self.ran_out = len(parts[-1]) < min(size, _READ_BYTES)
            size -= len(parts[-1])
        return b"".join(parts)

    def close(self) -> None:
        pass
