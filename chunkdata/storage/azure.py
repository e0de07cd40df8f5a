"""Azure's blob storage."""

import re
from typing import Any

from chunkdata.storage.buckets import Bucket

# The settings that prove who asks, or choose how to. Each has several spellings.
_CREDENTIAL = (
    r"(azure_)?(storage_)?((account|access|master|sas)_key|(sas_|bearer_|fabric_session_)?token"
    r"|client_secret|federated_token_file|use_azure_cli|credential_(type|provider))"
)


class AzureBucket(Bucket):
    def _overruled(self, settings: dict[str, Any]) -> list[str]:
        given = [name.lower() for name, value in settings.items() if value]
        # A type alone chooses among the environment's credentials.
        own = [name for name in given if re.fullmatch(_CREDENTIAL, name) and "_type" not in name]
        return [f"(?=azure_){_CREDENTIAL}"] if own else []
