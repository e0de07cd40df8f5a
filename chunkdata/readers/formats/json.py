"""JSON Lines, and JSON in any other layout: an array, or objects one after another.

Records are cut apart by newlines or brackets alone, and parsed after the shuffle.
"""

import codecs
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from chunkdata.arrays import Ints
from chunkdata.errors import ChunkDataError, CorruptFile
from chunkdata.readers.content import Content
from chunkdata.readers.delimited import DelimitedFormat, Watch
from chunkdata.readers.format import SequentialFormat, damaged
from chunkdata.readers.formats.json_values import (
    SCAN_BYTES,
    TOO_MANY_VALUES,
    Gauge,
    JsonDecoder,
    Lexer,
    bomb_watch,
    parsed_limit,
)
from chunkdata.readers.needs import Needs
from chunkdata.readers.options import FormatOptions, Limits
from chunkdata.readers.pieces import RECORD_OVERHEAD, Decoder, Piece
from chunkdata.storage.files import File

_JSON_OBJECT = re.compile(rb'\s*(\[\s*)*\{\s*"[^"\n]*"\s*:')
_STEPS = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int64)
_BETWEEN_RECORDS = b" \t\r\n,"
_LONGEST_GAP = 4096  # between the first two records, if they are to count as on one line


def looks_like_json(start: bytes) -> bool:
    return bool(_JSON_OBJECT.match(start))


def is_json_lines(start: bytes, named_lines: bool) -> bool:
    """Whether JSON has a record on each line, rather than being an array or spread over lines."""
    first, newline, rest = start.lstrip().partition(b"\n")
    first, rest = first.strip(), rest.lstrip()
    text = first.decode(errors="replace")
    try:
        whole = json.JSONDecoder().raw_decode(text)[1] == len(text)
        if not whole:
            return not first.startswith((b"{", b"["))
    except (ValueError, RecursionError):
        whole = False
    if first.startswith(b"["):
        if whole and rest:
            return True
        # One list of token ids is a record; one list of objects or strings is an array of them.
        return named_lines and bool(re.match(rb"\[ *\d", first))
    if whole or not newline or not first.startswith(b"{"):
        return True
    # Either the first line is faulty, or its object goes on below.
    return not first.endswith((b"{", b"[")) and rest[:1] in (b"{", b"")


@dataclass(frozen=True)
class JsonlFormat(DelimitedFormat):
    name = "jsonl"
    suffixes = (".jsonl", ".ndjson", ".jsonlines", ".jl", ".ldjson")

    @property
    def decoder(self) -> Decoder:
        return JsonDecoder.within(self.limits)

    @property
    def watch(self) -> Watch:
        return partial(bomb_watch, self.limits)


class JsonFormat(SequentialFormat):
    name = "json"
    suffixes = (".json",)
    is_text = True

    @classmethod
    def guess_parts(cls, file: File, chunk_bytes: int, options: FormatOptions) -> int:
        """A file that only has this suffix may well hold lines."""
        return 1 if options.format else JsonlFormat.guess_parts(file, chunk_bytes, options)

    def read(self, file: File, content: Content, needs: Needs) -> Iterator[Piece]:
        decoder = JsonDecoder.within(self.limits)
        finder = _RecordFinder(file, content, self.limits)
        rows, unit = 0, "line"
        while not finder.finished:
            records, lines = finder.read(needs.piece_bytes)
            if records and not rows and finder.begins_with_two_in_a_line(lines):
                unit = "row"  # Its lines would not tell its records apart.
            positions = rows + np.arange(len(lines)) if unit == "row" else np.array(lines, np.int64)
            rows += len(records)
            sizes = np.fromiter(map(len, records), np.int64, len(records)) + RECORD_OVERHEAD
            piece = Piece(records, sizes, file.path, unit, positions, decoder)
            yield content.account(piece, finder.finished)


class _Marks(NamedTuple):
    """The quotes, brackets, commas and newlines outside strings, each with the depth after it."""

    positions: Ints
    kinds: Ints
    depths: Ints


class _RecordFinder:
    """Finds where records end, by their brackets and commas alone."""

    def __init__(self, file: File, content: Content, limits: Limits) -> None:
        self._file = file
        self._content = content
        self._limits = limits
        self._is_array: bool | None = None
        self._array_closed = False
        self._depth = 0
        self._lexer = Lexer()
        self._gauge = Gauge(parsed_limit(limits))  # of `_unfinished`
        self._scanned_lines = 1
        self._record_line = 1  # of the first byte in `_unfinished`
        self._unfinished = bytearray()
        self._since_record = 0
        self._peeked = b""
        self.finished = False

    def read(self, size: int) -> tuple[list[bytes], list[int]]:
        """The records that end within the next `size` bytes, and their first lines."""
        records: list[bytes] = []
        lines: list[int] = []
        while size > 0 and not self.finished:
            wanted = min(max(size, len(codecs.BOM_UTF8)), SCAN_BYTES)
            data, self._peeked = self._peeked[:wanted], self._peeked[wanted:]
            data += self._content.read(wanted - len(data))
            size, self.finished = size - wanted, len(data) < wanted
            for span in self._spans(data):
                record = span.lstrip(_BETWEEN_RECORDS)
                if record:
                    self._limits.check_record(len(record.rstrip()), self._where)
                    lines.append(self._record_line + span.count(b"\n", 0, len(span) - len(record)))
                    records.append(record)
                    self._since_record = 0
                self._record_line += span.count(b"\n")
            self._limits.check_record(self._since_record - SCAN_BYTES, self._where)
        return records, lines

    def begins_with_two_in_a_line(self, lines: list[int]) -> bool:
        """`lines` are those of the first records. The answer does not depend on their number."""
        if len(lines) > 1 or self.finished:
            return len(lines) > 1 and lines[0] == lines[1]
        rest = bytes(self._unfinished)
        for _ in range(0 if rest.lstrip(_BETWEEN_RECORDS) else _LONGEST_GAP):
            self._peeked += (more := self._content.read(1))
            if not more or more not in _BETWEEN_RECORDS:
                break
        rest += self._peeked
        record = rest.lstrip(_BETWEEN_RECORDS)
        line = self._record_line + rest.count(b"\n", 0, len(rest) - len(record))
        return record[:1] not in b"]" and line == lines[0]

    @property
    def _where(self) -> str:
        return f"{self._file.path}, line {self._record_line}"

    def _spans(self, data: bytes) -> Iterator[bytes]:
        """The stretches between records' ends that `data` completes."""
        self._since_record += len(data)
        if self._is_array is None:
            data = self._open(data)
        cuts = [] if self._array_closed else self._cuts(data).tolist()
        for start, stop in pairwise([0, *cuts]):
            span = bytes(self._unfinished) + data[start:stop]
            self._unfinished.clear()
            yield span
        if cuts:
            self._gauge, data = Gauge(parsed_limit(self._limits)), data[cuts[-1] :]
        self._unfinished += data
        if self._gauge.overflows(data):
            raise ChunkDataError(f"{self._where}: {TOO_MANY_VALUES}")
        if self._array_closed and self._unfinished.strip() != b"]":
            raise CorruptFile(
                f"{self._where}: more follows the end of the JSON array. If each line is a record, "
                'pass format="jsonl"; otherwise give each array a file of its own.'
            )
        if self.finished and (self._depth or (self._is_array and not self._array_closed)):
            raise damaged(
                self._file.path, f"its JSON is unfinished from line {self._record_line} on"
            )
        if self.finished and not self._is_array:
            yield bytes(self._unfinished)

    def _open(self, data: bytes) -> bytes:
        data = data.removeprefix(codecs.BOM_UTF8)
        if start := data.lstrip()[:1]:
            self._is_array = start == b"["
        return data.replace(b"[", b" ", 1) if self._is_array else data

    def _cuts(self, data: bytes) -> Ints:
        positions, kinds, depths = self._scan(data)
        if not self._is_array:
            if (depths < 0).any():
                raise damaged(
                    self._file.path, f"a bracket after line {self._record_line} closes nothing"
                )
            return np.extract((depths == 0) & (_STEPS[kinds] < 0), positions + 1)
        ends = (depths == 0) & (kinds == ord(","))
        if (depths < 0).any():
            closing = (depths < 0).argmax()
            ends[closing:] = False
            ends[closing], self._array_closed, self._depth = True, True, 0
        return np.extract(ends, positions)

    def _scan(self, data: bytes) -> _Marks:
        positions, kinds, inside = self._lexer.scan(data)
        newlines = kinds == ord("\n")
        if (broken := newlines & inside).any():
            line = self._scanned_lines + newlines[: broken.argmax()].sum()
            raise CorruptFile(
                f"{self._file.path}, line {line}: "
                "not valid JSON (a string is not closed on its line). Fix the line."
            )
        self._scanned_lines += int(newlines.sum())
        positions, kinds = positions[~inside], kinds[~inside]
        steps = _STEPS[kinds]
        depths = self._depth + np.cumsum(steps)
        self._depth += int(steps.sum())
        return _Marks(positions, kinds, depths)
