"""Google Cloud Storage as Google's own tools see it: their credentials, and who pays."""

import json
import os
import tempfile
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from typing import Any

from chunkdata.errors import describe_failure
from chunkdata.storage.buckets.bucket import Bucket
from chunkdata.storage.buckets.clients import add_headers
from chunkdata.storage.files import StorageError
from chunkdata.storage.stores import brief

_ACCOUNTS = ("service_account", "service_account_path", "service_account_key", "bearer_token")
_CREDENTIALS = (*_ACCOUNTS, "application_credentials")
_ACCOUNT_VARIABLES = ("SERVICE_ACCOUNT", *(f"GOOGLE_{name.upper()}" for name in _ACCOUNTS))
_PATH_VARIABLES = ("SERVICE_ACCOUNT", "GOOGLE_SERVICE_ACCOUNT", "GOOGLE_SERVICE_ACCOUNT_PATH")
_NO_ACCOUNT = '{"private_key": "", "private_key_id": "", "client_email": "", "disable_oauth": true}'
_OBSTORE_TYPES = ("service_account", "authorized_user")
_SCOPE = "https://www.googleapis.com/auth/cloud-platform"


class GoogleBucket(Bucket):
    _unpacks = True

    def rival_variables(self) -> Collection[str]:
        given = self._given
        needs_none = _is_public(given) and not given.get("credential_provider")
        return _ACCOUNT_VARIABLES if needs_none or any(map(given.get, _CREDENTIALS)) else ()

    def _respell(self, options: Mapping[str, Any]) -> dict[str, Any]:
        given = super()._respell(options).items()
        return {name.lower().removeprefix("google_"): value for name, value in given}

    def _settings(self) -> dict[str, Any]:
        settings = super()._settings()
        if _is_public(settings):
            # obstore would still load the machine's credentials, and fail on some.
            settings.setdefault("credential_provider", _no_token)
        path = _application_file(settings)
        login = self._read_login(path) if path else {}
        if login.get("type", _OBSTORE_TYPES[0]) not in _OBSTORE_TYPES:
            settings["credential_provider"] = self._google_auth(path, login)
        elif path:
            settings["application_credentials"] = path
        project = settings.pop("project", None)
        if payer := settings.pop("requester_pays", None):
            project = payer if isinstance(payer, str) else project or self._own_project(login)
            add_headers(settings, {"x-goog-user-project": project})
        return settings

    def _connect(self, stores: Any, root: str, settings: dict[str, Any]) -> Any:
        """Even beside a provider obstore loads the environment's account, and may fail on it or
        take its endpoint. A provider need not pickle for a helper, so an empty account stands in.
        """
        with ExitStack() as cleanup:
            if settings.get("credential_provider"):
                if _variable("service_account_key") is not None:
                    settings["service_account_key"] = _NO_ACCOUNT
                if any(name in os.environ for name in _PATH_VARIABLES):
                    path = Path(cleanup.enter_context(tempfile.TemporaryDirectory()), "account")
                    path.write_text(_NO_ACCOUNT)
                    settings["service_account"] = str(path)
            return super()._connect(stores, root, settings)

    def _read_login(self, path: str) -> dict[str, Any]:
        try:
            with open(path, "rb") as opened:
                return dict(json.load(opened))
        except (OSError, TypeError, ValueError) as error:
            raise StorageError(
                f"{self.root} cannot be opened, as the credentials in {path} cannot be read "
                f"({describe_failure(error)}). Log in again, or correct the path."
            ) from None

    def _own_project(self, login: Mapping[str, Any]) -> str:
        projects = [_variable("cloud_quota_project"), login.get("quota_project_id")]
        projects += [_variable("cloud_project"), login.get("project_id")]
        if project := next(filter(None, projects), None):
            return str(project)
        raise StorageError(
            f"{self.root} cannot be opened, as requester_pays has no project to bill. Name it, as "
            'in storage_options={"requester_pays": "my-project"}.'
        )

    def _google_auth(self, path: str, login: dict[str, Any]) -> Any:
        """For what obstore does not know, such as federated and impersonated accounts."""
        subject = f"{self.root} cannot be opened: {path} holds credentials of type {login['type']}"
        try:
            auth = import_module("google.auth")
            request = import_module("google.auth.transport.requests").Request()
        except ImportError as error:
            raise StorageError(
                f'{subject}, which need google-auth ({error}). Run: pip install "google-auth'
                '[requests]".'
            ) from None
        try:
            credentials, _ = auth.load_credentials_from_file(path, [_SCOPE], request=request)
        except (auth.exceptions.GoogleAuthError, ValueError) as error:
            raise StorageError(
                f"{subject}, which do not work: {brief(describe_failure(error))}. Log in again."
            ) from None
        provider = import_module("obstore.auth.google").GoogleCredentialProvider
        return provider(credentials, request=request)


def _variable(name: str) -> str | None:
    return os.environ.get(f"GOOGLE_{name.upper()}")


def _is_public(settings: Mapping[str, Any]) -> bool:
    return str(settings.get("skip_signature", _variable("skip_signature"))).lower() == "true"


def _no_token() -> dict[str, Any]:
    return {"token": "", "expires_at": None}


def _application_file(settings: Mapping[str, Any]) -> str:
    """The file of Application Default Credentials. Empty if there is none, or others come first."""
    if any(map(settings.get, (*_ACCOUNTS, "credential_provider"))):
        return ""
    if path := settings.get("application_credentials"):
        return str(path)
    if any(map(_variable, _ACCOUNTS)) or "SERVICE_ACCOUNT" in os.environ:
        return ""
    if path := _variable("application_credentials"):
        return path
    folder = os.environ.get("CLOUDSDK_CONFIG") or os.path.expanduser("~/.config/gcloud")
    path = os.path.join(folder, "application_default_credentials.json")
    return path if os.path.isfile(path) else ""
