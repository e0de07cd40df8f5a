"""CSV and TSV. Every cell stays text. A cell may hold newlines, so a file is read in order."""

import codecs
import csv
import io
import re
from collections import Counter, deque
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from chunkdata.errors import BadSample, ChunkDataError, CorruptFile
from chunkdata.readers.files import Limits, Options
from chunkdata.readers.formats.text import NEWLINE, Scanner
from chunkdata.readers.needs import Needs
from chunkdata.readers.pieces import RECORD_OVERHEAD, Decoder, Piece
from chunkdata.readers.streams import Saved, Stream, StreamedFormat
from chunkdata.reporting import Tally
from chunkdata.storage.files import File

SAMPLE_BYTES = 64 << 10
_DELIMITERS = ",\t;|"
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\r*\n', re.IGNORECASE)
_QUOTED_TAB_CELL = re.compile(r'(^|\t)"', re.MULTILINE)
# The parser refuses a carriage return within an unquoted cell. No decoded text holds a surrogate.
_INNER_CR, _HIDDEN_CR = re.compile(r"\r(?!\r{0,3}$)"), "\udc0d"
_MOST_TITLE_ROWS = 20
_LONGEST_NAME = 100
_READ_BYTES = 128 << 10
_HUGE_LINE = 8 << 20
_COLUMN_NAME = re.compile(r"[^\s\d][^\s]{0,39}( [^\s]{1,20}){0,3}(?<![.?!])|")
_USUAL_COLUMN = re.compile(
    r"text|content|sentence|instruction|prompt|question|problem|query|input|context|response"
    r"|completion|output|solution|answer|chosen|rejected|messages|conversations?|system|label",
    re.IGNORECASE,
)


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
class CsvFormat(StreamedFormat):
    name = "csv"

    delimiter: str
    quoted: bool
    skip_rows: int = 0
    column_names: tuple[str, ...] | None = None
    spaced: bool = False  # a space follows each delimiter
    title: str = ""  # the first of the skipped rows, if skipping them was our guess

    def read(self, file: File, stream: Stream, needs: Needs) -> Iterator[Piece]:
        lines = _Lines(file, stream, self)
        rows = self._rows(file, lines)
        names = self.column_names or _header(file, next(rows, None))
        decoder = RowDecoder(tuple(needs.respell(names)))
        tally = Tally()
        if self.title:
            tally.note(
                "title_above_header",
                f"{file.path}: took {list(names)} for the header, and {self.title!r} for a "
                f"title. Confirm it with skip_rows={self.skip_rows}, or pass skip_rows=0.",
            )
        for piece in stream.gather(rows, "line", decoder, needs.piece_bytes):
            piece.tally, tally = tally, Tally()
            yield piece

    def parse(self, lines: Iterable[str]) -> Iterator[list[str]]:
        # The module has one limit for the whole process; ours is checked as lines are read.
        csv.field_size_limit(max(csv.field_size_limit(), 2**31 - 1))
        quoting: Any = csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE
        hidden = False

        def hide(line: str) -> str:
            nonlocal hidden
            if "\r" in line:
                line, count = _INNER_CR.subn(_HIDDEN_CR, line)
                hidden |= count > 0
            return line

        rows = csv.reader(
            map(hide, lines),
            delimiter=self.delimiter,
            quoting=quoting,
            skipinitialspace=self.spaced,
            strict=True,
        )
        for row in rows:
            yield [cell.replace(_HIDDEN_CR, "\r") for cell in row] if hidden else row
            hidden = False

    def _rows(self, file: File, lines: "_Lines") -> Iterator[tuple[Any, int, int]]:
        try:
            for number, cells in enumerate(self.parse(lines)):
                if number >= self.skip_rows and any(map(str.strip, cells)):
                    size = lines.row_bytes + RECORD_OVERHEAD * len(cells)
                    yield lines.fault or cells, size, lines.row_start
                lines.start_row()
        except csv.Error as error:
            quotes = "Fix its quotes, or pass quoted=False if quotes are plain text in this file."
            raise CorruptFile(
                f"{file.path}, line {lines.row_start}: the row cannot be read ({error}). "
                + (quotes if self.quoted else "Fix or remove it.")
            ) from error


class _Lines:
    """Feeds the parser, and knows what has gone into the current row.

    No TextIOWrapper: the cache weighs a row by its bytes, and a bad byte spoils only its row.
    """

    def __init__(self, file: File, stream: Stream, form: CsvFormat) -> None:
        self._file = file
        self._scanner = Scanner.of_stream(file, stream, NEWLINE, form.limits)
        self._limits = form.limits
        self._delimiter, self._quoted = form.delimiter.encode(), form.quoted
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
    names = tuple(cell.strip() for cell in cells[: _width(cells)])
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


def _width(cells: list[str]) -> int:
    """Spreadsheets pad rows with empty cells."""
    return max((number + 1 for number, cell in enumerate(cells) if cell.strip()), default=0)


# Telling the dialect.


def csv_format(sample: bytes, saved: Saved, options: Options, tabs: bool) -> CsvFormat:
    """Settle from the file's first lines whatever the options leave open."""
    text = sample.decode(errors="replace").removeprefix("\ufeff")
    lines, complete = _first_lines(sample)
    names = None if options.column_names is None else tuple(options.column_names)
    hint = _EXCEL_HINT.match(text)
    usual = "\t" if tabs else ","
    delimiters = options.delimiter or (hint[1] if hint else usual + _DELIMITERS.replace(usual, ""))
    skip = options.skip_rows if options.skip_rows is not None else int(bool(hint))
    first = next(filter(str.strip, lines[skip:]), "")
    guesses = []
    for delimiter in delimiters:
        form = CsvFormat(saved, options.limits, delimiter, options.quoted is not False, skip, names)
        if not names and first.count(delimiter) == first.count(f"{delimiter} ") > 0:
            form = replace(form, spaced=True)
        rows, clean = _try(form, lines, complete)
        # Much TSV is written with no quoting, which shows in quotes that enclose no cell.
        bare_quotes = not clean or ('"' in text and not _QUOTED_TAB_CELL.search(text))
        if delimiter == "\t" and bare_quotes and options.quoted is None:
            form = replace(form, quoted=False)
            rows, clean = _try(form, lines, complete)
        rows = rows[skip:]
        titles = 0 if names or options.skip_rows is not None else _count_titles(rows)
        if titles:
            title = next(cell for row in rows for cell in row if cell.strip())
            form = replace(form, skip_rows=skip + titles, title=title[:60])
        table = [row for row in rows[titles:] if _width(row)]
        width = len(names or (table[0] if table else ()))
        fitting = sum(len(row) == width for row in table) / max(1, len(table))
        guesses.append(((width > 1 and fitting > 0, clean, fitting, not titles), form))
    best = max(guesses, key=lambda guess: guess[0])
    return best[1] if best[0][0] else guesses[0][1]


def likely_delimiter(start: bytes) -> str | None:
    """Of text that may be a table. Prose has commas too, so those must part known names."""
    first = start.partition(b"\n")[0].decode(errors="replace")
    for delimiter in _DELIMITERS:
        names = [name.strip('"\r') for name in first.split(delimiter)]
        if sum(bool(_USUAL_COLUMN.fullmatch(name)) for name in names) > 1:
            return delimiter
    return "\t" if b"\t" in start else None


def text_table(sample: bytes, saved: Saved, options: Options, delimiter: str) -> CsvFormat | None:
    """The format of text that is a table, as Excel saves one: known names above even rows."""
    form = csv_format(sample, saved, replace(options, delimiter=delimiter), delimiter == "\t")
    rows, _ = _try(form, *_first_lines(sample))
    table = [row for row in rows[form.skip_rows :] if _width(row)]
    if len(table) < 2 or sum(bool(cell.strip()) for cell in table[0]) < 2:
        return None
    names = [cell.strip() for cell in table[0]]
    known = sum(bool(_USUAL_COLUMN.fullmatch(name)) for name in names)
    even = sum(len(row) == len(names) for row in table[1:]) >= 0.8 * (len(table) - 1)
    # In a list of words or of turns, the first line too may have one such word.
    plain = all(map(_COLUMN_NAME.fullmatch, names)) and even
    return form if known > 1 or (known and plain) else None


def _first_lines(sample: bytes) -> tuple[list[str], bool]:
    """The whole lines of a sample, and whether they are all of the file."""
    text = sample.decode(errors="replace").removeprefix("\ufeff")
    lines = io.StringIO(text, newline="\n").readlines()
    complete = len(sample) < SAMPLE_BYTES
    return (lines if complete else lines[:-1] or lines), complete


def _try(form: CsvFormat, lines: list[str], complete: bool) -> tuple[list[list[str]], bool]:
    rows: list[list[str]] = []
    remaining = iter([*lines, *([] if complete else ["\n"])])
    try:
        for row in form.parse(remaining):
            rows.append(row)
    except csv.Error:
        return rows, not complete and next(remaining, None) is None
    return rows, True


def _count_titles(rows: list[list[str]]) -> int:
    """Rows above the header: each is one cell, or they are narrower and end in a blank row."""
    widths = [_width(row) for row in rows]
    counts = Counter(filter(None, widths))
    usual = max(counts, key=lambda width: (counts[width], width), default=0)
    header = next((number for number, width in enumerate(widths) if width >= usual), 0)
    above = widths[:header]
    if not any(above) or header > _MOST_TITLE_ROWS or (max(above) > 1 and above[-1]):
        return 0
    # A single column whose text has bare commas is not a table below a title.
    below = [row for row in rows[header + 1 :] if _width(row)]
    even = sum(len(row) == len(rows[header]) for row in below) >= 0.8 * len(below)
    names = all(len(cell) < 40 and not cell.rstrip().endswith(".") for cell in rows[header])
    return header if below and even and names else 0
