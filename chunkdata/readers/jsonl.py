"""JSON Lines, and the parsing of any JSON record."""

import gc
import json
from dataclasses import dataclass
from typing import Any

import msgspec

from chunkdata.common.tally import Tally
from chunkdata.errors import BadSample
from chunkdata.readers.delimited import DelimitedFormat
from chunkdata.readers.options import Limits
from chunkdata.readers.pieces import Decoder
from chunkdata.readers.records import RawRecords, Records
from chunkdata.readers.text import decode_utf8, replace_surrogates

_NOT_JSON = ValueError, msgspec.DecodeError  # which is no ValueError before msgspec 0.21


@dataclass(frozen=True)
class JsonDecoder(Decoder):
    max_nesting: int = Limits.nesting

    def decode_clean(self, records: Records) -> list[Any] | None:
        decode = msgspec.json.Decoder().decode
        raw = records.views() if isinstance(records, RawRecords) else records
        try:
            values = [decode(record) for record in raw]
        except (*_NOT_JSON, RecursionError):
            return None
        return None if _deeper_than(values, self.max_nesting) else values

    def decode(self, record: bytes, tally: Tally) -> Any:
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
    """Whether anything lies within more than `limit` lists and dicts."""
    for _ in range(limit + 1):
        # The items of all containers in one call to C; strings and numbers refer to nothing.
        values = gc.get_referents(*values)
        if not values:
            return False
    return True


@dataclass(frozen=True)
class JsonlFormat(DelimitedFormat):
    name = "jsonl"

    @property
    def decoder(self) -> Decoder:
        return JsonDecoder(self.limits.nesting)
