"""Masks and offsets that lie beside token files: which file each belongs to, and for whom.

They count however the token file was chosen: by its folder, by a glob or by its full name.
"""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from chunkdata.errors import warn
from chunkdata.readers.folders.clutter import MEGATRON_CACHE
from chunkdata.readers.folders.companions import misfit, side_word
from chunkdata.readers.folders.mask_files import field_of_mask, with_lengths, with_masks
from chunkdata.readers.folders.offsets import (
    indexed_pieces,
    is_only_index,
    names_offsets,
    offsets_in,
    row_lengths,
)
from chunkdata.readers.format import Format
from chunkdata.readers.formats.megatron import label_names
from chunkdata.readers.formats.registry import format_by_name
from chunkdata.readers.formats.token_arrays import FlatTokensFormat, TokenRowsFormat
from chunkdata.readers.needs import OFFSETS, Needs
from chunkdata.readers.options import Limits
from chunkdata.readers.pieces import Piece
from chunkdata.storage.files import File

_ROLES = re.compile(
    r"""
    (?<![a-z])
    ( (attention|attn|loss|labels?)?masks? | attention | attn | labels? | loss
    | (loss)?weights | position(s|ids)?
    | (seq|doc)?(offsets|lens|lengths) | boundaries | sizes | idxs? | index | indexes | indices
    | seq | docs? | documents? | (input|token)?ids | inputs? | tokens? | npy | bin | ds )
    (?![a-z]) | [\W_]
    """,
    re.VERBOSE,
)
# What to ask a server for that cannot list a folder.
_USUAL_MASKS = {"input_ids": "label_mask", "token_ids": "labels_mask", ".ds": ".ds.loss"}


def kind_of(name: str) -> str:
    """The field that a file of this name gives its tokens, or OFFSETS. Empty for any other."""
    word = side_word(name)
    if not word or name.lower().endswith((".idx", ".ds.index")) or MEGATRON_CACHE.fullmatch(name):
        return ""
    if names_offsets(word):
        return OFFSETS
    return field_of_mask(name) if re.search("mask|label|loss|position|weights", word) else ""


class _Pairing(NamedTuple):
    sides: dict[str, list[str]]  # by the name of their token file
    ambiguous: list[str]  # those whose names fit several
    strays: list[str]  # and none


def _outline(name: str) -> str:
    return _ROLES.sub("", name.lower())


def _matched(tokens: Iterable[str], sides: Iterable[str]) -> _Pairing:
    owners: dict[str, list[str]] = {}
    for name in tokens:
        owners.setdefault(_outline(name), []).append(name)
        owners.setdefault("*", []).append(name)
    found = _Pairing({}, [], [])
    for side in sides:
        own = owners.get(_outline(side)) or owners.get(_outline(side) or "*", [])
        if len(own) == 1:
            found.sides.setdefault(own[0], []).append(side)
        else:
            (found.ambiguous if own else found.strays).append(side)
    return found


class SideFiles:
    """Of a reader's token files. A folder is looked at when one of its files is first read."""

    def __init__(self, tokens: Sequence[File], others: Sequence[File], limits: Limits) -> None:
        """`others` came along with the tokens, and are no data."""
        listed = [file for file in others if kind_of(file.name)]
        _warn_unread([file for file in others if not kind_of(file.name)])
        self._example = listed[0].path if listed else None
        self._chosen, self._listed = _by_folder(tokens), _by_folder(listed)
        self._limits = limits
        self._folders: dict[str, _Pairing] = {}

    def pieces(
        self, file: File, form: Format, share: tuple[int, int], needs: Needs
    ) -> Iterator[Piece]:
        """As `form.pieces` gives them, but for what the consumer reads of the side files."""
        kinds = needs.side_files
        if not kinds and (path := self._example):
            warn(
                f"Only Pretrain and SFT read masks and offsets beside token files, such as {path}."
            )
        if not kinds or file.name not in self._chosen.get(os.path.dirname(file.path), ()):
            return form.pieces(file, *share, needs)
        if self._is_one(file, kinds):
            return iter([Piece.empty(file.size / share[1])])
        if not (sides := self._of(file, kinds)):
            return form.pieces(file, *share, needs)
        own, pieces = form.of(file), None
        masks = [side for side in sides if kind_of(side.name) != OFFSETS]
        if isinstance(own, TokenRowsFormat):
            return _of_rows(form.pieces(file, *share, needs), file, own, sides, masks)
        for side in sides:
            if side in masks or pieces:
                continue
            if isinstance(own, FlatTokensFormat) and len(offsets := offsets_in(side, file, own)):
                pieces = indexed_pieces(file, own, offsets, share, needs, self._limits)
            else:
                _warn_unread([side])
        pieces = pieces or form.pieces(file, *share, needs)
        return with_masks(pieces, file, own, masks) if masks else pieces

    def _of(self, file: File, kinds: frozenset[str]) -> list[File]:
        folder = self._folder(file)
        for name in folder.ambiguous:
            if kind_of(name) in kinds and not is_only_index(name):
                raise misfit(
                    f"{name} beside {file.path} is named like the {kind_of(name)} of a token file, "
                    "but its name does not tell of which. Name it after that file.",
                    kind_of(name),
                )
        names = [name for name in folder.sides.get(file.name, ()) if kind_of(name) in kinds]
        listed = self._listed.get(os.path.dirname(file.path), {})
        return [side for name in names if (side := listed.get(name) or file.sibling(name))]

    def _is_one(self, file: File, kinds: frozenset[str]) -> bool:
        """Whether a file that was named as data serves another, as after a shell has expanded *."""
        if kind_of(file.name) not in kinds or is_only_index(file.name):
            return False
        chosen, sides = self._chosen[os.path.dirname(file.path)], self._folder(file).sides
        return any(file.name in sides.get(name, ()) for name in chosen)

    def _folder(self, file: File) -> _Pairing:
        if (path := os.path.dirname(file.path)) not in self._folders:
            chosen, listed = self._chosen[path], self._listed.get(path, {})
            names = sorted({*chosen, *_names_beside(file, chosen)}.difference(listed))
            # Megatron's format reads these itself.
            labels = {each for name in names for each in label_names(name)}
            sides = [name for name in names if kind_of(name) and name not in labels]
            tokens = [name for name in names if not side_word(name)]
            own, others = _matched(chosen, listed), _matched(tokens, sides)
            for name, found in others.sides.items():
                own.sides.setdefault(name, []).extend(found)
            self._folders[path] = own._replace(
                ambiguous=own.ambiguous + own.strays + others.ambiguous
            )
        return self._folders[path]


def _of_rows(
    pieces: Iterator[Piece], file: File, form: TokenRowsFormat, sides: list[File], masks: list[File]
) -> Iterator[Piece]:
    """Beside a two-dimensional array, lengths say what an attention mask would."""
    pieces = with_masks(pieces, file, form, masks) if masks else pieces
    is_masked = any(kind_of(mask.name) == "attention_mask" for mask in masks)
    for side in sides:
        if is_only_index(side.name):
            _warn_unread([side])
        elif side not in masks and not is_masked:
            pieces = with_lengths(pieces, form, side, row_lengths(side, file, form))
    return pieces


def _warn_unread(files: list[File]) -> None:
    if files:
        warn(
            f"Indexes beside token files are not read: {len(files)}, such as {files[0].path}. "
            "If such a file holds tokens, name it in full."
        )


def _by_folder(files: Iterable[File]) -> dict[str, dict[str, File]]:
    folders: dict[str, dict[str, File]] = {}
    for file in files:
        folders.setdefault(os.path.dirname(file.path), {})[file.name] = file
    return folders


def _names_beside(file: File, chosen: Iterable[str]) -> Iterator[str]:
    """Those in its folder that may be token files, or side files of the chosen ones."""
    if (names := file.names_beside()) is None:
        usual = _USUAL_MASKS.items()
        yield from (name.replace(*pair) for name in chosen for pair in usual if pair[0] in name)
        return
    own, suffixes = set(chosen), {os.path.splitext(name)[1] for name in chosen} - {""}
    for name in names:
        stem, suffix = os.path.splitext(name)
        if name.startswith(".") or suffix.lower() == ".idx":
            continue
        is_attached = stem in own and side_word(suffix)  # as a.ds.loss is
        if is_attached or suffix in suffixes or format_by_name(name) == "tokens":
            yield name
