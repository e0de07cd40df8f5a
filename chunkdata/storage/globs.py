"""Globs and braces, with one meaning on a disk and in a bucket.

`fnmatch` matches each name, but the walk is ours. `glob` walks only disks. To match whole keys, as
fsspec does, would list all that lies below the first wildcard. And neither tries brackets as part
of a name first.
"""

import os
import pathlib
import re
from collections.abc import Collection, Iterator, Sequence
from fnmatch import fnmatchcase

import bracex

from chunkdata.storage.files import File, StorageError, local_file, unreadable
from chunkdata.storage.remote import RemoteTree

_MOST_EXPANSIONS = 1_000_000


def expand_braces(path: str) -> list[str]:
    try:
        return bracex.expand(path, keep_escapes=True, limit=_MOST_EXPANSIONS) or [path]
    except (bracex.ExpansionLimitException, RecursionError):
        raise StorageError(
            f"The braces in {path} nest too deeply, or stand for more than {_MOST_EXPANSIONS:,} "
            "paths. Give a folder or a glob."
        ) from None


def local_matches(path: str) -> list[File]:
    tree = _LocalTree()
    if file := tree.file(path):
        return [file]
    anchor, *parts = pathlib.PurePath(path).parts
    # What exists under its very name needs no listing of its parent, which may be forbidden.
    while parts and (not _has_wildcard(parts[0]) or os.path.isdir(os.path.join(anchor, parts[0]))):
        anchor = os.path.join(anchor, parts.pop(0))
    return matches(tree, os.path.join(anchor, ""), parts, path)


class _LocalTree:
    """A disk, with the methods of `RemoteTree`. A folder is "" or ends in a slash."""

    def file(self, path: str, named: bool = True) -> File | None:
        """None for a folder, or for nothing."""
        try:
            os.lstat(path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise unreadable(path, error) from error
        return None if os.path.isdir(path) else local_file(os.path.normpath(path), named)

    def names(self, folder: str) -> list[str]:
        """Of the files and folders in it; none if it is no folder."""
        try:
            return sorted(os.listdir(folder))
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise unreadable(folder, error) from error

    def walk(self, folder: str, above: Sequence[str] = ()) -> Iterator[str]:
        """The files below it, as relative paths with slashes, without dot files and dot folders."""
        above = above or [os.path.realpath(folder)]
        for name in self.names(folder):
            path = os.path.join(folder, name)
            # Only root may enter lost+found, which the top of a mounted disk has.
            if name.startswith(".") or name == "lost+found":
                continue
            if not os.path.isdir(path):
                yield name
                continue
            real = os.path.realpath(path)
            # A link back to a folder on the way here is a loop.
            if not any(os.path.join(each, "").startswith(os.path.join(real, "")) for each in above):
                yield from (f"{name}/{inner}" for inner in self.walk(path, [*above, real]))

    def expect(self, paths: Collection[str]) -> None:
        """A hint that all of these are about to be looked into."""

    def is_also_folder(self, path: str) -> bool:
        return False


def matches(
    tree: _LocalTree | RemoteTree, folder: str, parts: Sequence[str], pattern: str
) -> list[File]:
    """The files below `folder` that match `parts`, sorted. `pattern` is for the message."""
    paths = sorted(set(_expand(tree, folder, parts)))
    files = [file for path in paths if (file := tree.file(path, named=False))]
    if not files:
        raise StorageError(f"No file is at or matches {pattern}. Check the path or the glob.")
    return files


def _has_wildcard(text: str) -> bool:
    return re.search(r"[*?[]", text) is not None


def _expand(tree: _LocalTree | RemoteTree, folder: str, parts: Sequence[str]) -> Iterator[str]:
    """The files that match, and all files in the folders that match."""
    if not parts or parts[0] == "**":
        yield from (
            folder + path for path in tree.walk(folder) if _leads_to(parts, path.split("/"))
        )
        return
    names = _choose(parts[0], tree.names(folder)) if _has_wildcard(parts[0]) else parts[:1]
    paths = [folder + name for name in names]
    tree.expect(paths)
    for path in paths:
        if is_file := len(parts) == 1 and tree.file(path):
            yield path
        if not is_file or tree.is_also_folder(path):
            yield from _expand(tree, f"{path}/", parts[1:])


def _choose(part: str, names: Collection[str]) -> list[str]:
    """Brackets are far more often part of a name than a set of characters, so that comes first."""
    visible = [name for name in names if part.startswith(".") or not name.startswith(".")]
    for pattern in (part.replace("[", "[[]"), part):
        if chosen := [name for name in visible if fnmatchcase(name, pattern)]:
            return chosen
    return []


def _leads_to(parts: Sequence[str], names: Sequence[str]) -> bool:
    """Whether the pattern matches that file, or one of the folders above it."""
    if not parts or not names:
        return not parts
    if parts[0] == "**":
        return any(_leads_to(parts[1:], names[skip:]) for skip in range(len(names)))
    return bool(_choose(parts[0], names[:1])) and _leads_to(parts[1:], names[1:])
