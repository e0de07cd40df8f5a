"""JSON Lines."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from chunkdata.errors import BadSample
from chunkdata.readers.delimited import DelimitedFormat
from chunkdata.readers.files import FileReader
from chunkdata.readers.pieces import Decoder
from chunkdata.readers.text import decode_utf8
from chunkdata.storage.files import Paths, list_files
from chunkdata.tally import Tally

_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class JsonDecoder(Decoder):
    def decode_clean(self, records: list[bytes]) -> list[Any]:
        decode = msgspec.json.Decoder().decode
        return [decode(record) for record in records]

    def decode(self, record: bytes, tally: Tally) -> Any:
        try:
            return msgspec.json.decode(record)
        except ValueError:
            pass  # Python's parser also takes NaN and lone surrogates, which its writer emits.
        try:
            value = json.loads(decode_utf8(record))
        except json.JSONDecodeError as error:
            raise BadSample(
                f"not valid JSON ({error.msg} at column {error.pos + 1}). Fix or remove the line."
            ) from error
        text, replaced = _SURROGATE.subn("\ufffd", json.dumps(value, ensure_ascii=False))
        if not replaced:
            return value
        tally.changed["lone_surrogate"] += 1
        return json.loads(text)


@dataclass(frozen=True)
class JsonlFormat(DelimitedFormat):
    @property
    def decoder(self) -> Decoder:
        return JsonDecoder()


class JsonlReader(FileReader):
    """One JSON value a line, plain or compressed. Plain files are split by byte range."""

    def __init__(
        self,
        paths: Paths,
        *,
        chunk_bytes: int | str | None = None,
        on_error: str = "raise",
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        files = list_files(paths, storage_options)
        super().__init__([(file, JsonlFormat()) for file in files], chunk_bytes, on_error)
