"""A model's small files, such as its tokenizer's, in the Hub's own cache."""

import os
from contextlib import suppress
from functools import partial

import huggingface_hub.utils
from huggingface_hub import constants, errors

from chunkdata.storage.hub.answers import branch_seconds, shared
from chunkdata.storage.hub.faults import NotFound, asking
from chunkdata.storage.retries import Retries

# Shorter than for data: a job that cannot get its tokenizer has no work to lose yet.
_DOWNLOAD_RETRY_SECONDS = 90


def download(repository: str, name: str, *, usual: bool) -> str | None:
    """The path of a model's file in the Hub's cache. None if the model has no such file.

    Offline, the cache may not know. That is an error if the file is `usual`; else it is absent.
    """

    def attempt() -> str | None:
        with suppress(NotFound), asking(f"{repository}/{name}"):
            try:
                return huggingface_hub.hf_hub_download(repository, name)
            except errors.LocalEntryNotFoundError as error:  # The Hub did not say.
                if huggingface_hub.try_to_load_from_cache(repository, name) is not None:
                    return None  # It did earlier.
                if not constants.HF_HUB_OFFLINE:
                    raise error.__cause__ or error from None
                if usual:
                    raise FileNotFoundError(
                        f"{name} is not in the cache, and HF_HUB_OFFLINE is set, so its special "
                        "tokens are unknown. Load the tokenizer once while online."
                    ) from None
        return None

    def is_here(path: str | None) -> bool:
        return path is None or os.path.isfile(path)

    question = [constants.ENDPOINT, str(constants.HF_HUB_CACHE), repository, name]
    seconds = 0 if constants.HF_HUB_OFFLINE else branch_seconds()
    ask = partial(shared, question, attempt, seconds, is_here)
    path: str | None = Retries({}, _DOWNLOAD_RETRY_SECONDS).run(ask)
    return path
