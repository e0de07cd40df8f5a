"""Repositories of the Hugging Face Hub: hf://datasets/owner/name[@revision]/path.

The Hub rations calls, and `HfApi` sets no timeout on those for listing, so they are made here.
"""

import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from urllib.parse import quote, unquote

import huggingface_hub.utils
from huggingface_hub import constants, errors

from chunkdata.errors import describe_failure, warn
from chunkdata.storage.concurrency import per_process
from chunkdata.storage.files import StorageError
from chunkdata.storage.stores import Entry, PassingFault, Retries, Store, brief, may_pass

utils: Any = huggingface_hub.utils  # It declares no exports to type checkers.

_URL = re.compile(
    r"(?P<root>hf://(?:(?P<kind>dataset|space|model)s/|(?!(?:dataset|space|model|bucket)s/))"
    r"(?P<name>[^/@]+/[^/@]+)(?:@(?P<revision>refs/(?:convert|pr)/[^/]+|[^/]+))?)(?:/(?P<key>.*))?"
)
_STALL_SECONDS = 30
# Shorter than for data: a job that cannot get its tokenizer has no work to lose yet.
_DOWNLOAD_RETRIES = {"retry_timeout": 90}


def split_hub_url(url: str) -> tuple[str, str]:
    match = _parse(url)
    return match["root"], "/".join(filter(None, (match["key"] or "").split("/")))


def _parse(url: str) -> re.Match[str]:
    if not (match := _URL.fullmatch(url)):
        raise StorageError(
            f"{url} names no repository. Write hf://datasets/owner/name/path, with an optional "
            "@revision after the name."
        )
    return match


class _NotFound(StorageError):
    """The repository answered that it has no such file or folder."""


@dataclass
class _Link:
    """Where the Hub sends requests for one file. It serves until it expires."""

    url: str = ""
    lock: threading.Lock = field(default_factory=threading.Lock)


class Repository(Store):
    """Everything is read from the commit that the revision pointed at when this was made."""

    def __init__(self, root: str, options: Mapping[str, Any]) -> None:
        super().__init__(root, options.get("retry_config") or {})
        if unknown := sorted(options.keys() - {"token", "endpoint", "retry_config"}):
            raise StorageError(
                f"{root} takes only token, endpoint and retry_config in storage_options, not "
                f"{unknown}. Put the options of each scheme under its name, "
                'as in {"s3": {...}}.'
            )
        match = _parse(root)
        self._name, self._kind = match["name"], match["kind"] or "model"
        self._login = options.get("token")
        self._endpoint = (options.get("endpoint") or constants.ENDPOINT).rstrip("/")
        self._api = f"{self._endpoint}/api/{self._kind}s/{self._name}"
        revision = quote(unquote(match["revision"] or "main"), safe="")
        info, _ = self._call("", "GET", f"{self._api}/revision/{revision}?expand=sha")
        self._commit = info["sha"]

    def stat(self, key: str) -> Entry | None:
        url = f"{self._api}/paths-info/{self._commit}"
        items, _ = self._call(key, "POST", url, data={"paths": [key]})
        return next(iter(_files(items)), None)

    def scan(self, folder: str, recursive: bool) -> tuple[list[Entry], list[str]]:
        items = [item for page, _ in self._pages(folder, recursive) for item in page]
        folders = [item["path"] for item in items if item["type"] == "directory"]
        return _files(items), [] if recursive else folders

    def survey(self, folder: str, most_requests: int) -> list[Entry] | None:
        entries = []
        for number, (page, more) in enumerate(self._pages(folder, recursive=True), 1):
            if more and number == most_requests:
                return None
            entries += _files(page)
        return entries

    def _pages(self, folder: str, recursive: bool) -> Iterator[tuple[list[Any], str]]:
        path = folder and f"/{quote(folder[:-1], safe='')}"
        url = f"{self._api}/tree/{self._commit}{path}?recursive={recursive}&expand=False"
        try:
            page, url = self._call(folder, "GET", url)
        except _NotFound:
            return
        yield page, url
        while url:
            page, url = self._call(folder, "GET", url)
            yield page, url

    def _call(self, key: str, method: str, url: str, **options: Any) -> tuple[Any, str]:
        """The reply, and the URL of its next page if it has one."""

        def attempt() -> tuple[Any, str]:
            with _asking(self.url(key)):
                reply = self._send(method, url, {}, **options)
                utils.hf_raise_for_status(reply)
                return reply.json(), reply.links.get("next", {}).get("url", "")

        return self.retries.run(attempt)

    def read(self, entry: Entry, start: int, stop: int) -> bytes:
        return self.retries.run(partial(self._read, entry.key, start, stop))

    def _read(self, key: str, start: int, stop: int) -> bytes:
        headers = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        with _asking(self.url(key)):
            url = self._link(key)
            reply = self._send("GET", url, headers)
            if reply.status_code >= 400 and not may_pass(reply.status_code):
                reply = self._send("GET", self._link(key, expired=url), headers)
            utils.hf_raise_for_status(reply)
        data: bytes = reply.content
        return data[start:stop] if reply.status_code == 200 else data

    def _link(self, key: str, expired: str = "") -> str:
        links: dict[str, _Link] = per_process(self.token, dict)
        link = links.setdefault(key, _Link())
        with link.lock:
            if link.url == expired:
                where = {"repo_type": self._kind, "revision": self._commit}
                url = huggingface_hub.hf_hub_url(self._name, key, endpoint=self._endpoint, **where)
                # A HEAD with no range: the link to a Xet file is bound to any range that it is
                # asked for with. Nor do we want Xet's description of the file in place of a link.
                link.url = huggingface_hub.get_hf_file_metadata(
                    url, token=self._login, timeout=_STALL_SECONDS, headers={"Accept": "*/*"}
                ).location
            return link.url

    def _send(self, method: str, url: str, headers: dict[str, str], **options: Any) -> Any:
        if url.startswith(f"{self._endpoint}/"):
            headers = utils.build_hf_headers(token=self._login) | headers
        session = utils.get_session()
        return session.request(method, url, headers=headers, timeout=_STALL_SECONDS, **options)


def _files(items: list[Any]) -> list[Entry]:
    return [
        Entry(each["path"], each["size"], each["oid"]) for each in items if each["type"] == "file"
    ]


def download(repository: str, name: str, *, usual: bool) -> str | None:
    """The path of a model's file in the Hub's cache. None if the model has no such file.

    Offline, the cache may not know. The file then counts as absent, with a warning if `usual`.
    """

    def attempt() -> str | None:
        with suppress(_NotFound), _asking(f"{repository}/{name}"):
            try:
                return huggingface_hub.hf_hub_download(repository, name)
            except errors.LocalEntryNotFoundError as error:  # The Hub did not say.
                if huggingface_hub.try_to_load_from_cache(repository, name) is not None:
                    return None  # It did earlier.
                if not constants.HF_HUB_OFFLINE:
                    raise error.__cause__ or error from None
                if usual:
                    warn(
                        f"{name} of {repository!r} is not in the cache, and HF_HUB_OFFLINE is set, "
                        "so it is taken to be absent. Load the tokenizer once while online."
                    )
        return None

    return Retries(_DOWNLOAD_RETRIES).run(attempt)


@contextmanager
def _asking(subject: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Their classes differ with the hub's HTTP library.
        message = f"{subject} cannot be read: {brief(describe_failure(error))}"
        kinds = " ".join(kind.__name__ for kind in type(error).__mro__)
        if (reply := getattr(error, "response", None)) is not None:
            if may_pass(reply.status_code):
                raise PassingFault(message, wait=_wait(reply)) from None
            lacks_more = isinstance(
                error, errors.RepositoryNotFoundError | errors.RevisionNotFoundError
            )
            if reply.status_code == 404 and not lacks_more:
                raise _NotFound(f"{message}. Check the name.") from None
        elif re.search("TransportError|RequestException", kinds) and "CERTIFICATE" not in message:
            raise PassingFault(message, reached=not re.search("Connect|Proxy", kinds)) from None
        raise StorageError(
            f"{message}. Check the name and the network. A private or gated repository needs "
            "HF_TOKEN."
        ) from None


def _wait(reply: Any) -> int:
    """The seconds until a used-up ration of calls is renewed."""
    limit = re.search(r"\br=0\s*;\s*t=(\d+)", reply.headers.get("RateLimit", ""))
    seconds = limit[1] if limit else reply.headers.get("Retry-After", "")
    return int(seconds) if seconds.isdecimal() else 0
