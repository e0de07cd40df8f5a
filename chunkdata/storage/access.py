"""Files that rows name, reached with the options that the rows themselves were read with."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from chunkdata.storage.cache import DEFAULT_CACHE_BYTES, DiskCache
from chunkdata.storage.files import File, Path
from chunkdata.storage.remote import Downloads, RemoteTree
from chunkdata.storage.stores import Store
from chunkdata.storage.urls import open_store, split_url


@dataclass(eq=False, repr=False)
class Access:
    """Takes the options of `list_files`."""

    storage_options: Mapping[str, Any] | None = None
    max_concurrent_downloads: int | None = None
    mounts: Mapping[Any, str] | None = None
    disk_cache: Path | None = None
    disk_cache_bytes: int | str = DEFAULT_CACHE_BYTES
    _stores: dict[str, Store] = field(default_factory=dict)

    @cached_property
    def _downloads(self) -> Downloads:
        folder = self.disk_cache
        cache = None if folder is None else DiskCache(folder, self.disk_cache_bytes)
        return Downloads(self.max_concurrent_downloads, cache)

    def beside(self, folder: str, name: str) -> File | None:
        """The file at this relative path from a folder's URL. It is no glob."""
        root, key = split_url(folder)
        if root not in self._stores:
            self._stores[root] = open_store(root, self.storage_options)
        store = self._stores[root]
        # A tree of its own, since one remembers every file that it was asked for.
        tree = RemoteTree(store, self._downloads)
        return tree.file((f"{key}/" if key else "") + store.spell(name, key))
