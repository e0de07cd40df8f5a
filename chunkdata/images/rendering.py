"""Conversations with images, rendered to the ids that their processor would give.

The template writes one marker for each image, inside whatever text the processor puts around it.
Once that is tokenized, each marker gives way to its image's tokens.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkdata.chat.renderer import (
    Conversation,
    ConversationRenderer,
    Rendered,
    Span,
    render_together,
)
from chunkdata.errors import BadSample
from chunkdata.images.processor import ImageTokens, Processor
from chunkdata.images.reference import Reference
from chunkdata.images.rows import image_parts
from chunkdata.tally import Tally

# Of one sequence: where each image's tokens begin.
Images = Sequence[tuple[int, Reference]]


def render_with_images(
    processor: Processor,
    renderer: ConversationRenderer,
    conversations: Sequence[Conversation],
    tally: Tally,
    generation_prompt: bool,
) -> list[Rendered | BadSample]:
    bos = renderer.tokenizer.bos_id if renderer.tokenizer.adds_bos else None

    def mark(conversation: Conversation) -> tuple[Conversation, list[Reference]]:
        images = [part["image"] for part in image_parts(conversation.messages)]
        tokens = processor.tokens_of(images) if images else []
        images = [replace(image, ids=own.ids) for image, own in zip(images, tokens, strict=True)]
        return _marked(conversation, processor.marker, tokens), images

    def expand(marked: list[tuple[Conversation, list[Reference]]]) -> list[Rendered | BadSample]:
        chats = [conversation for conversation, _ in marked]
        results = renderer.render_all(chats, tally, generation_prompt=generation_prompt)
        return [
            _expanded(_with_bos(result, bos), processor.marker_id, images)
            if isinstance(result, Rendered)
            else result
            for result, (_, images) in zip(results, marked, strict=True)
        ]

    return render_together(conversations, mark, expand)


def _marked(conversation: Conversation, marker: str, tokens: list[ImageTokens]) -> Conversation:
    if not tokens:
        return conversation
    waiting = iter(tokens)

    def mark(part: dict[str, Any]) -> dict[str, Any]:
        if part["type"] != "image":
            return part
        before, _, after = next(waiting)
        return {"type": "image", "written": (before, marker, after)}

    messages = [
        each
        if isinstance(parts := each["content"], str)
        else each | {"content": [*map(mark, parts)]}
        for each in conversation.messages
    ]
    return replace(conversation, messages=messages)


def _with_bos(rendered: Rendered, bos: int | None) -> Rendered:
    """Unlike a tokenizer, a processor adds it where its template has none."""
    if bos is None or rendered.ids[0] == bos:
        return rendered
    types = rendered.token_types
    return replace(
        rendered,
        ids=np.insert(rendered.ids, 0, bos),
        token_types=np.insert(types, 0, types[0]),
        spans=[Span(message, start + 1, stop + 1) for message, start, stop in rendered.spans],
    )


def _expanded(rendered: Rendered, marker: int, images: list[Reference]) -> Rendered | BadSample:
    places = np.flatnonzero(rendered.ids == marker)
    if len(places) != len(images):
        return BadSample(
            f"The chat template writes {len(places)} image markers for this row's {len(images)} "
            "images. Most show images only in a user's message: move them there.",
            "chat_template",
        )
    if not images:
        return rendered
    sizes = np.ones(len(rendered.ids), np.int64)
    sizes[places] = [len(image.ids) for image in images]
    moved = [0, *sizes.cumsum().tolist()]
    ids, placed = rendered.ids.repeat(sizes), []
    for place, image in zip(places.tolist(), images, strict=True):
        ids[moved[place] : moved[place + 1]] = image.ids
        placed.append((moved[place], image))
    spans = [Span(message, moved[start], moved[stop]) for message, start, stop in rendered.spans]
    types = rendered.token_types.repeat(sizes)
    return replace(rendered, ids=ids, spans=spans, token_types=types, images=placed)


def before_cut(images: Images, length: int) -> tuple[Images, int]:
    """The images that are whole within this length, and a length that cuts none."""
    whole = [(start, image) for start, image in images if start + len(image.ids) <= length]
    return whole, min([length, *(start for start, _ in images[len(whole) :])])


def mark_images(images: Images, flags: NDArray[np.uint8], flag: int) -> None:
    for start, image in images:
        flags[start : start + len(image.ids)] |= flag
