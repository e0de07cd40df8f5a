"""What stands for an image in a row: where its bytes are, and its size. It holds no pixels."""

import io
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from http.client import HTTPException
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from chunkdata.errors import BadSample, describe_failure, require
from chunkdata.readers.pieces import Origin
from chunkdata.readers.split_keys import loading_image
from chunkdata.storage.files import File, StorageError, local_file
from chunkdata.storage.stores import may_pass

Size = tuple[int, int]  # width and height, once the image stands upright

MOST_FILE_BYTES = 256 << 20
# Pillow knows more, some of which start other programs.
_FORMATS = "JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM"
_TRIES, _PATIENCE_SECONDS = 3, 20


@dataclass(frozen=True)
class WebImage:
    url: str = field(repr=False)


# The bytes of a file, a local path, a remote file, a WebImage, or a Pillow image. A local file goes
# by its path alone, since another machine may train the row from a copy of its own.
Source = Any


@dataclass(frozen=True, eq=False)
class Reference:
    source: Source = field(repr=False)
    size: Size
    name: str  # for messages
    origin: Origin  # of its row
    on_error: str = field(default="raise", repr=False)
    # The tokens that the processor gives it in its conversation.
    ids: NDArray[np.int32] = field(default_factory=lambda: np.zeros(0, np.int32), repr=False)

    @property
    def nbytes(self) -> int:
        """What it keeps in memory."""
        if hasattr(self.source, "getbands"):
            return self.size[0] * self.size[1] * 4
        return len(self.source) if isinstance(self.source, bytes) else 0

    def open(self) -> Any:
        """As a Pillow image, upright and in RGB. Raises BadSample."""
        image = decoded(self.source, self.name, self.size[0] * self.size[1])
        if image.size != self.size:
            raise unusable(self.name, "has changed since its header was read")
        return image


class Placed(NamedTuple):
    """An image in a batch. Its tokens begin at `input_ids[row, column]`."""

    row: int
    column: int
    image: Reference


def pillow(module: str = "Image") -> Any:
    return require(f"PIL.{module}", "images", "Reading images")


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


def decoded(source: Source, name: str, most_pixels: int) -> Any:
    """As transformers loads an image from a path."""
    data = None if hasattr(source, "getbands") else read(source, name)
    with decoding(name):
        image = source if data is None else opened(data)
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


def read(source: Source, name: str) -> bytes:
    if isinstance(source, bytes):
        return source
    if isinstance(source, WebImage):
        return _fetched(source.url, name)
    with reading(source, name) as file:
        return file.read(0, file.size)


@contextmanager
def reading(source: str | File, name: str) -> Iterator[File]:
    """A store's failure is none of the row, so only that of a local file becomes a BadSample."""
    try:
        file = local_file(source, named=True) if isinstance(source, str) else source
        if file.size > MOST_FILE_BYTES:
            raise _too_long(name)
        yield file
    except StorageError as error:
        if isinstance(source, File):
            raise
        raise BadSample(f"{name} is unreadable: {error}", "missing_image") from error


def _too_long(name: str) -> BadSample:
    return unusable(name, f"is a file of over {MOST_FILE_BYTES >> 20} MiB", "image_too_large")


def _fetched(url: str, name: str) -> bytes:
    """With none of the data's own credentials, since a row may name any host."""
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
