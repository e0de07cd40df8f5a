"""Telling the data in a folder from what lies beside it."""

import re
from collections.abc import Callable

from chunkdata.errors import ChunkDataError, warn
from chunkdata.readers.formats.registry import format_by_name, split_name
from chunkdata.storage.files import File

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
MEGATRON_CACHE = re.compile(
    r"""
    [0-9a-f]{8,} - \w*Dataset\w* - (\w+-)? (description\.txt | \w+_index\.npy)
    | [0-9a-f]{32} (\.dsc | _(\w+_)?(idx|index)\.npy) | .*_indexmap_.*\.npy
    """,
    re.VERBOSE,
)
_BESIDE_DATA = re.compile(
    r".*\.(py|ipynb|sh|ya?ml|toml|cfg|ini|log|lock|crc|md5|sha\d*|pkl|metadata)", re.IGNORECASE
)
_NOTES = re.compile(r".*\.(md|markdown|rst)|metadata\.(csv|jsonl|parquet)", re.IGNORECASE)
UNFINISHED_NAME = re.compile(
    r"(.*)\.(part|partial|incomplete|(cr)?download|aria2|gstmp|_COPYING_|te?mp)", re.I
)
_LEFTOVER = re.compile(rf".*(~|\.(bak|orig|old))|{UNFINISHED_NAME.pattern}", re.IGNORECASE)
# Any of these could also be one of a folder's JSON data files.
_COMMON_WORD = re.compile(r"(state|meta|index|manifest|config|(\d+_)?stats)\.json", re.IGNORECASE)
_LARGE_BYTES = 1_000_000
_OFTEN_LARGE = re.compile(r"tokenizer\.json|(merges|vocab)\.txt|cache-.*\.arrow|_metadata")


def without_clutter(files: list[File], format: str | None) -> tuple[list[File], list[str]]:
    """The data, and the paths of the rest. A file that the user has named is always data."""
    _refuse_mixed_splits(files)
    if all(not file.named and never_data(file) for file in files):
        raise ChunkDataError(
            f"Found only files that usually lie beside data, such as {files[0].path}. Check the "
            "path; to read such a file, name it in full."
        )
    kept, usual = set_apart(files, never_data)
    kept, leftovers = set_apart(kept, lambda file: _LEFTOVER.fullmatch(file.name))
    warn_unread("Backup or partial files", leftovers)
    # Source code, logs and images are data to someone who asks for text or raw files.
    if format not in ("text", "raw"):
        kept, scripts = set_apart(kept, _is_script)
        usual += scripts
    if format != "raw":
        kept, media = set_apart(kept, lambda file: format_by_name(file.name) == "raw")
        warn_unread(
            "Media files", media, " A task with a processor still opens those that rows name."
        )
        refuse_unpacked_copies(kept)
    if format not in ("text", "raw") and any(format_by_name(file.name) != "text" for file in kept):
        kept, notes = set_apart(kept, lambda file: _NOTES.fullmatch(file.name))
        warn_unread("Note or metadata files", notes)
    _warn_of_doubts(kept, usual)
    paths = {file.path for file in kept}
    return kept, [file.path for file in files if file.path not in paths]


def folder_of(file: File) -> str:
    """With its final slash, so that a name can follow."""
    return file.path.removesuffix(file.name)


def _is_script(file: File) -> bool:
    return bool(_BESIDE_DATA.fullmatch(file.name)) and format_by_name(file.name) is None


def never_data(file: File) -> bool:
    by_name = _NEVER_DATA.fullmatch(file.name) or MEGATRON_CACHE.fullmatch(file.name)
    return bool(by_name or _NEVER_DATA_FOLDERS.search(file.path))


def set_apart(
    files: list[File], matches: Callable[[File], object]
) -> tuple[list[File], list[File]]:
    """The files to keep, and those that match. All are kept if all match."""
    kept: list[File] = []
    dropped: list[File] = []
    for file in files:
        (dropped if not file.named and matches(file) else kept).append(file)
    return (kept, dropped) if kept else (files, [])


def warn_unread(kind: str, files: list[File], note: str = "") -> None:
    if files:
        warn(
            f"{kind} beside other data are not read: {len(files)}, such as {files[0].path}. "
            f"Choose the files to read with a glob, or name them in full.{note}"
        )


def warn_of_unlisted(files: list[File], index: str) -> None:
    if files := [file for file in files if not never_data(file)]:
        warn(
            f"Files that their folder's {index} does not list are not read: {len(files)}, such "
            f"as {files[0].path}. To read them, move them to another folder."
        )


def _warn_of_doubts(kept: list[File], usual: list[File]) -> None:
    """Speaks of the usual clutter only where it may be data after all."""
    among_json = any(format_by_name(file.name) == "json" for file in kept)
    doubtful = [
        file
        for file in usual
        if not MEGATRON_CACHE.fullmatch(file.name)
        if (among_json and _COMMON_WORD.fullmatch(file.name))
        or (file.size > _LARGE_BYTES and not _OFTEN_LARGE.fullmatch(file.name))
    ]
    warn_unread("Files named like metadata, logs or code", doubtful)


def _refuse_mixed_splits(files: list[File]) -> None:
    for marker in files:
        if marker.name == "dataset_dict.json" and not marker.named:
            folder = folder_of(marker)
            inside = (each.path[len(folder) :] for each in files if each.path.startswith(folder))
            splits = sorted({path.split("/")[0] for path in inside if "/" in path})
            if len(splits) > 1:
                example = "train" if "train" in splits else splits[0]
                raise ChunkDataError(
                    f"{folder} holds the splits {splits}, which would be mixed. Name the folder "
                    f"of one, such as {folder}{example}."
                )


def refuse_unpacked_copies(files: list[File]) -> None:
    found = {file.path for file in files if not file.named}
    for file in files:
        if split_name(file.name)[1] and (plain := file.path.rpartition(".")[0]) in found:
            raise ChunkDataError(
                f"{plain} lies beside {file.name}, so the same samples would probably come twice. "
                "Choose one with a glob, or name both in full."
            )
