"""S3 as AWS's own tools see it: their profiles and endpoints, and keys of any spelling."""

import functools
import importlib.util
import os
import pathlib
import re
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar
from urllib.parse import urlsplit

from chunkdata.errors import require
from chunkdata.storage.buckets.bucket import Bucket
from chunkdata.storage.buckets.faults import Missing, OddKey, from_boto3
from chunkdata.storage.files import StorageError, changed
from chunkdata.storage.memo import Memo, per_process
from chunkdata.storage.stores import ObjectInfo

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
_S3_ENDPOINT = "AWS_ENDPOINT_URL_S3"
_VARIABLES = {
    "endpoint": (_S3_ENDPOINT, "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
    "region": ("AWS_REGION", "AWS_DEFAULT_REGION"),
    "request_payer": ("AWS_REQUEST_PAYER",),
    "virtual": ("AWS_VIRTUAL_HOSTED_STYLE_REQUEST",),
    "verify": ("AWS_CA_BUNDLE",),
}
_KEYS = ("access_key_id", "secret_access_key", "token")
_FILES = {"AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials", "AWS_CONFIG_FILE": "~/.aws/config"}
_CREDENTIALS = ("access_key_id", "skip_signature", "web_identity_token_file", "credential_provider")
# Of our copy of any credentials. boto3 renews its own 10 minutes or more before they expire.
_LEASE = timedelta(minutes=1)


class S3Bucket(Bucket):
    """Keys that obstore refuses, such as `data//a.jsonl`, go through boto3."""

    def rival_variables(self) -> Collection[str]:
        rivals = []
        if os.environ.get(_S3_ENDPOINT) == "" and "endpoint" not in self._given:
            rivals.append(_S3_ENDPOINT)  # obstore would take it for an endpoint
        if self._given.get("web_identity_token_file"):
            rivals += ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"]
        return rivals

    def _respell(self, options: Mapping[str, Any]) -> dict[str, Any]:
        given = super()._respell(options)
        given.update(given.pop("client_kwargs", {}))
        bare = ((name.lower().removeprefix("aws_"), value) for name, value in given.items())
        return {_ALIASES.get(name, name): value for name, value in bare if value is not None}

    def _settings(self) -> dict[str, Any]:
        settings: dict[str, Any] = {
            name: value
            for name, variables in _VARIABLES.items()
            for variable in reversed(variables)
            if (value := os.environ.get(variable))
        }
        settings |= self._given
        if any(map(settings.get, _KEYS)) and not all(map(settings.get, _KEYS[:2])):
            raise StorageError(
                f"{self.root} cannot be opened: storage_options has only a part of its keys. "
                "Give both access_key_id and secret_access_key, or neither and no token. Put a "
                'token for another service under its name, as in {"hf": {"token": ...}}.'
            )
        if settings.get("access_key_id") and not settings.get("credential_provider"):
            # As settings, obstore would send them with the environment's session token.
            keys = {name: settings.get(name) for name in _KEYS} | {"expires_at": None}
            settings["credential_provider"] = lambda: keys
        if "virtual" in settings:
            settings["virtual"] = str(settings["virtual"]).lower() in ("true", "1", "yes", "on")
            if settings["virtual"] and "endpoint" in settings:  # obstore's may name the bucket
                settings["endpoint"] = settings["endpoint"].replace(f"://{self._name}.", "://", 1)
        return _with_profile(settings)

    @property
    def _name(self) -> str:
        return self.root.partition("://")[2]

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
        settings["virtual_hosted_style_request"] = virtual
        if endpoint and _S3_ENDPOINT in os.environ:
            # Only this setting beats the variable, and `from_url` rejects it.
            return stores.S3Store(self._name, aws_endpoint_url_s3=settings["endpoint"], **settings)
        return stores.from_url(root, **settings)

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

    def _head(self, key: str) -> ObjectInfo | None:
        with suppress(OddKey):
            return super()._head(key)
        with suppress(Missing):
            meta = self._ask(key, "read", lambda s3, **where: s3.head_object(Key=key, **where))
            return ObjectInfo(key, meta["ContentLength"], meta["ETag"].strip('"'))
        return None

    def scan(self, folder: str, recursive: bool) -> tuple[list[ObjectInfo], list[str]]:
        with suppress(OddKey):
            return super().scan(folder, recursive)

        def list_pages(s3: Any, **where: str) -> list[Any]:
            level = {} if recursive else {"Delimiter": "/"}
            pages = s3.get_paginator("list_objects_v2").paginate(Prefix=folder, **level, **where)
            return list(pages)

        pages = self._ask(folder, "listed", list_pages)
        entries = [
            ObjectInfo(meta["Key"], meta["Size"], meta["ETag"].strip('"'))
            for page in pages
            for meta in page.get("Contents", ())
            if not meta["Key"].endswith(("/", "_$folder$"))
        ]
        folders = [each["Prefix"][:-1] for page in pages for each in page.get("CommonPrefixes", ())]
        return entries, folders

    def read(self, entry: ObjectInfo, start: int, stop: int) -> bytes:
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
        if settings.get("web_identity_token_file") and not settings.get("credential_provider"):
            raise OddKey(
                f"{self.url(key)} has a key that only boto3 can read, which would use other "
                "credentials than web_identity_token_file. Name that file in a profile."
            )
        where = {"Bucket": self._name}
        if str(settings.get("request_payer")).lower() in ("true", "requester"):
            where["RequestPayer"] = "requester"

        def attempt() -> T:
            clients = per_process((self.token, "boto3"), lambda: Memo[Any](1))
            lease = time.monotonic() // _LEASE.total_seconds()
            try:
                return request(clients.get(lease, lambda: _boto_client(settings)), **where)
            except (BotoCoreError, ClientError) as error:
                raise from_boto3(error, self._request(key, action)) from None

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


def _profile_credentials(name: str | None) -> Callable[[], Any]:
    from botocore.exceptions import NoCredentialsError
    from botocore.session import Session
    from obstore.auth.boto3 import Boto3CredentialProvider

    @functools.lru_cache(1)
    def provider(file_versions: object) -> Boto3CredentialProvider:
        """Anew when a tool has written fresh keys to the files, which a session reads only once."""
        session = Session(profile=name)
        if session.get_credentials() is None:
            raise NoCredentialsError
        return Boto3CredentialProvider(session, ttl=_LEASE)

    return lambda: provider(_file_versions())()


def _file_versions() -> tuple[float, ...]:
    """0 for a file that is not there."""
    paths = [os.path.expanduser(os.environ.get(*each)) for each in _FILES.items()]
    return tuple(os.path.isfile(path) and os.path.getmtime(path) for path in paths)
