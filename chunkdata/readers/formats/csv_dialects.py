"""How a CSV file is written, as far as its first lines tell."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from chunkdata.readers.options import FormatOptions

SAMPLE_BYTES = 64 << 10
_DELIMITERS = ",\t;|"
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\r*\n', re.IGNORECASE)
_QUOTED_TAB_CELL = re.compile(r'(^|\t)"', re.MULTILINE)
# The parser refuses a carriage return within an unquoted cell. No decoded text holds a surrogate.
_INNER_CR, _HIDDEN_CR = re.compile(r"\r(?!\r{0,3}$)"), "\udc0d"
_MOST_TITLE_ROWS = 20
_COLUMN_NAME = re.compile(r"[^\s\d][^\s]{0,39}( [^\s]{1,20}){0,3}(?<![.?!])|")
_USUAL_COLUMN = re.compile(
    r"text|content|sentence|instruction|prompt|question|problem|query|input|context|response"
    r"|completion|output|solution|answer|chosen|rejected|messages|conversations?|system|label",
    re.IGNORECASE,
)


def filled_width(cells: list[str]) -> int:
    """Spreadsheets pad rows with empty cells."""
    return max((number + 1 for number, cell in enumerate(cells) if cell.strip()), default=0)


@dataclass(frozen=True)
class CsvDialect:
    delimiter: str
    quoted: bool
    skip_rows: int = 0
    column_names: tuple[str, ...] | None = None
    spaced: bool = False  # a space follows each delimiter
    title: str = ""  # the first of the skipped rows, if skipping them was our guess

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


def dialect_of(sample: bytes, options: FormatOptions, tabs: bool) -> CsvDialect:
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
        dialect = CsvDialect(delimiter, options.quoted is not False, skip, names)
        if not names and first.count(delimiter) == first.count(f"{delimiter} ") > 0:
            dialect = replace(dialect, spaced=True)
        rows, clean = _try(dialect, lines, complete)
        # Much TSV is written with no quoting, which shows in quotes that enclose no cell.
        bare_quotes = not clean or ('"' in text and not _QUOTED_TAB_CELL.search(text))
        if delimiter == "\t" and bare_quotes and options.quoted is None:
            dialect = replace(dialect, quoted=False)
            rows, clean = _try(dialect, lines, complete)
        rows = rows[skip:]
        titles = 0 if names or options.skip_rows is not None else _count_titles(rows)
        if titles:
            title = next(cell for row in rows for cell in row if cell.strip())
            dialect = replace(dialect, skip_rows=skip + titles, title=title[:60])
        table = [row for row in rows[titles:] if filled_width(row)]
        width = len(names or (table[0] if table else ()))
        fitting = sum(len(row) == width for row in table) / max(1, len(table))
        guesses.append(((width > 1 and fitting > 0, clean, fitting, not titles), dialect))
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


def table_dialect(sample: bytes, options: FormatOptions, delimiter: str) -> CsvDialect | None:
    """None unless the text has known names above even rows."""
    dialect = dialect_of(sample, replace(options, delimiter=delimiter), delimiter == "\t")
    rows, _ = _try(dialect, *_first_lines(sample))
    table = [row for row in rows[dialect.skip_rows :] if filled_width(row)]
    if len(table) < 2 or sum(bool(cell.strip()) for cell in table[0]) < 2:
        return None
    names = [cell.strip() for cell in table[0]]
    known = sum(bool(_USUAL_COLUMN.fullmatch(name)) for name in names)
    even = sum(len(row) == len(names) for row in table[1:]) >= 0.8 * (len(table) - 1)
    # In a list of words or of turns, the first line too may have one such word.
    plain = all(map(_COLUMN_NAME.fullmatch, names)) and even
    return dialect if known > 1 or (known and plain) else None


def _first_lines(sample: bytes) -> tuple[list[str], bool]:
    """The whole lines of a sample, and whether they are all of the file."""
    text = sample.decode(errors="replace").removeprefix("\ufeff")
    lines = io.StringIO(text, newline="\n").readlines()
    complete = len(sample) < SAMPLE_BYTES
    return (lines if complete else lines[:-1] or lines), complete


def _try(dialect: CsvDialect, lines: list[str], complete: bool) -> tuple[list[list[str]], bool]:
    rows: list[list[str]] = []
    remaining = iter([*lines, *([] if complete else ["\n"])])
    try:
        for row in dialect.parse(remaining):
            rows.append(row)
    except csv.Error:
        return rows, not complete and next(remaining, None) is None
    return rows, True


def _count_titles(rows: list[list[str]]) -> int:
    """Rows above the header: each is one cell, or they are narrower and end in a blank row."""
    widths = [filled_width(row) for row in rows]
    counts = Counter(filter(None, widths))
    usual = max(counts, key=lambda width: (counts[width], width), default=0)
    header = next((number for number, width in enumerate(widths) if width >= usual), 0)
    above = widths[:header]
    if not any(above) or header > _MOST_TITLE_ROWS or (max(above) > 1 and above[-1]):
        return 0
    # A single column whose text has bare commas is not a table below a title.
    below = [row for row in rows[header + 1 :] if filled_width(row)]
    even = sum(len(row) == len(rows[header]) for row in below) >= 0.8 * len(below)
    names = all(len(cell) < 40 and not cell.rstrip().endswith(".") for cell in rows[header])
    return header if below and even and names else 0
