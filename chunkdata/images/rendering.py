"""Conversations with images, rendered to the ids that their processor would give.

The template writes one marker for each image, inside whatever text the processor puts around it.
Once that is tokenized, each marker gives way to its image's tokens.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkdata.chat.renderer import Conversation, ConversationRenderer, Rendered, Span
from chunkdata.errors import BadSample
from chunkdata.images.processor import ImageTokens, Processor
from chunkdata.images.reference import Reference
from chunkdata.images.rows import image_parts
from chunkdata.reporting import Tally

# Of one sequence: where each image's tokens begin.
Images = Sequence[tuple[int, Reference]]


def render_with_images(
    processor: Processor,
    renderer: ConversationRenderer,
    conversations: Sequence[Conversation],
    tally: Tally,
    generation_prompt: bool,
) -> list[Rendered | BadSample]:
    marked, images, refused = [], [], {}
    for number, conversation in enumerate(conversations):
        own = [part["image"] for part in image_parts(conversation.messages)]
        try:
            tokens = processor.tokens_of(own) if own else []
        except BadSample as error:
            refused[number] = error
            continue
        marked.append(_marked(conversation, processor.marker, tokens))
        images.append([replace(a, ids=b.ids) for a, b in zip(own, tokens, strict=True)])
    results = renderer.render_all(marked, tally, generation_prompt=generation_prompt)
    bos = renderer.tokenizer.bos_id if renderer.tokenizer.adds_bos else None
    for number, (result, own) in enumerate(zip(results, images, strict=True)):
        if isinstance(result, Rendered):
            results[number] = _expanded(_with_bos(result, bos), processor.marker_id, own)
    for number, refusal in refused.items():
        results.insert(number, refusal)
    return results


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
