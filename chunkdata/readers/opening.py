"""`open_reader`: from paths and options, or from a table, to a reader."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from functools import partial
from inspect import getfullargspec
from typing import Any, overload

from chunkdata.arguments import check_choice
from chunkdata.errors import ChunkDataError
from chunkdata.readers.base import ChunkDataReader, PieceReader
from chunkdata.readers.custom_format import CustomFormat, FileFormat
from chunkdata.readers.files import FileReader
from chunkdata.readers.filters import Filters
from chunkdata.readers.folders.choosing import choose, choose_for
from chunkdata.readers.folders.held_out import SPLIT_COLUMN
from chunkdata.readers.folders.manifest import PART_NAME, as_passages
from chunkdata.readers.folders.side_files import SideFiles
from chunkdata.readers.format import Format
from chunkdata.readers.formats.registry import FORMATS
from chunkdata.readers.given import as_folders, find_files, paths_in, rows_in
from chunkdata.readers.memory import SequenceReader
from chunkdata.readers.needs import Needs
from chunkdata.readers.options import FormatOptions
from chunkdata.readers.pieces import Piece
from chunkdata.readers.tables import Table, table_reader
from chunkdata.storage.access import Access
from chunkdata.storage.concurrency import reads_in_flight
from chunkdata.storage.files import File, Paths
from chunkdata.storage.listing import list_files

_FORMAT_OPTIONS = [each.name for each in fields(FormatOptions)]
_ACCESS_OPTIONS = getfullargspec(list_files).kwonlyargs


class _PathReader(FileReader):
    _format: str | None = None

    def __init__(
        self,
        paths: Paths,
        filters: Filters | None = None,
        /,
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
        custom = _custom_format(ours)
        check_choice("format", ours.get("format"), (None, *FORMATS))
        reading = FormatOptions(**{"format": self._format, **ours})
        given = paths_in(paths)
        listed = find_files(given, partial(list_files, storage_options=storage_options, **options))
        folders = as_folders(given, options.get("mounts"))
        has_split = bool(filters and SPLIT_COLUMN in filters.stored_columns)
        listed, pruned = _pruned(listed, filters)
        if custom:
            chosen = choose_for(listed, custom, folders, has_split)
        else:
            chosen = choose(listed, reading, folders, has_split)
        super().__init__(chosen.files, chunk_bytes, on_error)
        self.ignored, self.recorded_tokenizer = chosen.ignored + pruned, chosen.tokenizer
        self.access = Access(storage_options, **options)  # to the files that its rows name
        self._in_passages = chosen.in_passages
        self._sides = SideFiles(chosen.tokens, chosen.beside_tokens, reading.limits)
        self._downloads = options.get("max_concurrent_downloads")

    def _pieces_of(
        self, file: File, form: Format, part: int, parts: int, needs: Needs
    ) -> Iterator[Piece]:
        recorded, given = self.recorded_tokenizer, needs.tokenizer
        if recorded and given and not given.matches(recorded):
            path = next(each.path for each, _ in self.files if PART_NAME.fullmatch(each.name))
            raise ChunkDataError(
                f"The ids in {os.path.dirname(path)} were made with another tokenizer ({recorded}) "
                f"than the task's ({given.fingerprint}). Use that one, or tokenize again. If both "
                "give these ids the same meaning, pass None for the tokenizer, and eos_token_id=."
            )
        pieces = self._sides.pieces(file, form, (part, parts), needs)
        output = self._in_passages.get(file.path)
        return as_passages(pieces, output) if output else pieces

    @property
    def concurrency(self) -> int:
        files = [file for file, _ in self.files]
        return reads_in_flight(files, self.chunk_bytes, self._downloads)


def _pruned(files: list[File], filters: Filters | None) -> tuple[list[File], list[str]]:
    """Those whose folders, such as lang=en/, meet the filters, and the paths of the others."""
    if filters is None:
        return files, []
    if not (kept := [file for file in files if filters.may_keep(file.path)]):
        raise ChunkDataError(
            f"No file meets filters ({filters}), by folders such as those of {files[0].path}. "
            "Check its values."
        )
    return kept, [file.path for file in files if not filters.may_keep(file.path)]


def _custom_format(options: dict[str, Any]) -> CustomFormat | None:
    """Takes a user's format out of the options, if they hold one."""
    given = options.get("format")
    if isinstance(given, type) and issubclass(given, FileFormat):
        raise TypeError(f"format must be an instance: pass format={given.__name__}().")
    if not isinstance(given, FileFormat):
        if hasattr(given, "records"):
            raise ValueError(f"format is {given!r}, whose class must derive from FileFormat.")
        return None
    del options["format"]
    if others := sorted(options.keys() - {"max_record_bytes"}):
        raise TypeError(
            f"The options {others} are for built-in formats, not {type(given).__name__}."
        )
    return CustomFormat(given, FormatOptions(**options).limits)


@overload
def open_reader(paths: Paths, **options: Any) -> FileReader: ...
@overload
def open_reader(paths: Table, **options: Any) -> PieceReader: ...
@overload
def open_reader(paths: Sequence[Mapping[str, Any]]) -> SequenceReader: ...
def open_reader(
    paths: Paths | Table | Sequence[Mapping[str, Any]],
    *,
    chunk_bytes: int | str | None = None,
    on_error: str = "raise",
    storage_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> ChunkDataReader:
    """A reader for a file, folder, glob or URL, or a list of them, in any mix of formats.

    Or for a `datasets.Dataset`, a pandas `DataFrame` or a pyarrow `Table`, to which only
    `chunk_bytes` and `on_error` apply. Or for a list of dicts, as a `SequenceReader`.

    Args:
        chunk_bytes: The size of the chunks of files that can be split. By default up to 1 MB.
        on_error: "raise", or "skip" to count bad records and a corrupt file's rest, and go on.
        storage_options: For the client of an object store.
        format: The name of a built-in format, such as "jsonl", "csv" or "parquet", or a
            `FileFormat` of your own. By default each file's content and name decide.
        document: What a sample of text is: a "line", a "paragraph", a "file", or a passage of
            "prose". By default a line, except that for `Pretrain` each file's start decides.
        dtype: Of token files with no header.
        encoding: Of text that is not UTF-8 and has no byte-order mark.
        delimiter, quoted, skip_rows, column_names: Of CSV, where its first lines do not show them.
        max_record_bytes, max_nesting: Limits on one record: 128 MiB, and 200 levels of JSON.
        max_concurrent_downloads, mounts, disk_cache, disk_cache_bytes: For remote files.
    """
    own = {"chunk_bytes": chunk_bytes, "on_error": on_error, "storage_options": storage_options}
    return open_for(paths, None, **own, **options)


def open_for(
    paths: Any,
    filters: Filters | None,
    /,
    *,
    chunk_bytes: Any = None,
    on_error: Any = "raise",
    storage_options: Any = None,
    **options: Any,
) -> ChunkDataReader:
    """As `open_reader`, for a dataset with these filters. They may rule out whole files."""
    if kind := table_reader(paths):
        if options:
            raise TypeError(f"Unknown options {sorted(options)}. They apply only to files.")
        return kind(paths, chunk_bytes, on_error)
    if rows := rows_in(paths):
        if options or chunk_bytes:
            raise TypeError("A list of rows takes no options. Use SequenceReader(chunk_size=).")
        return SequenceReader(rows)
    return _PathReader(
        paths,
        filters,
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
