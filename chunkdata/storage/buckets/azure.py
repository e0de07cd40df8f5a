"""Azure's blob storage."""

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
    def _settings(self) -> dict[str, Any]:
        """Unless told their type, obstore may prefer the environment's credentials to these."""
        settings = super()._settings()
        given = {
            name.lower().removeprefix("azure_").removeprefix("storage_")
            for name, value in settings.items()
            if value and str(value).lower() != "false"
        }
        types = [kind for name, kind in _TYPES.items() if name in given]
        if types and "credential_type" not in given:
            settings["credential_type"] = types[0]
        return settings
