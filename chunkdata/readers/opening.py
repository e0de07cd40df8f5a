"""Choosing a reader for paths."""

import os
from collections.abc import Mapping
from typing import Any

from numpy.typing import DTypeLike

from chunkdata.errors import ChunkDataError
from chunkdata.readers.files import FileReader, Format
from chunkdata.readers.jsonl import JsonlFormat
from chunkdata.readers.text import TextFormat
from chunkdata.readers.tokens import token_format, without_indexes
from chunkdata.storage.codecs import SUFFIXES
from chunkdata.storage.files import File, Paths, list_files


def open_reader(
    paths: Paths,
    *,
    chunk_bytes: int | str | None = None,
    on_error: str = "raise",
    storage_options: Mapping[str, Any] | None = None,
    document: str = "line",
    dtype: DTypeLike | None = None,
) -> FileReader:
    """A reader for a file, folder or glob, or a list of them."""

    def format_of(file: File) -> Format:
        stem, suffix = os.path.splitext(file.name.lower())
        if suffix in SUFFIXES:
            suffix = os.path.splitext(stem)[1]
        if suffix in (".jsonl", ".ndjson", ".json"):
            return JsonlFormat()
        if suffix in (".txt", ".text", ".md"):
            return TextFormat(document)
        if suffix == ".bin":
            return token_format(file, dtype)
        raise ChunkDataError(f"{file.path} is in no known format. Use a reader class directly.")

    files = without_indexes(list_files(paths, storage_options))
    return FileReader([(file, format_of(file)) for file in files], chunk_bytes, on_error)
