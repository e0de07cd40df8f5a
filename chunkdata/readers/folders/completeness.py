"""That the files of a folder hold a corpus once: with none unfinished, lacking, stale or copied."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain, pairwise
from typing import NamedTuple

from chunkdata.errors import ChunkDataError, warn
from chunkdata.readers.content import Head
from chunkdata.readers.folders.clutter import UNFINISHED_NAME, folder_of
from chunkdata.readers.formats.registry import format_by_name, split_name
from chunkdata.storage.files import File

# `datasets` used to end each name in a hash of the shard's content.
_NUMBERED = re.compile(r"(?<!\d)(\d{1,9})[-_]of[-_](\d{1,9})(?!\d)(-[0-9a-f]{16})?")
_MEGATRON_ENDING = re.compile(r"_[a-z]+_(document|sentence)$")
# What browsers, file managers and wget add to a name that is taken.
_COPY_MARK = re.compile(
    r"^copy of |( ?\(\d{1,3}\)|( -|_|-)? ?(?<![a-z])copy( ?\d+)?| \((\w+ )?copy\))(?=[. ]|$)"
    r"|(?<=[a-z])\.\d$",
    re.IGNORECASE,
)
_COMPARED_BYTES = 4096


def refuse_gaps_and_repeats(files: list[File], folders: tuple[str, ...]) -> None:
    files = [file for file in files if format_by_name(file.name) != "raw"]
    _refuse_below(folders, chain(_gaps(files), _twins(files), _copies(files)))


def refuse_unfinished(files: list[File], folders: tuple[str, ...]) -> None:
    _refuse_below(folders, _unfinished(files))


def _refuse_below(folders: tuple[str, ...], problems: Iterable[tuple[File, str]]) -> None:
    """A glob may be meant as it is, so what is an error below `folders` is a warning elsewhere."""
    doubts = []
    for file, problem in problems:
        if file.path.replace(os.sep, "/").startswith(folders):
            raise ChunkDataError(problem)
        doubts.append(problem)
    if doubts:
        warn(doubts[0] + f" There are {len(doubts)} such cases." * (len(doubts) > 1))


def _unfinished(files: list[File]) -> Iterator[tuple[File, str]]:
    paths = {file.path for file in files}
    has_data = any(format_by_name(file.name) for file in files)
    remedy = "Finish or remove it, or choose the finished files with a glob or by their names."
    for file in files:
        if file.named:
            continue
        if "_temporary" in re.split(r"[/\\]", file.path):
            cause = "a Spark or Hadoop job that has not finished"
        elif match := UNFINISHED_NAME.fullmatch(file.path):
            is_data = format_by_name(match[1]) is not None
            # Programs leave temporary files of all sorts, also beside what they did finish.
            if match[2].lower() in ("tmp", "temp") and (not is_data or match[1] in paths):
                continue
            if not is_data and not has_data:  # 1.part and 2.part may be the corpus.
                continue
            cause = "a download or write that has not finished"
        else:
            continue
        yield file, f"{file.path} is from {cause}, so data may be missing. {remedy}"


class _NumberedFile(NamedTuple):
    file: File
    number: int
    total: int
    match: re.Match[str]

    def name_of(self, number: int) -> str:
        digits = str(number).zfill(len(self.match[1]))
        name, (start, stop) = self.file.name, self.match.span(1)
        return name[:start] + digits + name[stop:].replace(self.match[3] or "*", "-*")


def _gaps(files: list[File]) -> list[tuple[File, str]]:
    """In sets such as train-00000-of-00004.parquet. Two sets of one name are always refused."""
    named_alike = defaultdict[str, list[_NumberedFile]](list)
    for file in files:
        if match := _NUMBERED.search(file.name):
            # Some shards of a set may have been unpacked.
            name = file.name.rpartition(".")[0] if split_name(file.name)[1] else file.name
            name = _NUMBERED.sub("*", name, 1)
            named_alike[name].append(_NumberedFile(file, int(match[1]), int(match[2]), match))
    gaps = []
    for shards in named_alike.values():
        sets = defaultdict[str, list[_NumberedFile]](list)
        for shard in shards:
            sets[folder_of(shard.file)].append(shard)
        # One set may be spread over several folders.
        spread = len(shards) == len({shard.number for shard in shards}) == shards[0].total
        for members in sets.values():
            if found := [shard for shard in members if not shard.file.named]:
                _refuse_two_sets(found)
                if not spread and (missing := _missing(found[0], members)):
                    gaps.append((found[0], missing, len(members)))
    return [
        (
            shard.file,
            f"{folder_of(shard.file)}{name} is missing: only {count} of its set's {shard.total} "
            "shards are found. Copy them all. To read only some, choose them with a glob, such "
            f"as *{os.path.splitext(name)[1]}, or name them in full.",
        )
        for shard, name, count in gaps
    ]


def _refuse_two_sets(shards: list[_NumberedFile]) -> None:
    seen: dict[int, _NumberedFile] = {}
    for shard in shards:
        other = (
            seen.setdefault(shard.number, shard) if shard.total == shards[0].total else shards[0]
        )
        if other is not shard:
            raise ChunkDataError(
                f"{other.file.path} and {shard.file.name} are of two sets of shards with one name, "
                "so one set is probably left from an earlier save. Remove it, choose one with a "
                "glob, or name all files in full."
            )


def _missing(shard: _NumberedFile, members: list[_NumberedFile]) -> str | None:
    """The name of a shard that is neither listed nor merely left out by a glob."""
    numbers = {member.number for member in members}
    if len(numbers) >= shard.total:
        return None
    # Sets count from 0 or from 1.
    lacking = next((number for number in range(1, shard.total) if number not in numbers), 0)
    name = shard.name_of(lacking)
    return None if shard.file.sibling(name) else name


def _twins(files: list[File]) -> Iterator[tuple[File, str]]:
    """Such as train.jsonl beside train.parquet, or web.jsonl beside web_text_document.bin."""
    first: dict[tuple[str, str], tuple[File, str]] = {}
    for file in files:
        kind = format_by_name(file.name)
        if file.named or kind is None:
            continue
        suffix = split_name(file.name)[0]
        at = file.name.lower().rindex(suffix)
        stem, ending = file.name[:at], file.name[at:].lower()
        # Texts of one name, such as a.md and a.txt, are no conversions of each other.
        ending = ending.replace(suffix, ".txt") if kind == "text" else ending
        stem = _MEGATRON_ENDING.sub("", stem) if kind == "tokens" else stem
        if _NUMBERED.search(stem):
            stem, ending = _NUMBERED.sub("", stem).rstrip("-_."), f"*{suffix}"
        other, its_ending = first.setdefault((folder_of(file), stem), (file, ending))
        if ending != its_ending:
            yield file, _twice(other, file, f"Choose one with a glob, such as *{file.name[at:]}")


def _twice(one: File, other: File, remedy: str) -> str:
    return (
        f"{one.path} lies beside {other.name}, so the same samples would probably come twice. "
        f"{remedy}, or name both in full."
    )


def _copies(files: list[File]) -> Iterator[tuple[File, str]]:
    """Such as `a (1).jsonl` beside `a.jsonl`. Different exports get such names too."""
    alike = defaultdict[str, list[File]](list)
    for file in files:
        name = _COPY_MARK.sub("", file.name)
        if not file.named and file.size and format_by_name(name):
            alike[folder_of(file) + name].append(file)
    for path, members in alike.items():
        marked = sorted((file for file in members if file.path != path), key=lambda f: f.size)
        pairs = [(file, copy) for file in members if file.path == path for copy in marked]
        pairs += [(one, other) for one, other in pairwise(marked) if one.size == other.size]
        for one, other in pairs:
            if _begin_alike(one, other):
                yield other, _twice(one, other, "Remove the copy, choose with a glob")
                break


def _begin_alike(*files: File) -> bool:
    """A copy may have grown or been cut since, and a codec's header may hold the time."""
    shorter, longer = sorted((Head(file).content(_COMPARED_BYTES) for file in files), key=len)
    return longer.startswith(shorter)
