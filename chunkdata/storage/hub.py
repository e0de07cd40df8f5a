"""The Hugging Face Hub: hf://datasets/owner/name[@revision]/path, and a model's small files.

The calls for listing are made here, since `HfApi.list_repo_tree` and `get_paths_info` take no
timeout and wait for ever on a silent server. They also hide the pages, by which the Hub's ration of
calls is counted.
"""

import os
import re
import ssl
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from email.utils import mktime_tz, parsedate_tz
from functools import partial
from typing import Any
from urllib.parse import quote, unquote

import huggingface_hub.utils
from huggingface_hub import constants, errors

from chunkdata.errors import describe_failure
from chunkdata.storage.files import StorageError
from chunkdata.storage.hub_answers import KEPT_SECONDS, branch_seconds, forget_old, shared
from chunkdata.storage.memo import per_process
from chunkdata.storage.retries import PassingFault, RateLimited, Retries, may_pass
from chunkdata.storage.stores import ObjectInfo, Store, brief

utils: Any = huggingface_hub.utils  # It declares no exports to type checkers.

_URL = re.compile(
    r"(?P<root>hf://(?:(?P<kind>dataset|space|model)s/|(?!(?:dataset|space|model|bucket)s/))"
    r"(?P<name>[^/@]+/[^/@]+)(?:@(?P<revision>refs/(?:convert|pr)/[^/]+|[^/]+))?)(?:/(?P<key>.*))?"
)
_STALL_SECONDS = 30
_PATHS_PER_CALL = 100
# Shorter than for data: a job that cannot get its tokenizer has no work to lose yet.
_DOWNLOAD_RETRY_SECONDS = 90
# huggingface_hub's releases use requests, httpx or httpx2, and derive this class from theirs.
_http = sys.modules[errors.HfHubHTTPError.__bases__[0].__module__]
if _http.__name__ == "requests.exceptions":
    _BROKEN, _UNREACHED = _http.RequestException, _http.ConnectionError
else:
    _BROKEN = _http.TransportError
    _UNREACHED = _http.ConnectError, _http.ConnectTimeout, _http.ProxyError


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
        per_process(forget_old, forget_old)
        self._commit = quote(unquote(match["revision"] or "main"), safe="")
        if not re.fullmatch("[0-9a-f]{40}", self._commit):
            url = f"{self._api}/revision/{self._commit}?expand=sha"
            self._commit = self._call("", "GET", url, branch_seconds())[0]["sha"]

    def stat(self, key: str) -> ObjectInfo | None:
        return self.stat_together([key])[key]

    def stat_together(self, keys: Sequence[str]) -> dict[str, ObjectInfo | None]:
        url = f"{self._api}/paths-info/{self._commit}"
        entries: dict[str, ObjectInfo | None] = dict.fromkeys(keys)
        for start in range(0, len(keys), _PATHS_PER_CALL):
            paths = list(keys[start : start + _PATHS_PER_CALL])
            items, _ = self._call(paths[0], "POST", url, data={"paths": paths})
            entries.update((entry.key, entry) for entry in _files(items))
        return entries

    def scan(self, folder: str, recursive: bool) -> tuple[list[ObjectInfo], list[str]]:
        items = [item for page, _ in self._pages(folder, recursive) for item in page]
        folders = [item["path"] for item in items if item["type"] == "directory"]
        return _files(items), [] if recursive else folders

    def survey(self, folder: str, most_requests: int) -> list[ObjectInfo] | None:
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

    def _call(
        self, key: str, method: str, url: str, seconds: float = KEPT_SECONDS, **options: Any
    ) -> tuple[Any, str]:
        """The reply, and the URL of its next page if it has one."""

        def attempt() -> tuple[Any, str]:
            with _asking(self.url(key)):
                reply = self._send(method, url, {}, **options)
                utils.hf_raise_for_status(reply)
                return reply.json(), reply.links.get("next", {}).get("url", "")

        ask = partial(self._shared, [url, options], attempt, seconds=seconds)
        reply, more = self.retries.run(ask)
        return reply, more

    def _shared(self, question: object, ask: Callable[[], Any], **terms: Any) -> Any:
        login = utils.build_hf_headers(token=self._login).get("authorization")
        return shared([question, login], ask, **terms)

    def read(self, entry: ObjectInfo, start: int, stop: int) -> bytes:
        return self.retries.run(partial(self._read, entry.key, start, stop))

    def _read(self, key: str, start: int, stop: int) -> bytes:
        headers = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        with _asking(self.url(key)):
            url = ""
            # This process's link; then a later one of any process; then one that is surely new.
            for seconds in (KEPT_SECONDS, KEPT_SECONDS, 0):
                url = self._link(key, url, seconds)
                reply = self._send("GET", url, headers)
                if reply.status_code < 400 or may_pass(reply.status_code):
                    break
            utils.hf_raise_for_status(reply)
        data: bytes = reply.content
        return data[start:stop] if reply.status_code == 200 else data

    def _link(self, key: str, expired: str, seconds: float) -> str:
        links: dict[str, _Link] = per_process(self.token, dict)
        link = links.setdefault(key, _Link())
        with link.lock:
            if link.url == expired:
                where = {"repo_type": self._kind, "revision": self._commit}
                url = huggingface_hub.hf_hub_url(self._name, key, endpoint=self._endpoint, **where)
                ask = partial(self._resolve, url)
                link.url = self._shared(
                    url, ask, seconds=seconds, usable=lambda new: new != expired
                )
            return link.url

    def _resolve(self, url: str) -> str:
        # A HEAD with no range: the link to a Xet file is bound to any range that it is asked for
        # with. Nor do we want Xet's description of the file in place of a link.
        return huggingface_hub.get_hf_file_metadata(
            url, token=self._login, timeout=_STALL_SECONDS, headers={"Accept": "*/*"}
        ).location

    def _send(self, method: str, url: str, headers: dict[str, str], **options: Any) -> Any:
        if url.startswith(f"{self._endpoint}/"):
            headers = utils.build_hf_headers(token=self._login) | headers
        session = utils.get_session()
        return session.request(method, url, headers=headers, timeout=_STALL_SECONDS, **options)


def _files(items: list[Any]) -> list[ObjectInfo]:
    return [
        ObjectInfo(each["path"], each["size"], each["oid"])
        for each in items
        if each["type"] == "file"
    ]


def download(repository: str, name: str, *, usual: bool) -> str | None:
    """The path of a model's file in the Hub's cache. None if the model has no such file.

    Offline, the cache may not know. That is an error if the file is `usual`; else it is absent.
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
                    raise FileNotFoundError(
                        f"{name} is not in the cache, and HF_HUB_OFFLINE is set, so its special "
                        "tokens are unknown. Load the tokenizer once while online."
                    ) from None
        return None

    def is_here(path: str | None) -> bool:
        return path is None or os.path.isfile(path)

    question = [constants.ENDPOINT, str(constants.HF_HUB_CACHE), repository, name]
    seconds = 0 if constants.HF_HUB_OFFLINE else branch_seconds()
    ask = partial(shared, question, attempt, seconds, is_here)
    path: str | None = Retries({}, _DOWNLOAD_RETRY_SECONDS).run(ask)
    return path


class _NotFound(StorageError):
    """The repository answered that it has no such file or folder."""


@contextmanager
def _asking(subject: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # They have no common base.
        message = f"{subject} cannot be read: {brief(describe_failure(error))}"
        if (reply := getattr(error, "response", None)) is not None:
            if may_pass(reply.status_code):
                wait = _wait(reply)
                fault = RateLimited if wait and reply.status_code == 429 else PassingFault
                raise fault(message, wait=wait) from None
            lacks_more = isinstance(
                error, errors.RepositoryNotFoundError | errors.RevisionNotFoundError
            )
            if reply.status_code == 404 and not lacks_more:
                raise _NotFound(f"{message}. Check the name.") from None
        elif isinstance(error, _BROKEN) and not _is_untrusted(error):
            raise PassingFault(message, reached=not isinstance(error, _UNREACHED)) from None
        raise StorageError(
            f"{message}. Check the name and the network. A private or gated repository needs "
            "HF_TOKEN."
        ) from None


def _is_untrusted(error: BaseException | None) -> bool:
    """The libraries report a bad certificate as a failed connection, with the reason behind it."""
    seen = set()  # `download` raises a cause again, which may close a loop.
    while error and error not in seen and not isinstance(error, ssl.SSLCertVerificationError):
        seen.add(error)
        error = error.__cause__ or error.__context__
    return isinstance(error, ssl.SSLCertVerificationError)


def _wait(reply: Any) -> float:
    """The seconds until a used-up ration of calls is renewed."""
    limits = re.findall(r"\br=0\s*;\s*t=(\d+)", reply.headers.get("RateLimit", ""))
    after = reply.headers.get("Retry-After", "")
    if after.isdecimal():
        limits.append(after)
    elif date := parsedate_tz(after):
        limits.append(mktime_tz(date) - time.time())
    return max([0, *map(float, limits)])
