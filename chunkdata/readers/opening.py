"""Readers for paths."""

from collections.abc import Mapping
from dataclasses import fields
from inspect import getfullargspec
from typing import Any

from chunkdata.readers.clutter import without_clutter
from chunkdata.readers.detection import DetectedFormat
from chunkdata.readers.files import FileReader
from chunkdata.readers.optimized import resolve_optimized
from chunkdata.readers.options import Options
from chunkdata.readers.tokens import without_indexes
from chunkdata.storage.concurrency import reads_in_flight
from chunkdata.storage.files import Paths
from chunkdata.storage.listing import list_files

_FORMAT_OPTIONS = [each.name for each in fields(Options)]
_ACCESS_OPTIONS = getfullargspec(list_files).kwonlyargs


class _PathReader(FileReader):
    _format: str | None = None

    def __init__(
        self,
        paths: Paths,
        *,
        chunk_bytes: int | str | None = None,
        on_error: str = "raise",
        storage_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        ours = {name: options.pop(name) for name in _FORMAT_OPTIONS if name in options}
        if unknown := sorted(options.keys() - set(_ACCESS_OPTIONS)):
            raise TypeError(
                f"Unknown options {unknown}. A reader takes chunk_bytes, on_error, "
                f"storage_options, {', '.join(_FORMAT_OPTIONS + _ACCESS_OPTIONS)}."
            )
        if self._format and "format" in ours:
            raise TypeError(f"{type(self).__name__} has a format of its own. Use open_reader.")
        reading = Options(**{"format": self._format, **ours})
        files, known = resolve_optimized(list_files(paths, storage_options, **options))
        # The paths that a folder or glob brought along, and that are not read.
        files, self.ignored = without_clutter(files, reading.format)
        if reading.format != "raw":
            files = without_indexes(files)
        known = {} if reading.format else known
        detected = DetectedFormat([file for file in files if file.path not in known], reading)
        formats = [(file, known.get(file.path, detected)) for file in files]
        super().__init__(formats, chunk_bytes, on_error)
        self._downloads = options.get("max_concurrent_downloads")

    @property
    def concurrency(self) -> int:
        files = [file for file, _ in self.files]
        return reads_in_flight(files, self.chunk_bytes, self._downloads)


def open_reader(
    paths: Paths,
    *,
    chunk_bytes: int | str | None = None,
    on_error: str = "raise",
    storage_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> FileReader:
    """A reader for a file, folder, glob or URL, or a list of them, in any mix of formats.

    Args:
        chunk_bytes: The size of the chunks of files that can be split. By default up to 1 MB.
        on_error: "raise", or "skip" to count bad records and go on. A damaged file always raises.
        storage_options: For the client of an object store.
        format: "jsonl", "json", "text", "csv", "parquet", "arrow", "tokens", "webdataset" or
            "raw". By default each file's content and name decide.
        document: What a sample of text is: a "line", a "paragraph" or a "file".
        dtype: Of token files with no header.
        encoding: Of text that is not UTF-8 and has no byte-order mark.
        delimiter, quoted, skip_rows, column_names: Of CSV, where its first lines do not show them.
        max_record_bytes, max_nesting: Limits on one record: 128 MiB, and 200 levels of JSON.
        max_concurrent_downloads, mounts, disk_cache, disk_cache_bytes: For remote files.
    """
    return _PathReader(
        paths,
        chunk_bytes=chunk_bytes,
        on_error=on_error,
        storage_options=storage_options,
        **options,
    )


class JsonlReader(_PathReader):
    """One JSON value a line, whatever the files' names. Takes the options of `open_reader`."""

    _format = "jsonl"


class TextReader(_PathReader):
    """Text as strings, whatever the files' names. Takes the options of `open_reader`."""

    _format = "text"


class TokenReader(_PathReader):
    """Token files as arrays of ids. `dtype` is only for files with no header."""

    _format = "tokens"
