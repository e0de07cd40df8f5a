"""What the tasks on conversations share: reading samples, rendering them, and counting."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch

from chunkdata.arguments import check_choice
from chunkdata.arrays import IGNORE_INDEX
from chunkdata.batch.batch import Batch
from chunkdata.batch.fields import Carried
from chunkdata.batch.segments import Ids, Segments
from chunkdata.batch.tensors import LateBatches
from chunkdata.chat.jinja.renderer import JinjaRenderer
from chunkdata.chat.registry import make_renderer
from chunkdata.chat.renderer import Conversation, ConversationRenderer, Rendered
from chunkdata.chat.shapes.messages import Message
from chunkdata.chat.shapes.rows import Shapes
from chunkdata.chat.shapes.sample import Sample
from chunkdata.errors import BadSample, Doubtful
from chunkdata.images.locating import MOST_PIXELS, ImageOptions
from chunkdata.images.processor import Processor
from chunkdata.images.rendering import render_with_images
from chunkdata.readers.needs import Needs
from chunkdata.tally import Tally
from chunkdata.tasks.context import BlockContext
from chunkdata.tasks.conversations.samples import Portion, SampleReader
from chunkdata.tasks.protocol import RowKind, RowReader
from chunkdata.tasks.tokenizing import TokenizingTask
from chunkdata.tokenizing.description import is_processor

_Batch = TypeVar("_Batch", bound=Batch)
_Task = TypeVar("_Task", bound="ChatTask")

# What a request asked of its own answer. The earlier turns were generated without it.
_FOR_THE_LAST_ANSWER = ("tool_choice", "response_format", "response_schema")
_NOT_OPTIONS = ("messages", "tools", "add_generation_prompt")
_DROP = "Mend such rows, or drop them in a transform."
_LONGER = 'Raise seq_len, or pass overflow="drop" to leave out any number of such rows'
_UNUSABLE = {
    "too_long": f'no whole answer fits in seq_len={{}}. {_LONGER}, or "truncate" to cut them.',
    "prompt_too_long": f"the prompt is too long for seq_len={{}}. {_LONGER}.",
    "equal_after_truncation": f"the two sides differ only beyond seq_len={{}}. {_LONGER}.",
    "equal_pair": f"the two sides of this pair are the same. {_DROP}",
    "no_target": f"this row has no answer to train. {_DROP}",
    "empty_prompt": f"this row has no prompt. {_DROP}",
}


@dataclass(eq=False, repr=False, kw_only=True)
class ChatTask(TokenizingTask):
    """The base of SFT, which describes its arguments, and of the other tasks on conversations."""

    takes = RowKind.CONVERSATION | RowKind.PAIR | RowKind.MASKED_IDS
    overflows: ClassVar[tuple[str, ...]] = ("auto", "truncate", "drop", "drop_oldest", "error")
    released_defaults: ClassVar[Mapping[str, Any]] = {"overflow": "truncate", "keep_doubtful": True}
    not_settings = TokenizingTask.not_settings | {"chat_template", "fields", "image_root"}

    overflow: str | None = None
    renderer: Any = None  # becomes a ConversationRenderer, unless there is no template
    chat_template: str | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    columns: Mapping[str, str | None] | None = None
    group_by_length: bool = False
    allow_control_tokens: bool = False
    keep_doubtful: bool | None = None
    fields: Any = None  # names, or a mapping from names to declarations
    image_root: str | os.PathLike[str] | None = None
    fetch_urls: bool = False
    max_image_pixels: int = MOST_PIXELS

    def __post_init__(self) -> None:
        self.overflow = self.or_default("overflow", self.overflow, "auto")
        self.keep_doubtful = self.or_default("keep_doubtful", self.keep_doubtful, False)
        check_choice("keep_doubtful", self.keep_doubtful, (False, True))
        check_choice("overflow", self.overflow, self.overflows)
        check_choice("group_by_length", self.group_by_length, (False, True))
        if self.group_by_length and self.is_packed:
            raise ValueError(
                "group_by_length=True saves padding between rows of unlike length, and packed rows "
                "all have seq_len tokens. Pass pack=False with it, or leave it out."
            )
        self.carried = Carried.of(self.fields, getattr(self, "weighted", False))
        self._take_processor()
        wanted = "desirable" in self.reads, self.processor is not None
        self.shapes = Shapes(self.columns, self.carried.names, *wanted)
        self.columns = self.shapes.columns or None
        super().__post_init__()
        self.chat_template_kwargs = _checked_kwargs(self.chat_template_kwargs, self.renderer)
        self.samples = self._sample_reader()

    def _take_processor(self) -> None:
        self.processor = self._image_options = None
        if self.takes_images and is_processor(self.tokenizer) and self.renderer in (None, "jinja"):
            given = self.image_root, self.fetch_urls, self.max_image_pixels
            self._image_options = ImageOptions.of(*given)
            self.processor = Processor(self.tokenizer)
        elif options := self._options("image_root", "fetch_urls", "max_image_pixels"):
            raise ValueError(
                f"{', '.join(options)} is for images, which SFT, Preference and Prompts read if "
                "they get the model's processor in place of its tokenizer, and no renderer=."
            )

    def _sample_reader(self) -> SampleReader:
        keep, reasoning = bool(self.keep_doubtful), getattr(self, "train_reasoning", True)
        return SampleReader(
            self.shapes,
            self.reads,
            self.renderer,
            self.allow_control_tokens,
            keep,
            reasoning,
            self.carried,
            ignores_weights=keep and "keep_doubtful" in self.unset,
            images=self._image_options,
        )

    def with_settings(self: _Task, values: Mapping[str, Any]) -> _Task:
        task = super().with_settings(values)
        task.samples = task._sample_reader()
        return task

    def _load_tokenizer(self) -> None:
        """And the renderer, which may bring its own."""
        if self.processor:
            self.renderer = JinjaRenderer(self.tokenizer, self.chat_template, self.processor.tokens)
            self.tokenizer = self.renderer.tokenizer
            return
        chosen = self.renderer is not None or self.chat_template is not None
        if not chosen:
            super()._load_tokenizer()
        # With no template, rows of text or ids can still be served.
        if chosen or (self.tokenizer and "default" in self.tokenizer.chat_templates):
            template = self.chat_template
            self.renderer = make_renderer(self.tokenizer, self.renderer, chat_template=template)
            self.tokenizer = self.renderer.tokenizer

    @property
    def row_reader(self) -> RowReader:
        return self.samples

    @classmethod
    def bare_row_reader(cls, options: Mapping[str, Any], images: ImageOptions | None) -> RowReader:
        carried = Carried.of(options.get("fields"), bool(options.get("weighted")))
        wanted = "desirable" in cls.reads, images is not None
        shapes = Shapes(options.get("columns"), carried.names, *wanted)
        return SampleReader(shapes, cls.reads, carried=carried, images=images)

    def settings(self) -> dict[str, Any]:
        return super().settings() | {
            "renderer": self.renderer and self.renderer.settings(),
            "columns": self.shapes.columns,
            "overflow": self.overflow,
            "allow_control_tokens": self.allow_control_tokens,
            "keep_doubtful": self.keep_doubtful,
            **({"processor": self.processor.settings()} if self.processor else {}),
        }

    @property
    def needs(self) -> Needs:
        return self.carried.needs(replace(self.shapes.finder.needs, tokenizer=self.tokenizer))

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
            if self.processor and self.processor.placeholder_id in sample.input_ids:
                raise BadSample(
                    "these token ids hold an image's tokens, and there is no image for them. Give "
                    "the messages and the images instead.",
                    "media",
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

    def _conversation(
        self, sample: Sample, messages: list[Message], *, last: bool = True
    ) -> Conversation:
        """What a renderer is given: templates are not to see the weights."""
        for message in messages:
            if "weight" in message:
                messages = [{k: v for k, v in each.items() if k != "weight"} for each in messages]
                break
        config = sample.generation_config
        if self.chat_template_kwargs:
            own = {key: value for key, value in (config or {}).items() if value is not None}
            config = {**self.chat_template_kwargs, **own}
        if config and not last:
            config = {
                key: value for key, value in config.items() if key not in _FOR_THE_LAST_ANSWER
            }
        return Conversation(messages, sample.tools, config or None)

    def _try(
        self, sample: Sample, messages: list[Message], *, last: bool = True, prompt: bool = False
    ) -> Rendered | BadSample:
        """A render of which nothing is counted."""
        conversation = self._conversation(sample, messages, last=last)
        return self._render([conversation], Tally(), generation_prompt=prompt)[0]

    def _if_it_fits(
        self, sample: Sample, messages: list[Message], *, last: bool = True, prompt: bool = False
    ) -> tuple[list[Message], Rendered] | None:
        """An attempt for `newest_that_fit`."""
        result = self._try(sample, messages, last=last, prompt=prompt)
        if isinstance(result, BadSample) or len(result.ids) > self.seq_len:
            return None
        return messages, result

    def _end_at(
        self, turn: int, sample: Sample, messages: list[Message], tally: Tally
    ) -> list[Message]:
        """Without the messages after this turn, if they make the template rewrite it."""
        if turn == len(messages) - 1:
            return messages
        whole = self._try(sample, messages)
        if isinstance(whole, BadSample) or whole.exact:
            return messages
        served = self._try(sample, messages[: turn + 1])
        if isinstance(served, BadSample) or not served.spans:
            return messages
        if shared_length(served.ids, whole.ids) >= served.spans[-1].stop:
            return messages
        tally.changed["trailing_messages"] += len(messages) - turn - 1
        return messages[: turn + 1]

    def _render(
        self, conversations: list[Conversation], tally: Tally, *, generation_prompt: bool = False
    ) -> list[Rendered | BadSample]:
        if not conversations:
            return []
        # Without one, this says what is missing.
        renderer: ConversationRenderer = self.renderer or make_renderer(self.tokenizer)
        if self.processor:
            given = conversations, tally, generation_prompt
            return render_with_images(self.processor, renderer, *given)
        return renderer.render_all(conversations, tally, generation_prompt=generation_prompt)

    def _encode_bare(self, texts: list[str], tally: Tally, *, add_eos: bool) -> list[Ids]:
        return self.encode_texts(texts, tally, add_eos=add_eos, control=self.allow_control_tokens)

    def _completions(self, kind: type[_Batch], rows: Segments, width: int) -> _Batch:
        """A batch of all these rows, with a `completion_mask` in place of labels."""
        layout = rows, [len(rows)], len(rows), width, self.pad_token_id
        late = LateBatches(*layout, attention_mask=not self.is_packed, carried=self.carried)
        arrays = late.named_arrays(0)
        arrays["completion_mask"] = (arrays.pop("labels") != IGNORE_INDEX).astype(np.int64)
        batch = kind.of_new({name: torch.from_numpy(array) for name, array in arrays.items()})
        if images := late.images(0):
            batch.images = images
        return batch

    def _too_long(self, tokens: int) -> BadSample:
        return BadSample(
            f"this row has {tokens} tokens, and seq_len is {self.seq_len}. "
            'Raise seq_len, or pass overflow="drop".',
            "too_long",
        )

    def _leave_out(self, context: BlockContext, index: int, reason: str) -> None:
        """For a row that gives nothing to train on. It is doubtful, unless the user has asked."""
        if reason == "too_long" and self.overflow != "auto":
            context.tally.left_out[reason] += 1
        else:
            message = _UNUSABLE[reason].format(self.seq_len)
            self.samples.reject(context, index, Doubtful(message, reason))

    def _check_reasoning(
        self, context: BlockContext, index: int, rendered: Rendered, turns: Iterable[int]
    ) -> None:
        if rendered.lost_reasoning and any(turn in rendered.lost_reasoning for turn in turns):
            other = ", or train_reasoning=False" * hasattr(self, "train_reasoning")
            self.samples.doubt(
                context,
                index,
                "unrendered_reasoning",
                "the chat template leaves out the reasoning of an answer that is trained. "
                f"Reasoning data needs another template: pass one as chat_template={other}.",
            )


def _checked_kwargs(given: Any, renderer: Any) -> dict[str, Any] | None:
    if given is None:
        return None
    try:
        kwargs: dict[str, Any] = json.loads(json.dumps({**given}))
    except (TypeError, ValueError) as error:
        raise ValueError(f"chat_template_kwargs must be a dict of JSON values: {error}") from None
    for name in kwargs.keys() & _NOT_OPTIONS:
        raise ValueError(f"chat_template_kwargs cannot set {name!r}, which each row decides.")
    known = getattr(renderer, "variables", kwargs.keys())
    for name in sorted(kwargs.keys() - known):
        near = "".join(f" Did you mean {each!r}?" for each in get_close_matches(name, known, 1))
        raise ValueError(
            f"chat_template_kwargs has {name!r}, which the template does not read.{near} Correct "
            "it, or leave it out."
        )
    return kwargs or None


def shared_length(first: Ids, second: Ids) -> int:
    length = min(len(first), len(second))
    if first[:length].tobytes() == second[:length].tobytes():  # usual, and keeps the GIL
        return length
    different = (first[:length] != second[:length]).tobytes().find(1)
    return length if different < 0 else different
