"""Telling files from the objects with which consoles and mounts mark a folder.

A marker's key is the folder's, with or without a slash at its end. obstore drops that slash.
"""

import re
from collections.abc import Callable, Collection

from chunkdata.storage.stores import Entry

# Some hold a word, such as "placeholder".
_MOST_MARKER_BYTES = 64


def without_markers(
    entries: list[Entry],
    folder: str,
    subfolders: Collection[str],
    head: Callable[[str], Entry | None],
) -> list[Entry]:
    """The files of a folder's listing. `head` asks for exactly one key, where that is in doubt."""
    parents = {key[: slash.start()] for key, _, _ in entries for slash in re.finditer("/", key)}
    parents.update(subfolders)

    def file_at(entry: Entry) -> Entry | None:
        name = entry.key.rpartition("/")[2]
        if entry.key == folder[:-1] or name.endswith("_$folder$"):
            return None
        if entry.key in parents:
            found = head(entry.key) if entry.size else None
            return found if found and found.size else None
        may_be_empty_folder = "." not in name and not name.startswith("_")
        return (
            head(entry.key) if may_be_empty_folder and entry.size <= _MOST_MARKER_BYTES else entry
        )

    return list(dict.fromkeys(filter(None, map(file_at, entries))))
