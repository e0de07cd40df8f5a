"""Kimi-K3: its own tokenizer writes the ids, and the mask is read from their structure.

    <|open|>message role="assistant"<|sep|><|open|>think<|sep|>...<|sep|><|end_of_msg|>
    |----------- header -----------|      |-- channel opener -||-------- span --------|

Typed text never becomes a control token, so nothing inside a message can imitate this.
"""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from chunkdata.arguments import check_int
from chunkdata.chat.renderer import TOKEN_TYPES, Conversation, ConversationRenderer, Rendered, Span
from chunkdata.chat.shapes.values import present
from chunkdata.errors import BadSample, ChunkDataError
from chunkdata.hashing import digest

_CONTROL = ("<|open|>", "<|close|>", "<|sep|>", "<|end_of_msg|>")
_QUESTION = {"role": "user", "content": "question"}
_ANSWER = {"role": "assistant", "content": "answer"}

_EFFORTS = ("low", "high", "max")
_THINKING_KEYS = ("thinking", "thinking_effort", "reasoning_effort")


class _Extent(NamedTuple):
    """Of a message in the ids."""

    start: int
    stop: int
    generated: slice | None  # None unless it is the assistant's


class _Config(NamedTuple):
    """A row's `generation_config`, as arguments for `apply_chat_template`."""

    thinking: dict[str, Any]  # empty for the tokenizer's defaults
    # Groups of options that each add one system message, which governs one answer.
    directives: list[dict[str, Any]]
    image_prompts: list[str] | None

    @property
    def thinks(self) -> bool:
        return bool(self.thinking.get("thinking", True))


def _read_config(config: Mapping[str, Any] | None, defaults: Mapping[str, Any]) -> _Config:
    """Sampling settings such as `temperature` change no ids, and are passed over."""
    given = present(config or {})
    if given.keys() & _THINKING_KEYS:
        defaults = {key: value for key, value in defaults.items() if key not in _THINKING_KEYS}
    given = present(defaults) | given
    if given.pop("preserve_thinking", True) is not True:
        raise _bad("turns preserve_thinking off, but Kimi-K3 trains with earlier reasoning kept")
    for key in given:
        if key not in _THINKING_KEYS and ("think" in key or "reason" in key):
            raise _bad(f"has {key!r}, but Kimi-K3 knows only {', '.join(_THINKING_KEYS)}")
    prompts = given.get("image_prompts")
    if prompts is not None and not (
        isinstance(prompts, list) and all(isinstance(prompt, str) for prompt in prompts)
    ):
        raise _bad("has image_prompts that are not a list of strings")
    return _Config(_thinking(given), _directives(given), prompts)


def _thinking(given: dict[str, Any]) -> dict[str, Any]:
    if not given.keys() & _THINKING_KEYS:
        # Not thinking_effort=None, which would remove the system message that serving adds.
        return {}
    thinking, effort = given.get("thinking", True), given.get("thinking_effort")
    if not isinstance(thinking, bool):
        raise _bad(f"has thinking={thinking!r}, which is neither true nor false")
    if thinking and effort not in _EFFORTS:
        raise _bad(
            f"has thinking on, so thinking_effort must be one of {', '.join(_EFFORTS)}, "
            f"not {effort!r}"
        )
    if not thinking and effort is not None:
        raise _bad(f"has thinking off, so thinking_effort must be null, not {effort!r}")
    expected = effort or "none"
    if (found := given.get("reasoning_effort", expected)) != expected:
        raise _bad(f"has reasoning_effort={found!r}, but its thinking settings mean {expected!r}")
    return {"thinking": thinking, "thinking_effort": effort}


def _directives(given: dict[str, Any]) -> list[dict[str, Any]]:
    directives = []
    if given.get("tool_choice", "auto") != "auto":
        directives.append({"tool_choice": given["tool_choice"]})
    response = {key: given[key] for key in given if key in ("response_format", "response_schema")}
    form = response.get("response_format", "text")
    fields = form if isinstance(form, Mapping) else {"type": form}
    has_schema = "response_schema" in response or fields.get("json_schema") is not None
    if has_schema != (fields.get("type") == "json_schema"):
        raise _bad('must have a schema if, and only if, its response_format is "json_schema"')
    if fields.get("type") != "text":
        directives.append(response)
    return directives


def _bad(cause: str) -> BadSample:
    return BadSample(f"generation_config {cause}. Correct it.", "bad_generation_config")


class K3Renderer(ConversationRenderer):
    """Renders through the `apply_chat_template` of Kimi-K3's remote-code tokenizer.

    Args:
        tokenizer: The object from `AutoTokenizer.from_pretrained(..., trust_remote_code=True)`.
        train_stop_token: Whether `<|end_of_msg|>` is trained. Draft models do without it.
        generation_config: Defaults for what a row's own `generation_config` leaves unsaid.
    """

    def __init__(
        self,
        tokenizer: Any,
        *,
        train_stop_token: bool = True,
        generation_config: Mapping[str, Any] | None = None,
    ) -> None:
        special = getattr(tokenizer, "special_tokens", None)
        if not (
            hasattr(tokenizer, "apply_chat_template")
            and isinstance(special, Mapping)
            and all(token in special for token in _CONTROL)
        ):
            raise ValueError(
                "K3Renderer needs Kimi-K3's own tokenizer object, which has apply_chat_template "
                f"and {', '.join(_CONTROL)} in special_tokens; got a {type(tokenizer).__name__}. "
                "Load it through transformers with trust_remote_code=True."
            )
        self.train_stop_token = train_stop_token
        self._defaults = dict(generation_config or {})
        try:
            _read_config(None, self._defaults)
        except BadSample as error:
            raise ValueError(str(error)) from error
        super().__init__(tokenizer)
        self._original = tokenizer
        self._control = [int(special[token]) for token in _CONTROL]
        self._open, _, self._sep, self._end = self._control
        self._prompts = {thinks: self._probe_prompt(thinks) for thinks in (True, False)}
        self._header = self._prompts[True][: self._prompts[True].index(self._sep)]
        # What the headers of all roles begin with, and no other tag does.
        shared = np.equal(self._header, self._apply([_QUESTION])[: len(self._header)])
        self._any_header = self._header[: int(shared.argmin())]
        self._check_typed_control_tokens()
        self._check_reasoning_is_kept()

    def render(self, conversation: Conversation, *, generation_prompt: bool = False) -> Rendered:
        messages = conversation.messages
        options = _read_config(conversation.generation_config, self._defaults)
        _check_messages(messages, options)
        ids, directives = self._serialize(conversation, options)
        found = self._extents(ids)
        # The tokenizer puts system messages of its own, for tools and effort, before the row's.
        added = len(found) - len(messages)
        roles = ["system"] * added + [message["role"] for message in messages]
        if [role == "assistant" for role in roles] != [bool(each.generated) for each in found]:
            raise BadSample(
                "the tokenizer did not write one message for each of the row's. Check the roles.",
                "chat_template",
            )
        turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        if directives:
            before = added + turns[-1] if turns and not generation_prompt else len(found)
            place = found[before].start if before < len(found) else len(ids)
            ids[place:place] = directives
            roles[before:before] = ["system"] * len(options.directives)
        if generation_prompt:
            ids += self._prompts[options.thinks]
            roles.append("assistant")
        if directives or generation_prompt:
            found = self._extents(ids)
        types = np.zeros(len(ids), np.uint8)
        for role, each in zip(roles, found, strict=True):
            types[each.start : each.stop] = TOKEN_TYPES[role]
        answers = [each.generated for each in found if each.generated]
        return Rendered(
            np.array(ids, np.int32),
            # A generation prompt is one more answer than there are turns.
            [Span(turn, a.start, a.stop) for turn, a in zip(turns, answers, strict=False)],
            types,
            # Generation prompts carry no name.
            exact=not any(messages[turn].get("name") for turn in turns),
        )

    def encode(
        self,
        conversation: Conversation,
        *,
        max_length: int | None = None,
        last_turn_only: bool = False,
    ) -> tuple[NDArray[np.int32], NDArray[np.bool_]]:
        """Ids and their loss mask, cut alike. The last turn is chosen before the cut."""
        if max_length is not None:
            check_int("max_length", max_length)
        ids = self.render(conversation).ids
        return ids[:max_length], self.loss_mask(ids, last_turn_only=last_turn_only)[:max_length]

    def loss_mask(self, ids: ArrayLike, *, last_turn_only: bool = False) -> NDArray[np.bool_]:
        """The mask of one unpadded sequence, also after its image placeholders have expanded."""
        array = np.asarray(ids)
        if array.ndim != 1:
            raise ValueError(f"ids must be one flat sequence, not of shape {array.shape}.")
        answers = [each.generated for each in self._extents(array.tolist()) if each.generated]
        mask = np.zeros(len(array), bool)
        for answer in answers[-1:] if last_turn_only else answers:
            mask[answer] = True
        return mask

    def get_assistant_token_ids(self, *, thinking: bool = True) -> tuple[list[int], list[int]]:
        """The ids after which an unnamed assistant's span starts, and those that end it."""
        return list(self._prompts[thinking]), [self._end]

    def settings(self) -> dict[str, Any]:
        # The tokenizer's code is not in the vocabulary's fingerprint, but its output can be.
        written = self._apply([_QUESTION, _ANSWER])
        return super().settings() | {
            "train_stop_token": self.train_stop_token,
            "generation_config": self._defaults,
            "format": digest(written),
        }

    def _apply(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> list[int]:
        options = {"add_generation_prompt": False, "preserve_thinking": True} | options
        return list(self._original.apply_chat_template(list(messages), tokenize=True, **options))

    def _serialize(
        self, conversation: Conversation, options: _Config
    ) -> tuple[list[int], list[int]]:
        """The ids of the conversation, and those of its directives, which the tokenizer appends."""
        common = dict(options.thinking, tools=conversation.tools)
        if options.image_prompts is not None:
            common["image_prompts"] = options.image_prompts
        asked = {key: value for group in options.directives for key, value in group.items()}
        try:
            ids = self._apply(conversation.messages, **common)
            governed = self._apply(conversation.messages, **common, **asked) if asked else ids
        except (AssertionError, LookupError, TypeError, ValueError) as error:
            raise BadSample(
                f"Kimi-K3's tokenizer refuses this conversation ({type(error).__name__}: {error}). "
                "Correct the row.",
                "chat_template",
            ) from error
        directives = governed[len(ids) :]
        if governed[: len(ids)] != ids or directives.count(self._end) != len(options.directives):
            raise BadSample(
                f"Kimi-K3's tokenizer does not render all of {asked}. It knows the tool_choice "
                "auto, required and none, and the formats text, json_object and json_schema.",
                "bad_generation_config",
            )
        return ids, directives

    def _extents(self, ids: list[int]) -> list[_Extent]:
        """The last message may be cut anywhere."""
        starts = [
            start
            for start in np.flatnonzero(np.equal(ids, self._open)).tolist()
            if ids[start : start + len(self._any_header)] == self._any_header
        ]
        extents = []
        for start, limit in pairwise([*starts, len(ids)]):
            end = _find(ids, self._end, start, limit)
            stop, generated = min(end + 1, limit), None
            if ids[start : start + len(self._header)] == self._header:
                header_end = _find(ids, self._sep, start, end)
                first = min(_find(ids, self._sep, header_end + 1, end) + 1, end)
                generated = slice(first, stop if self.train_stop_token else end)
            extents.append(_Extent(start, stop, generated))
        return extents

    def _probe_prompt(self, thinks: bool) -> list[int]:
        asked = self._apply([_QUESTION], thinking=thinks)
        prompted = self._apply([_QUESTION], thinking=thinks, add_generation_prompt=True)
        answered = self._apply([_QUESTION, _ANSWER], thinking=thinks)
        prompt = prompted[len(asked) :]
        tags = [number for number in prompt if number in self._control]
        if (
            tags != [self._open, self._sep] * 2
            or answered[: len(prompted)] != asked + prompt
            or answered[-1] != self._end
        ):
            raise _unusable("its answers are not a header, a channel, and then <|end_of_msg|>")
        return prompt

    def _check_typed_control_tokens(self) -> None:
        def structure(text: str) -> list[int]:
            call = {"type": "function", "function": {"name": text, "arguments": {text: text}}}
            messages: list[dict[str, Any]] = [
                {"role": role, "content": text} for role in ("system", "user", "assistant", "tool")
            ]
            messages[2] |= {"reasoning_content": text, "tool_calls": [call]}
            tools = [{"type": "function", "function": {"name": text}}]
            return [each for each in self._apply(messages, tools=tools) if each in self._control]

        if structure("text " + " ".join(_CONTROL)) != structure("text"):
            raise _unusable("it turns text such as <|open|> in a message into control tokens")

    def _check_reasoning_is_kept(self) -> None:
        first = [_QUESTION, _ANSWER | {"reasoning_content": "reasoning"}]
        ids = self._apply(first)
        if self._apply([*first, _QUESTION, _ANSWER])[: len(ids)] != ids:
            raise _unusable("it rewrites earlier turns despite preserve_thinking=True")


def _find(ids: list[int], token: int, start: int, stop: int) -> int:
    try:
        return ids.index(token, start, stop)
    except ValueError:
        return stop


def _check_messages(messages: list[dict[str, Any]], options: _Config) -> None:
    """Refuse what the tokenizer would leave out, or take for structure, without a word."""
    for number, message in enumerate(messages, 1):
        role, reasons = message["role"], message.get("reasoning_content", "").strip()
        if role not in ("system", "user", "assistant", "tool"):
            cause = f"has the role {role!r}, which Kimi-K3 lacks. Make it a system message."
        elif role != "assistant" and (reasons or message.get("tool_calls")):
            cause = "has reasoning or tool calls, but is not the assistant's. Remove them."
        elif reasons and not options.thinks:
            cause = "has reasoning, but thinking is off. Remove it, or turn thinking on."
        else:
            continue
        raise BadSample(f"message {number} {cause}", "chat_template")
    if any(token in prompt for prompt in options.image_prompts or () for token in _CONTROL):
        raise BadSample(
            f"image_prompts hold one of {', '.join(_CONTROL)}. Remove it.", "bad_generation_config"
        )


def _unusable(cause: str) -> ChunkDataError:
    return ChunkDataError(
        f"K3Renderer cannot give right masks with this tokenizer: {cause}. "
        "Use the tokenizer code of the Kimi-K3 checkpoint, unchanged."
    )
