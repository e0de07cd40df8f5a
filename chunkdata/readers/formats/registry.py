"""The list of built-in formats, and finding one by a file's name or first bytes."""

import os
import re
from pkgutil import resolve_name

from chunkdata.readers.format import Format
from chunkdata.storage.codecs import SUFFIXES as CODEC_SUFFIXES

# A module of this folder and its class. Messages list them in this order.
_BUILT_IN = (
    "json:JsonlFormat",
    "json:JsonFormat",
    "text:TextFormat",
    "csv:CsvFormat",
    "parquet:ParquetFormat",
    "arrow:ArrowStreamFormat",
    "tokens:TokenFormat",
    "webdataset:WebDatasetFormat",
    "raw:RawFormat",
)

FORMATS: dict[str, type[Format]] = {
    form.name: form for form in (resolve_name(f"{__package__}.{each}") for each in _BUILT_IN)
}
_BY_SUFFIX = {suffix: name for name, form in FORMATS.items() for suffix in form.suffixes}
_MAGIC = {name: re.compile(form.magic, re.DOTALL) for name, form in FORMATS.items() if form.magic}


def split_name(name: str) -> tuple[str, bool]:
    """The suffix that tells the format, in lower case, and whether a codec's follows it."""
    stem, suffix = os.path.splitext(name.lower())
    if suffix not in CODEC_SUFFIXES:
        return suffix, False
    return suffix if suffix in _BY_SUFFIX else os.path.splitext(stem)[1], True


def format_by_name(name: str) -> str | None:
    return _BY_SUFFIX.get(split_name(name)[0])


def format_by_magic(start: bytes) -> str | None:
    return next((name for name, magic in _MAGIC.items() if magic.match(start)), None)
