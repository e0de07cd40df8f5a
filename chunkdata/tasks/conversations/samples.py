"""From a block's rows to the samples of a chat task, with an account of what they do not hold."""

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, repeat
from operator import contains
from typing import Any

from chunkdata.batch.fields import NO_VALUES, NOTHING, Carried
from chunkdata.chat.renderer import ConversationRenderer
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
from chunkdata.chat.shapes.sample import Sample, messages_of
from chunkdata.chat.shapes.tokenized import unpacked
from chunkdata.errors import BadSample, Doubtful
from chunkdata.images.locating import ImageOptions, Locator
from chunkdata.images.reference import Reference
from chunkdata.images.rows import (
    from_members,
    image_parts,
    members_read,
    place_images,
    refuse_rejected_images,
)
from chunkdata.tally import UNKNOWN_COLUMN, Tally
from chunkdata.tasks.context import BlockContext
from chunkdata.tasks.conversations.templating import Templating, merged_speakers
from chunkdata.tasks.conversations.weights import refuse_weights, with_weights
from chunkdata.tasks.protocol import RowReader

Portion = list[tuple[int, Sample]]  # each with its row's index in the block

_PORTION_ROWS = 256


@dataclass
class SampleReader(RowReader):
    shapes: Shapes
    reads: frozenset[str]  # which of a sample's answer, labels and rejected the task uses
    renderer: ConversationRenderer | None = None
    allow_control_tokens: bool = False
    keep_doubtful: bool = False
    trains_reasoning: bool = True
    carried: Carried = NOTHING
    ignores_weights: bool = False  # as the release did that saved the state of this epoch
    images: ImageOptions | None = None  # if the task has a processor

    def __post_init__(self) -> None:
        self._templating = Templating(self.renderer, self.allow_control_tokens, bool(self.reads))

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
        messages_of, endings = self.shapes.finder.messages_alone, self._templating.endings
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
            found += self._templating.untemplate(sample, sample.prompt.strip())
        if trains and sample.text is not None and not sample.chosen:
            found += untrained_target(sample, rest)
        if sample.text is None or not self.allow_control_tokens:
            found += self._templating.unstop(sample, tally)
        messages = sample.conversation() + (sample.chosen or [])
        messages += (sample.rejected or []) if "rejected" in self.reads else []
        if not is_text and _has_blank(messages):
            found += blanks(messages, answers=trains)
        if self.renderer and any(map(contains, messages, repeat("name"))):
            found += merged_speakers(sample, self.renderer)
        if sample.documents is not None and is_unsaid(sample.documents, sample):
            name = rest.names.get("documents", "documents")
            if sample.text is not None or not self._templating.ground(sample, name.lower()):
                rest["documents"] = sample.documents
                cause = "is not shown to the model, for want of a chat template that writes it"
                remedy = "Use one, join it to the prompt in a transform"
                found.append(doubt("documents", name, f"{cause}. {remedy}"))
        return found

    def look_over(self, rows: Sequence[Any], context: BlockContext) -> Iterator[Reference]:
        is_graded = "answer" in self.reads
        for portion in self.portions(rows, context, lambda _: None, wants_answer=is_graded):
            if self.images:
                messages = (each for _, sample in portion for each in messages_of(sample))
                yield from (part["image"] for part in image_parts(messages))

    def account(self, row: Any) -> tuple[Any, list[str]]:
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
        ids = None if sample.input_ids is None else sample.input_ids.tobytes()
        content = ids or (sample.text, sample.conversation(), sample.chosen)
        return content, [name for name in ignored_names(row, rest) if name not in used]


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
