"""What a row holds beside its conversation: verdicts, media, documents, tools and numbers."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from chunkdata.chat.shapes.meanings import (
    LOGP_MEANINGS,
    REQUEST_OPTIONS,
    WEIGHT_MEANINGS,
    Cells,
)
from chunkdata.chat.shapes.sample import Sample, messages_of, texts_of
from chunkdata.chat.shapes.tools import read_tools, restore_integers
from chunkdata.chat.shapes.values import (
    maybe_parsed,
    parsed,
    read_flag,
    read_weight,
    unexpected,
)
from chunkdata.errors import Doubtful

# In these, a label that is false marks a bad answer. Elsewhere it may be a class.
_KTO_SHAPES = ("prompt_completion", "messages", "sharegpt")
VERDICT_MEANINGS = ("kto_tag", "label")
_PLACEHOLDER = re.compile(r"<\|?(image|img|video|audio)[\w ]{0,12}\|?>", re.IGNORECASE)


def add_verdict(sample: Sample, cells: Cells) -> None:
    """Beside a kto_tag, or beside a pair, a label means something else."""
    given = {meaning: cells.pop(meaning) for meaning in VERDICT_MEANINGS if meaning in cells}
    if given and not sample.chosen:
        meaning = next(iter(given))
        sample.desirable = read_flag(given[meaning])
        if sample.desirable is None:
            raise unexpected(cells.names[meaning], "true or false", given[meaning])


def refuse_marked(sample: Sample, cells: Cells) -> None:
    """Refuses an answer that its row marks as bad."""
    for meaning in ("kto_tag", *WEIGHT_MEANINGS, "label"):
        if meaning not in cells or (flag := read_flag(cells[meaning])) is None:
            continue
        is_kto = sample.format in _KTO_SHAPES and (cells[meaning] is False or sample.is_answered)
        if flag:
            del cells[meaning]
        elif meaning != "label" or is_kto:
            raise Doubtful(
                f"{cells.names[meaning]} is {str(cells[meaning]).lower()}, which marks this answer "
                "as one not to imitate. Drop such rows in a transform, or use Unpaired for KTO. "
                f'If it means something else, pass columns={{"{meaning}": None}}.',
                "undesirable",
            )


def refuse_media(sample: Sample, cells: Cells) -> None:
    """Refuses a row whose text stands in for media that lie beside it."""
    keys = [key for key in cells.unread if key.rstrip("s") in ("image", "video", "audio")]
    names = [key for key in keys if any(cells.unread[key])]
    media = cells.get("media")
    media = maybe_parsed(media) if isinstance(media, str) else media
    if isinstance(media, list | tuple | np.ndarray) and all(each is None for each in media):
        del cells["media"]
    elif media is not None:
        names += [cells.names["media"]] * any(map(_PLACEHOLDER.search, texts_of(sample)))
    if names:
        raise Doubtful(
            f"this row has media in {names[0]!r}, and would be trained without them. Drop such "
            "rows in a transform, or give the media as parts of messages: images to a task that "
            "has the model's processor, and others to a renderer= that handles them.",
            "media",
        )


def add_documents(sample: Sample, cells: Cells, are_wanted: bool) -> None:
    """A context is the input of a prompt. Where no prompt has taken it, it is a document."""
    documents, name = cells.pop("documents", None), cells.names.get("input", "")
    if name == cells.names.get("documents"):
        documents = cells.pop("input", None)
    elif name.lower() == "context" and not are_wanted:
        cells.pop("input", None)
    sample.documents = maybe_parsed(documents)


def add_tools(sample: Sample, cells: Cells) -> None:
    sample.tools = read_tools(cells.pop("tools", None))
    add_message_tools(sample, cells)
    if sample.tools:
        restore_integers(messages_of(sample), sample.tools)


def add_config(sample: Sample, cells: Cells) -> None:
    config = parsed(cells.pop("generation_config", None), "generation_config") or {}
    if not isinstance(config, Mapping):
        raise unexpected("generation_config", "an object", config)
    options = {name: cells.pop(name) for name in REQUEST_OPTIONS if name in cells}
    sample.generation_config = {**config, **options} or None


def add_numbers(sample: Sample, cells: Cells) -> None:
    """One that cannot be used stays in `cells`, and so makes its row doubtful."""
    if sample.rejected and "margin" in cells:
        with suppress(TypeError, ValueError, OverflowError):
            if math.isfinite(float(cells["margin"])):
                sample.margin = float(cells.pop("margin"))
    if sample.rejected and not cells.keys().isdisjoint(LOGP_MEANINGS):
        with suppress(KeyError, TypeError, ValueError, OverflowError):
            chosen, rejected = (float(cells[meaning]) for meaning in LOGP_MEANINGS)
            if math.isfinite(chosen + rejected) and max(chosen, rejected) <= 0:
                sample.reference_logps = chosen, rejected
                del cells["ref_chosen_logps"], cells["ref_rejected_logps"]
    for meaning in WEIGHT_MEANINGS:
        if meaning in cells and (weight := read_weight(cells[meaning])):
            sample.weight = weight * (sample.weight or 1)
            del cells[meaning]


def add_message_tools(sample: Sample, cells: Cells) -> None:
    """Some formats define the tools on the system message. Templates take them beside it."""
    for value in cells.unread.pop("tools", []) + cells.unread.pop("functions", []):
        known = sample.tools or []
        more = [tool for tool in read_tools(value or None) or () if tool not in known]
        sample.tools = known + more or None
