"""What a row's fields mean: "question" and "instruction" both have the meaning `prompt`."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from difflib import get_close_matches
from typing import Any

import numpy as np

from chunkdata.chat.shapes.messages import Unread
from chunkdata.chat.shapes.tokenized import BOUND_NAMES, MASK_NAMES
from chunkdata.chat.shapes.values import maybe_parsed, scalar, texts_in
from chunkdata.errors import BadSample
from chunkdata.readers.needs import OFFSETS, Needs

# Logged requests have these beside their messages.
REQUEST_OPTIONS = ("tool_choice", "response_format")
REWARD_ANSWER = "reward_model.ground_truth"  # as verl keeps it
WEIGHT_MEANINGS = ("weight", "token_weights")
LOGP_MEANINGS = ("ref_chosen_logps", "ref_rejected_logps")
# Columns that are stored only for a loss to read them, so that leaving them behind is doubtful.
_ADVANTAGES = ("advantage", "advantages")
SIGNAL_NAMES = (
    *(
        f"{owner}_{kind}"
        for owner in ("teacher", "teacher_topk", "teacher_top_k", "old", "ref", "rollout")
        for kind in ("logprobs", "log_probs", "logps", "logits", "probs")
    ),
    *_ADVANTAGES,
)
_WORD = re.compile(r"(?!inf|nan)(?<![^\W\d])[^\W\d]{2}", re.IGNORECASE)
ROW_WEIGHT_NAMES = ("weight", "sample_weight", "loss_weight")
TOKEN_WEIGHT_NAMES = ("loss_weights", "token_weights", "target_weights")
WEIGHT_NAMES = (*ROW_WEIGHT_NAMES, *TOKEN_WEIGHT_NAMES)
# For each meaning, the names of its fields. Where a row has several, the first counts.
_NAMES = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("instruction", "prompt", "question", "problem", "query"),
    "input": ("input", "context"),
    "response": ("response", "completion", "output", "solution"),
    "answer": ("answer", "ground_truth", REWARD_ANSWER),
    "reasoning": ("reasoning", "reasoning_content", "thinking", "rationale", "complex_cot"),
    "system": ("system", "system_prompt", "systemInstruction", "system_instruction"),
    "history": ("history",),
    "tools": ("tools", "functions", "toolConfig.tools"),
    "chosen": ("chosen_messages", "chosen", "chosen_response", "preferred_output"),
    "rejected": ("rejected_messages", "rejected", "rejected_response", "non_preferred_output"),
    "generation_config": ("generation_config", "chat_template_kwargs"),
    "labels": ("labels",),
    "label": ("label",),
    "text": ("text",),
    **{name: (name,) for name in ("input_ids", "token_types", *BOUND_NAMES)},
    **{name: (name,) for name in (*MASK_NAMES, *REQUEST_OPTIONS)},
    "contents": ("contents",),
    "documents": ("documents", "context", "contexts"),
    "passage": (
        *("passage", "passages", "paragraph", "paragraphs", "article", "document", "table"),
        *("docs", "retrieved_contexts"),
    ),
    "choices": (
        *("choices", "options", "answer_choices", "endings", "candidates", "opa", "a"),
        *(name + first for name in ("option", "choice") for first in ("_a", "a", "_1", "1")),
    ),
    "media": tuple(
        kind + ending
        for kind in ("image", "img", "video", "audio")
        for ending in ("s", "", "_url", "_urls", "_path", "_paths", "_file", "_files")
    ),
    "target": (
        *("summary", "summaries", "highlights", "abstract", "tldr", "target", "targets"),
        *("target_text", "translation", "paraphrase", "correction", "answers", "reply", "sql"),
    ),
    "kto_tag": ("kto_tag", "desirable"),
    "margin": ("margin",),
    "weight": ROW_WEIGHT_NAMES,
    "token_weights": TOKEN_WEIGHT_NAMES,
    "signal": SIGNAL_NAMES,
    **{name: (name, name.replace("ref", "reference")) for name in LOGP_MEANINGS},
}
# For a task that trains images. They have a meaning of their own, which leaves "media" the others.
_WITH_IMAGES = _NAMES | {
    "images": tuple(name for name in _NAMES["media"] if name.startswith("im")),
    "media": tuple(name for name in _NAMES["media"] if not name.startswith("im")),
    # These often hold something else, so their values tell whether an image would be lost.
    "other_images": (
        *("photo", "photos", "picture", "pictures", "screenshot", "decoded_image", "jpg", "png"),
        *(
            kind + ending
            for kind in ("image", "img")
            for ending in ("_0", "_1", "1", "_bytes", "_base64", "_b64", "_data", "_list")
        ),
        *("image path", "imagepath", "image_name", "img_name", "image_filename", "image_id"),
        *("file_name", "file_names", "filename", "file_path", "filepath"),
    ),
    "rejected_images": ("rejected_images",),
    "messages": (*_NAMES["messages"], "texts"),
    "text": (*_NAMES["text"], "caption"),
}
# These only qualify a sample, so a table that has nothing else is none that a task can use.
_QUALIFIERS = frozenset(
    {"documents", "passage", "choices", "media", "target", "kto_tag", "margin", "signal"}
    | {"images", "other_images", "rejected_images", *WEIGHT_MEANINGS, *LOGP_MEANINGS}
)
# A column that the user's own loss reads no longer has these meanings.
_MAY_BE_CARRIED = _QUALIFIERS - {"margin", *LOGP_MEANINGS} | {"label"}
# A row may hold the same sample in several forms. Naming a meaning switches its rivals off.
_PAIR = ("chosen", "rejected")
_RIVALS = {
    "input_ids": ("messages", "prompt", "input", "text"),
    "messages": ("input_ids", "prompt", "input", "text"),
    "prompt": ("input_ids", "messages", "text"),
    "text": ("input_ids", "messages", "prompt", "input", "response", *_PAIR),
    "response": ("input_ids", *_PAIR),
}
# For the other meanings, an empty cell of a table counts as absent.
_MAY_BE_BLANK = frozenset({"prompt", "response", "text", "labels", *_PAIR})
_MOST_ROUTED = 1024

Columns = Mapping[str, str | None]
# A row's key, the path from there, the two as one name, and its meaning. The preferred first.
_Routes = list[tuple[Any, list[str], str, str]]


class Cells(dict[str, Any]):
    """A row's values by meaning. Reading takes them out, so those that remain were not used."""

    __slots__ = ("names", "real", "starts", "stored", "unread")

    def __init__(self) -> None:
        self.names: dict[str, str] = {}  # the row's own name for each meaning that it had
        self.unread: Unread = {}
        self.starts: list[int] = []  # of each later sample, in a row that is packed
        self.stored: int | None = None  # how many input_ids the row has, with its padding
        self.real: Any = None  # an index of those that are no padding


class MeaningFinder:
    """`columns` maps meanings to the data's own fields, or to None to pass them over."""

    def __init__(
        self, columns: Columns, carried: Collection[str] = (), takes_images: bool = False
    ) -> None:
        all_names = _WITH_IMAGES if takes_images else _NAMES
        for meaning, name in columns.items():
            if meaning not in all_names or not isinstance(name, str | None):
                raise ValueError(
                    'columns maps a meaning to a field of the data, as in {"prompt": "my_field"}, '
                    f"but has {meaning!r}: {name!r}. The meanings are {', '.join(all_names)}."
                )
        self.named = {meaning: name for meaning, name in columns.items() if name is not None}
        off = {*columns, *(rival for meaning in self.named for rival in _RIVALS.get(meaning, ()))}
        off |= {"other_images"} if "images" in columns else set()
        given = frozenset(each for name in self.named.values() for each in (name, _root(name)))
        taken = {name.lower() for name in given}
        known = [
            (name, meaning)
            for meaning, names in all_names.items()
            for name in names
            if meaning not in off and name.lower() not in taken
            if meaning not in _MAY_BE_CARRIED or name not in map(str.lower, carried)
        ]
        self._names = [*((name, meaning) for meaning, name in self.named.items()), *known]
        self.needs = Needs(
            columns=given.union(
                _root(name) for name, meaning in known if meaning not in _QUALIFIERS
            ),
            optional=frozenset(name for name, meaning in known if meaning in _QUALIFIERS),
            presence=frozenset(name for name, meaning in known if meaning == "media"),
            named=frozenset(map(_root, self.named.values())),
            side_files=frozenset({OFFSETS, *(name for name, _ in known)}),
        )
        # By a row's keys. No lru_cache, since a task must pickle.
        self._routes: dict[tuple[Any, ...], _Routes] = {}

    def find(self, row: Mapping[str, Any]) -> Cells:
        keys, cells = tuple(row), Cells()
        for key, path, name, meaning in self._routes.get(keys) or self._route(keys):
            value = _follow(row[key], path) if path else row[key]
            if type(value) not in (str, list):
                value = scalar(value)
            if value is None or (type(value) is str and not value and meaning not in _MAY_BE_BLANK):
                continue
            first = cells.get(meaning)
            if first is None or (type(first) is str and not first):
                cells[meaning], cells.names[meaning] = value, name
            elif meaning in ("prompt", "input") and differ(first, value):
                raise would_be_lost(name, cells.names[meaning])
            elif meaning in WEIGHT_MEANINGS and not np.array_equal(first, value):
                raise BadSample(
                    f"this row has two weights, {cells.names[meaning]!r} and {name!r}. Name the "
                    f'one that counts, as in columns={{"{meaning}": "{name}"}}, or multiply them '
                    "in a transform.",
                    "ambiguous_fields",
                )
        return cells

    def messages_alone(self, row: dict[str, Any]) -> Any:
        """The row's messages, if `find` would find nothing else. Otherwise None."""
        keys, found = tuple(row), None
        for key, path, _, meaning in self._routes.get(keys) or self._route(keys):
            if row[key] is not None:
                if path or meaning != "messages" or found is not None:
                    return None
                found = row[key]
        return found

    def _route(self, keys: tuple[Any, ...]) -> _Routes:
        routes, lowered = [], _lowered(keys)
        for name, meaning in self._names:
            if (place := _locate(name, lowered)) is not None:
                key, path = place
                routes.append((key, path, ".".join([str(key), *path]), meaning))
        if len(self._routes) < _MOST_ROUTED:
            self._routes[keys] = routes
        return routes

    def misnamed(self, rows: Sequence[Any]) -> str | None:
        """What to tell a user whose `columns` has a name that none of these rows has."""
        if not self.named or not (rows := [row for row in rows if isinstance(row, Mapping)]):
            return None
        for meaning, name in self.named.items():
            if not any(_has(row, name) for row in rows):
                near = get_close_matches(name, names_in(rows[0], {_root(name)}), 1)
                remedy = f"Did you mean {near[0]!r}?" if near else "Check its spelling."
                return f"columns names {name!r} as the {meaning}, but these rows lack it. {remedy}"
        return None


def names_in(row: Mapping[str, Any], opened: set[str]) -> list[str]:
    """The names that hold a value, with the objects named in `opened` given as their paths."""
    names = []
    for key, value in row.items():
        if key in opened and isinstance(inner := maybe_parsed(value), Mapping):
            names += [f"{key}.{name}" for name in names_in(inner, set())]
        elif scalar(value) is not None and not (isinstance(value, str | list) and not value):
            names.append(str(key))
    return names


def _root(name: str) -> str:
    return name.partition(".")[0]


def _lowered(keys: Iterable[Any]) -> dict[str, Any]:
    """Each key under its name in lower case, and under its own."""
    return {str(key).lower(): key for key in keys} | {str(key): key for key in keys}


def _locate(name: str, keys: dict[str, Any]) -> tuple[Any, list[str]] | None:
    """A key of that very name, in any case; or else one from which the name is a dotted path."""
    for first, *path in ([name], name.split(".")):
        if (key := keys.get(first, keys.get(first.lower()))) is not None:
            return key, path
    return None


def _has(row: Mapping[str, Any], name: str) -> bool:
    place = _locate(name, _lowered(row))
    return place is not None and (not place[1] or _follow(row[place[0]], place[1]) is not None)


def _follow(value: Any, path: list[str]) -> Any:
    for step in path:
        value = maybe_parsed(value)
        if isinstance(value, list | tuple) and step.isdecimal() and int(step) < len(value):
            value = value[int(step)]
        else:
            value = value.get(step) if isinstance(value, Mapping) else None
    return value


def is_prose(name: str, value: Any) -> bool:
    """Whether a column with a signal's name only has words, as on a product's advantages."""
    return name.lower() in _ADVANTAGES and any(map(_WORD.search, texts_in(value)))


def differ(first: Any, second: Any) -> bool:
    """Whether these are two texts, and neither is made from the other."""
    if not isinstance(first, str) or not isinstance(second, str):
        return False
    return first.strip() not in second and second.strip() not in first


def would_be_lost(name: str, beside: str) -> BadSample:
    return BadSample(
        f"this row's {name!r} would be lost, since it is unclear how it goes with {beside!r}. Name "
        'the fields to use, as in columns={"prompt": "my_task", "input": "my_question"}, or join '
        "them in a transform.",
        "ambiguous_fields",
    )
