"""The timeouts, retries and headers that an obstore client is made with."""

import os
from collections.abc import Mapping
from datetime import timedelta
from enum import Enum, auto
from typing import Any

from chunkdata.storage.retries import seconds_of


class Use(Enum):
    """Each has a client of its own, as obstore takes no headers or timeouts with a request."""

    ANY = auto()
    STORED_BYTES = auto()
    SMALL_UPLOAD = auto()
    LARGE_UPLOAD = auto()


# obstore's own limit, 30 s for a whole request, fails large reads on a slow link. Silence is a
# better sign of a stall.
_TIMEOUTS = {"timeout": "1h", "read_timeout": "30s"}
# But obstore counts the time that it spends on sending as silence.
_UPLOAD_TIMEOUTS = {Use.SMALL_UPLOAD: "2min", Use.LARGE_UPLOAD: "30min"}
SMALL_UPLOAD_BYTES = 256 << 10
# These go on from the byte that a cut reply had reached. Longer waits are left to `Retries`, whose
# requests are signed afresh.
_CLIENT_RETRIES: dict[str, Any] = {"max_retries": 3, "retry_timeout": 30}
_BACKOFF = {"init_backoff": 0.1, "max_backoff": 15, "base": 2}
_OBSTORE_RETRY_SECONDS = 180
_ENDPOINT_VARIABLES = ("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT", "GOOGLE_BASE_URL")


def with_defaults(root: str, given: Mapping[str, Any], use: Use) -> dict[str, Any]:
    settings = dict(given)
    endpoints = [root, settings.get("endpoint"), settings.get("base_url")]
    endpoints += map(os.environ.get, _ENDPOINT_VARIABLES)
    plain = any(str(endpoint).startswith("http://") for endpoint in endpoints)
    options = {"allow_http": settings.pop("allow_http", plain)} | settings.get("client_options", {})
    if use in _UPLOAD_TIMEOUTS:
        options.pop("read_timeout", None)
        options.setdefault("timeout", _UPLOAD_TIMEOUTS[use])
    else:
        options = _TIMEOUTS | options
    settings["client_options"] = options
    settings["retry_config"] = _in_full(settings.get("retry_config") or {})
    if use is Use.STORED_BYTES:
        add_headers(settings, {"Accept-Encoding": "gzip"})
    return settings


def _in_full(retries: Mapping[str, Any]) -> dict[str, Any]:
    """obstore takes a time only as a timedelta, and panics unless a pause has room to grow."""
    retries = retries if "max_retries" in retries else _CLIENT_RETRIES
    given = _BACKOFF | retries.get("backoff", {})
    longest = max(seconds_of(given["max_backoff"]), 0.001)
    first = min(max(seconds_of(given["init_backoff"]), 0.001), longest)
    backoff = {
        "init_backoff": timedelta(seconds=first),
        "max_backoff": timedelta(seconds=longest),
        "base": max(given["base"], 1.001),
    }
    limit = timedelta(seconds=seconds_of(retries.get("retry_timeout", _OBSTORE_RETRY_SECONDS)))
    return {"max_retries": retries["max_retries"], "retry_timeout": limit, "backoff": backoff}


def add_headers(settings: dict[str, Any], headers: Mapping[str, str]) -> None:
    options = settings.get("client_options", {})
    merged = {**options.get("default_headers", {}), **headers}
    settings["client_options"] = {**options, "default_headers": merged}
