"""Readers for paths, and telling the data in a folder from what lies beside it."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields
from inspect import getfullargspec
from typing import Any, cast, overload

from chunkdata.errors import ChunkDataError, warn
from chunkdata.readers.base import PieceReader
from chunkdata.readers.custom import CustomFormat, FileFormat
from chunkdata.readers.detection import DetectedFormat, format_by_name, split_name
from chunkdata.readers.files import FileReader, Format, Options
from chunkdata.readers.memory import Table, table_reader
from chunkdata.readers.optimized import PART_NAME, resolve_optimized
from chunkdata.readers.pieces import Needs, Piece
from chunkdata.readers.shards import resolve_shards
from chunkdata.readers.tokens import without_indexes
from chunkdata.storage.concurrency import reads_in_flight
from chunkdata.storage.files import File, Paths
from chunkdata.storage.listing import list_files

_FORMAT_OPTIONS = [each.name for each in fields(Options)]
_ACCESS_OPTIONS = getfullargspec(list_files).kwonlyargs

_NEVER_DATA = re.compile(
    r"""
    (readme([-_.][a-z_-]+)?|licen[cs]e(-[\w.-]+)?|copying|notice|changelog|citation)
        \.(md|txt|rst|cff)
    | readme | licen[cs]e(-\w+)? | copying | notice | changelog
    | (md5|sha\d*|check)sums?(\.txt)? | thumbs\.db | desktop\.ini | ~\$.* | \..*
    | _(success|metadata|common_metadata|committed.*|started.*) | .*_\$folder\$
    | (dataset_infos?|dataset_dict|state|meta|metadata|dataset-metadata|datapackage|croissant
        |manifest|index|config|(\d+_)?stats|tokenizer(_config)?|special_tokens_map)\.json
    | (requirements|merges|vocab)\.txt | cache-[0-9a-f]{16}(_\d+_of_\d+)?\.arrow
    """,
    re.VERBOSE | re.IGNORECASE,
)
_NEVER_DATA_FOLDERS = re.compile(r"[/\\](__MACOSX|__pycache__|_temporary)[/\\]")
_BESIDE_DATA = re.compile(
    r".*\.(py|ipynb|sh|ya?ml|toml|cfg|ini|log|lock|crc|md5|sha\d*|pkl|metadata)", re.IGNORECASE
)
_NOTES = re.compile(r".*\.(md|markdown|rst)|metadata\.(csv|jsonl|parquet)", re.IGNORECASE)
_LEFTOVER = re.compile(r".*(~|\.(bak|orig|old|tmp|part|partial|incomplete|crdownload))", re.I)
# Any of these could also be one of a folder's JSON data files.
_COMMON_WORD = re.compile(r"(state|meta|index|manifest|config|(\d+_)?stats)\.json", re.IGNORECASE)
_LARGE_BYTES = 1_000_000
_OFTEN_LARGE = re.compile(r"tokenizer\.json|(merges|vocab)\.txt|cache-.*\.arrow|_metadata")
# What a name ends in, apart from numbers and the words for a part or a split.
_BESIDE_TOKENS = re.compile(
    r"""
    (?<![a-z])
    ( (attention|attn|loss|label|pad|padding)?masks? | labels? | loss | (loss[_-])?weights
    | idxs? | index | indexes | indices | indexmap | offsets | (seq|doc)?(lens|lengths) | sizes
    | boundaries | positions | (position|segment|token[_-]type|type|doc|document|seq)[_-]?ids )
    ([^a-z]+(part|shard|rank|of|document|train|val|valid|validation|test))* [^a-z]*$
    """,
    re.VERBOSE,
)
_TRAINING = re.compile(r"(?<![a-z])train(ing)?(?![a-z])", re.IGNORECASE)
_HELD_OUT = re.compile(r"(?<![a-z])(test|val|valid|validation|dev|eval)(?![a-z])", re.IGNORECASE)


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
        custom = _custom_format(ours)
        reading = Options(**{"format": self._format, **ours})
        listed = list_files(paths, storage_options, **options)
        # The fingerprint of the tokenizer that `tokenize` made any of these files with.
        self.recorded_tokenizer: str | None = None
        # The paths that a folder or glob brought along, and that are not read.
        self.ignored: list[str] = []
        formats = self._taken_by(custom, listed) if custom else self._detected(listed, reading)
        super().__init__(formats, chunk_bytes, on_error)
        self._downloads = options.get("max_concurrent_downloads")

    def _detected(self, listed: list[File], reading: Options) -> list[tuple[File, Format]]:
        files, known, self.recorded_tokenizer = resolve_optimized(listed)
        known = {} if reading.format else known
        unlisted: list[File] = []
        if reading.format in (None, "tokens"):
            files, shards, unlisted = resolve_shards(files, reading.limits)
            known |= shards
            _warn_of_unlisted([file for file in unlisted if not _never_data(file)])
        files, self.ignored = without_clutter(files, reading.format)
        if reading.format in (None, "tokens"):
            files, companions = _without_companions(files, reading)
            unlisted += companions
        self.ignored += [file.path for file in unlisted]
        if reading.format != "raw":
            files = without_indexes(files)
        detected = DetectedFormat([file for file in files if file.path not in known], reading)
        return [(file, known.get(file.path, detected)) for file in files]

    def _taken_by(self, custom: CustomFormat, listed: list[File]) -> list[tuple[File, Format]]:
        files = [file for file in listed if file.named or custom.takes(file)]
        if not files:
            raise ChunkDataError(
                f"{custom.title} reads files that end in {' or '.join(custom.suffixes)}, and there "
                f"are only others, such as {listed[0].path}. Check the path and its suffixes, or "
                "name the files in full."
            )
        others = [file for file in listed if not file.named and not custom.takes(file)]
        doubtful = [file for file in others if not _never_data(file)]
        _warn_unread(f"Files without a suffix of {custom.title}", doubtful)
        files, clutter = without_clutter(files, "raw")
        _refuse_unpacked_copies(files)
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
        return super().pieces(index, needs)

    @property
    def concurrency(self) -> int:
        files = [file for file, _ in self.files]
        return reads_in_flight(files, self.chunk_bytes, self._downloads)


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
def open_reader(
    paths: Paths | Table,
    *,
    chunk_bytes: int | str | None = None,
    on_error: str = "raise",
    storage_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> PieceReader:
    """A reader for a file, folder, glob or URL, or a list of them, in any mix of formats.

    Or for a `datasets.Dataset`, a pandas `DataFrame` or a pyarrow `Table`, to which only
    `chunk_bytes` and `on_error` apply.

    Args:
        chunk_bytes: The size of the chunks of files that can be split. By default up to 1 MB.
        on_error: "raise", or "skip" to count bad records and a corrupt file's rest, and go on.
        storage_options: For the client of an object store.
        format: "jsonl", "json", "text", "csv", "parquet", "arrow", "tokens", "webdataset" or
            "raw", or a `FileFormat` of your own. By default each file's content and name decide.
        document: What a sample of text is: a "line", a "paragraph" or a "file".
        dtype: Of token files with no header.
        encoding: Of text that is not UTF-8 and has no byte-order mark.
        delimiter, quoted, skip_rows, column_names: Of CSV, where its first lines do not show them.
        max_record_bytes, max_nesting: Limits on one record: 128 MiB, and 200 levels of JSON.
        max_concurrent_downloads, mounts, disk_cache, disk_cache_bytes: For remote files.
    """
    if kind := table_reader(paths):
        if options:
            raise TypeError(f"Unknown options {sorted(options)}. They apply only to files.")
        return kind(paths, chunk_bytes, on_error)
    return _PathReader(
        cast(Paths, paths),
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


def without_clutter(files: list[File], format: str | None) -> tuple[list[File], list[str]]:
    """The data, and the paths of the rest. A file that the user has named is always data."""
    _refuse_mixed_splits(files)
    if all(not file.named and _never_data(file) for file in files):
        raise ChunkDataError(
            f"Found only files that usually lie beside data, such as {files[0].path}. Check the "
            "path; to read such a file, name it in full."
        )
    kept, usual = _split(files, _never_data)
    kept, leftovers = _split(kept, lambda file: _LEFTOVER.fullmatch(file.name))
    _warn_unread("Backup or partial files", leftovers)
    # Source code, logs and images are data to someone who asks for text or raw files.
    if format not in ("text", "raw"):
        kept, scripts = _split(kept, lambda file: _BESIDE_DATA.fullmatch(file.name))
        usual += scripts
    if format != "raw":
        kept, media = _split(kept, lambda file: format_by_name(file.name) == "raw")
        _warn_unread("Media files", media)
        _refuse_unpacked_copies(kept)
    if format not in ("text", "raw") and any(format_by_name(file.name) != "text" for file in kept):
        kept, notes = _split(kept, lambda file: _NOTES.fullmatch(file.name))
        _warn_unread("Note or metadata files", notes)
    _warn_of_doubts(kept, usual)
    _warn_of_held_out([file.path for file in kept if not file.named])
    paths = {file.path for file in kept}
    return kept, [file.path for file in files if file.path not in paths]


def _without_companions(files: list[File], options: Options) -> tuple[list[File], list[File]]:
    """Masks, indexes and tables of documents beside token files would pass for data."""
    # With these options, a file of any name may hold tokens.
    kinds = ("tokens", None) if options.dtype or options.format else ("tokens",)

    def stem(file: File) -> str:
        name = file.name.lower()
        return name.rpartition(split_name(name)[0])[0] if format_by_name(name) else name

    tokens = [file for file in files if format_by_name(file.name) in kinds]
    tokens = [file for file in tokens if not _BESIDE_TOKENS.search(stem(file))]
    if not tokens:
        return files, []
    stems = {(os.path.dirname(file.path), stem(file)) for file in tokens}
    names = {file.path for file in tokens}

    def is_companion(file: File) -> bool:
        if format_by_name(file.name) in kinds:
            owner, suffix = os.path.splitext(file.path)  # as in a.ds.loss
            return file.path not in names or (owner in names and suffix[1:].isalpha())
        is_table = format_by_name(file.name) == "csv" or options.format == "tokens"
        return is_table and (os.path.dirname(file.path), stem(file)) in stems

    kept, companions = _split(files, is_companion)
    if companions:
        warn(
            f"Masks, labels and indexes beside token files are not read: {len(companions)}, such "
            f"as {companions[0].path}. So every token is trained, padding too. If such a file "
            "holds tokens, name it in full."
        )
    return kept, companions


def _never_data(file: File) -> bool:
    return bool(_NEVER_DATA.fullmatch(file.name) or _NEVER_DATA_FOLDERS.search(file.path))


def _split(files: list[File], matches: Callable[[File], object]) -> tuple[list[File], list[File]]:
    """The files to keep, and those that match. All are kept if all match."""
    kept: list[File] = []
    dropped: list[File] = []
    for file in files:
        (dropped if not file.named and matches(file) else kept).append(file)
    return (kept, dropped) if kept else (files, [])


def _warn_unread(kind: str, files: list[File]) -> None:
    if files:
        warn(
            f"{kind} beside other data are not read: {len(files)}, such as {files[0].path}. "
            "Choose the files to read with a glob, or name them in full."
        )


def _warn_of_unlisted(files: list[File]) -> None:
    if files:
        warn(
            f"Files that their folder's index.json does not list are not read: {len(files)}, such "
            f"as {files[0].path}. To read them, move them to another folder."
        )


def _warn_of_doubts(kept: list[File], usual: list[File]) -> None:
    """Speaks of the usual clutter only where it may be data after all."""
    if unfinished := [file for file in usual if "_temporary" in re.split(r"[/\\]", file.path)]:
        warn(
            f"{unfinished[0].path} is from a Spark or Hadoop job that has not finished, so the "
            "data beside it may be incomplete. Finish the job, or remove its _temporary folder."
        )
    among_json = any(format_by_name(file.name) == "json" for file in kept)
    doubtful = [
        file
        for file in usual
        if (among_json and _COMMON_WORD.fullmatch(file.name))
        or (file.size > _LARGE_BYTES and not _OFTEN_LARGE.fullmatch(file.name))
    ]
    _warn_unread("Files named like metadata, logs or code", doubtful)


def _warn_of_held_out(paths: list[str]) -> None:
    # `commonpath` cannot take URLs.
    shared = len(os.path.dirname(os.path.commonprefix(paths)))  # noqa: RUF071
    training = next((path for path in paths if _TRAINING.search(path, shared)), None)
    others = (path for path in paths if not _TRAINING.search(path, shared))
    if training and (held_out := next((p for p in others if _HELD_OUT.search(p, shared)), None)):
        warn(
            f"{held_out} is read together with {training}. If it is held-out data, choose the "
            "training files with a glob."
        )


def _refuse_mixed_splits(files: list[File]) -> None:
    for marker in files:
        if marker.name == "dataset_dict.json" and not marker.named:
            folder = marker.path.removesuffix(marker.name)
            inside = (each.path[len(folder) :] for each in files if each.path.startswith(folder))
            splits = sorted({path.split("/")[0] for path in inside if "/" in path})
            if len(splits) > 1:
                example = "train" if "train" in splits else splits[0]
                raise ChunkDataError(
                    f"{folder} holds the splits {splits}, which would be mixed. Name the folder "
                    f"of one, such as {folder}{example}."
                )


def _refuse_unpacked_copies(files: list[File]) -> None:
    found = {file.path for file in files if not file.named}
    for file in files:
        if split_name(file.name)[1] and (plain := file.path.rpartition(".")[0]) in found:
            raise ChunkDataError(
                f"{plain} lies beside {file.name}, so the same samples would probably come twice. "
                "Choose one with a glob, or name both in full."
            )
