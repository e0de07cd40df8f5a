"""Where a row's images belong in its messages, in each of the ways that people save them."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from chunkdata.chat.shapes.meanings import Cells
from chunkdata.chat.shapes.messages import IMAGE_TYPES, Message
from chunkdata.chat.shapes.sample import Sample, messages_of
from chunkdata.chat.shapes.values import maybe_parsed, scalar, texts_in
from chunkdata.errors import BadSample, Doubtful
from chunkdata.images.decoding import is_pillow

MARKER = "<image>"

# A data URL, or the first bytes of JPEG, PNG, WebP or GIF in base64.
BASE64 = re.compile(r"data:[^,]{0,100};base64,|(?=/9j/|iVBORw0KGg|UklGR|R0lGOD)(?=[\w+/]{40})")

# Where `datasets`, transformers and the providers' requests keep an image, the surest first.
_STORED_KEYS = "bytes", "image", "image_url", "url", "path", "base64", "source", "data", "value"
_SUFFIX = "(jpe?g|png|webp|gif|bmp|tiff?|avif)"
_MEMBER = re.compile(rf"(.*\.)?{_SUFFIX}")
_FILE_NAME = re.compile(rf"\.{_SUFFIX}(\?|\s*\Z)", re.IGNORECASE)
_TAGGED = re.compile(rf"<img>[^<>\n]{{1,500}}\.{_SUFFIX}</img>", re.IGNORECASE)  # Qwen-VL's form
# The newline between a marker and the text belongs to the marker: a template adds its own.
_MARKED = re.compile(rf"\n{MARKER}\s*\Z|{MARKER}(?:\r?\n)?")
_STANDS_APART = re.compile(rf"\A\s*{MARKER}(?! [a-z])|\n{MARKER}\s*\Z")


def from_members(row: Any) -> Any:
    """A WebDataset sample as a row: its images, beside what its JSON or its text says."""
    if not isinstance(row, Mapping) or "__key__" not in row:
        return row
    described = row.get("json")
    described = {"messages": described} if isinstance(described, list) else described
    fields = dict(described) if isinstance(described, Mapping) else {}
    members = sorted(filter(_MEMBER.fullmatch, row), key=_in_number_order)
    if members:
        listed = _listed(fields.get("images")) or _listed(fields.get("image"))
        named = [*texts_in(listed)] or [*filter(_FILE_NAME.search, texts_in(fields))]
        fields["images"] = _as_named([row[name] for name in members], members, named)
    if "txt" in row:
        fields["text"] = row["txt"]
    return fields | dict(row)


def members_read(row: Any) -> set[str]:
    """Those that `from_members` gives under other names."""
    if not isinstance(row, Mapping) or "__key__" not in row:
        return set()
    return {"__key__", "json", "txt", *filter(_MEMBER.fullmatch, row)}


def _in_number_order(name: str) -> list[Any]:
    return [int(part) if n % 2 else part for n, part in enumerate(re.split(r"([0-9]+)", name))]


def _as_named(values: list[Any], names: Sequence[Any], wanted: Sequence[Any]) -> list[Any]:
    """In the order of `wanted`, if that names each value once. Else as they are."""
    if len(wanted) != len(values) or len(values) < 2:
        return values
    found = [[n for n, name in enumerate(names) if _is_same_file(name, each)] for each in wanted]
    is_clear = sorted(found) == [[number] for number in range(len(values))]
    return [values[number] for (number,) in found] if is_clear else values


def _is_same_file(first: Any, second: Any) -> bool:
    """One name may lack the other's folder, or its key in a shard."""
    if not isinstance(first, str) or not isinstance(second, str):
        return False
    short, long = sorted((first, second), key=len)
    return long.endswith(short) and long.removesuffix(short)[-1:] in ("", "/", ".")


def refuse_rejected_images(rest: Cells) -> None:
    """ms-swift's pairs may differ in their images, where ours share their whole prompt."""
    own = [*map(stored_in, _listed(rest.pop("rejected_images", None)))]
    if own and own != [*map(stored_in, _listed(rest.get("images")))]:
        raise BadSample(
            "this pair has other images in 'rejected_images', but its sides must share their "
            "prompt. Drop such rows in a transform.",
            "media",
        )


def place_images(sample: Sample, rest: Cells) -> bool:
    """Gives each image a part `{"type": "image", "image": value}`, and says if there are any."""
    has_column, values = "images" in rest, _listed(rest.pop("images", None))
    if "media" in rest:
        raise Doubtful(
            f"this row has media in {rest.names['media']!r}, and only images can be trained. Drop "
            'such rows in a transform, or pass columns={"media": None} to train them without.',
            "media",
        )
    if values:
        _as_messages(sample)
    if parts := [*image_parts(messages_of(sample))]:
        _fill_parts(parts, values)
    elif values:
        _fill_markers(sample, values)
    elif any(map(_looks_like_image, _listed(rest.get("other_images")))):
        name = rest.names["other_images"]
        raise Doubtful(
            f"this row seems to have an image in {name!r}, and would be trained without it. Pass "
            f'columns={{"images": "{name}"}}, gather several columns as "images" in a transform, '
            'or pass columns={"images": None} to train the text alone.',
            "media",
        )
    elif any(_TAGGED.search(each["content"]) for each in _questions(sample.conversation())):
        raise Doubtful(
            "a message names an image between <img> and </img>, and would be trained without it. "
            f'In a transform, write {MARKER} in its place and list the path in "images".',
            "media",
        )
    elif any(_STANDS_APART.search(each["content"]) for each in _questions(sample.conversation())):
        cause = f"a message has the marker {MARKER}, and the row has no image."
        if has_column:
            raise BadSample(f"{cause} Mend or drop the row.", "image_count")
        raise Doubtful(
            f'{cause} Name its field, as in columns={{"images": "my_photo"}}.', "image_count"
        )
    if any(image_parts(each for each in messages_of(sample) if each["role"] == "assistant")):
        raise BadSample(
            "an assistant's message holds an image, which a model cannot generate. Move it to the "
            "user's message, or drop the row.",
            "media",
        )
    return bool(parts or values)


def image_parts(messages: Iterable[Message]) -> Iterator[dict[str, Any]]:
    for message in messages:
        if not isinstance(message["content"], str):
            yield from (part for part in message["content"] if part["type"] in IMAGE_TYPES)


def stored_in(value: Any) -> Any:
    """What an image's object holds, at any depth. None if it holds nothing."""
    while isinstance(value, Mapping):
        held = (value.get(key) for key in _STORED_KEYS)
        value = next((each for each in held if not _is_absent(each)), None)
    return value


def _is_absent(value: Any) -> bool:
    return scalar(value) is None or (isinstance(value, str | bytes) and not value)


def _listed(given: Any) -> list[Any]:
    given = maybe_parsed(given)
    values = given if isinstance(given, list | tuple) else [given]
    return [each for each in values if not _is_absent(stored_in(each)) or _is_unknown(each)]


def _is_unknown(value: Any) -> bool:
    """An object with other keys is to be refused, and not passed over."""
    return isinstance(value, Mapping) and any(each is not None for each in value.values())


def _looks_like_image(value: Any) -> bool:
    stored = stored_in(value)
    if isinstance(stored, str):
        return bool(BASE64.match(stored) or _FILE_NAME.search(stored))
    return isinstance(stored, bytes) or is_pillow(stored)


def _as_messages(sample: Sample) -> None:
    if sample.text is not None and not sample.chosen and MARKER not in sample.text:  # a caption
        sample.prompt, sample.response, sample.text = "", sample.text, None
    if sample.text is not None or sample.input_ids is not None:
        raise BadSample(
            "this row has images beside text or token ids that go through no chat template, so it "
            "is unknown where they belong. Give its messages instead.",
            "media",
        )
    sample.messages, sample.prompt, sample.response = sample.conversation(), None, None


def _fill_parts(parts: list[dict[str, Any]], values: list[Any]) -> None:
    own = [stored_in(part) for part in parts]
    own = [None if isinstance(each, str) and each == MARKER else each for each in own]
    open_places = [number for number, each in enumerate(own) if each is None]
    if len(values) == len(parts):
        order = [part.get("index") for part in parts]
        is_indexed = set(map(type, order)) == {int} and set(order) == set(range(len(parts)))
        if is_indexed:
            own = [values[part["index"]] for part in parts]
        else:
            paths = [each.get("path") if isinstance(each, Mapping) else each for each in values]
            own = _as_named(values, paths, own)
    elif len(values) == len(open_places):
        for number, value in zip(open_places, values, strict=True):
            own[number] = value
    else:
        raise _miscounted(f"{len(open_places) or len(parts)} image parts", values)
    for part, value in zip(parts, own, strict=True):
        part.clear()
        part.update(type="image", image=value)


def _fill_markers(sample: Sample, values: list[Any]) -> None:
    questions = [*_questions(sample.messages or ())]
    found = sum(each["content"].count(MARKER) for each in questions)
    first = next((each for each in questions if each["role"] == "user"), None)
    # ShareGPT's form always has markers. The others mean images to open the first question.
    if not found and first and sample.format != "sharegpt":
        pieces = {id(first): [""] * len(values) + [first["content"]]}
    elif found == len(values):
        pieces = {id(each): _MARKED.split(each["content"]) for each in questions}
    else:
        raise _miscounted(f"{found} {MARKER} markers", values)
    waiting = iter(values)
    for message in questions:
        opening, *texts = pieces.get(id(message), [""])
        parts = _text(opening)
        for text in texts:
            parts += [{"type": "image", "image": next(waiting)}, *_text(text)]
        message["content"] = parts if texts else message["content"]


def _questions(messages: Iterable[Message]) -> Iterator[Message]:
    """Those in which a marker may stand."""
    for message in messages:
        if message["role"] != "assistant" and isinstance(message["content"], str):
            yield message


def _text(text: str) -> list[dict[str, Any]]:
    return [{"type": "text", "text": text}] if text else []


def _miscounted(places: str, values: list[Any]) -> BadSample:
    return BadSample(
        f"the messages have {places}, and the row has {len(values)} images. Make them agree, or "
        "drop the row.",
        "image_count",
    )
