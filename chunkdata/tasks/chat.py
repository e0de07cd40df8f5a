"""What the tasks on conversations share: reading samples, rendering them, and counting."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from chunkdata.chat.registry import make_renderer
from chunkdata.chat.renderer import Conversation, ConversationRenderer, Rendered
from chunkdata.chat.shapes.messages import Message
from chunkdata.chat.shapes.rows import Shapes
from chunkdata.chat.shapes.sample import Sample
from chunkdata.common.checks import check_int
from chunkdata.common.tally import Tally
from chunkdata.errors import BadSample, ChunkDataError
from chunkdata.readers.pieces import Needs
from chunkdata.tasks.documents import framed
from chunkdata.tasks.packing import IGNORE, Flags
from chunkdata.tasks.protocol import BlockContext, Task
from chunkdata.tasks.samples import Portion, SampleReader
from chunkdata.tokenizing.tokenizer import Tokenizer

Ids = NDArray[np.int32]

_IGNORED_FLAGS = bytes(flags for flags in range(256) if flags & IGNORE)
# What a request asked of its own answer. The earlier turns were generated without it.
_FOR_THE_LAST_ANSWER = ("tool_choice", "response_format", "response_schema")


class ChatTask(Task):
    """The base of SFT, Preference and Prompts, which describe its arguments."""

    # Which of a sample's answer, labels and rejected the task uses.
    reads: ClassVar[frozenset[str]] = frozenset()

    def __init__(
        self,
        tokenizer: Any,
        seq_len: int,
        pad_token_id: int | None,
        renderer: Any,
        chat_template: str | None,
        columns: Mapping[str, str | None] | None,
        overflow: str,
        pad_to_multiple_of: int,
        allow_control_tokens: bool,
    ) -> None:
        self.seq_len = check_int("seq_len", seq_len, 2)
        self.pad_to_multiple_of = check_int("pad_to_multiple_of", pad_to_multiple_of)
        self.overflow = overflow
        self.allow_control_tokens = allow_control_tokens
        self.shapes = Shapes(columns)
        self.renderer: ConversationRenderer | None = None
        self.tokenizer: Tokenizer | None = None
        chosen = renderer is not None or chat_template is not None
        if tokenizer is not None and not chosen:
            self.tokenizer = tokenizer = Tokenizer.of(tokenizer)
        # With no template, rows of text or ids can still be served.
        if chosen or (self.tokenizer and "default" in self.tokenizer.chat_templates):
            self.renderer = make_renderer(tokenizer, renderer, chat_template=chat_template)
            self.tokenizer = self.renderer.tokenizer
        self.samples = SampleReader(self.shapes, self.reads, self.renderer, allow_control_tokens)
        if pad_token_id is None:
            # Padding is masked by position, so any valid id serves.
            known = (self.tokenizer.pad_id, self.tokenizer.eos_id) if self.tokenizer else ()
            pad_token_id = next((number for number in known if number is not None), 0)
        self.pad_token_id = check_int("pad_token_id", pad_token_id, 0)

    def settings(self) -> dict[str, Any]:
        return {
            "task": type(self).__name__,
            "tokenizer": self.tokenizer and self.tokenizer.fingerprint,
            "seq_len": self.seq_len,
            "pad_token_id": self.pad_token_id,
            "renderer": self.renderer and self.renderer.settings(),
            "columns": self.shapes.columns,
            "overflow": self.overflow,
            "allow_control_tokens": self.allow_control_tokens,
        }

    @property
    def needs(self) -> Needs:
        return self.shapes.finder.needs

    def _read(
        self, rows: Sequence[Any], context: BlockContext, *, wants_answer: bool = False
    ) -> Iterator[Portion]:
        """The samples that this task can use."""
        return self.samples.portions(rows, context, self._check, wants_answer=wants_answer)

    def _check(self, sample: Sample) -> None:
        """Raises BadSample for a sample that this task cannot use."""
        if sample.input_ids is not None:
            limit = self.tokenizer and self.tokenizer.vocabulary_size
            if limit and (largest := sample.input_ids.max(initial=0)) >= limit:
                raise BadSample(
                    f"the token id {largest} is not below {limit}, the tokenizer's size. "
                    "Use the tokenizer that made the data."
                )
        elif self.tokenizer is None:
            name = type(self).__name__
            raise BadSample(f"this row is not tokenized, and {name} has no tokenizer. Give it one.")
        elif sample.text is not None and not self.allow_control_tokens:
            text, literals = sample.text.strip(), tuple(self.tokenizer.control_tokens)
            if text.startswith(literals) or text.endswith(literals):
                raise BadSample(
                    "this text begins or ends with a control token, as if a chat template had been "
                    "applied. Give its messages instead, or pass allow_control_tokens=True."
                )

    def _render(
        self, conversations: list[Conversation], tally: Tally, *, generation_prompt: bool = False
    ) -> list[Rendered | BadSample]:
        if not conversations:
            return []
        renderer = self.renderer or make_renderer(self.tokenizer)  # which says what is missing
        return renderer.render_all(conversations, tally, generation_prompt=generation_prompt)

    def _encode_texts(self, texts: list[str], tally: Tally, *, add_eos: bool) -> list[Ids]:
        """Bare texts, with BOS if the tokenizer itself adds one. Neither end token is doubled."""
        if not texts or self.tokenizer is None:
            return []
        bos = self.tokenizer.bos_id if self.tokenizer.adds_bos else None
        eos = self.tokenizer.eos_id if add_eos else None
        if add_eos and eos is None:
            raise ChunkDataError(
                "Rows of bare text end with EOS, and this tokenizer names none, so the model could "
                "not learn to stop. Pass a tokenizer that has an eos_token."
            )
        encoded = self.tokenizer.encode(texts, tally, control=self.allow_control_tokens)
        ids, offsets = framed(*encoded, bos, eos)
        return np.split(ids.astype(np.int32, copy=False), offsets[1:-1])

    def _too_long(self, tokens: int) -> BadSample:
        return BadSample(
            f"this row has {tokens} tokens, and seq_len is {self.seq_len}. "
            'Raise seq_len, or pass overflow="drop".',
            "too_long",
        )

    def _width(self, sequences: Sequence[Any]) -> int:
        """Of a batch that is not packed. A loss needs two positions, even in a batch of filler."""
        longest = max([2, *map(len, sequences)])
        return min(longest + -longest % self.pad_to_multiple_of, self.seq_len)


def conversation_of(sample: Sample, messages: list[Message], *, last: bool = True) -> Conversation:
    """What a renderer is given: templates are not to see the weights."""
    for message in messages:
        if "weight" in message:
            messages = [{k: v for k, v in each.items() if k != "weight"} for each in messages]
            break
    config = sample.generation_config
    if config and not last:
        config = {key: value for key, value in config.items() if key not in _FOR_THE_LAST_ANSWER}
    return Conversation(messages, sample.tools, config or None)


def trained_turns(messages: list[Message]) -> list[int]:
    return [
        number
        for number, message in enumerate(messages)
        if message["role"] == "assistant" and "weight" not in message
    ]


def has_target(flags: Flags) -> bool:
    # Several times quicker than NumPy, since a target usually stands at the very end.
    return bool(flags.tobytes().rstrip(_IGNORED_FLAGS))
