"""Globs, with one meaning on a disk and in a bucket."""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Protocol

from chunkdata.storage.files import File, local_file, unreadable


class Tree(Protocol):
    def file(self, path: str, named: bool = True) -> File | None:
        """None for a folder, or for nothing."""

    def names(self, folder: str) -> Collection[str]:
        """Of the files and folders in it; none if it is no folder."""

    def walk(self, folder: str) -> Iterable[str]:
        """The files below it, as relative paths with slashes, without dot files and dot folders."""

    def join(self, folder: str, name: str) -> str: ...


def has_wildcard(text: str) -> bool:
    return re.search(r"[*?[]", text) is not None


def expand(tree: Tree, folder: str, parts: Sequence[str]) -> Iterator[str]:
    """The files that match, and all files in the folders that match."""
    if not parts:
        if tree.file(folder):
            yield folder
        else:
            yield from (tree.join(folder, path) for path in tree.walk(folder))
    elif parts[0] == "**":
        paths = (path for path in tree.walk(folder) if _leads_to(parts, path.split("/")))
        yield from (tree.join(folder, path) for path in paths)
    else:
        names = _choose(parts[0], tree.names(folder)) if has_wildcard(parts[0]) else parts[:1]
        for name in names:
            yield from expand(tree, tree.join(folder, name), parts[1:])


def _choose(part: str, names: Collection[str]) -> list[str]:
    """Brackets are far more often part of a name than a set of characters, so that comes first."""
    visible = [name for name in names if part.startswith(".") or not name.startswith(".")]
    for pattern in (_literal_brackets(part), part):
        if chosen := [name for name in visible if fnmatchcase(name, pattern)]:
            return chosen
    return []


def _literal_brackets(part: str) -> str:
    return part.replace("[", "[[]")


def _leads_to(parts: Sequence[str], names: Sequence[str]) -> bool:
    """Whether the pattern matches that file, or one of the folders above it."""
    if not parts or not names:
        return not parts
    if parts[0] == "**":
        return any(_leads_to(parts[1:], names[skip:]) for skip in range(len(names)))
    return bool(_choose(parts[0], names[:1])) and _leads_to(parts[1:], names[1:])


class LocalTree:
    def file(self, path: str, named: bool = True) -> File | None:
        try:
            os.lstat(path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise unreadable(path, error) from error
        return None if os.path.isdir(path) else local_file(path, named)

    def names(self, folder: str) -> list[str]:
        try:
            return sorted(os.listdir(folder))
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise unreadable(folder, error) from error

    def walk(self, folder: str) -> Iterator[str]:
        return self._walk(folder, [os.path.realpath(folder)])

    def _walk(self, folder: str, above: list[str]) -> Iterator[str]:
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
                yield from (f"{name}/{inner}" for inner in self._walk(path, [*above, real]))

    def join(self, folder: str, name: str) -> str:
        return os.path.join(folder, *name.split("/"))
