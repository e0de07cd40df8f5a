"""Parquet. A chunk is a run of row groups, of which only the needed columns are read."""

import io
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from chunkdata.arrays import Ints
from chunkdata.errors import ChunkDataError
from chunkdata.readers.content import Head
from chunkdata.readers.format import Format, RangedFormat, count_ranges, part_range
from chunkdata.readers.formats.arrow import ArrowErrors, RangeFile
from chunkdata.readers.formats.arrow_rows import arrow, table_pieces
from chunkdata.readers.needs import Needs
from chunkdata.readers.options import SLACK_BYTES, FormatOptions
from chunkdata.readers.pieces import Piece
from chunkdata.storage.files import File
from chunkdata.storage.memo import Memo

# Columns up to this size in all are fetched at once; larger ones pass through a buffer each.
_FETCH_BYTES = 2 << 20
_BUFFER_BYTES = 1 << 20
# An open column has that buffer, a page before and after decompression, and a dictionary.
_COLUMN_BYTES = 5 << 20
_SHORT = 8  # pieces
_MOST_BATCH_ROWS = 1024
_TAIL_BYTES = 8 << 10
# A chunk costs a footer, and should hold a row group or more.
_CHUNKS_IN_ONE = 32
# Real columns shrink far less. gzip cannot do much better than 1,000 times.
_BOMB_RATIO = 500


class _Footer(NamedTuple):
    metadata: Any
    first_rows: Ints  # of each row group, and the total
    decoded_bytes: int


class _Group(NamedTuple):
    """The needed columns of one row group."""

    number: int
    rows: int
    ranges: list[tuple[int, int]]
    decoded_bytes: list[int]  # of each

    @property
    def stored_bytes(self) -> int:
        return sum(stop - start for start, stop in self.ranges)

    @property
    def reader_bytes(self) -> int:
        return _FETCH_BYTES + sum(min(2 * size, _COLUMN_BYTES) for size in self.decoded_bytes)


# Enough for the files of the chunks that are open together.
_footers: Memo[_Footer] = Memo(64)


class ParquetFormat(RangedFormat):
    name = "parquet"
    suffixes = (".parquet", ".pq", ".parq")
    magic = rb"PAR1\x15"

    @classmethod
    def from_head(cls, head: Head, options: FormatOptions) -> Format:
        arrow()  # If it is not installed, that shows at the start.
        return super().from_head(head, options)

    @classmethod
    def guess_parts(cls, file: File, chunk_bytes: int, options: FormatOptions) -> int:
        return count_ranges(file.size, chunk_bytes * _CHUNKS_IN_ONE)

    def count_parts(self, file: File, chunk_bytes: int) -> int:
        footer = _footer(file)
        size = max(file.size, footer.decoded_bytes)
        return max(1, min(len(footer.first_rows) - 1, count_ranges(size, chunk_bytes)))

    def pieces(self, file: File, part: int, parts: int, needs: Needs) -> Iterator[Piece]:
        footer = _footer(file)
        first, end = part_range(len(footer.first_rows) - 1, part, parts)
        with ArrowErrors(file):
            ranged = RangeFile(file)
            parquet = arrow("pyarrow.parquet").ParquetFile(
                ranged,
                metadata=footer.metadata,
                buffer_size=_BUFFER_BYTES,
                pre_buffer=False,
                page_checksum_verification=True,
            )
            names = needs.among(parquet.schema_arrow.names)
            groups = [self._group(file, footer.metadata, each, names) for each in range(first, end)]
            groups = [group for group in groups if group.rows]
            # An open reader takes more memory than the rows of a short chunk, so that is one piece.
            if sum(sum(group.decoded_bytes) for group in groups) <= _SHORT * needs.piece_bytes:
                needs = replace(needs, piece_bytes=2 * _SHORT * needs.piece_bytes)

            def batches() -> Iterator[tuple[Any, float, int]]:
                row_extent = file.size / max(1, int(footer.first_rows[-1]))
                for group in _fetched(groups, ranged):
                    row_bytes = sum(group.decoded_bytes) / group.rows
                    where = f"{file.path}, row group {group.number}"
                    self.limits.check_record(row_bytes - SLACK_BYTES, where)
                    rows = min(int(needs.piece_bytes / (row_bytes + 1)) + 1, _MOST_BATCH_ROWS)
                    held = group.reader_bytes + 2 * needs.piece_bytes
                    for batch in parquet.iter_batches(
                        rows, [group.number], names, use_threads=False
                    ):
                        yield batch, row_extent * batch.num_rows, held

            yield from table_pieces(
                file, batches(), int(footer.first_rows[first]), self.limits, needs
            )

    def _group(self, file: File, metadata: Any, number: int, names: list[str]) -> _Group:
        group = metadata.row_group(number)
        read = tuple(f"{name}." for name in names)
        ranges, decoded = [], []
        for column in map(group.column, range(group.num_columns)):
            if f"{column.path_in_schema}.".startswith(read):
                stored, size = column.total_compressed_size, column.total_uncompressed_size
                if size > max(self.limits.record_bytes, _BOMB_RATIO * stored):
                    raise ChunkDataError(
                        f"{file.path}, row group {number}: the column {column.path_in_schema!r} "
                        f"expands from {stored} to {size} bytes, like a decompression bomb. If "
                        "that is intended, raise max_record_bytes above that size."
                    )
                start = column.data_page_offset
                start = min(start, column.dictionary_page_offset or start)
                ranges.append((start, start + stored))
                decoded.append(size)
        return _Group(number, group.num_rows if ranges else 0, ranges, decoded)


def _footer(file: File) -> _Footer:
    def read() -> _Footer:
        with ArrowErrors(file):
            metadata = arrow("pyarrow.parquet").read_metadata(io.BytesIO(_tail(file)))
        groups = list(map(metadata.row_group, range(metadata.num_row_groups)))
        first_rows = np.cumsum([0, *(group.num_rows for group in groups)])
        return _Footer(metadata, first_rows, sum(group.total_byte_size for group in groups))

    return _footers.of(file, read)


def _tail(file: File) -> bytes:
    """Enough to hold the footer. Every rank reads it, and pyarrow would take 64 KiB of any file."""
    start = max(0, file.size - _TAIL_BYTES)
    tail = file.read(start, file.size)
    # The file ends with the footer, the footer's length and a magic, and begins with the magic.
    needed = file.size - int.from_bytes(tail[-8:-4], "little") - 12
    return (
        file.read(needed, start) + tail if tail.endswith(b"PAR1") and 0 <= needed < start else tail
    )


def _fetched(groups: list[_Group], ranged: RangeFile) -> Iterator[_Group]:
    """Each group, once its columns are in `ranged` or found too large for that."""
    for run in _runs(groups):
        stored = sum(group.stored_bytes for group in run)
        ranges = [each for group in run for each in group.ranges]
        ranged.load(ranges if stored <= _FETCH_BYTES else (), gap=stored // (16 * len(ranges)))
        yield from run


def _runs(groups: list[_Group]) -> Iterator[list[_Group]]:
    """Neighbours that fit in one fetch together, and larger groups alone."""
    run: list[_Group] = []
    stored = 0
    for group in groups:
        if run and stored + group.stored_bytes > _FETCH_BYTES:
            yield run
            run, stored = [], 0
        run.append(group)
        stored += group.stored_bytes
    if run:
        yield run
