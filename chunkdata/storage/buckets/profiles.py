"""AWS's profiles in ~/.aws, which obstore does not read."""

import functools
import importlib.util
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from chunkdata.errors import require
from chunkdata.storage.files import StorageError

_FILES = {"AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials", "AWS_CONFIG_FILE": "~/.aws/config"}
_CREDENTIALS = ("access_key_id", "skip_signature", "web_identity_token_file", "credential_provider")
# Of our copy of any credentials. boto3 renews its own 10 minutes or more before they expire.
LEASE = timedelta(minutes=1)


def with_profile(settings: dict[str, Any]) -> dict[str, Any]:
    """Fill the gaps in the settings of an S3 bucket."""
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
        return Boto3CredentialProvider(session, ttl=LEASE)

    return lambda: provider(_file_versions())()


def _file_versions() -> tuple[float, ...]:
    """0 for a file that is not there."""
    paths = [os.path.expanduser(os.environ.get(*each)) for each in _FILES.items()]
    return tuple(os.path.isfile(path) and os.path.getmtime(path) for path in paths)
