"""Readers for paths: which files are read, and in which format."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from functools import partial
from inspect import getfullargspec
from typing import Any, overload

from chunkdata.errors import ChunkDataError
from chunkdata.readers.base import ChunkDataReader, PieceReader
from chunkdata.readers.custom import CustomFormat, FileFormat
from chunkdata.readers.detection import DetectedFormat, format_by_name
from chunkdata.readers.files import FileReader, Format, Options
from chunkdata.readers.filters import Filters
from chunkdata.readers.folders.clutter import (
    never_data,
    refuse_unpacked_copies,
    warn_of_unlisted,
    warn_unread,
    without_companions,
)
from chunkdata.readers.folders.clutter import without_clutter as without_clutter
from chunkdata.readers.folders.completeness import (
    refuse_gaps_and_repeats,
    refuse_unfinished,
    resolve_saved,
)
from chunkdata.readers.folders.held_out import SPLIT_COLUMN, refuse_held_out
from chunkdata.readers.folders.shards import resolve_shards
from chunkdata.readers.folders.side_files import SideFiles
from chunkdata.readers.formats.tokens import without_indexes
from chunkdata.readers.given import as_folders, find_files, paths_in, rows_in
from chunkdata.readers.memory import SequenceReader, Table, table_reader
from chunkdata.readers.needs import Needs
from chunkdata.readers.optimized import PART_NAME, Part, as_passages, resolve_optimized
from chunkdata.readers.pieces import Piece
from chunkdata.storage.access import Access
from chunkdata.storage.concurrency import reads_in_flight
from chunkdata.storage.files import File, Paths
from chunkdata.storage.listing import list_files

_FORMAT_OPTIONS = [each.name for each in fields(Options)]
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
        reading = Options(**{"format": self._format, **ours})
        given = paths_in(paths)
        listed = find_files(given, partial(list_files, storage_options=storage_options, **options))
        folders = as_folders(given, options.get("mounts"))
        # The fingerprint of the tokenizer that `tokenize` made any of these files with.
        self.recorded_tokenizer: str | None = None
        # The paths that a folder or glob brought along, and that are not read.
        self.ignored: list[str] = []
        self._beside_tokens: list[File] = []
        self._in_passages: dict[str, Part] = {}
        self._has_chosen_split = bool(filters and SPLIT_COLUMN in filters.stored_columns)
        listed, pruned = _pruned(listed, filters)
        if custom:
            formats = self._taken_by(custom, listed, folders)
        else:
            formats = self._detected(listed, reading, folders)
        self.ignored += pruned
        super().__init__(formats, chunk_bytes, on_error)
        # With these options, a file of any name may hold tokens.
        kinds = ("tokens", None) if reading.dtype or reading.format == "tokens" else ("tokens",)
        detected = (file for file, form in formats if isinstance(form, DetectedFormat))
        tokens = [file for file in detected if format_by_name(file.name) in kinds]
        tokens = tokens if reading.format in (None, "tokens") else []
        self._sides = SideFiles(tokens, self._beside_tokens, reading.limits)
        self._downloads = options.get("max_concurrent_downloads")
        self.access = Access(storage_options, **options)  # to the files that its rows name

    def _detected(
        self, listed: list[File], reading: Options, folders: tuple[str, ...]
    ) -> list[tuple[File, Format]]:
        files, known, self.recorded_tokenizer, self._in_passages = resolve_optimized(listed)
        known = {} if reading.format else known
        unlisted: list[File] = []
        if reading.format in (None, "tokens"):
            files, shards, unlisted = resolve_shards(files, reading.limits)
            known |= shards
            warn_of_unlisted(unlisted, "index.json")
        if reading.format in (None, "arrow"):
            files, stale = resolve_saved(files)
            warn_of_unlisted(stale, "state.json")
            unlisted += stale
        refuse_unfinished(files, folders)
        files, self.ignored = without_clutter(files, reading.format)
        if reading.format in (None, "tokens"):
            files, companions, self._beside_tokens = without_companions(files, reading)
            unlisted += companions
        self.ignored += [file.path for file in unlisted]
        if not self._has_chosen_split:
            refuse_held_out(files, folders)
        if reading.format != "raw":
            files = without_indexes(files)
        unknown = [file for file in files if file.path not in known]
        if reading.format != "raw":
            refuse_gaps_and_repeats(unknown, folders)
        detected = DetectedFormat(unknown, reading).for_each(files)
        return [
            (file, known.get(file.path, own)) for file, own in zip(files, detected, strict=True)
        ]

    def _taken_by(
        self, custom: CustomFormat, listed: list[File], folders: tuple[str, ...]
    ) -> list[tuple[File, Format]]:
        refuse_unfinished(listed, folders)
        files = [file for file in listed if file.named or custom.takes(file)]
        if not files:
            raise ChunkDataError(
                f"{custom.title} reads files that end in {' or '.join(custom.suffixes)}, and there "
                f"are only others, such as {listed[0].path}. Check the path and its suffixes, or "
                "name the files in full."
            )
        others = [file for file in listed if not file.named and not custom.takes(file)]
        doubtful = [file for file in others if not never_data(file)]
        warn_unread(f"Files without a suffix of {custom.title}", doubtful)
        files, clutter = without_clutter(files, "raw")
        refuse_unpacked_copies(files)
        if not self._has_chosen_split:
            refuse_held_out(files, folders)
        refuse_gaps_and_repeats(files, folders)
        self.ignored = [file.path for file in others] + clutter
        return [(file, custom) for file in files]

    def pieces(self, index: int, needs: Needs) -> Iterator[Piece]:
        recorded, given = self.recorded_tokenizer, needs.tokenizer
        if recorded and given and not given.matches(recorded):
            path = next(file.path for file, _ in self.files if PART_NAME.fullmatch(file.name))
            raise ChunkDataError(
                f"The ids in {os.path.dirname(path)} were made with another tokenizer ({recorded}) "
                f"than the task's ({given.fingerprint}). Use that one, or tokenize again. If both "
                "give these ids the same meaning, pass None for the tokenizer, and eos_token_id=."
            )
        number = self._file_of(index)
        first, end = self._first_chunks[number : number + 2].tolist()
        file, form = self.files[number]
        pieces = self._sides.pieces(file, form, (index - first, end - first), needs)
        part = self._in_passages.get(file.path)
        return as_passages(pieces, part) if part else pieces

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
    return CustomFormat(given, Options(**options).limits)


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
        format: "jsonl", "json", "text", "csv", "parquet", "arrow", "tokens", "webdataset" or
            "raw", or a `FileFormat` of your own. By default each file's content and name decide.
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
