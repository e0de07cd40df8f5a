"""PIL images as compressed bytes that decode to the same pixels."""

import io
import sys
from typing import Any

from chunkdata.errors import BadSample

_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


def is_image(value: object) -> bool:
    module = sys.modules.get("PIL.Image")
    return module is not None and isinstance(value, module.Image)


def compress(image: Any) -> bytes:
    """The image's own file if it is unchanged, and otherwise a lossless encoding."""
    try:
        return _original(image) or _lossless(image)
    except (OSError, ValueError) as error:
        raise BadSample(f"this {image.mode} image cannot be read or stored ({error}).") from error


def _original(image: Any) -> bytes | None:
    stream, decoded = getattr(image, "fp", None), not getattr(image, "tile", None)
    try:
        if stream is not None and not stream.closed:
            position = stream.tell()
            stream.seek(0)
            data: bytes = stream.read()
            stream.seek(position)
        else:
            with open(getattr(image, "filename", ""), "rb") as stream:
                data = stream.read()
        original = sys.modules["PIL.Image"].open(io.BytesIO(data))
    except OSError:  # It was drawn in memory, or its file is gone.
        return None
    if (original.size, original.mode, 0) != (image.size, image.mode, image.tell()):
        return None
    # Only decoded pixels can have been changed in place.
    same = not decoded or (
        original.tobytes() == image.tobytes() and original.getpalette() == image.getpalette()
    )
    return data if same else None


def _lossless(image: Any) -> bytes:
    buffer = io.BytesIO()
    if image.mode in _PNG_MODES:
        image.save(buffer, "PNG", compress_level=1)
    else:
        image.save(buffer, "TIFF", compression="tiff_adobe_deflate")
    return buffer.getvalue()
