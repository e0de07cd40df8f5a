"""Parsing one record of JSON, within the limits on its nesting and its size in memory."""

import gc
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec

from chunkdata.errors import BadSample, ChunkDataError
from chunkdata.readers.delimited import decode_utf8, replace_surrogates
from chunkdata.readers.formats.json_marks import Gauge, surely_fits
from chunkdata.readers.options import Limits
from chunkdata.readers.pieces import Decoder
from chunkdata.readers.records import Records
from chunkdata.tally import Tally

_NOT_JSON = ValueError, msgspec.DecodeError  # which is no ValueError before msgspec 0.21

TOO_MANY_VALUES = (
    "the JSON holds so many values that they would take over twice max_record_bytes in memory. "
    "Fix the record; if it is intended, raise that limit."
)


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
