"""Telling files from the objects with which consoles and mounts mark a folder.

A marker's key is the folder's, with or without a slash at its end. obstore drops that slash.
"""

import re
from collections.abc import Callable, Collection

from chunkdata.storage.stores import ObjectInfo

# Some hold a word, such as "placeholder".
_MOST_MARKER_BYTES = 64


def without_markers(
    entries: list[ObjectInfo],
    folder: str,
    subfolders: Collection[str],
    head: Callable[[str], ObjectInfo | None],
) -> list[ObjectInfo]:
    """The files of a folder's listing. `head` asks for exactly one key, where that is in doubt."""
    parents = {key[: slash.start()] for key, _, _ in entries for slash in re.finditer("/", key)}
    parents.update(subfolders, [folder[:-1]])
    # A tool writes the same into all of its markers, which gives away those of empty folders.
    marks = {entry.version for entry in entries if entry.key in parents and entry.size}

    def file_at(entry: ObjectInfo) -> ObjectInfo | None:
        name = entry.key.rpartition("/")[2]
        if entry.key == folder[:-1] or name.endswith("_$folder$"):
            return None
        if entry.key in parents:
            found = head(entry.key) if entry.size else None
            return found if found and found.size else None
        is_slight = (
            "." not in name and not name.startswith("_") and entry.size <= _MOST_MARKER_BYTES
        )
        return head(entry.key) if is_slight or (entry.version and entry.version in marks) else entry

    return list(dict.fromkeys(filter(None, map(file_at, entries))))
