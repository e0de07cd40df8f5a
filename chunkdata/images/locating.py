"""From what a row says of an image to a reference. A path in a row is data, and is not trusted."""

import base64
import os
import posixpath
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import unquote

from chunkdata.arguments import check_choice, check_int
from chunkdata.chat.shapes.sample import Sample, messages_of
from chunkdata.chat.shapes.values import printed_by_python
from chunkdata.errors import BadSample
from chunkdata.images.decoding import (
    StoredImage,
    WebImage,
    decoded,
    decoding,
    is_pillow,
    opened,
    pillow,
    read,
    reading,
    too_large,
    unusable,
)
from chunkdata.images.reference import ImageSize, Reference
from chunkdata.images.rows import BASE64, image_parts, stored_in
from chunkdata.readers.origins import Origin
from chunkdata.storage.access import Access
from chunkdata.storage.concurrency import overlapped
from chunkdata.storage.files import File, Path
from chunkdata.storage.stores import brief
from chunkdata.storage.urls import is_url, resolve

MOST_PIXELS = 64_000_000

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+]+)://")
# In the Hub's cache, each file of a snapshot is a link into the folder of blobs.
_SNAPSHOT = re.compile(r"(.*/datasets--[^/]+)/snapshots/[^/]+")
_LONGEST_PATH = 4096

_END_BYTES = 64 << 10
_JPEG, _PNG = b"\xff\xd8\xff", b"\x89PNG"
_ENDINGS = {"JPEG": b"\xff\xd9", "MPO": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82", "GIF": b";"}
# A PNG may say after its pixels which way is up.
_LATE_ORIENTATIONS = b"eXIf", b"Raw profile type exif", b"XML:com.adobe.xmp"
_ORIENTATION, _SIDEWAYS = 0x0112, (5, 6, 7, 8)


class ImageOptions(NamedTuple):
    root: str | None
    fetch_urls: bool
    most_pixels: int

    @classmethod
    def of(cls, root: Path | None, fetch_urls: bool, most_pixels: int) -> "ImageOptions":
        check_choice("fetch_urls", fetch_urls, (False, True))
        limit = check_int("max_image_pixels", most_pixels)
        return cls(None if root is None else resolve(root), fetch_urls, limit)


class Locator:
    """For some rows of one block."""

    def __init__(self, options: ImageOptions, on_error: str, access: Access | None) -> None:
        root, self.fetch_urls, self.most_pixels = options
        self.on_error, self.access = on_error, access or Access()
        self.image_root = root and (resolve(root, self.access.mounts).rstrip("/") or "/")
        self._real_folders: dict[str, str] = {}

    def refer(self, samples: Sequence[tuple[Sample, Origin]]) -> list[BadSample | None]:
        """Puts a reference in each image part, and gives each sample's fault."""
        roots = {self._root(origin) for _, origin in samples}
        if self.fetch_urls or any(map(is_url, roots)):
            return overlapped(self._refer, samples)
        return [*map(self._refer, samples)]

    def _refer(self, pair: tuple[Sample, Origin]) -> BadSample | None:
        sample, origin = pair
        try:
            for number, part in enumerate(image_parts(messages_of(sample)), 1):
                stored, name = self._stored(part["image"], f"image {number}", origin)
                size = _size_of(stored, name, self.most_pixels)
                part["image"] = Reference(stored, size, name, origin, self.on_error)
        except BadSample as error:
            return error
        return None

    def _root(self, origin: Origin) -> str:
        if self.image_root is not None:
            return self.image_root
        return os.path.dirname(origin.source) if _is_in_file(origin) else os.getcwd()

    def _stored(self, given: Any, name: str, origin: Origin) -> tuple[StoredImage, str]:
        value = stored_in(given)
        if isinstance(value, bytes | bytearray | memoryview):
            return bytes(value), name
        if is_pillow(value):
            return value, name
        if not isinstance(value, str | os.PathLike):
            raise BadSample(
                f"{name} must be a path, a data URL, a file's bytes or a Pillow image, not "
                f"{repr(given)[:80]}. Mend the row with a transform.",
                "bad_image",
            )
        text = os.fspath(value)
        if encoded := BASE64.match(text):
            try:
                return base64.b64decode(text[encoded.end() :] + "=="), name
            except ValueError as error:
                raise unusable(name, f"is not valid base64 ({error})") from None
        if text.lower().startswith(("http://", "https://")):
            name = f"{name} ({brief(text)[:200]!r})"
            if not self.fetch_urls:
                raise BadSample(
                    f"{name} is a URL. Download the images, or pass fetch_urls=True to the task if "
                    "you trust the data to name hosts.",
                    "image_url",
                )
            return WebImage(text), name
        name = f"{name} ({text[:200]!r})"
        if len(text) > _LONGEST_PATH or "\0" in text:
            raise unusable(name, "is neither a path nor an image")
        if text.startswith("['") and text.endswith("']"):
            raise printed_by_python(name)
        if text.lower().startswith("file://"):
            text = unquote(text[len("file://") :]).removeprefix("localhost")
        is_feature = isinstance(given, Mapping) and given.keys() == {"bytes", "path"}
        if is_feature and self.image_root is None and not _is_in_file(origin):
            # The user's own Dataset opens these files whenever it is indexed.
            return self._existing(os.path.abspath(text), name, os.getcwd()), name
        root = self._root(origin)
        find = self._remote if is_url(root) else self._local
        try:
            return find(text, name, root), name
        except BadSample as error:
            # As Windows writes it, or with the space that follows a comma in a table.
            plain = text.strip().replace("\\", "/")
            if error.reason != "missing_image" or plain == text:
                raise
        return find(plain, name, root), name

    def _local(self, text: str, name: str, root: str) -> str:
        if _SCHEME.match(text) or "\0" in text:
            raise _outside(name, root)
        folder, last = os.path.split(os.path.join(root, text))
        path = os.path.normpath(os.path.join(self._real(folder), last))
        path = os.path.realpath(path) if os.path.islink(path) else path
        allowed = [self._real(root)]
        if snapshot := _SNAPSHOT.match(allowed[0]):
            allowed.append(self._real(os.path.join(snapshot[1], "blobs")))
        if not path.startswith(tuple(os.path.join(each, "") for each in allowed)):
            raise _outside(name, root)
        return self._existing(path, name, root)

    def _real(self, folder: str) -> str:
        if folder not in self._real_folders:
            self._real_folders[folder] = os.path.realpath(folder)
        return self._real_folders[folder]

    @staticmethod
    def _existing(path: str, name: str, root: str) -> str:
        if not os.path.isfile(path):
            raise _missing(name, root)
        return path

    def _remote(self, text: str, name: str, root: str) -> StoredImage:
        text = text.removeprefix(f"{root}/")
        relative = posixpath.normpath(text)
        if _SCHEME.match(text) or relative.split("/")[0] in ("", ".", ".."):
            raise _outside(name, root)
        if (file := self.access.beside(root, relative)) is None:
            raise _missing(name, root)
        return file


def _is_in_file(origin: Origin) -> bool:
    return os.path.isabs(origin.source) or is_url(origin.source)


def _outside(name: str, root: str) -> BadSample:
    return BadSample(
        f"{name} is not under {brief(root)}, or links out of it. Pass a folder that holds the "
        "images as image_root= to the task.",
        "image_outside_root",
    )


def _missing(name: str, root: str) -> BadSample:
    return BadSample(
        f"{name} is missing. Relative paths start at {brief(root)}; for another folder, pass "
        "image_root= to the task. Letter case counts.",
        "missing_image",
    )


def _size_of(stored: StoredImage, name: str, most_pixels: int) -> ImageSize:
    """From its header. It is decoded only if its ends leave a doubt. Raises BadSample."""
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
