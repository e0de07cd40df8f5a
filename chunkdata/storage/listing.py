"""From paths, folders, globs and URLs to files."""

import functools
import os
import pathlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from chunkdata.common.checks import check_int
from chunkdata.errors import ChunkDataError
from chunkdata.storage.cache import DEFAULT_CACHE_BYTES, DiskCache
from chunkdata.storage.concurrency import overlapped
from chunkdata.storage.files import File, Path, Paths
from chunkdata.storage.globs import LocalTree, Tree, expand, has_wildcard
from chunkdata.storage.remote import Downloads, RemoteTree
from chunkdata.storage.urls import is_url, open_store, resolve, split_url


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
    given = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    if not given:
        raise ChunkDataError("The list of paths is empty. Give at least one file, folder or glob.")
    if not all(map(os.fspath, given)):
        raise ChunkDataError('A path is empty. For the current folder, write ".".')
    if max_concurrent_downloads is not None:
        check_int("max_concurrent_downloads", max_concurrent_downloads)
    cache = None if disk_cache is None else DiskCache(disk_cache, disk_cache_bytes)
    patterns = [resolve(path, mounts) for path in given]
    trees = _open_trees(patterns, storage_options, Downloads(max_concurrent_downloads, cache))
    files = []
    for pattern in patterns:
        files += _remote(pattern, trees) if is_url(pattern) else _local(pattern)
    _refuse_repeats(files)
    return files


def _open_trees(
    patterns: list[str], storage_options: Mapping[str, Any] | None, downloads: Downloads
) -> dict[str, RemoteTree]:
    keys = defaultdict(list)
    for root, key in map(split_url, filter(is_url, patterns)):
        keys[root].append(key)
    trees = {root: RemoteTree(open_store(root, storage_options), downloads) for root in keys}
    overlapped(lambda root: trees[root].look_up(k for k in keys[root] if "*" not in k), trees)
    return trees


def _remote(url: str, trees: Mapping[str, RemoteTree]) -> list[File]:
    root, key = split_url(url)
    tree = trees[root]
    if "*" not in key and (file := tree.file(key)):
        return [file]
    try:
        return _matches(tree, "", key.split("/") if key else [], url)
    except ChunkDataError as error:
        raise tree.refusals.get(key, error) from None


def _local(path: str) -> list[File]:
    tree = LocalTree()
    if file := tree.file(path):
        return [file]
    anchor, *parts = pathlib.PurePath(path).parts
    # What exists under its very name needs no listing of its parent, which may be forbidden.
    while parts and (not has_wildcard(parts[0]) or os.path.isdir(os.path.join(anchor, parts[0]))):
        anchor = os.path.join(anchor, parts.pop(0))
    return _matches(tree, anchor, parts, path)


def _matches(tree: Tree, folder: str, parts: Sequence[str], pattern: str) -> list[File]:
    paths = sorted(set(expand(tree, folder, parts)))
    files = [file for path in paths if (file := tree.file(path, named=False))]
    if not files:
        raise ChunkDataError(f"No file is at or matches {pattern}. Check the path or the glob.")
    return files


def _refuse_repeats(files: list[File]) -> None:
    # Links to folders are followed, but not those to files: the Hub's cache, for one, links all
    # files of equal content to one copy.
    real_folder = functools.cache(os.path.realpath)
    seen: dict[object, File] = {}
    for file in files:
        folder, name = os.path.split(file.path)
        place = file.identity or (real_folder(folder), name)
        if (first := seen.setdefault(place, file)) is not file:
            also = "" if first.path == file.path else f" (also as {first.path})"
            raise ChunkDataError(
                f"{file.path} is listed twice{also}, so its samples would repeat. List it once."
            )
