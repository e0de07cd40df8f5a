"""From paths, folders, globs and URLs to files."""

import functools
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from chunkdata.arguments import check_int
from chunkdata.storage.cache import DEFAULT_CACHE_BYTES, DiskCache
from chunkdata.storage.concurrency import overlapped
from chunkdata.storage.files import File, Path, Paths, StorageError
from chunkdata.storage.globs import expand_braces, local_matches, matches
from chunkdata.storage.remote import Downloads, RemoteTree
from chunkdata.storage.urls import (
    is_url,
    open_store,
    refuse_shared_secrets,
    resolve,
    single_slashes,
    split_url,
)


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
        refuse_shared_secrets(urls, self.storage_options or {})
        self._look_up(urls)
        found, respelt = {}, {}
        for path, pattern in patterns.items():
            try:
                found[path] = self._remote(pattern) if is_url(pattern) else local_matches(pattern)
            except StorageError:
                respelt[path] = expand_braces(path)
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
            return matches(tree, f"{key}/", [], url) if is_folder else [file]
        try:
            return matches(tree, "", key.split("/") if key else [], url)
        except StorageError as error:
            raise tree.refusals.get(key, error) from None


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
