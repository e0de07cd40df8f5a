"""Objects with a Content-Encoding. They are read as stored, and readers unpack them."""

import re
import zlib
from contextlib import suppress

from chunkdata.storage.codecs import codec_of
from chunkdata.storage.files import StorageError

# Readers know these by their first bytes, except in bare tokens and in an index.
_KNOWN, _OTHERS = {"gzip", "x-gzip", "zstd"}, {"br", "deflate", "compress"}
_NEVER_UNPACKED = (".bin", ".idx", ".npy", "/index.json", "/chunkdata.json")
_MAGIC_BYTES = 16


def check_encoding(url: str, header: str, head: bytes) -> None:
    """Refuse what a reader would take for other content. `head` starts the object, or is empty."""
    encodings = set(re.findall(r"[\w-]+", header.lower()))
    is_known = encodings & _KNOWN
    if encodings & _OTHERS or (is_known and url.lower().endswith(_NEVER_UNPACKED)):
        cause = "so its content cannot be read by ranges"
    elif is_known and (codec := _inner_codec(head)):
        cause = f"on top of its own compression with {codec}"
    else:
        return
    raise StorageError(
        f"{url} is stored with Content-Encoding: {header}, {cause}. Upload it again without that "
        "encoding."
    )


def _inner_codec(head: bytes) -> str | None:
    """`gcloud storage cp -Z` also packs files that are compressed already."""
    with suppress(zlib.error):  # The reader reports damage.
        return codec_of(zlib.decompressobj(16 + zlib.MAX_WBITS).decompress(head, _MAGIC_BYTES))
    return None
