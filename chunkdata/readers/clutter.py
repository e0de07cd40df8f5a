"""Telling data from what lies beside it in a folder, by name alone."""

import re

from chunkdata.errors import ChunkDataError, warn
from chunkdata.readers.sniffing import format_by_name, split_name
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
_BESIDE_DATA = re.compile(
    r".*\.(py|ipynb|sh|ya?ml|toml|cfg|ini|log|lock|crc|md5|sha\d*|pkl|metadata)", re.IGNORECASE
)
_NOTES = re.compile(r".*\.(md|markdown|rst)|metadata\.(csv|jsonl|parquet)", re.IGNORECASE)
_LEFTOVER = re.compile(r".*(~|\.(bak|orig|old|tmp|part|partial|incomplete|crdownload))", re.I)


def without_clutter(files: list[File], format: str | None) -> tuple[list[File], list[str]]:
    """The data, and the paths of the rest. A file that the user has named is always data."""
    _refuse_mixed_splits(files)
    kept = [file for file in files if file.named or not _never_data(file)]
    if not kept:
        raise ChunkDataError(
            f"Found only files that usually lie beside data, such as {files[0].path}. Check the "
            "path; to read such a file, name it in full."
        )
    kept = _without(kept, [_LEFTOVER.fullmatch(file.name) for file in kept], "Backup or partial")
    # Source code, logs and images are data to someone who asks for text or raw files.
    if format not in ("text", "raw"):
        kept = _without(kept, [_BESIDE_DATA.fullmatch(file.name) for file in kept])
    if format != "raw":
        kept = _without(kept, [format_by_name(file.name) == "raw" for file in kept], "Media")
        _refuse_unpacked_copies(kept)
    if format not in ("text", "raw") and any(format_by_name(file.name) != "text" for file in kept):
        kept = _without(kept, [_NOTES.fullmatch(file.name) for file in kept], "Note or metadata")
    paths = {file.path for file in kept}
    return kept, [file.path for file in files if file.path not in paths]


def _never_data(file: File) -> bool:
    return bool(_NEVER_DATA.fullmatch(file.name) or _NEVER_DATA_FOLDERS.search(file.path))


def _without(files: list[File], matches: list[object], noteworthy: str = "") -> list[File]:
    """Drops the matching files, unless they are all that there is."""
    pairs = list(zip(files, matches, strict=True))
    dropped = [file for file, match in pairs if match and not file.named]
    if len(dropped) == len(files):
        return files
    if dropped and noteworthy:
        warn(
            f"{noteworthy} files beside other data are not read: {len(dropped)}, such as "
            f"{dropped[0].path}. Choose the files to read with a glob."
        )
    return [file for file, match in pairs if file.named or not match]


def _refuse_mixed_splits(files: list[File]) -> None:
    for marker in files:
        if marker.name == "dataset_dict.json" and not marker.named:
            folder = marker.path.removesuffix(marker.name)
            inside = (each.path[len(folder) :] for each in files if each.path.startswith(folder))
            splits = sorted({path.split("/")[0] for path in inside if "/" in path})
            if len(splits) > 1:
                raise ChunkDataError(
                    f"{folder} holds the splits {splits}, which would be mixed. Name the folder "
                    f"of one, such as {folder}{splits[-1]}."
                )


def _refuse_unpacked_copies(files: list[File]) -> None:
    found = {file.path for file in files if not file.named}
    for file in files:
        if split_name(file.name)[1] and (plain := file.path.rpartition(".")[0]) in found:
            raise ChunkDataError(
                f"{plain} lies beside {file.name}, so the same samples would probably come twice. "
                "Choose one with a glob, or name both in full."
            )
