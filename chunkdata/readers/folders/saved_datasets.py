"""The shards that the `state.json` of `datasets`' `save_to_disk` lists."""

import msgspec

from chunkdata.errors import ChunkDataError
from chunkdata.readers.folders.clutter import folder_of
from chunkdata.readers.format import damaged
from chunkdata.storage.concurrency import overlapped
from chunkdata.storage.files import File

_STATE = "state.json"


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
