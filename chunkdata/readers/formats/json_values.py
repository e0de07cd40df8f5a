"""Parsing one record of JSON, within limits that its quotes, brackets and commas tell."""

import gc
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from chunkdata.arrays import Ints
from chunkdata.errors import BadSample, ChunkDataError
from chunkdata.readers.delimited import decode_utf8, replace_surrogates
from chunkdata.readers.options import Limits
from chunkdata.readers.pieces import Decoder
from chunkdata.readers.records import Records
from chunkdata.tally import Tally

SCAN_BYTES = 256 << 10
_MARKS = bytes(byte in b'"{}[],\n' for byte in range(256))
# About the memory of what each mark stands for, once parsed: a value, a text, a list or a dict.
_PARSED_BYTES = np.zeros(256, np.int64)
_PARSED_BYTES[list(b',"[{')] = 40, 24, 64, 184
_MOST_PARSED_BYTES = int(_PARSED_BYTES.max())
_NOT_JSON = ValueError, msgspec.DecodeError  # which is no ValueError before msgspec 0.21

TOO_MANY_VALUES = (
    "the JSON holds so many values that they would take over twice max_record_bytes in memory. "
    "Fix the record; if it is intended, raise that limit."
)


class Lexer:
    """Follows strings from one stretch of JSON to the next."""

    def __init__(self) -> None:
        self._in_string = False
        self._escaping = False

    def scan(self, data: bytes) -> tuple[Ints, Ints, NDArray[np.bool_]]:
        """Where the marks are, their bytes, and which of them lie in strings."""
        if self._escaping:
            data = b"_" + data[1:]
        if b"\\" in data:
            data = data.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        self._escaping = data.endswith(b"\\")
        positions = np.flatnonzero(np.frombuffer(data.translate(_MARKS), np.bool_))
        kinds = np.frombuffer(data, np.uint8)[positions].astype(np.int64)
        inside = (np.cumsum(kinds == ord('"')) + self._in_string) % 2 == 1
        self._in_string = bool(inside[-1]) if len(inside) else self._in_string
        return positions, kinds, inside


def surely_fits(size: int, limit: int) -> bool:
    return size * _MOST_PARSED_BYTES <= limit


class Gauge:
    """Weighs one record as its bytes arrive. It scans none while they are too few to matter."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._lexer = Lexer()
        self._waiting: list[bytes] = []
        self._size = self._parsed = 0

    def overflows(self, more: bytes) -> bool:
        self._waiting.append(more)
        self._size += len(more)
        while self._waiting and not surely_fits(self._size, self._limit):
            data = self._waiting.pop(0)
            for start in range(0, len(data), SCAN_BYTES):
                _, kinds, inside = self._lexer.scan(data[start : start + SCAN_BYTES])
                self._parsed += int(_PARSED_BYTES[kinds[~inside]].sum())
                if self._parsed > self._limit:
                    return True
        return False


def parsed_limit(limits: Limits) -> int:
    return 2 * max(limits.record_bytes, Limits.record_bytes)


def bomb_watch(limits: Limits, where: str) -> Callable[[bytes], None]:
    """Refuses a record as it is read. On reaching the decoder, it would be held thrice."""
    gauge = Gauge(parsed_limit(limits))

    def watch(more: bytes) -> None:
        if gauge.overflows(more):
            raise ChunkDataError(f"{where}: {TOO_MANY_VALUES}")

    return watch


@dataclass(frozen=True)
class JsonDecoder(Decoder):
    max_nesting: int = Limits.nesting
    max_parsed_bytes: int = field(default=sys.maxsize, repr=False)

    @classmethod
    def within(cls, limits: Limits) -> "JsonDecoder":
        return cls(limits.nesting, parsed_limit(limits))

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
            raise BadSample(TOO_MANY_VALUES)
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
