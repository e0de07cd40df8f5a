"""Repositories of the Hugging Face Hub: hf://datasets/owner/name[@revision]/path."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from urllib.parse import unquote

import huggingface_hub.utils
from huggingface_hub import errors

from chunkdata.errors import ChunkDataError
from chunkdata.storage.stores import Entry, Store, brief, per_process

utils: Any = huggingface_hub.utils  # It declares no exports to type checkers.

_URL = re.compile(
    r"(?P<root>hf://(?:(?P<kind>dataset|space|model)s/|(?!(?:dataset|space|model|bucket)s/))"
    r"(?P<name>[^/@]+/[^/@]+)(?:@(?P<revision>refs/(?:convert|pr)/[^/]+|[^/]+))?)(?:/(?P<key>.*))?"
)
_RETRIED_STATUSES = (429, 500, 502, 503, 504)
_STALL_SECONDS = 30


def split_hub_url(url: str) -> tuple[str, str]:
    match = _parse(url)
    return match["root"], (match["key"] or "").strip("/")


def _parse(url: str) -> re.Match[str]:
    if not (match := _URL.fullmatch(url)):
        raise ChunkDataError(
            f"{url} names no repository. Write hf://datasets/owner/name/path, with an optional "
            "@revision after the name."
        )
    return match


class Repository(Store):
    """Everything is read from the commit that the revision pointed at when this was made."""

    def __init__(self, root: str, options: Mapping[str, Any]) -> None:
        super().__init__(root)
        if unknown := sorted(options.keys() - {"token", "endpoint"}):
            raise ChunkDataError(
                f"{root} takes only token and endpoint in storage_options, not {unknown}. "
                'Put the options of each scheme under its name, as in {"s3": {...}}.'
            )
        match = _parse(root)
        self._options = dict(options)
        self._repository = {"repo_id": match["name"], "repo_type": match["kind"] or "model"}
        with self._asking("") as api:
            revision = unquote(match["revision"] or "main")
            info = api.repo_info(**self._repository, revision=revision, expand=["sha"])
        self._repository["revision"] = info.sha

    def stat(self, key: str) -> Entry | None:
        with self._asking(key) as api:
            found = _files(api.get_paths_info(paths=[key], **self._repository))
        return found[0] if found else None

    def scan(self, folder: str, recursive: bool) -> tuple[list[Entry], list[str]]:
        with self._asking(folder) as api:
            try:
                options = {"path_in_repo": folder or None, "recursive": recursive}
                items = list(api.list_repo_tree(**options, **self._repository))
            except errors.EntryNotFoundError:
                return [], []
        folders = [item.path for item in items if not hasattr(item, "blob_id")]
        return _files(items), [] if recursive else folders

    def read(self, entry: Entry, start: int, stop: int) -> bytes:
        # The Hub limits its rate of requests, and sends those for large files on to a signed URL.
        # That one serves until it expires.
        redirects: dict[str, str] = per_process(self.token, dict)
        with self._asking(entry.key) as api:
            location = redirects.get(entry.key)
            reply = _get(location, start, stop, {}) if location else None
            if reply is None or reply.status_code >= 400:
                where: dict[str, Any] = {**self._repository, "endpoint": api.endpoint}
                url = huggingface_hub.hf_hub_url(filename=entry.key, **where)
                reply = _get(url, start, stop, utils.build_hf_headers(token=api.token))
                utils.hf_raise_for_status(reply)
                if not str(reply.url).startswith(api.endpoint):
                    redirects[entry.key] = str(reply.url)
        data: bytes = reply.content
        return data[start:stop] if reply.status_code == 200 else data

    @contextmanager
    def _asking(self, key: str) -> Iterator[Any]:
        try:
            yield huggingface_hub.HfApi(**self._options)
        except Exception as error:  # their classes differ with the hub's HTTP library
            raise ChunkDataError(
                f"{self.url(key)} cannot be read: {brief(str(error))}. Check the name and the "
                "network. A private or gated repository needs HF_TOKEN."
            ) from None


def _get(url: str, start: int, stop: int, headers: Mapping[str, str]) -> Any:
    return utils.http_backoff(
        "GET",
        url,
        headers={**headers, "Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"},
        retry_on_status_codes=_RETRIED_STATUSES,
        timeout=_STALL_SECONDS,
    )


def _files(items: list[Any]) -> list[Entry]:
    return [Entry(item.path, item.size, item.blob_id) for item in items if hasattr(item, "blob_id")]
