"""What of a sample decides its side of a split: its prompt, else its text, else all of it.

Each is brought to one form, so that neither ids nor the file's format move it.
"""

import json
import os
import re
import threading
import zlib
from collections.abc import Mapping
from contextlib import suppress
from itertools import product
from typing import Any

import numpy as np
import torch

from chunkdata.hashing import digest

# A Pillow image that a user has opened reads its file on first use, and rows may share one.
loading_image = threading.Lock()

_CONVERSATIONS = ("messages", "conversations", "conversation", "contents", "history")
_PROMPTS = ("instruction", "prompt", "question", "problem", "query")
# One instruction may serve a whole data set, whose rows differ in these.
_INPUTS = (
    *("input", "context", "passage", "article", "document"),
    *map("".join, product(("image", "img"), ("", "_url", "_path", "_file"), ("", "s"))),
)
_SIDES = ("chosen", "chosen_messages"), ("rejected", "rejected_messages")
_TEXTS = ("text", "content", "contents", "raw_content", "txt", "code", "body", "input_ids")
_ASKERS = ("user", "human", "prompter")
_FIRST_TURN = re.compile(r"\s*Human:(.*?)\n\s*Assistant:", re.DOTALL)
_TO_LAST_SENTENCE = re.compile(r".*[\n.?!:。？！]", re.DOTALL)


def side_hash(sample: Any) -> int:
    """Raises TypeError for a sample that has no stable hash."""
    key = sample
    if type(sample) is dict or isinstance(sample, Mapping):
        row = {str(name).lower(): each for name, each in sample.items() if not _is_absent(each)}
        if prompt := _prompt_of(row):
            # Converters join a prompt's parts with one or two newlines.
            key = "".join(prompt.split())
        else:
            key = next((row[name] for name in _TEXTS if name in row), row)
    if isinstance(key, str):
        key = key.replace("\r\n", "\n") if "\r" in key else key
        return zlib.crc32(key.strip().encode("utf-8", "surrogatepass"))
    if (ids := _ids_of(key)) is not None:
        return zlib.crc32(ids.astype("<i8").tobytes())
    plain = _canonical(key)
    return side_hash(plain) if isinstance(plain, str) else int(digest(plain), 16)


def _is_absent(value: Any) -> bool:
    """Tables fill in nulls, NaN or empty cells for what a row lacks."""
    is_nan = isinstance(value, float) and value != value
    return value is None or is_nan or (isinstance(value, str) and not value)


def _ids_of(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and not value.is_floating_point():
        value = value.numpy(force=True)
    if isinstance(value, list | tuple) and set(map(type, value)) == {int}:
        value = np.asarray(value)
    return value if isinstance(value, np.ndarray) and value.dtype.kind in "iu" else None


def _prompt_of(row: dict[str, Any]) -> str:
    if row.keys().isdisjoint(_ASKING):
        return ""
    asked = next(filter(None, (_asked_in(row[name]) for name in _CONVERSATIONS if name in row)), "")
    prompts = [_asked_in(row[name]) or _text_in(row[name]) for name in _PROMPTS if name in row]
    # Of two, one may be made from the other, or be a task that all rows share.
    own = [each for each in prompts if not any(each != it and each in it for it in prompts)]
    asked = asked or "".join(dict.fromkeys(own)) or _shared_by_sides(row)
    if not asked and not ("input" in row and row.keys().isdisjoint(_TEXTS)):
        return ""
    inputs = (_asked_in(row[name]) or _text_in(row[name]) for name in _INPUTS if name in row)
    return asked + "".join(each for each in inputs if each.strip() not in asked)


_ASKING = frozenset({*_CONVERSATIONS, *_PROMPTS, *_SIDES[0], "input"})


def _shared_by_sides(row: dict[str, Any]) -> str:
    """The prompt of a pair that has it within both sides."""
    chosen, rejected = (next((row[n] for n in names if n in row), None) for names in _SIDES)
    if asked := _asked_in(chosen):
        return asked
    if not isinstance(chosen, str) or not isinstance(rejected, str):
        return ""
    if turn := _FIRST_TURN.match(chosen):
        return turn[1]
    shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071
    # Answers may begin alike too.
    sentences = _TO_LAST_SENTENCE.match(shared)
    return sentences[0] if sentences else shared


def _asked_in(value: Any) -> str:
    """What the user says first in a conversation. Empty for any other value."""
    value = _parsed(value)
    value = value.get("messages") if isinstance(value, Mapping) else value
    for message in value if isinstance(value, list | tuple | np.ndarray) else ():
        if isinstance(message, list | tuple) and len(message):  # [question, answer]
            return _text_in(message[0])
        if not isinstance(message, Mapping):
            break
        own = {str(name).lower(): each for name, each in message.items() if each is not None}
        if str(own.get("role", own.get("from"))).lower() in _ASKERS:
            names = "content", "value", "text", "parts"
            return _text_in(next((own[name] for name in names if name in own), ""))
    return ""


def _text_in(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, Mapping) and isinstance(value.get("text"), str):
        return str(value["text"])
    if isinstance(value, list | tuple):
        return "".join(map(_text_in, value))
    plain = _canonical(value)
    with suppress(TypeError):
        return plain if isinstance(plain, str) else digest(plain)
    return ""


def _parsed(value: Any) -> Any:
    """Tables hold lists and objects as JSON."""
    if isinstance(value, str) and value.startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _canonical(value: Any) -> Any:
    """Single values as the text that CSV would have, and no key without a value."""
    value = _parsed(value.item() if isinstance(value, np.generic) else value)
    if isinstance(value, Mapping):
        return {str(k).lower(): _canonical(v) for k, v in value.items() if not _is_absent(v)}
    if isinstance(value, list | tuple):
        return list(map(_canonical, value))
    if isinstance(value, bool | int | float | str):
        text = str(value).strip().replace("\r\n", "\n")
        is_truth = text.lower() in ("true", "false")
        return text.lower() if is_truth else text.removesuffix(".0")
    return _pixels_of(value) if hasattr(value, "getbands") else value


def _pixels_of(image: Any) -> str:
    """A Pillow image may have no file, or forget it once it is loaded."""
    try:
        with loading_image:
            image.load()
        return f"{image.size} {zlib.crc32(image.tobytes())}"
    except Exception as error:  # Pillow's parsers fail in many ways, and some only once.
        name = getattr(image, "filename", "") or "an image"
        raise TypeError(f"{name} cannot be decoded ({error})") from error
