"""URLs, and the stores that they name."""

import os
import re
from collections.abc import Mapping
from typing import Any

from chunkdata.storage.buckets.azure import AzureBucket
from chunkdata.storage.buckets.gcs import GoogleBucket
from chunkdata.storage.buckets.s3 import S3Bucket
from chunkdata.storage.buckets.web import Site, split_web_url
from chunkdata.storage.files import StorageError
from chunkdata.storage.stores import Store

# Other spellings, and the name under which `storage_options` may hold each one's options.
_SCHEMES = {
    "s3": "s3",
    "s3a": "s3",
    "gs": "gs",
    "gcs": "gs",
    "az": "az",
    "abfs": "az",
    "abfss": "az",
    "hf": "hf",
    "http": "https",
    "https": "https",
}


def resolve(path: str | os.PathLike[str], mounts: Mapping[Any, str] | None = None) -> str:
    """A URL, or an absolute local path."""
    text = os.fspath(path)
    if match := re.match(r"([A-Za-z][A-Za-z0-9+]+):(//?)", text):
        scheme, rest = match[1].lower(), text[match.end() :]
        if scheme in _SCHEMES:  # pathlib turns s3://bucket into s3:/bucket
            return f"{'gs' if scheme == 'gcs' else scheme}://{rest}"
        if scheme == "file":
            text = "/" + rest.lstrip("/")
        elif match[2] == "//":
            raise StorageError(
                f"{text} has an unknown scheme. Use s3://, gs://, az://, hf://, https:// or a "
                "local path."
            )
    text = os.path.abspath(os.path.expanduser(text))
    prefixes = {resolve(prefix): url for prefix, url in (mounts or {}).items()}
    for prefix in sorted(prefixes, key=len, reverse=True):
        if text == prefix or text.startswith(os.path.join(prefix, "")):
            rest = text[len(prefix) :].replace(os.sep, "/").lstrip("/")
            return resolve(f"{prefixes[prefix].rstrip('/')}/{rest}")
    return text


def is_url(path: str) -> bool:
    """For a result of `resolve`."""
    return path.partition("://")[0] in _SCHEMES


def split_url(url: str) -> tuple[str, str]:
    """The root of its store, and the key in it."""
    scheme, _, rest = url.partition("://")
    if scheme == "hf":
        from chunkdata.storage.hub import split_hub_url  # huggingface_hub is slow to import

        return split_hub_url(url)
    if _SCHEMES[scheme] == "https":
        return split_web_url(url)
    bucket, _, key = rest.partition("/")
    return f"{scheme}://{bucket}", key.rstrip("/")


def single_slashes(path: str) -> str:
    """What a careless join may have meant. A web server decides that for itself."""
    scheme, _, rest = path.partition("://")
    if _SCHEMES.get(scheme, "https") == "https":
        return path
    return f"{scheme}://{re.sub('//+', '/', rest)}"


def open_store(root: str, storage_options: Mapping[str, Any] | None) -> Store:
    scheme = _SCHEMES[root.partition("://")[0]]
    options = {key: value for key, value in (storage_options or {}).items() if key not in _SCHEMES}
    for key, value in (storage_options or {}).items():
        if _SCHEMES.get(key) == scheme:
            options.update(value)
    if scheme == "hf":
        from chunkdata.storage.hub import Repository

        return Repository(root, options)
    kinds = {"https": Site, "s3": S3Bucket, "gs": GoogleBucket, "az": AzureBucket}
    return kinds[scheme](root, options)


def refuse_shared_secrets(urls: list[str], options: Mapping[str, Any]) -> None:
    """Several services take these two, and one would be sent the token of another."""
    schemes = sorted({_SCHEMES[url.partition("://")[0]] for url in urls})
    if len(schemes) > 1 and (
        names := [name for name in ("token", "endpoint") if options.get(name)]
    ):
        raise StorageError(
            f"storage_options gives {' and '.join(names)} to each of {', '.join(schemes)}. Put the "
            f'options of each scheme under its name, as in {{"{schemes[0]}": {{...}}}}.'
        )
