"""CSV and TSV. Every cell stays text. A cell may hold newlines, so a file is read in order."""

import codecs
import csv
import io
from collections import deque
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any

from chunkdata.errors import BadSample, ChunkDataError, CorruptFile
from chunkdata.readers.content import Content, Head, is_compressed
from chunkdata.readers.delimited import NEWLINE, Scanner
from chunkdata.readers.format import Format, SequentialFormat
from chunkdata.readers.formats.csv_dialects import (
    SAMPLE_BYTES,
    CsvDialect,
    dialect_of,
    filled_width,
    likely_delimiter,
    table_dialect,
)
from chunkdata.readers.needs import Needs
from chunkdata.readers.options import FormatOptions, Limits
from chunkdata.readers.pieces import RECORD_OVERHEAD, Decoder, Piece
from chunkdata.storage.files import File
from chunkdata.tally import Tally

_LONGEST_NAME = 100
_READ_BYTES = 128 << 10
_HUGE_LINE = 8 << 20


@dataclass(frozen=True)
class RowDecoder(Decoder):
    """A record is a row's cells, or the reason why it has none."""

    names: tuple[str, ...]

    def decode(self, record: list[str] | str, tally: Tally) -> Any:
        if isinstance(record, str):
            raise BadSample(record)
        if len(record) < len(self.names) or any(record[len(self.names) :]):
            raise BadSample(
                f"the row has {len(record)} cells, and the header {list(self.names)} has "
                f"{len(self.names)}. Fix the row, or describe the file with delimiter=, quoted=, "
                "skip_rows= or column_names=."
            )
        return dict(zip(self.names, record, strict=False))


@dataclass(frozen=True)
class CsvFormat(SequentialFormat):
    name = "csv"
    suffixes = (".csv", ".tsv", ".tab")
    is_text = True

    dialect: CsvDialect

    @classmethod
    def from_head(cls, head: Head, options: FormatOptions) -> Format:
        name = head.file.name.lower()
        name = name.rpartition(".")[0] if is_compressed(name) else name
        tabs = name.endswith((".tsv", ".tab"))
        dialect = dialect_of(head.content(SAMPLE_BYTES), options, tabs)
        return cls(head.wrapping, options.limits, dialect)

    @classmethod
    def if_table(cls, head: Head, start: bytes, options: FormatOptions) -> Format | None:
        """For a text file that is a table, as Excel saves one."""
        delimiter = likely_delimiter(start)
        if delimiter and (dialect := table_dialect(head.content(SAMPLE_BYTES), options, delimiter)):
            return cls(head.wrapping, options.limits, dialect)
        return None

    def read(self, file: File, content: Content, needs: Needs) -> Iterator[Piece]:
        lines = _RowLines(file, content, self)
        rows = self._rows(file, lines)
        names = self.dialect.column_names or _header(file, next(rows, None))
        decoder = RowDecoder(tuple(needs.respell(names)))
        tally = Tally()
        if self.dialect.title:
            tally.note(
                "title_above_header",
                f"{file.path}: took {list(names)} for the header, and {self.dialect.title!r} "
                f"for a title. Confirm it with skip_rows={self.dialect.skip_rows}, or pass "
                "skip_rows=0.",
            )
        for piece in content.gather(rows, "line", decoder, needs.piece_bytes):
            piece.tally, tally = tally, Tally()
            yield piece

    def _rows(self, file: File, lines: "_RowLines") -> Iterator[tuple[Any, int, int]]:
        try:
            for number, cells in enumerate(self.dialect.parse(lines)):
                if number >= self.dialect.skip_rows and any(map(str.strip, cells)):
                    size = lines.row_bytes + RECORD_OVERHEAD * len(cells)
                    yield lines.fault or cells, size, lines.row_start
                lines.start_row()
        except csv.Error as error:
            quotes = "Fix its quotes, or pass quoted=False if quotes are plain text in this file."
            raise CorruptFile(
                f"{file.path}, line {lines.row_start}: the row cannot be read ({error}). "
                + (quotes if self.dialect.quoted else "Fix or remove it.")
            ) from error


class _RowLines:
    """Feeds the parser, and knows what has gone into the current row.

    No TextIOWrapper: the cache weighs a row by its bytes, and a bad byte spoils only its row.
    """

    def __init__(self, file: File, content: Content, form: CsvFormat) -> None:
        self._file = file
        self._scanner = Scanner.of_content(file, content, NEWLINE, form.limits)
        self._limits = form.limits
        self._delimiter, self._quoted = form.dialect.delimiter.encode(), form.dialect.quoted
        self._most_cells = max(form.limits.record_bytes, Limits.record_bytes) // RECORD_OVERHEAD
        self._short_bytes = min(form.limits.record_bytes, _READ_BYTES)
        self._count = 0
        self.start_row()

    def start_row(self) -> None:
        self.row_start, self.row_bytes, self.fault = self._count + 1, 0, ""
        self._cells = 0

    def __iter__(self) -> Iterator[str]:
        while not self._scanner.finished:
            data = self._next_lines()
            data = data if self._count else data.removeprefix(codecs.BOM_UTF8)
            data = yield from self._rest_of_cell(data)
            for line in io.BytesIO(data):
                self._count += 1
                self.row_bytes += len(line)
                if self.row_bytes > self._short_bytes:
                    self._check_long_row(line)
                yield self._decode(line)

    def _check_long_row(self, line: bytes) -> None:
        """Before the parser makes an object of each cell."""
        if self.row_bytes > self._limits.record_bytes:
            line_end = len(tail := line[-_READ_BYTES:]) - len(tail.rstrip(b"\r\n"))
            where = f"{self._file.path}, line {self.row_start}"
            self._limits.check_record(self.row_bytes - line_end, where)
        in_quotes = self.row_bytes > len(line)
        for start in range(0, len(line), _READ_BYTES):
            stretch = line[start : start + _READ_BYTES]
            parts = stretch.replace(b'""', b"").split(b'"') if self._quoted else [stretch]
            self._cells += b"".join(parts[in_quotes::2]).count(self._delimiter)
            in_quotes ^= len(parts) % 2 == 0
        if self._cells > self._most_cells:
            raise ChunkDataError(
                f"{self._file.path}, line {self.row_start}: the row has over {self._most_cells} "
                "cells. Check its quotes and line ends; if it is intended, raise max_record_bytes."
            )

    def _next_lines(self) -> bytes:
        return self._scanner.take_lines(_READ_BYTES)

    def _rest_of_cell(self, data: bytes) -> Generator[str, None, bytes]:
        """Yields the lines within an open quote, and returns those among which it closes.

        They wait until it does, since the parser takes four bytes for each character.
        """
        waiting: deque[bytes] = deque()
        while self._ends_in_quotes(data):
            waiting.append(data)
            self.row_bytes += len(data)
            if len(data) > _HUGE_LINE:
                self._check_long_row(data)
            where = f"{self._file.path}, line {self.row_start}, where a quote is not closed"
            self._limits.check_record(self.row_bytes, where)
            if self._scanner.finished:
                raise csv.Error("unexpected end of data")
            data = self._next_lines()
        while waiting:
            self._count += waiting[0].count(b"\n")
            yield self._decode(waiting.popleft())
        return data

    def _ends_in_quotes(self, data: bytes) -> bool:
        """Only what is sure: the parser decides the rest."""
        is_open = self.row_bytes > 0  # A row goes on past the end of a line only within quotes.
        if len(data) <= _HUGE_LINE:
            return is_open and b'"' not in data.replace(b'""', b"")
        # In a line that quotes no cell, a quote is plain text.
        opens = data.startswith(b'"') or any(self._delimiter + q in data for q in (b'"', b' "'))
        return self._quoted and (is_open or opens) and (is_open + data.count(b'"')) % 2 == 1

    def _decode(self, line: bytes) -> str:
        try:
            text = line.decode()
        except UnicodeDecodeError as error:
            self.fault = (
                f"the byte 0x{line[error.start]:02x} is not UTF-8. "
                'Name the encoding of the file, as in encoding="cp1252".'
            )
            text = line.decode(errors="replace")
        return text.replace("\r\n", "\n")


def _header(file: File, row: tuple[Any, int, int] | None) -> tuple[str, ...]:
    if row is None:
        return ()
    cells, _, line = row
    if isinstance(cells, str):
        raise ChunkDataError(f"{file.path}, line {line}: {cells}")
    names = tuple(cell.strip() for cell in cells[: filled_width(cells)])
    names = tuple(name or f"column_{number}" for number, name in enumerate(names))
    # pandas calls unnamed columns 0, 1, 2, ...
    numbered = names[0].isdigit() and names != tuple(map(str, range(len(names))))
    if numbered or len(set(names)) < len(names) or max(map(len, names)) > _LONGEST_NAME:
        raise ChunkDataError(
            f"{file.path}, line {line}: {[name[:30] for name in names]} is no header, since its "
            "names repeat, are very long or begin with a number. Name the columns with "
            "column_names=, and pass skip_rows=1 if that line is not data."
        )
    return names
