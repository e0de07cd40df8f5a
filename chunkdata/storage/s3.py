"""S3 as AWS's own tools see it: their profiles and endpoints, and keys of any spelling."""

import functools
import importlib.util
import os
import pathlib
import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from typing import Any, TypeVar
from urllib.parse import urlsplit

from chunkdata.errors import describe_failure, require
from chunkdata.storage.buckets import Bucket, Missing, OddKey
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
    "virtual_hosted_style_request": "virtual",
}
_VARIABLES = {
    "endpoint": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
    "region": ("AWS_REGION", "AWS_DEFAULT_REGION"),
    "request_payer": ("AWS_REQUEST_PAYER",),
    "virtual": ("AWS_VIRTUAL_HOSTED_STYLE_REQUEST",),
    "verify": ("AWS_CA_BUNDLE",),
}
_FILES = {"AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials", "AWS_CONFIG_FILE": "~/.aws/config"}
_KEYS = ("access_key_id", "secret_access_key", "token")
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
        if any(map(settings.get, _KEYS)) and not all(map(settings.get, _KEYS[:2])):
            raise StorageError(
                f"{self.root} cannot be opened: storage_options has only a part of its keys. "
                "Give both access_key_id and secret_access_key, or neither and no token. Put a "
                'token for another service under its name, as in {"hf": {"token": ...}}.'
            )
        if "virtual" in settings:
            settings["virtual"] = str(settings["virtual"]).lower() in ("true", "1", "yes", "on")
            if settings["virtual"] and "endpoint" in settings:  # obstore's may name the bucket
                settings["endpoint"] = settings["endpoint"].replace(f"://{self._name}.", "://", 1)
        return _with_profile(settings)

    @property
    def _name(self) -> str:
        return self.root.partition("://")[2]

    def _overruled(self, settings: dict[str, Any]) -> list[str]:
        names = ["AWS_ENDPOINT_URL_S3"]  # obstore lets it beat the caller's endpoint
        if any(map(settings.get, ("access_key_id", "web_identity_token_file"))):
            names.append("AWS_(ACCESS_KEY_ID|SECRET_ACCESS_KEY|(SESSION_)?TOKEN)")
        return names

    def _connect(self, stores: Any, root: str, settings: dict[str, Any]) -> Any:
        endpoint = settings.get("endpoint", "")
        virtual = settings.pop("virtual", False) and _fits_in_host(self._name, endpoint)
        if virtual and endpoint:
            settings["endpoint"] = endpoint.replace("://", f"://{self._name}.", 1)
        verify = settings.pop("verify", True)
        if verify is False:
            settings["client_options"].setdefault("allow_invalid_certificates", True)
        elif verify is not True and "root_certificate" not in settings["client_options"]:
            settings["client_options"]["root_certificate"] = self._certificates(verify)
        return stores.from_url(root, virtual_hosted_style_request=virtual, **settings)

    def _certificates(self, path: str) -> bytes:
        try:
            content = pathlib.Path(path).expanduser().read_bytes()
            if b"BEGIN CERTIFICATE" in content:
                return content
            cause: str | None = "it holds none in PEM format"
        except OSError as error:
            cause = error.strerror
        raise StorageError(
            f"{self.root} cannot be opened, as the certificates in {path} cannot be read: {cause}. "
            "Correct AWS_CA_BUNDLE, the profile's ca_bundle, or verify in storage_options."
        )

    def _head(self, key: str) -> Entry | None:
        with suppress(OddKey):
            return super()._head(key)
        with suppress(Missing):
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
        where = {"Bucket": self._name}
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
                raise self._failure(key, action, brief(describe_failure(error)), status) from None

        return self.retries.run(attempt)


def _fits_in_host(bucket: str, endpoint: str) -> bool:
    """As in boto3, a bucket stays in the path where it cannot be part of the host's name."""
    is_address = re.fullmatch(r"[\d.]+|.*:.*", urlsplit(endpoint).hostname or "")
    return not is_address and bool(re.fullmatch(r"[a-z0-9.-]+", bucket))


def _boto_client(settings: Mapping[str, Any]) -> Any:
    import boto3
    import botocore.config

    keys = provider() if (provider := settings.get("credential_provider")) else settings
    unsigned = settings.get("skip_signature") or os.environ.get("AWS_SKIP_SIGNATURE") == "true"
    config = botocore.config.Config(
        signature_version=botocore.UNSIGNED if unsigned else None,
        retries={"total_max_attempts": 1},
        s3={"addressing_style": "virtual" if settings.get("virtual") else "auto"},
    )
    session = boto3.Session(*map(keys.get, _KEYS))
    server = {"endpoint_url": settings.get("endpoint"), "verify": settings.get("verify")}
    return session.client("s3", settings.get("region"), config=config, **server)


def _with_profile(settings: dict[str, Any]) -> dict[str, Any]:
    """Fill the gaps from ~/.aws, which obstore does not read."""
    name = settings.pop("profile", None)
    has_keys = any(
        settings.get(each) or (name is None and os.environ.get(f"AWS_{each.upper()}"))
        for each in _CREDENTIALS
    )
    is_wanted = name or ("AWS_PROFILE" in os.environ and not has_keys)
    is_there = any(_file_versions()) and importlib.util.find_spec("boto3")
    if not (is_wanted or is_there):
        return settings
    require("boto3", "cloud", "An AWS profile")
    from botocore.configprovider import ConfiguredEndpointProvider
    from botocore.exceptions import BotoCoreError, ClientError
    from botocore.session import Session

    try:
        session = Session(profile=name)
        s3 = session.get_config_variable("s3") or {}
        found: dict[str, Any] = {
            "virtual": isinstance(s3, dict) and s3.get("addressing_style") == "virtual",
            "verify": session.get_config_variable("ca_bundle"),
        }
        if not (
            "endpoint" in settings or session.get_config_variable("ignore_configured_endpoint_urls")
        ):
            profile = session.full_config, session.get_scoped_config()
            found["endpoint"] = ConfiguredEndpointProvider(*profile, "s3").provide()
        # A wrong region is an error to obstore, so it is not taken from a profile that is unused.
        if name or found.get("endpoint") or not has_keys:
            found["region"] = session.get_config_variable("region")
        if not has_keys:
            found["credential_provider"] = provider = _profile_credentials(name)
            provider()
    except (BotoCoreError, ClientError) as error:
        if has_keys and not name:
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
