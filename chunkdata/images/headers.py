"""An image's size from its header, and from its last bytes whether the file is whole."""

from contextlib import suppress
from typing import Any

from chunkdata.errors import BadSample
from chunkdata.images.decoding import (
    StoredImage,
    decoded,
    decoding,
    is_pillow,
    opened,
    pillow,
    read,
    reading,
    too_large,
)
from chunkdata.images.reference import ImageSize
from chunkdata.storage.files import File

_END_BYTES = 64 << 10
_JPEG, _PNG = b"\xff\xd8\xff", b"\x89PNG"
_ENDINGS = {"JPEG": b"\xff\xd9", "MPO": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82", "GIF": b";"}
# A PNG may say after its pixels which way is up.
_LATE_ORIENTATIONS = b"eXIf", b"Raw profile type exif", b"XML:com.adobe.xmp"
_ORIENTATION, _SIDEWAYS = 0x0112, (5, 6, 7, 8)


def size_of(stored: StoredImage, name: str, most_pixels: int) -> ImageSize:
    """Decodes only an image whose ends leave a doubt. Raises BadSample."""
    is_file = not is_pillow(stored)
    image, tail = _ends(stored, name) if is_file else (stored, b"")
    width, height = image.size
    if width * height > most_pixels:
        raise too_large(name, f"{width} x {height}", most_pixels)
    if is_file and _is_plain(image, tail):
        with decoding(name):
            # Not a PNG's own method, which decodes it.
            is_sideways = pillow().Image.getexif(image).get(_ORIENTATION) in _SIDEWAYS
        if not is_sideways:
            return width, height
        if image.format in ("JPEG", "MPO", "PNG", "WEBP"):  # Others turn themselves, or may.
            return height, width
    size: ImageSize = decoded(stored, name, most_pixels).size
    return size


def _ends(stored: StoredImage, name: str) -> tuple[Any, bytes]:
    """The image with its header read, and its last bytes."""
    if isinstance(stored, str | File):
        with reading(stored, name) as file:
            data = file.read(0, file.size if file.size <= 2 * _END_BYTES else _END_BYTES)
            if len(data) < file.size and (image := _from_start(data, name)):
                return image, file.read(file.size - _END_BYTES, file.size)
            data += file.read(len(data), file.size)
    else:
        data = read(stored, name)
    with decoding(name):
        return opened(data), data[-_END_BYTES:]


def _from_start(data: bytes, name: str) -> Any:
    """None if it takes more of the file."""
    with suppress(BadSample), decoding(name):
        return opened(data) if data.startswith((_JPEG, _PNG)) else None
    return None


def _is_plain(image: Any, tail: bytes) -> bool:
    """Cameras append data to whole files too, so another ending does not prove a cut."""
    if image.format == "PNG" and "exif" not in image.info:
        late = tail[max(0, tail.rfind(b"IDAT")) :]
        if any(mark in late for mark in _LATE_ORIENTATIONS):
            return False
    return tail.rstrip(b"\0\r\n ").endswith(_ENDINGS.get(image.format, b""))
