"""Azure's blob storage."""

import os
from collections.abc import Collection, Mapping
from typing import Any

from chunkdata.storage.buckets.bucket import Bucket

# The `credential_type` of each option that proves who asks, in obstore's order of preference.
_TYPES = {
    "fabric_session_token": "auto",
    "token": "bearer_token",
    "bearer_token": "bearer_token",
    "account_key": "access_key",
    "access_key": "access_key",
    "master_key": "access_key",
    "federated_token_file": "workload_identity",
    "client_secret": "client_secret",
    "sas_key": "sas_token",
    "sas_token": "sas_token",
    "use_azure_cli": "azure_cli",
}


class AzureBucket(Bucket):
    """Unless told the type of the given credentials, obstore may prefer the environment's."""

    def rival_variables(self) -> Collection[str]:
        given = _in_force(self._given)
        if not (own := _type_of(given)):
            return ()
        variables = {name: os.environ[name] for name in os.environ if name.startswith("AZURE_")}
        is_emulated = "use_emulator" in given | _in_force(variables)  # The emulator heeds no type.
        if is_emulated or given.get("credential_type", own) == "auto":
            return [name for name in variables if _bare(name) in _TYPES]
        return ()

    def _settings(self) -> dict[str, Any]:
        settings, given = super()._settings(), _in_force(self._given)
        if (own := _type_of(given)) and "credential_type" not in given:
            settings["credential_type"] = own
        return settings


def _bare(name: str) -> str:
    return name.lower().removeprefix("azure_").removeprefix("storage_")


def _in_force(options: Mapping[str, Any]) -> dict[str, Any]:
    items = options.items()
    return {_bare(name): value for name, value in items if value and str(value).lower() != "false"}


def _type_of(given: Collection[str]) -> str | None:
    return next((kind for name, kind in _TYPES.items() if name in given), None)
