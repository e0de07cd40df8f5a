"""From an image as a row stores it to its bytes, and from those to pixels, within limits."""

import io
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from http.client import HTTPException
from typing import Any

from chunkdata.errors import BadSample, describe_failure, require
from chunkdata.readers.split_keys import loading_image
from chunkdata.storage.files import File, StorageError, local_file
from chunkdata.storage.retries import may_pass

MOST_FILE_BYTES = 256 << 20
# Pillow knows more, some of which start other programs.
_FORMATS = "JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM"
_TRIES, _PATIENCE_SECONDS = 3, 20


@dataclass(frozen=True)
class WebImage:
    url: str = field(repr=False)


# The bytes of a file, a local path, a remote file, a WebImage, or a Pillow image. A local file goes
# by its path alone, since another machine may train the row from a copy of its own.
StoredImage = Any


def pillow(module: str = "Image") -> Any:
    return require(f"PIL.{module}", "images", "Reading images")


def is_pillow(value: Any) -> bool:
    """Without importing Pillow, which rows of text do not need."""
    return hasattr(value, "getbands")


def unusable(name: str, fault: str, reason: str = "bad_image") -> BadSample:
    return BadSample(f"{name} {fault}. Mend the image, or drop the row.", reason)


def too_large(name: str, size: str, limit: int) -> BadSample:
    return BadSample(
        f"{name} has {size} pixels, and max_image_pixels is {limit:,}. Scale the image down, or "
        "raise that limit.",
        "image_too_large",
    )


@contextmanager
def decoding(name: str) -> Iterator[None]:
    try:
        yield
    except (BadSample, ImportError, MemoryError):
        raise
    except pillow().UnidentifiedImageError:
        raise unusable(name, f"is in none of the formats {', '.join(_formats())}") from None
    except pillow().DecompressionBombError as error:
        raise unusable(
            name, f"is too large ({str(error).rstrip('.')})", "image_too_large"
        ) from None
    except Exception as error:  # Pillow's parsers fail in many ways.
        raise unusable(name, f"is cut or damaged ({describe_failure(error)})") from error


def opened(data: bytes) -> Any:
    """With only its header read."""
    return pillow().open(io.BytesIO(data), formats=_formats())


@cache
def _formats() -> tuple[str, ...]:
    pillow().init()
    return tuple(name for name in _FORMATS if name in pillow().OPEN)


def decoded(stored: StoredImage, name: str, most_pixels: int) -> Any:
    """As transformers loads an image from a path."""
    data = None if is_pillow(stored) else read(stored, name)
    with decoding(name):
        image = stored if data is None else opened(data)
        if image.width * image.height > most_pixels:
            raise unusable(name, "has grown since its header was read")
        if data is None:
            with loading_image:
                image.load()
                image.getexif()
            image = pillow("ImageOps").exif_transpose(image)
        else:  # A copy of a photograph would take 50 MB.
            image.load()
            pillow("ImageOps").exif_transpose(image, in_place=True)
        return image if image.mode == "RGB" else image.convert("RGB")


def read(stored: StoredImage, name: str) -> bytes:
    if isinstance(stored, bytes):
        return stored
    if isinstance(stored, WebImage):
        return _fetched(stored.url, name)
    with reading(stored, name) as file:
        return file.read(0, file.size)


@contextmanager
def reading(stored: str | File, name: str) -> Iterator[File]:
    """A store's failure is none of the row, so only that of a local file becomes a BadSample."""
    try:
        file = local_file(stored, named=True) if isinstance(stored, str) else stored
        if file.size > MOST_FILE_BYTES:
            raise _too_long(name)
        yield file
    except StorageError as error:
        if isinstance(stored, File):
            raise
        raise BadSample(f"{name} is unreadable: {error}", "missing_image") from error


def _too_long(name: str) -> BadSample:
    return unusable(name, f"is a file of over {MOST_FILE_BYTES >> 20} MiB", "image_too_large")


def _fetched(url: str, name: str) -> bytes:
    """With none of the data's own credentials, since a row may name any host.

    It gives up far sooner than a store would: dead links are usual in such data.
    """
    for attempt in range(_TRIES):
        time.sleep(attempt)
        try:
            with urllib.request.urlopen(url, timeout=_PATIENCE_SECONDS) as reply:
                data: bytes = reply.read(MOST_FILE_BYTES + 1)
        except (OSError, HTTPException, ValueError) as error:
            cause = str(error) if isinstance(error, OSError) else type(error).__name__
            is_final = isinstance(error, urllib.error.HTTPError) and not may_pass(error.code)
            if is_final or isinstance(error, ValueError):
                break
        else:
            if len(data) > MOST_FILE_BYTES:
                raise _too_long(name)
            return data
    raise unusable(name, f"cannot be fetched ({cause})", "missing_image")
