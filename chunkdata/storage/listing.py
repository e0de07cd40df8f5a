"""From paths, folders, globs and URLs to files."""

import functools
import os
import pathlib
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

import bracex

from chunkdata.arguments import check_int
from chunkdata.storage.azure import AzureBucket
from chunkdata.storage.cache import DEFAULT_CACHE_BYTES, DiskCache
from chunkdata.storage.concurrency import overlapped
from chunkdata.storage.files import File, Path, Paths, StorageError, local_file, unreadable
from chunkdata.storage.gcs import GoogleBucket
from chunkdata.storage.remote import Downloads, RemoteTree
from chunkdata.storage.s3 import S3Bucket
from chunkdata.storage.stores import Store
from chunkdata.storage.web import Site, split_web_url

# Other spellings, and the name under which `storage_options` may hold each one's options.
_SCHEMES = {
    "s3": "s3",
    "s3a": "s3",
    "gs": "gs",
    "gcs": "gs",
    "az": "az",
    "abfs": "az",
    "abfss": "az",
    "hf": "hf",
    "http": "https",
    "https": "https",
}

_MOST_EXPANSIONS = 1_000_000


def list_files(
    paths: Paths,
    storage_options: Mapping[str, Any] | None = None,
    *,
    max_concurrent_downloads: int | None = None,
    mounts: Mapping[Any, str] | None = None,
    disk_cache: Path | None = None,
    disk_cache_bytes: int | str = DEFAULT_CACHE_BYTES,
) -> list[File]:
    """The files of each path in turn: itself, or a folder's or glob's in sorted order."""
    paths = [paths] if isinstance(paths, str | os.PathLike) else paths
    given = [os.fspath(path) for path in paths]
    if not given:
        raise StorageError("The list of paths is empty. Give at least one file, folder or glob.")
    if not all(given):
        raise StorageError('A path is empty. For the current folder, write ".".')
    if max_concurrent_downloads is not None:
        check_int("max_concurrent_downloads", max_concurrent_downloads)
    cache = None if disk_cache is None else DiskCache(disk_cache, disk_cache_bytes)
    finder = _Finder(storage_options, mounts, Downloads(max_concurrent_downloads, cache))
    found = finder.find_all(given)
    files = [file for path in given for file in found[path]]
    _refuse_repeats(files)
    return files


@dataclass
class _Finder:
    storage_options: Mapping[str, Any] | None
    mounts: Mapping[Any, str] | None
    downloads: Downloads
    trees: dict[str, RemoteTree] = field(default_factory=dict)

    def find_all(self, paths: list[str]) -> dict[str, list[File]]:
        """A path is taken as it is written first, and respelt only if that finds nothing."""
        patterns = {path: resolve(path, self.mounts) for path in paths}
        urls = list(filter(is_url, patterns.values()))
        _refuse_shared_secrets(urls, self.storage_options or {})
        self._look_up(urls)
        found, respelt = {}, {}
        for path, pattern in patterns.items():
            try:
                found[path] = self._remote(pattern) if is_url(pattern) else _local(pattern)
            except StorageError:
                respelt[path] = _expand_braces(path)
                if respelt[path] == [path]:
                    respelt[path] = [single_slashes(pattern)]
                    if respelt[path] == [pattern]:
                        raise
        if respelt:
            more = self.find_all([other for others in respelt.values() for other in others])
            for path, others in respelt.items():
                found[path] = [file for other in others for file in more[other]]
        return found

    def _look_up(self, urls: Iterable[str]) -> None:
        """Ask about all URLs at once, with few requests."""
        keys = defaultdict(list)
        for root, key in map(split_url, urls):
            keys[root].append(key)
            if root not in self.trees:
                store = open_store(root, self.storage_options)
                self.trees[root] = RemoteTree(store, self.downloads)
        rest = overlapped(lambda root: self.trees[root].look_up(keys[root]), keys)
        questions = [(root, key) for root, left in zip(keys, rest, strict=True) for key in left]
        overlapped(lambda question: self.trees[question[0]].ask(question[1]), questions)

    def _remote(self, url: str) -> list[File]:
        root, key = split_url(url)
        tree = self.trees[root]
        if "*" not in key and (file := tree.file(key)):
            is_folder = url.endswith("/") and tree.store.can_list and any(tree.walk(f"{key}/"))
            return _matches(tree, f"{key}/", [], url) if is_folder else [file]
        try:
            return _matches(tree, "", key.split("/") if key else [], url)
        except StorageError as error:
            raise tree.refusals.get(key, error) from None


def _refuse_shared_secrets(urls: list[str], options: Mapping[str, Any]) -> None:
    """Several services take these two, and one would be sent the token of another."""
    schemes = sorted({_SCHEMES[url.partition("://")[0]] for url in urls})
    if len(schemes) > 1 and (
        names := [name for name in ("token", "endpoint") if options.get(name)]
    ):
        raise StorageError(
            f"storage_options gives {' and '.join(names)} to each of {', '.join(schemes)}. Put the "
            f'options of each scheme under its name, as in {{"{schemes[0]}": {{...}}}}.'
        )


def _expand_braces(path: str) -> list[str]:
    try:
        return bracex.expand(path, keep_escapes=True, limit=_MOST_EXPANSIONS) or [path]
    except (bracex.ExpansionLimitException, RecursionError):
        raise StorageError(
            f"The braces in {path} nest too deeply, or stand for more than {_MOST_EXPANSIONS:,} "
            "paths. Give a folder or a glob."
        ) from None


def _local(path: str) -> list[File]:
    tree = _LocalTree()
    if file := tree.file(path):
        return [file]
    anchor, *parts = pathlib.PurePath(path).parts
    # What exists under its very name needs no listing of its parent, which may be forbidden.
    while parts and (not _has_wildcard(parts[0]) or os.path.isdir(os.path.join(anchor, parts[0]))):
        anchor = os.path.join(anchor, parts.pop(0))
    return _matches(tree, os.path.join(anchor, ""), parts, path)


def _refuse_repeats(files: list[File]) -> None:
    # Links to folders are followed, but not those to files: the Hub's cache, for one, links all
    # files of equal content to one copy.
    real_folder = functools.cache(os.path.realpath)
    seen: dict[object, File] = {}
    for file in files:
        folder, name = os.path.split(file.path)
        place = file.identity or (real_folder(folder), name)
        if first := seen.get(place):
            also = "" if first.path == file.path else f" (also as {first.path})"
            raise StorageError(
                f"{file.path} is listed twice{also}, so its samples would repeat. List it once."
            )
        seen[place] = file


# Globs, with one meaning on a disk and in a bucket.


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


def _matches(
    tree: _LocalTree | RemoteTree, folder: str, parts: Sequence[str], pattern: str
) -> list[File]:
    paths = sorted(set(_expand(tree, folder, parts)))
    files = [file for path in paths if (file := tree.file(path, named=False))]
    if not files:
        raise StorageError(f"No file is at or matches {pattern}. Check the path or the glob.")
    return files


def _has_wildcard(text: str) -> bool:
    return re.search(r"[*?[]", text) is not None


def _expand(tree: _LocalTree | RemoteTree, folder: str, parts: Sequence[str]) -> Iterator[str]:
    """The files that match, and all files in the folders that match.

    Glob libraries walk only disks, and none tries brackets as part of a name first.
    """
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


# URLs, and the stores that they name.


def resolve(path: str | os.PathLike[str], mounts: Mapping[Any, str] | None = None) -> str:
    """A URL, or an absolute local path."""
    text = os.fspath(path)
    if match := re.match(r"([A-Za-z][A-Za-z0-9+]+):(//?)", text):
        scheme, rest = match[1].lower(), text[match.end() :]
        if scheme in _SCHEMES:  # pathlib turns s3://bucket into s3:/bucket
            return f"{'gs' if scheme == 'gcs' else scheme}://{rest}"
        if scheme == "file":
            text = "/" + rest.lstrip("/")
        elif match[2] == "//":
            raise StorageError(
                f"{text} has an unknown scheme. Use s3://, gs://, az://, hf://, https:// or a "
                "local path."
            )
    text = os.path.abspath(os.path.expanduser(text))
    prefixes = {resolve(prefix): url for prefix, url in (mounts or {}).items()}
    for prefix in sorted(prefixes, key=len, reverse=True):
        if text == prefix or text.startswith(os.path.join(prefix, "")):
            rest = text[len(prefix) :].replace(os.sep, "/").lstrip("/")
            return resolve(f"{prefixes[prefix].rstrip('/')}/{rest}")
    return text


def is_url(path: str) -> bool:
    """For a result of `resolve`."""
    return path.partition("://")[0] in _SCHEMES


def split_url(url: str) -> tuple[str, str]:
    """The root of its store, and the key in it."""
    scheme, _, rest = url.partition("://")
    if scheme == "hf":
        from chunkdata.storage.hub import split_hub_url  # huggingface_hub is slow to import

        return split_hub_url(url)
    if _SCHEMES[scheme] == "https":
        return split_web_url(url)
    bucket, _, key = rest.partition("/")
    return f"{scheme}://{bucket}", key.rstrip("/")


def single_slashes(path: str) -> str:
    """What a careless join may have meant. A web server decides that for itself."""
    scheme, _, rest = path.partition("://")
    if _SCHEMES.get(scheme, "https") == "https":
        return path
    return f"{scheme}://{re.sub('//+', '/', rest)}"


def open_store(root: str, storage_options: Mapping[str, Any] | None) -> Store:
    scheme = _SCHEMES[root.partition("://")[0]]
    options = {key: value for key, value in (storage_options or {}).items() if key not in _SCHEMES}
    for key, value in (storage_options or {}).items():
        if _SCHEMES.get(key) == scheme:
            options.update(value)
    if scheme == "hf":
        from chunkdata.storage.hub import Repository

        return Repository(root, options)
    kinds = {"https": Site, "s3": S3Bucket, "gs": GoogleBucket, "az": AzureBucket}
    return kinds[scheme](root, options)
