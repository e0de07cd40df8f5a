"""S3 as AWS's own tools see it: their profiles and endpoints, and keys of any spelling."""

import functools
import importlib.util
import os
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from datetime import datetime, timedelta, timezone
from typing import Any, TypeVar

from chunkdata.errors import describe_failure, require
from chunkdata.storage.buckets import Bucket, OddKey
from chunkdata.storage.concurrency import per_process
from chunkdata.storage.files import StorageError, changed
from chunkdata.storage.stores import Entry, brief

T = TypeVar("T")

# Other names of obstore's settings. Most are those of s3fs, and so of pandas and datasets.
_ALIASES = {
    "key": "access_key_id",
    "secret": "secret_access_key",
    "session_token": "token",
    "endpoint_url": "endpoint",
    "endpoint_url_s3": "endpoint",
    "region_name": "region",
    "default_region": "region",
    "anon": "skip_signature",
    "requester_pays": "request_payer",
}
_VARIABLES = {
    "endpoint": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
    "region": ("AWS_REGION", "AWS_DEFAULT_REGION"),
    "request_payer": ("AWS_REQUEST_PAYER",),
}
_FILES = {"AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials", "AWS_CONFIG_FILE": "~/.aws/config"}
_CREDENTIALS = ("access_key_id", "skip_signature", "web_identity_token_file", "credential_provider")
# Of our copy of any credentials. boto3 renews its own 10 minutes or more before they expire.
_LEASE = timedelta(minutes=1)


class S3Bucket(Bucket):
    """Keys that obstore refuses, such as `data//a.jsonl`, go through boto3."""

    def _settings(self) -> dict[str, Any]:
        given = super()._settings()
        given.update(given.pop("client_kwargs", {}))
        settings: dict[str, Any] = {
            name: value
            for name, variables in _VARIABLES.items()
            for variable in reversed(variables)
            if (value := os.environ.get(variable))
        }
        for name, value in given.items():
            if value is not None:
                bare = name.lower().removeprefix("aws_")
                settings[_ALIASES.get(bare, bare)] = value
        return _with_profile(settings)

    def _connect(self, stores: Any, settings: dict[str, Any]) -> Any:
        # obstore lets this variable beat the caller's endpoint, and has no setting against that.
        # So it is hidden for a moment, from native code only.
        variable = "AWS_ENDPOINT_URL_S3"
        with ExitStack() as restore:
            if (value := os.environ.get(variable)) not in (None, settings.get("endpoint")):
                os.unsetenv(variable)
                restore.callback(os.putenv, variable, str(value))
            return super()._connect(stores, settings)

    def stat(self, key: str) -> Entry | None:
        with suppress(OddKey):
            return super().stat(key)
        with suppress(_Missing):
            meta = self._ask(key, "read", lambda s3, **where: s3.head_object(Key=key, **where))
            return Entry(key, meta["ContentLength"], meta["ETag"].strip('"'))
        return None

    def scan(self, folder: str, recursive: bool) -> tuple[list[Entry], list[str]]:
        with suppress(OddKey):
            return super().scan(folder, recursive)

        def list_pages(s3: Any, **where: str) -> list[Any]:
            level = {} if recursive else {"Delimiter": "/"}
            pages = s3.get_paginator("list_objects_v2").paginate(Prefix=folder, **level, **where)
            return list(pages)

        pages = self._ask(folder, "listed", list_pages)
        entries = [
            Entry(meta["Key"], meta["Size"], meta["ETag"].strip('"'))
            for page in pages
            for meta in page.get("Contents", ())
            if not meta["Key"].endswith(("/", "_$folder$"))
        ]
        folders = [each["Prefix"][:-1] for page in pages for each in page.get("CommonPrefixes", ())]
        return entries, folders

    def read(self, entry: Entry, start: int, stop: int) -> bytes:
        with suppress(OddKey):
            return super().read(entry, start, stop)

        def download(s3: Any, **where: str) -> bytes:
            reply = s3.get_object(Key=entry.key, Range=f"bytes={start}-{stop - 1}", **where)
            with reply["Body"]:
                if reply["ETag"].strip('"') != entry.version:
                    raise changed(self.url(entry.key))
                return bytes(reply["Body"].read())

        return self._ask(entry.key, "read", download)

    def _ask(self, key: str, action: str, request: Callable[..., T]) -> T:
        if not importlib.util.find_spec("boto3"):
            raise OddKey(f"{self.url(key)} has a key that only boto3 can read. Install it.")
        from botocore.exceptions import BotoCoreError, ClientError

        settings = per_process((self.token, "settings"), self._settings)
        where = {"Bucket": self.root.partition("://")[2]}
        if str(settings.get("request_payer")).lower() in ("true", "requester"):
            where["RequestPayer"] = "requester"

        def attempt() -> T:
            clients: dict[float, Any] = per_process((self.token, "boto3"), dict)
            try:
                lease = time.monotonic() // _LEASE.total_seconds()
                if (client := clients.get(lease)) is None:
                    clients.clear()
                    client = clients[lease] = _boto_client(settings)
                return request(client, **where)
            except (BotoCoreError, ClientError) as error:
                reply = getattr(error, "response", None) or {}
                status = reply.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
                failure = self._failure(key, action, brief(describe_failure(error)), status)
                raise (_Missing(str(failure)) if status == 404 else failure) from None

        return self.retries.run(attempt)


class _Missing(StorageError):
    pass


def _boto_client(settings: Mapping[str, Any]) -> Any:
    import boto3
    import botocore.config

    keys = provider() if (provider := settings.get("credential_provider")) else settings
    unsigned = settings.get("skip_signature") or os.environ.get("AWS_SKIP_SIGNATURE") == "true"
    config = botocore.config.Config(
        signature_version=botocore.UNSIGNED if unsigned else None,
        retries={"total_max_attempts": 1},
    )
    session = boto3.Session(*map(keys.get, ("access_key_id", "secret_access_key", "token")))
    endpoint = settings.get("endpoint")
    return session.client("s3", settings.get("region"), endpoint_url=endpoint, config=config)


def _with_profile(settings: dict[str, Any]) -> dict[str, Any]:
    """Fill the gaps from ~/.aws, which obstore does not read."""
    name = settings.pop("profile", None)
    has_keys = name is None and any(
        settings.get(each) or os.environ.get(f"AWS_{each.upper()}") for each in _CREDENTIALS
    )
    is_wanted = name or ("AWS_PROFILE" in os.environ and not has_keys)
    is_there = any(_file_versions()) and importlib.util.find_spec("boto3")
    if (has_keys and "endpoint" in settings) or not (is_wanted or is_there):
        return settings
    require("boto3", "cloud", "An AWS profile")
    from botocore.configprovider import ConfiguredEndpointProvider
    from botocore.exceptions import BotoCoreError, ClientError
    from botocore.session import Session

    try:
        session = Session(profile=name)
        found: dict[str, Any] = {}
        if not session.get_config_variable("ignore_configured_endpoint_urls"):
            profile = session.full_config, session.get_scoped_config()
            found["endpoint"] = ConfiguredEndpointProvider(*profile, "s3").provide()
        # A wrong region is an error to obstore, so it is not taken from a profile that is unused.
        if found.get("endpoint") or not has_keys:
            found["region"] = session.get_config_variable("region")
        if not has_keys:
            found["credential_provider"] = provider = _profile_credentials(name)
            provider()
    except (BotoCoreError, ClientError) as error:
        if has_keys:
            return settings
        raise StorageError(
            f"The AWS profile gives no credentials: {error}. Log in, or for a public bucket pass "
            'storage_options={"skip_signature": True}.'
        ) from error
    return {key: value for key, value in found.items() if value} | settings


def _profile_credentials(name: str | None) -> Callable[[], dict[str, Any]]:
    """obstore's own provider keeps a copy for half an hour, however soon it expires."""
    from botocore.exceptions import NoCredentialsError
    from botocore.session import Session

    @functools.lru_cache(1)
    def load(versions: object) -> Any:
        """Anew when a tool has written fresh keys to the files."""
        if (credentials := Session(profile=name).get_credentials()) is None:
            raise NoCredentialsError
        return credentials

    def provide() -> dict[str, Any]:
        keys = load(_file_versions()).get_frozen_credentials()
        return {
            "access_key_id": keys.access_key,
            "secret_access_key": keys.secret_key,
            "token": keys.token,
            "expires_at": datetime.now(timezone.utc) + _LEASE,
        }

    return provide


def _file_versions() -> tuple[float, ...]:
    """0 for a file that is not there."""
    paths = [os.path.expanduser(os.environ.get(*each)) for each in _FILES.items()]
    return tuple(os.path.isfile(path) and os.path.getmtime(path) for path in paths)
