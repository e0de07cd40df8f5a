"""The shards that an index lists: Mosaic's and LitData's `index.json`, `datasets`' `state.json`."""

import os
import re
import struct
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import msgspec

from chunkdata.errors import ChunkDataError
from chunkdata.readers.folders.clutter import folder_of
from chunkdata.readers.format import Format, damaged
from chunkdata.readers.formats.litdata import litdata_shards
from chunkdata.readers.formats.mds import Shard, mds_shards
from chunkdata.readers.options import Limits
from chunkdata.storage.concurrency import overlapped
from chunkdata.storage.files import File

_INDEX = "index.json"
_SHARD_NAME = re.compile(r".*\.mds(\.(zstd|gz|bz2|br|snappy))?|chunk-\d+-\d+(\.zstd(:\d+)?)?\.bin")
_INDEX_START = re.compile(
    rb'"(shards|chunks)"\s*:\s*\[\s*(\]|\{\s*"(column_\w+|compression|chunk_(bytes|size))")'
    # A merge puts LitData's settings first, and they grow with the columns.
    rb'|"config"\s*:\s*\{[^{}]*"(chunk_bytes|data_format)"'
)
_HEAD_BYTES = 4096

_Copies = list[Shard]  # the files of which any one will do, the preferred one first
_STATE = "state.json"


class Shards(NamedTuple):
    files: list[File]
    formats: dict[str, Format]  # of the shards, by path
    unlisted: list[File]  # what else lies in an index's folder


def resolve_shards(files: list[File], limits: Limits) -> Shards:
    """An index stands for all of its shards, in its order, and for its folder.

    Shards that are chosen without their index are read alone. Other files pass through.
    """
    shards = [file for file in files if _SHARD_NAME.fullmatch(file.name)]
    if not shards and not any(file.name == _INDEX and file.named for file in files):
        return Shards(files, {}, [])
    listed = {file.path: file for file in files}
    members: dict[str, list[File]] = {}  # by the path that stands for them
    described: dict[str, Shard] = {}
    folders: list[str] = []
    empty: list[File] = []
    indexes = sorted((file for file in files if file.name == _INDEX), key=_depth)
    for _, level in groupby(indexes, _depth):
        # A merged index makes those in the folders below it needless.
        covered = {os.path.dirname(path) for path in described}
        unread = [index for index in level if os.path.dirname(index.path) not in covered]
        for index, entries in zip(unread, overlapped(partial(_read, limits), unread), strict=True):
            if entries:
                folders.append(folder_of(index))
                described |= _by_path(index, entries)
                members[index.path] = _all_files(index, entries, listed)
            elif entries is not None:
                empty.append(index)
    # One part of a job may have got no samples. That is wrong only if it is all, or has shards.
    stray = {folder_of(file) for file in shards if file.path not in described}
    for index in empty:
        if not described or folder_of(index) in stray:
            raise ChunkDataError(f"{index.path} lists no shards. Check the job that wrote it.")
        members[index.path] = []
    members |= {path: [] for path in described}
    for file in {folder_of(each): each for each in shards if each.path not in described}.values():
        if (beside := file.sibling(_INDEX)) and (entries := _read(limits, beside)):
            described |= _by_path(beside, entries)
            for entry in entries:
                members |= {copy.path: [] for copy in _listed(beside, entry, listed)[1:]}
        elif not file.path.startswith(tuple(folders)):
            _refuse_without_index(file)

    resolved, inside = Shards([], {}, []), tuple(folders)
    for file in files:
        known = file.path in members or file.path in described
        if not known and not file.named and file.path.startswith(inside):
            resolved.unlisted.append(file)
        else:
            resolved.files.extend(members.get(file.path, [file]))
    for file in resolved.files:
        if shard := described.get(file.path):
            if file.size < shard.least_bytes:
                raise damaged(file.path, f"it has {file.size} of {shard.least_bytes} bytes")
            resolved.formats[file.path] = shard.format
    return resolved


def _depth(file: File) -> int:
    return file.path.count("/")


def _read(limits: Limits, index: File) -> list[_Copies] | None:
    """None for any other file of that name."""
    if not _INDEX_START.search(index.read(0, _HEAD_BYTES)):
        return None
    try:
        content: dict[str, Any] = msgspec.json.decode(index.read(0, index.size))
        if "shards" in content and "version" in content:
            entries = list(mds_shards(content, index, limits))
        elif "chunks" in content and "config" in content:
            entries = list(litdata_shards(content, index, limits))
        else:
            return None
    except (msgspec.DecodeError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise damaged(index.path, str(error)) from error
    names = [shard.name for entry in entries for shard in entry]
    if len(set(names)) < len(names):
        raise damaged(index.path, "it lists a shard twice")
    for name in names:
        if os.path.isabs(name) or ".." in re.split(r"[/\\]", name):
            raise damaged(index.path, f"the shard {name!r} lies outside its folder")
    return entries


def _by_path(index: File, entries: list[_Copies]) -> dict[str, Shard]:
    return {folder_of(index) + shard.name: shard for entry in entries for shard in entry}


def _listed(index: File, entry: _Copies, listed: dict[str, File]) -> list[File]:
    return [file for shard in entry if (file := listed.get(folder_of(index) + shard.name))]


def _all_files(index: File, entries: list[_Copies], listed: dict[str, File]) -> list[File]:
    """One for each shard. Only those that no listing has brought along cost a request."""

    def look_up(entry: _Copies) -> File:
        for shard in entry:
            if file := index.sibling(shard.name):
                return file
        raise ChunkDataError(
            f"{folder_of(index)}{entry[0].name} is missing, though {index.path} lists it. Copy the "
            "whole folder, or choose the shards to read with a glob."
        )

    known = [_listed(index, entry, listed) for entry in entries]
    lacking = [entry for entry, files in zip(entries, known, strict=True) if not files]
    fetched = iter(overlapped(look_up, lacking))
    return [files[0] if files else next(fetched) for files in known]


def _refuse_without_index(file: File) -> None:
    """A bare token file may have the name of a chunk, but does not begin like one."""
    head = file.read(0, 8).ljust(8)
    samples, first_offset = struct.unpack("<II", head)
    is_chunk = first_offset == 8 + 4 * samples or head.startswith(b"LDFZ") or ".zstd" in file.name
    if is_chunk or ".mds" in file.name:
        raise ChunkDataError(
            f"{file.path} is a shard of Mosaic or LitData, but has no {_INDEX} beside it that "
            "lists it. Name the folder that holds the index, or finish the job that writes it."
        )


class _SavedFile(msgspec.Struct):
    filename: str


class _SavedDataset(msgspec.Struct):
    files: list[_SavedFile] = msgspec.field(name="_data_files")


def resolve_saved(files: list[File]) -> tuple[list[File], list[File]]:
    """The files to keep, and those that the `state.json` of `save_to_disk` beside them omits."""
    tables = {folder_of(file) for file in files if file.name.endswith(".arrow") and not file.named}
    states = [f for f in files if f.name == _STATE and not f.named and folder_of(f) in tables]
    paths = {file.path for file in files}
    wanted: dict[str, set[str]] = {}
    for state, names in zip(states, overlapped(_saved_names, states), strict=True):
        for name in names:
            if folder_of(state) + name not in paths and not state.sibling(name):
                raise ChunkDataError(
                    f"{folder_of(state)}{name} is missing, though {state.path} lists it. Copy the "
                    "whole folder, or choose the shards to read with a glob, such as *.arrow."
                )
        if names:
            wanted[folder_of(state)] = {_STATE, *names}
    kept: list[File] = []
    stale: list[File] = []
    for file in files:
        listed = wanted.get(folder_of(file))
        (kept if file.named or not listed or file.name in listed else stale).append(file)
    return kept, stale


def _saved_names(state: File) -> list[str]:
    """None of them for any other file of that name."""
    if b'"_data_files"' not in state.read(0, 4096):
        return []
    try:
        saved = msgspec.json.decode(state.read(0, state.size), type=_SavedDataset)
    except msgspec.DecodeError as error:
        raise damaged(state.path, str(error)) from error
    return [each.filename for each in saved.files]
