"""JSON Lines, and JSON in any other layout: an array, or objects one after another.

Records are cut apart by newlines or brackets alone, and parsed after the shuffle.
"""

import codecs
import gc
import json
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import msgspec
import numpy as np

from chunkdata.arrays import Ints
from chunkdata.errors import BadSample, ChunkDataError, CorruptFile
from chunkdata.readers.files import Limits, damaged
from chunkdata.readers.formats.json_marks import SCAN_BYTES, Gauge, Lexer, surely_fits
from chunkdata.readers.formats.text import DelimitedFormat, Watch, decode_utf8, replace_surrogates
from chunkdata.readers.needs import Needs
from chunkdata.readers.pieces import RECORD_OVERHEAD, Decoder, Piece
from chunkdata.readers.records import Records
from chunkdata.readers.streams import Stream, StreamedFormat
from chunkdata.reporting import Tally
from chunkdata.storage.files import File

_NOT_JSON = ValueError, msgspec.DecodeError  # which is no ValueError before msgspec 0.21

_STEPS = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int64)
_BETWEEN_RECORDS = b" \t\r\n,"
_LONGEST_GAP = 4096  # between the first two records, if they are to count as on one line
_TOO_MANY_VALUES = (
    "the JSON holds so many values that they would take over twice max_record_bytes in memory. "
    "Fix the record; if it is intended, raise that limit."
)


def _parsed_limit(limits: Limits) -> int:
    return 2 * max(limits.record_bytes, Limits.record_bytes)


def bomb_watch(limits: Limits, where: str) -> Callable[[bytes], None]:
    """Refuses a record as it is read. On reaching the decoder, it would be held thrice."""
    gauge = Gauge(_parsed_limit(limits))

    def watch(more: bytes) -> None:
        if gauge.overflows(more):
            raise ChunkDataError(f"{where}: {_TOO_MANY_VALUES}")

    return watch


@dataclass(frozen=True)
class JsonDecoder(Decoder):
    max_nesting: int = Limits.nesting
    max_parsed_bytes: int = field(default=sys.maxsize, repr=False)

    @classmethod
    def within(cls, limits: Limits) -> "JsonDecoder":
        return cls(limits.nesting, _parsed_limit(limits))

    def decode_clean(self, records: Records) -> list[Any] | None:
        decode = msgspec.json.Decoder().decode
        raw = records if isinstance(records, list) else records.views()
        sizes = [*map(len, records)] if isinstance(records, list) else records.sizes.tolist()
        if not surely_fits(max(sizes, default=0), self.max_parsed_bytes):
            return None
        try:
            values = [decode(record) for record in raw]
        except (*_NOT_JSON, RecursionError):
            return None
        return None if _deeper_than(values, self.max_nesting) else values

    def decode(self, record: bytes, tally: Tally) -> Any:
        limit = self.max_parsed_bytes
        if not surely_fits(len(record), limit) and Gauge(limit).overflows(record):
            raise BadSample(_TOO_MANY_VALUES)
        try:
            value = _parse(record, tally)
            if not _deeper_than([value], self.max_nesting):
                return value
        except RecursionError:
            pass
        raise BadSample(
            f"the JSON is nested deeper than max_nesting={self.max_nesting}, or than Python's "
            "recursion limit. Fix the record, or raise the limit."
        )


def _parse(record: bytes, tally: Tally) -> Any:
    try:
        return msgspec.json.decode(record)
    except _NOT_JSON:
        pass  # Python's parser also takes NaN and lone surrogates, which its writer emits.
    try:
        # Files that were joined with `cat` have byte-order marks in the middle too.
        value = json.loads(decode_utf8(record).removeprefix("\ufeff").rstrip())
    except ValueError as error:
        raise BadSample(f"not valid JSON ({_explain(error)}). {_remedy(error)}") from error
    text, replaced = replace_surrogates(json.dumps(value, ensure_ascii=False))
    if not replaced:
        return value
    tally.changed["lone_surrogate"] += 1
    return json.loads(text)


def _explain(error: ValueError) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return str(error)
    line = f"the record's line {error.lineno}, " if error.lineno > 1 else ""
    near = error.doc[max(0, error.pos - 20) : error.pos + 20]
    return f"{error.msg.removesuffix(' at')} at {line}column {error.colno}, near {near!r}"


def _remedy(error: ValueError) -> str:
    if str(error).startswith("Extra data"):
        return 'If records do not each have a line of their own, pass format="json".'
    return "Fix or remove the record."


def _deeper_than(values: list[Any], limit: int) -> bool:
    """Whether lists and dicts are nested to more than `limit` levels."""
    for _ in range(limit):
        # The items of all containers in one call to C; strings and numbers refer to nothing.
        values = gc.get_referents(*values)
        if not values:
            return False
    return any(isinstance(value, list | dict) for value in values)


@dataclass(frozen=True)
class JsonlFormat(DelimitedFormat):
    name = "jsonl"

    @property
    def decoder(self) -> Decoder:
        return JsonDecoder.within(self.limits)

    @property
    def watch(self) -> Watch:
        return partial(bomb_watch, self.limits)


class JsonStreamFormat(StreamedFormat):
    name = "json"

    def read(self, file: File, stream: Stream, needs: Needs) -> Iterator[Piece]:
        decoder = JsonDecoder.within(self.limits)
        cutter = _Cutter(file, stream, self.limits)
        rows, unit = 0, "line"
        while not cutter.finished:
            records, lines = cutter.read(needs.piece_bytes)
            if records and not rows and cutter.begins_with_two_in_a_line(lines):
                unit = "row"  # Its lines would not tell its records apart.
            positions = rows + np.arange(len(lines)) if unit == "row" else np.array(lines, np.int64)
            rows += len(records)
            sizes = np.fromiter(map(len, records), np.int64, len(records)) + RECORD_OVERHEAD
            piece = Piece(records, sizes, file.path, unit, positions, decoder)
            yield stream.account(piece, cutter.finished)


class _Marks(NamedTuple):
    """The quotes, brackets, commas and newlines outside strings, each with the depth after it."""

    positions: Ints
    kinds: Ints
    depths: Ints


class _Cutter:
    def __init__(self, file: File, stream: Stream, limits: Limits) -> None:
        self._file = file
        self._stream = stream
        self._limits = limits
        self._is_array: bool | None = None
        self._array_closed = False
        self._depth = 0
        self._lexer = Lexer()
        self._gauge = Gauge(_parsed_limit(limits))  # of `_unfinished`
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
            data += self._stream.read(wanted - len(data))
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
            self._peeked += (more := self._stream.read(1))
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
            self._gauge, data = Gauge(_parsed_limit(self._limits)), data[cuts[-1] :]
        self._unfinished += data
        if self._gauge.overflows(data):
            raise ChunkDataError(f"{self._where}: {_TOO_MANY_VALUES}")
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
