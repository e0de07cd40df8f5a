"""From `storage_options` to the settings of an obstore client."""

import importlib.util
import os
from collections.abc import Mapping
from typing import Any

from chunkdata.common.checks import require
from chunkdata.errors import ChunkDataError

# What s3fs calls them, and so pandas and datasets.
_S3_ALIASES = {
    "key": "access_key_id",
    "secret": "secret_access_key",
    "endpoint_url": "endpoint",
    "region_name": "region",
    "anon": "skip_signature",
}
_ENDPOINT_VARIABLES = (
    "AWS_ENDPOINT_URL_S3",
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT",
    "AZURE_STORAGE_ENDPOINT",
    "GOOGLE_BASE_URL",
)
_CREDENTIALS = ("access_key_id", "skip_signature", "web_identity_token_file", "credential_provider")
# obstore's own limit, 30 s for a whole request, fails large reads on a slow link. Silence is a
# better sign of a stall.
_TIMEOUTS = {"timeout": "1h", "read_timeout": "30s"}


def client_settings(
    root: str, options: Mapping[str, Any], environment: Mapping[str, str]
) -> dict[str, Any]:
    settings = dict(options)
    settings.update(settings.pop("config", {}))
    if root.startswith("s3"):
        settings.update(settings.pop("client_kwargs", {}))
        names = {name: name.lower().removeprefix("aws_") for name in settings}
        settings = {_S3_ALIASES.get(new, new): settings[old] for old, new in names.items()}
        settings = {name: value for name, value in settings.items() if value is not None}
        _use_aws_profile(settings, environment)
    endpoints = [root, settings.get("endpoint"), settings.get("base_url")]
    endpoints += map(environment.get, _ENDPOINT_VARIABLES)
    plain = any(str(endpoint).startswith("http://") for endpoint in endpoints)
    defaults = {**_TIMEOUTS, "allow_http": settings.pop("allow_http", plain)}
    settings["client_options"] = {**defaults, **settings.get("client_options", {})}
    return settings


def _use_aws_profile(settings: dict[str, Any], environment: Mapping[str, str]) -> None:
    """obstore does not read ~/.aws, where `aws configure` and `aws sso login` leave credentials."""
    profile = settings.pop("profile", None)
    if profile is None:
        if any(settings.get(n) or environment.get(f"AWS_{n.upper()}") for n in _CREDENTIALS):
            return
        files = (
            environment.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"),
            environment.get("AWS_CONFIG_FILE", "~/.aws/config"),
        )
        has_files = any(os.path.isfile(os.path.expanduser(file)) for file in files)
        if "AWS_PROFILE" not in environment and not (
            has_files and importlib.util.find_spec("boto3")
        ):
            return
    boto3 = require("boto3", "cloud", "An AWS profile")
    provider = require("obstore.auth.boto3", "cloud", "An AWS profile").Boto3CredentialProvider
    try:
        settings["credential_provider"] = provider(boto3.Session(profile_name=profile))
    except (importlib.import_module("botocore.exceptions").BotoCoreError, ValueError) as error:
        raise ChunkDataError(
            f"The AWS profile gives no credentials: {error}. Log in, or for a public bucket pass "
            'storage_options={"skip_signature": True}.'
        ) from error
