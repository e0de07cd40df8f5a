"""How an image goes through a template.

In a skeleton it is a constant: its marker and the processor's texts around that, as JSON in hex.
The template sees a bare part, and writes the marker. Those texts are then put around it.
"""

import json
import re
from collections.abc import Iterable
from typing import Any

from chunkdata.chat.jinja.marks import IMAGE
from chunkdata.errors import BadSample

SPELLED_IMAGE = f"{IMAGE}[0-9a-f]+~"
_SPELLED = re.compile(f"{IMAGE}([0-9a-f]+)~")

Extents = dict[int, tuple[int, int]]  # of messages in a template's output


class _ImagePart(dict[str, str]):
    def __init__(self, spelled: str) -> None:
        super().__init__(type="image")
        before, self.marker, after = json.loads(bytes.fromhex(spelled))
        self.framed = before + self.marker + after


def spell_image(part: dict[str, Any]) -> str:
    # A row cannot hold a tuple, so this is none of its own parts.
    if part["type"] != "image" or not isinstance(part.get("written"), tuple):
        raise BadSample(
            "A message holds media. For images, give SFT, Preference or Prompts the model's "
            "processor in place of its tokenizer. Remove video and audio, or give a renderer= "
            "that handles them.",
            "media",
        )
    return f"{IMAGE}{json.dumps(part['written']).encode().hex()}~"


def has_image(text: str) -> bool:
    return bool(_SPELLED.search(text))


def as_parts(text: str) -> list[dict[str, str]]:
    return [
        _ImagePart(piece) if number % 2 else {"type": "text", "text": piece}
        for number, piece in enumerate(_SPELLED.split(text))
        if piece
    ]


def with_frames(output: str, messages: list[dict[str, Any]]) -> str:
    lists = (each["content"] for each in messages if isinstance(each.get("content"), list))
    images = [part for parts in lists for part in parts if isinstance(part, _ImagePart)]
    if not images:
        return output
    first, *others = output.split(images[0].marker)
    if len(others) != len(images):
        raise BadSample(
            f"The chat template writes {len(others)} image markers for this row's {len(images)} "
            "images. Use the processor's own, and keep images in the user's messages.",
            "chat_template",
        )
    return first + "".join(part.framed + text for part, text in zip(images, others, strict=True))


def with_images(extents: Extents, contents: Iterable[str], output: str) -> Extents:
    """The extents, widened to take in the images that are spelled in each message's content."""
    extents, end = dict(extents), 0
    for message, content in enumerate(contents):
        for image in map(_ImagePart, _SPELLED.findall(content)):
            start = output.index(image.marker, end)
            end = start + len(image.marker)
            first, last = extents.get(message, (start, end))
            extents[message] = min(first, start), max(last, end)
    return extents
