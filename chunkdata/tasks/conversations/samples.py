"""From a block's rows to the samples of a chat task, with an account of what they do not hold."""

import re
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, repeat
from operator import contains
from typing import Any

from chunkdata.batch.fields import NO_VALUES, NOTHING, Carried
from chunkdata.batch.weights import refuse_weights, with_weights
from chunkdata.chat.controls import STOPS
from chunkdata.chat.renderer import Conversation, ConversationRenderer
from chunkdata.chat.shapes.doubts import (
    Doubt,
    blanks,
    doubt,
    doubts,
    ignored_names,
    is_unsaid,
    untrained_target,
)
from chunkdata.chat.shapes.meanings import Cells
from chunkdata.chat.shapes.messages import Message, PlainChat, read_plain
from chunkdata.chat.shapes.rows import Shapes, packed_already
from chunkdata.chat.shapes.sample import Sample
from chunkdata.chat.shapes.tokenized import unpacked
from chunkdata.chat.shapes.values import texts_in, without_nulls
from chunkdata.errors import BadSample, Doubtful
from chunkdata.images.locating import ImageOptions, Locator
from chunkdata.images.rows import from_members, members_read, place_images, refuse_rejected_images
from chunkdata.reporting import UNKNOWN_COLUMN, Tally
from chunkdata.tasks.context import BlockContext
from chunkdata.tasks.conversations.speakers import merged_speakers

Portion = list[tuple[int, Sample]]  # each with its row's index in the block

_PORTION_ROWS = 256
_ASKED, _CITED = "Zanzibar", "Timbuktu"  # words to look for in a template's output
# How chat templates spell their markers, whatever the tokenizer at hand makes of them.
_MARKERS = (
    r"[<〈][|｜][^<>\s]{1,30}[>〉]|<\w{1,20}[|｜]>|\[\|\w+\|\]|\[/?(INST|SYSTEM_PROMPT|gMASK)\]"
    r"|</?s>|<\w{0,9}:?[be]os>|<(start|end)_of_\w+>|<(SPECIAL|extra_id)_\d+>|<assistant>"
)
_ROLE = re.compile(r"user|assistant|human|/INST", re.IGNORECASE)
_HEADER_LENGTH = 60
_SPELLED_HEADER = re.compile(r"(\n(### )?(Assistant|Response)|ASSISTANT):\s*$")


@dataclass
class SampleReader:
    shapes: Shapes
    reads: frozenset[str]  # which of a sample's answer, labels and rejected the task uses
    renderer: ConversationRenderer | None = None
    allow_control_tokens: bool = False
    keep_doubtful: bool = False
    trains_reasoning: bool = True
    carried: Carried = NOTHING
    ignores_weights: bool = False  # as the release did that saved the state of this epoch
    images: ImageOptions | None = None  # if the task has a processor

    def portions(
        self,
        rows: Sequence[Any],
        context: BlockContext,
        check: Callable[[Sample], None],
        *,
        wants_answer: bool = False,
        done: Container[int] = (),
    ) -> Iterator[Portion]:
        """The samples that pass `check`, of rows not yet `done`. A packed row gives several.

        What is made of a small portion dies young. A whole block's objects would soon bring on a
        full garbage collection, which stops the trainer too.
        """
        if misnamed := self.shapes.finder.misnamed(rows):
            context.tally.note(UNKNOWN_COLUMN, f"{context.origin(0)}: {misnamed}")
            context.tally.changed[UNKNOWN_COLUMN] += len(rows) - 1
        is_graded = wants_answer
        wants_answer &= self.shapes.columns.get("answer", "") is not None
        unanswered = []
        for start in range(0, len(rows), _PORTION_ROWS):
            portion, with_images = [], {}
            for index, row in enumerate(rows[start : start + _PORTION_ROWS], start):
                if index in done:
                    continue
                try:
                    row = from_members(row) if self.images else row
                    sample, rest = self.shapes.read(row)
                    if rest.starts and self.reads:
                        raise packed_already()
                    if self.images and "rejected" in self.reads:
                        refuse_rejected_images(rest)
                    has_images = self.images and place_images(sample, rest)
                    self._carry(row, sample, rest, context, index, is_graded)
                    found = self.settle(sample, rest, context.tally)
                    check(sample)
                    for reason, message in found:
                        self.doubt(context, index, reason, message)
                except BadSample as error:
                    if misnamed and error.reason in ("unknown_shape", "missing_field"):
                        error.args = (f"{error} {misnamed}",)
                    self.reject(context, index, error)
                    continue
                if has_images:
                    with_images[index] = sample
                if wants_answer:
                    unanswered.append(index)
                    wants_answer = not _has_reference(sample)
                if rest.starts:
                    portion += [(index, part) for part in _parts(sample, rest.starts)]
                else:
                    portion.append((index, sample))
            lost = self._refer(with_images, context) if with_images else ()
            yield [each for each in portion if each[0] not in lost] if lost else portion
        for index in unanswered if wants_answer else ():
            context.tally.note(
                "no_answer",
                f"{context.origin(index)}: these rows have no answer to grade against. Name its "
                'field, as in columns={"answer": "my_field.my_key"}, or confirm that with '
                'columns={"answer": None}.',
            )

    def _refer(self, samples: dict[int, Sample], context: BlockContext) -> set[int]:
        """Reads the headers of their images. Gives the indices of those that are rejected."""
        assert self.images is not None
        locator = Locator(self.images, context.on_error, context.access)
        faults = locator.refer([(each, context.origin(index)) for index, each in samples.items()])
        lost = {index: fault for index, fault in zip(samples, faults, strict=True) if fault}
        for index, fault in lost.items():
            context.reject(index, fault)
        return set(lost)

    def _carry(
        self,
        row: Any,
        sample: Sample,
        rest: Cells,
        context: BlockContext,
        index: int,
        is_graded: bool,
    ) -> None:
        """Gives the sample its fields and weights. One that is only graded has no loss to weigh."""
        sample.carried = NO_VALUES
        if self.carried.fields:
            sample.carried = self.carried.read(row, rest.stored).part(rest.real)
        if self.carried.weighs:
            sample.carried = with_weights(sample.carried, sample, rest)
            return
        try:
            refuse_weights(sample, rest, can_weigh=not self.reads)
        except BadSample as error:
            if is_graded:
                return
            if not self.ignores_weights:
                raise
            context.tally.note("ignored_weight", f"{context.origin(index)}: {error}")

    def doubt(self, context: BlockContext, index: int, reason: str, message: str) -> None:
        """For a row that could be used as it is. Raises, unless the user has asked for that."""
        if not self.keep_doubtful:
            raise Doubtful(f"{message} To use such rows anyway, pass keep_doubtful=True.", reason)
        context.tally.note(reason, f"{context.origin(index)}: {message}")

    def reject(self, context: BlockContext, index: int, error: BadSample) -> None:
        """With `keep_doubtful`, no share of doubtful rows refuses a source."""
        if self.keep_doubtful and isinstance(error, Doubtful):
            context.tally.left_out[error.reason] += 1
        else:
            context.reject(index, error)

    def answered_chats(self, rows: Sequence[Any]) -> Iterator[PlainChat | None]:
        """For a row that is only a plain chat, which the assistant ends, that chat. Else None.

        There is nothing to refuse, settle or count in such a row.
        """
        messages_of, endings = self.shapes.finder.messages_alone, self._endings
        finals = {ending[-1] for ending in endings}
        for row in rows:
            chat = read_plain(messages_of(row)) if type(row) is dict else None
            for text in chat[1] if chat else ():
                if (text := text.rstrip())[-1] in finals and text.endswith(endings):
                    chat = None
            yield chat if chat and chat[0][-1] == "assistant" else None

    def settle(self, sample: Sample, rest: Cells, tally: Tally) -> list[Doubt]:
        """Does with a sample what depends on the template, and says what is doubtful about it."""
        trains, found = "answer" not in self.reads, list[Doubt]()
        if not trains and _is_prefilled(sample, rest):
            name = rest.names.get("prompt") or rest.names["input"]
            raise BadSample(
                f"this row's {name!r} ends with an assistant's message, which would not be "
                "continued. Give the whole prompt as `text`, with allow_control_tokens=True; or, "
                f'if that message is the reference, pass columns={{"messages": "{name}"}}.',
                "prefill",
            )
        if rest or rest.unread:
            found += doubts(sample, rest, trains=trains, reasoning=self.trains_reasoning)
        is_text = sample.text is not None  # Of two such texts, one may be the start of the other.
        if sample.prompt and self.renderer:
            found += self._untemplate(sample, sample.prompt.strip())
        if trains and sample.text is not None and not sample.chosen:
            found += untrained_target(sample, rest)
        if sample.text is None or not self.allow_control_tokens:
            found += self._unstop(sample, tally)
        messages = sample.conversation() + (sample.chosen or [])
        messages += (sample.rejected or []) if "rejected" in self.reads else []
        if not is_text and _has_blank(messages):
            found += blanks(messages, answers=trains)
        if self.renderer and any(map(contains, messages, repeat("name"))):
            found += merged_speakers(sample, self.renderer)
        if sample.documents is not None and is_unsaid(sample.documents, sample):
            name = rest.names.get("documents", "documents")
            if sample.text is not None or not self._ground(sample, name.lower()):
                rest["documents"] = sample.documents
                cause = "is not shown to the model, for want of a chat template that writes it"
                remedy = "Use one, join it to the prompt in a transform"
                found.append(doubt("documents", name, f"{cause}. {remedy}"))
        return found

    @cached_property
    def _stops(self) -> tuple[str, ...]:
        """The tokens that end an answer for this model."""
        if not (renderer := self.renderer):
            return ()
        own, eos = renderer.tokenizer.control_tokens, renderer.tokenizer.eos_id
        known = (token for token in own if token in STOPS or own[token] == eos)
        return tuple(token for token in (*renderer.stop_tokens, *known) if token.strip())

    @cached_property
    def _endings(self) -> tuple[str, ...]:
        return (*self._stops, *STOPS) if self.renderer else ()

    def _unstop(self, sample: Sample, tally: Tally) -> list[Doubt]:
        """Takes the stop token's text off the end of answers, since the renderer adds the token."""
        found = []

        def bare(text: Any) -> Any:
            if not isinstance(text, str) or not text.rstrip().endswith(self._endings):
                return text
            if text.rstrip().endswith(self._stops):
                tally.changed["stop_token_text"] += 1
            while stop := next((s for s in self._stops if text.rstrip().endswith(s)), None):
                text = text.rstrip().removesuffix(stop)
            # "</s>" also ends text that is struck out in HTML.
            if text.rstrip().endswith(STOPS) and "<s>" not in text:
                cause = "an answer ends with another model's stop token, which would be spelled."
                found.append(("foreign_stop_token", f"{cause} Take it off in a transform."))
            return text

        sample.response = bare(sample.response)
        for messages in sample.messages, sample.chosen, sample.rejected:
            for message in messages or ():
                if message["role"] == "assistant":
                    message["content"] = bare(message["content"])
        return found

    def account(self, row: Any) -> tuple[Sample, list[str]]:
        """A row's sample, and the names of all that the row holds and the task does not use."""
        row = from_members(row) if self.images else row
        sample, rest = self.shapes.read(row)
        if self.images:
            place_images(sample, rest)
        self._carry(row, sample, rest, BlockContext.unheeded(), 0, "answer" in self.reads)
        self.settle(sample, rest, Tally())
        for field in {"answer", "labels", "rejected"} - self.reads:
            if getattr(sample, field) is not None:
                rest[field] = None
        used = {*self.carried.names, *(members_read(row) if self.images else ())}
        return sample, [name for name in ignored_names(row, rest) if name not in used]

    def _probe(self, config: dict[str, Any] | None = None) -> str:
        """The generation prompt for one word. Empty if there is none."""
        asked = Conversation([{"role": "user", "content": _ASKED}], None, config)
        # A user's renderer may be made for its own rows alone, and fail in any way on this one.
        with suppress(Exception):
            if self.renderer:
                rendered = self.renderer.render(asked, generation_prompt=True)
                return self.renderer.tokenizer.decode(rendered.ids)
        return ""

    def _ground(self, sample: Sample, name: str) -> bool:
        """Gives the documents to the template in a form in which it writes them, if it has one."""
        given, config = without_nulls(sample.documents), sample.generation_config or {}
        items = given if isinstance(given, list) else [given]
        usual = [item if isinstance(item, Mapping) else {"text": item} for item in items]
        for variable, value in ((name, given), ("documents", usual)):
            if variable not in config and _CITED in self._probe(config | {variable: _cited(value)}):
                sample.generation_config = config | {variable: value}
                return True
        return False

    @cached_property
    def _frame(self) -> tuple[str, str]:
        """The end of what the template writes before a prompt, and all that it writes after."""
        before, _, after = self._probe().partition(_ASKED)
        return before.strip()[-6:], after.strip()

    @cached_property
    def _marker(self) -> re.Pattern[str]:
        own = self.renderer.tokenizer.control_tokens if self.renderer else ()
        return re.compile("|".join([_MARKERS, *map(re.escape, own)]))

    def _is_templated(self, prompt: str) -> bool:
        """By this template, or by any other whose markers stand at both ends."""
        opener, closer = self._frame
        if prompt.endswith(closer) and opener in prompt:
            return True
        if prompt[:1].isalnum() or not self._marker.match(prompt):
            return False
        return bool(self._marker.search(prompt[1:][-_HEADER_LENGTH:]) and _ROLE.search(prompt))

    def _untemplate(self, sample: Sample, prompt: str) -> list[Doubt]:
        """Keeps a prompt that has been through a chat template from going through one again."""
        if not self._frame[1]:  # The renderer has no template.
            return []
        if not self._is_templated(prompt):
            if prompt[-1:] != ":" or not _SPELLED_HEADER.search(prompt[-_HEADER_LENGTH:]):
                return []
            cause = "a prompt ends with a speaker's name, and the chat template adds its own."
            return [("templated_prompt", f'{cause} Give messages, or pass renderer="plain".')]
        # SFT would train all of a bare text, and so the prompt too.
        takes_text = bool(self.reads) and not sample.messages
        if not takes_text or not self.allow_control_tokens:
            other = ", or pass allow_control_tokens=True to use it as it is" * takes_text
            raise BadSample(
                "this prompt has been through a chat template already, and would go through one "
                f"again. Give its messages instead{other}.",
                "templated_prompt",
            )
        sample.text, sample.prompt = sample.prompt, None
        for message in (sample.chosen or []) + (sample.rejected or []):
            answer = str(message["content"]).rstrip()
            if answer.endswith((">", "]")):  # Nothing is scored after the stop token.
                message["content"] = answer
        return []


def _parts(sample: Sample, starts: list[int]) -> list[Sample]:
    parts = unpacked(sample, starts)
    for part, ends in zip(parts, pairwise([0, *starts, None]), strict=True):
        part.carried = sample.carried.part(slice(*ends))
    return parts


def _is_prefilled(sample: Sample, rest: Cells) -> bool:
    is_prompt = sample.format == "prompt_completion" and bool(rest.names) and not sample.chosen
    return is_prompt and sample.is_answered and "response" not in rest.names


def _has_blank(messages: list[Message]) -> bool:
    """Quicker than `blanks`, which few rows need."""
    for message in messages:
        text = message["content"]
        if isinstance(text, str) and (not text or text.isspace()):
            return True
    return False


def _has_reference(sample: Sample) -> bool:
    return sample.answer is not None or sample.is_answered or bool(sample.chosen)


def _cited(value: Any) -> Any:
    """A stand-in for documents, with a word to look for in place of their longest text."""
    longest = max(texts_in(value), key=len, default="")

    def replaced(item: Any) -> Any:
        if isinstance(item, Mapping):
            return {key: replaced(each) for key, each in item.items()}
        if isinstance(item, list | tuple):
            return list(map(replaced, item))
        return _CITED if item == longest else "x"

    return replaced(value)
