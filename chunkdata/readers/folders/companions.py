"""Telling token files from the masks, indexes and tables of documents beside them."""

import os
import re
from typing import NamedTuple

from chunkdata.errors import ChunkDataError
from chunkdata.readers.folders.clutter import set_apart
from chunkdata.readers.formats.boundaries import holds_boundaries
from chunkdata.readers.formats.megatron import label_names
from chunkdata.readers.formats.registry import format_by_name, split_name
from chunkdata.readers.options import FormatOptions
from chunkdata.storage.files import File

# What a name ends in, apart from numbers and the words for a part or a split.
_BESIDE_TOKENS = re.compile(
    r"""
    (?<![a-z])
    ( (attention|attn|loss|label|pad|padding)?masks? | labels? | loss | (loss[_-])?weights
    | idxs? | index | indexes | indices | indexmap | (seq|doc)?(offsets|lens|lengths) | sizes
    | boundaries | positions | (position|segment|token[_-]type|type|doc|document|seq)[_-]?ids )
    ([^a-z]+(part|shard|rank|of|document|train|val|valid|validation|test))* [^a-z]*$
    """,
    re.VERBOSE,
)


class Companions(NamedTuple):
    kept: list[File]
    beside: list[File]
    unread: list[File]  # by the format of any token file


def _stem(name: str) -> str:
    return name.lower().rpartition(split_name(name)[0])[0] if format_by_name(name) else name.lower()


def side_word(name: str) -> str:
    """What makes it the name of a file beside tokens, such as "mask". Empty if nothing does."""
    match = _BESIDE_TOKENS.search(_stem(name))
    return match[1] if match else ""


def token_kinds(options: FormatOptions) -> tuple[str | None, ...]:
    """The formats, by name, of the files that may hold tokens. None is for an unknown name."""
    return ("tokens", None) if options.dtype or options.format else ("tokens",)


def without_companions(files: list[File], options: FormatOptions) -> Companions:
    kinds = token_kinds(options)
    tokens = [file for file in files if format_by_name(file.name) in kinds]
    tokens = [file for file in tokens if not side_word(file.name)]
    if not tokens:
        return Companions(files, [], [])
    stems = {(os.path.dirname(file.path), _stem(file.name)) for file in tokens}
    names = {file.path for file in tokens}

    def is_companion(file: File) -> bool:
        owner, suffix = os.path.splitext(file.path)  # as in a.ds.loss
        attached = owner in names and suffix[1:].isalpha()
        if format_by_name(file.name) in kinds:
            return file.path not in names or attached
        if attached and format_by_name(file.name) is None:
            return True
        is_table = format_by_name(file.name) == "csv" or options.format == "tokens"
        return is_table and (os.path.dirname(file.path), _stem(file.name)) in stems

    kept, companions = set_apart(files, is_companion)
    # One of each kind stands for all, which saves a request for each.
    kinds_seen = {split_name(file.name): file for file in companions}
    followed = {kind for kind, file in kinds_seen.items() if holds_boundaries(file)}
    labels = {
        os.path.join(os.path.dirname(file.path), name.removesuffix(".bin"))
        for file in kept
        for name in label_names(file.name)
    }
    unread = [file for file in companions if split_name(file.name) not in followed]
    unread = [file for file in unread if os.path.splitext(file.path)[0] not in labels]
    return Companions(kept, companions, unread)


def misfit(problem: str, kind: str) -> ChunkDataError:
    """For a side file of this kind that cannot be used."""
    return ChunkDataError(
        f"{problem} To train without it, move it away, or give Pretrain ignore_fields=[{kind!r}]."
    )
