"""Supervised fine-tuning: conversations to rows in which only the assistant is trained."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, pairwise
from operator import attrgetter
from typing import Any, ClassVar

import numpy as np

from chunkdata.arguments import check_choice
from chunkdata.batch.segments import IGNORE, Flags, has_target
from chunkdata.chat.jinja.renderer import JinjaRenderer
from chunkdata.chat.renderer import TOKEN_TYPES, Rendered
from chunkdata.chat.shapes.messages import Message, is_trained
from chunkdata.chat.shapes.sample import Sample
from chunkdata.errors import BadSample, warn
from chunkdata.images.rendering import mark_images
from chunkdata.tally import Tally
from chunkdata.tasks.context import BlockContext
from chunkdata.tasks.conversations.excerpts import (
    Excerpt,
    first_messages,
    newest_that_fit,
    trained_turns,
    turns_that_may_fit,
    with_other_reasoning,
)
from chunkdata.tasks.conversations.masks import (
    RoleMasks,
    end_of_whole_turns,
    ignore_differences,
    joined_turns,
)
from chunkdata.tasks.conversations.samples import Portion
from chunkdata.tasks.conversations.task import ChatTask
from chunkdata.tasks.conversations.weights import with_turn_weights
from chunkdata.tasks.protocol import RowKind
from chunkdata.tasks.sequences import Example, SequenceTask, flags_of

_EVERY_TURN = ("auto", "all")
_FEW_TURNS = 8  # so many are rendered one by one, with no look at which of them can fit


@dataclass(eq=False, repr=False, kw_only=True)
class SFT(SequenceTask, ChatTask, task_name="sft"):
    """Trains what the assistant says. A conversation is never split between rows.

    Args:
        tokenizer: A hub name, a path or an object; None for data that is tokenized already.
            For conversations with images, the model's processor.
        pack: Whether rows of `seq_len` tokens hold several conversations. If not, a row holds one,
            and a batch is padded to its longest row, rounded up to `pad_to_multiple_of`.
        max_documents: A packed row with more conversations becomes several.
        turns: "auto" (the default) trains every assistant turn as it is served, and splits a
            conversation only where the template rewrites earlier turns. Or train "all" in one
            sequence, only the "last", or "each" as a sample of its own.
        overflow: For more than `seq_len` tokens: "auto" (the default) keeps the first turns that
            fit whole; with none, the row is doubtful. Or "truncate" on the right, "drop_oldest"
            exchanges, "drop" the sample, or "error".
        keep_doubtful: Whether to train rows that are left out as doubtful by default, such as
            those with an empty answer, or with choices that the prompt does not show.
        train_roles: Whose messages are targets, of "system", "user", "assistant" and "tool".
        train_reasoning: If False, the assistant's reasoning is context only, or may be left out.
        fields: Columns of numbers for the batch, such as ["advantage"], as `[B, T, ...]`. A mapping
            declares what the data does not show, as in {"scores": "sample float32 optional"}.
        weighted: Whether rows, messages and tokens may have weights other than 0 and 1. Batches
            then have `target_weights` in place of `labels`, for `batch.weighted_loss`.
        renderer: A name or a ConversationRenderer. None follows the tokenizer.
        chat_template: A template to use instead of the tokenizer's.
        chat_template_kwargs: Variables for the template, unless a row sets them itself.
        group_by_length: Whether unpacked rows of like length share a batch.
        columns: The data's own field for each meaning, such as {"prompt": "my_question"}.
        allow_control_tokens: Whether literals of control tokens in rows of bare text become those
            tokens. In messages, those that frame turns never do.
        image_root: Where the images' paths start, and what they must stay under. By default,
            the folder of the data file.
        fetch_urls: Whether images are fetched from the http(s) URLs that rows name.
        max_image_pixels: An image with more is a bad sample.
    """

    guessed_for = RowKind.CONVERSATION | RowKind.MASKED_IDS | RowKind.CAPTION | RowKind.OTHER_TEXT
    takes = guessed_for | RowKind.TEXT | RowKind.IDS | RowKind.PAIR
    takes_images = True
    can_be_stored = True
    released_defaults: ClassVar[Mapping[str, Any]] = {**ChatTask.released_defaults, "turns": "all"}

    turns: str | None = None
    train_roles: Sequence[str] = ("assistant",)
    train_reasoning: bool = True
    weighted: bool = False

    def __post_init__(self) -> None:
        self.turns = self.or_default("turns", self.turns, "auto")
        check_choice("turns", self.turns, ("auto", "all", "last", "each"))
        check_choice("train_reasoning", self.train_reasoning, (True, False))
        check_choice("weighted", self.weighted, (True, False))
        self._masks = RoleMasks(self.train_roles)
        self.train_roles = self._masks.roles
        self._warned_inexact = False
        super().__post_init__()

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"pack": self.pack, "turns": self.turns}

    def encode(self, samples: Sequence[Any], context: BlockContext) -> list[Example]:
        """The examples of a block, in order and before packing. Counts what it drops or cuts."""
        examples, done = self._encode_plain(samples, context)
        for portion in self.samples.portions(samples, context, self._check, done=done):
            examples += self._encode(portion, context)
        return sorted(examples, key=attrgetter("sample"))

    def fit(self, examples: Iterable[Example], context: BlockContext) -> list[Example]:
        """`encode` has done that, as `overflow` says."""
        return list(examples)

    def _encode_plain(
        self, rows: Sequence[Any], context: BlockContext
    ) -> tuple[list[Example], set[int]]:
        """What `_encode` would make of the usual rows, and their indices.

        That makes a dozen objects for each row, under the GIL. This works on the whole block.
        """
        is_usual = type(self.renderer) is JinjaRenderer and not self.processor
        if not is_usual or self.turns == "each" or self.carried.fields:
            return [], set()
        chats = self.samples.answered_chats(rows)
        rendered = self.renderer.render_plain(
            chats, self.chat_template_kwargs, self.turns == "auto"
        )
        if not rendered:
            return [], set()
        indices, layouts, joined = rendered
        flags_for = partial(self._masks.flags, every_turn=self.turns in _EVERY_TURN)
        marks = {each: bytes(flags_for(each.types, each.spans)) for each in set(layouts)}
        flags = joined.spread([marks[layout] for layout in layouts])
        bounds = joined.bounds[joined.firsts]
        flags[bounds[:-1]] |= IGNORE
        examples, done, shown = [], set(indices), set[bool]()
        quiet = context.with_tally(replace(context.tally, examples={}))
        for index, layout, (start, stop) in zip(
            indices, layouts, pairwise(bounds.tolist()), strict=True
        ):
            spans, fits, own = layout.spans, stop - start <= self.seq_len, flags[start:stop]
            trains = has_target(own)
            if not fits and self.overflow in ("drop_oldest", "error"):
                done.remove(index)
                continue
            is_lost = not trains or not (fits or self._cut(own))
            if is_lost and trains not in shown:  # The warning's example comes the general way.
                shown.add(trains)
                done.remove(index)
                continue
            if not layout.exact and self.turns == "all" and len(spans) > 1:
                self._count_inexact(context.tally)
            example = Example(index, joined.ids[start:stop], own, spans[-1].message + 1)
            if fits and trains:
                examples.append(example)
            else:
                examples += self._within_seq_len(index, [example], 0, quiet)
        return examples, done

    def _encode(self, portion: Portion, context: BlockContext) -> list[Example]:
        # For each sample, its examples at their full length.
        found: dict[int, list[Example]] = {}
        texts: dict[int, str] = {}
        samples = dict(portion)
        excerpts: list[tuple[int, Sample, Excerpt]] = []
        lost: dict[int, int] = {}  # for each sample, the tokens that are in none of its examples
        for index, sample in portion:
            found.setdefault(index, [])
            if sample.input_ids is not None:
                marks = flags_of(len(sample.input_ids), sample.loss_mask, sample.token_types)
                part = len(found[index])
                found[index].append(Example(index, sample.input_ids, marks, part, sample.carried))
            elif sample.text is not None:
                texts[index] = sample.text + (sample.chosen[0]["content"] if sample.chosen else "")
            else:
                own, lost[index] = self._excerpts(sample, context.tally)
                for excerpt in own:
                    excerpts.append((index, sample, excerpt))

        encoded = self._encode_bare(list(texts.values()), context.tally, add_eos=True)
        for index, ids in zip(texts, encoded, strict=True):
            flags = flags_of(len(ids))
            found[index].append(Example(index, ids, flags, 0, samples[index].carried))
        conversations = [self._conversation(s, e.messages, last=e.is_last) for _, s, e in excerpts]
        results = self._render(conversations, counted := Tally())
        if self.turns == "auto" and self.train_reasoning:  # Each is trained in its own turn.
            del counted.changed["reasoning_not_rendered"]
        context.tally.add(counted)
        to_split: Portion = []
        for (index, sample, excerpt), rendered in zip(excerpts, results, strict=True):
            if index not in found:
                continue
            try:
                if isinstance(rendered, BadSample):
                    raise rendered
                if self._must_split(excerpt.messages, rendered):
                    to_split.append((index, sample))
                    del found[index]
                    continue
                if rendered.lost_reasoning and self.train_reasoning:
                    turns = trained_turns(excerpt.messages) * ("assistant" in self.train_roles)
                    turns = turns if self.turns == "auto" else turns[-1:]
                    self._check_reasoning(context, index, rendered, turns)
                example, dropped = self._example(index, sample, excerpt, rendered, context.tally)
            except BadSample as error:
                context.reject(index, error)
                del found[index]
                continue
            found[index].append(example)
            lost[index] += dropped
        kept = []
        for index, whole in found.items():
            kept += self._within_seq_len(index, whole, lost.get(index, 0), context)
        return kept + self._split(to_split, context) if to_split else kept

    def _must_split(self, messages: list[Message], whole: Rendered) -> bool:
        if self.turns != "auto" or whole.exact or len(trained_turns(messages)) < 2:
            return False
        return len(whole.ids) <= self.seq_len or self.overflow not in ("drop", "error")

    def _split(self, portion: Portion, context: BlockContext) -> list[Example]:
        """Each turn as it is served, in as few examples as can hold them."""
        each = copy.copy(self)
        each.turns = "each"
        examples = each._encode(portion, context.with_tally(counted := Tally()))
        if self.train_reasoning:
            del counted.changed["reasoning_not_rendered"]
        context.tally.add(counted)
        samples, kept = dict(portion), []
        for index, turns in groupby(examples, attrgetter("sample")):
            kept += (parts := joined_turns(list(turns)))
            if len(parts) > 1:
                context.tally.changed["split_conversations"] += 1
            messages = samples[index].conversation() + (samples[index].chosen or [])
            trailing = self._masks.other_types and len(messages) - trained_turns(messages)[-1] - 1
            if trailing:
                context.tally.changed["trailing_messages"] += trailing
        return kept

    def _check(self, sample: Sample) -> None:
        super()._check(sample)
        is_prompt = sample.prompt is not None or sample.format == "prompt_completion"
        if is_prompt and not sample.chosen and sample.conversation()[-1]["role"] == "user":
            raise BadSample(
                "this row has a prompt but no response. "
                'Name its field, as in columns={"response": "my_answer"}.',
                "missing_field",
            )

    def _excerpts(self, sample: Sample, tally: Tally) -> tuple[list[Excerpt], int]:
        """What to render of a sample, and the tokens of the turns that surely do not fit."""
        messages = sample.conversation()
        messages += sample.chosen or ()
        last = messages[-1] if messages else {}
        if self.turns != "each" and last.get("role") == "assistant" and is_trained(last):
            return [Excerpt(messages)], 0  # nearly all samples
        turns = trained_turns(messages)
        if self.turns in _EVERY_TURN:
            for number in range(len(messages) - 1, turns[-1] if turns else -1, -1):
                if TOKEN_TYPES[messages[number]["role"]] in self._masks.other_types:
                    return [Excerpt(messages)], 0
            if not turns:
                return [], 0
            kept = self._end_at(turns[-1], sample, messages, tally)
            return [Excerpt(kept) if kept is messages else first_messages(len(kept), messages)], 0
        if self.turns == "each" and len(turns) > _FEW_TURNS:
            longest = first_messages(turns[-1] + 1, messages)
            whole = self._try(sample, longest.messages, last=longest.is_last)
            if isinstance(whole, BadSample) or not whole.spans:
                return [longest], 0  # to be refused or left out, as any other
            return turns_that_may_fit(messages, whole, self.seq_len, self.overflow == "drop_oldest")
        # Later messages are left off, since templates may rewrite a turn once another follows.
        turns = turns if self.turns == "each" else turns[-1:]
        return [first_messages(turn + 1, messages) for turn in turns], 0

    def _example(
        self, index: int, sample: Sample, excerpt: Excerpt, rendered: Rendered, tally: Tally
    ) -> tuple[Example, int]:
        """An excerpt's example, and the tokens that it lost with its oldest exchanges."""
        messages, length = excerpt.messages, len(rendered.ids)
        if length > self.seq_len and self.overflow == "drop_oldest":
            messages, rendered = self._shorten(sample, excerpt) or (messages, rendered)
        flags = self._turn_flags(rendered, messages)
        mark_images(rendered.images, flags, IGNORE)
        if not self.train_reasoning and (others := with_other_reasoning(messages)) != messages:
            ignore_differences(flags, rendered, self._try(sample, others, last=excerpt.is_last))
        if not rendered.exact and self.turns == "all":
            turns = trained_turns(messages)
            if turns and turns[0] != rendered.spans[-1].message:
                self._count_inexact(tally)
        values = sample.carried
        if self.weighted:
            values = with_turn_weights(values, len(flags), rendered.spans, messages)
        example = Example(
            index, rendered.ids, flags, len(excerpt.messages), values, rendered.images
        )
        return example, max(excerpt.whole_length, length) - len(rendered.ids)

    def _shorten(self, sample: Sample, excerpt: Excerpt) -> tuple[list[Message], Rendered] | None:
        attempt = partial(self._if_it_fits, sample, last=excerpt.is_last)
        turns = trained_turns(excerpt.messages)
        messages = excerpt.messages[: turns[-1] + 1] if turns else excerpt.messages
        has_trailing = len(messages) < len(excerpt.messages)
        return (attempt(messages) if has_trailing else None) or newest_that_fit(messages, attempt)

    def _turn_flags(self, rendered: Rendered, messages: list[Message]) -> Flags:
        types = rendered.token_types.astype(np.uint8, copy=False).tobytes()
        flags = self._masks.flags(types, rendered.spans, self.turns in _EVERY_TURN, messages)
        flags[0] |= IGNORE
        return np.frombuffer(flags, np.uint8)

    def _count_inexact(self, tally: Tally) -> None:
        tally.changed["inexact_turns"] += 1
        if not self._warned_inexact:
            self._warned_inexact = True
            warn(
                "This chat template rewrites earlier assistant turns, so they are not trained "
                'as the model generates them. Leave out turns="all" to avoid that. '
                'loader.stats.changed counts such conversations as "inexact_turns".'
            )

    def _within_seq_len(
        self, index: int, whole: list[Example], cut: int, context: BlockContext
    ) -> list[Example]:
        """What remains of one sample's examples within `seq_len`."""
        kept, reason = [], "too_long" if cut else "no_target"
        for example in whole:
            length = len(example.ids)
            if not has_target(example.flags):
                continue
            if length <= self.seq_len:
                kept.append(example)
            elif self.overflow == "error":
                context.reject(index, self._too_long(length))
                return []
            elif end := self._cut(example.flags):
                kept.append(example.cut(end))
                cut += length - len(kept[-1].ids)
            else:
                cut += length
                reason = "prompt_too_long" if self.overflow == "truncate" else "too_long"
        if not kept:
            self._leave_out(context, index, reason)
        elif cut:
            context.tally.changed.update(truncated=1, truncated_tokens=cut)
        return kept

    def _cut(self, flags: Flags) -> int:
        """How much to keep of an example that is too long. 0 if no target would be left."""
        if self.overflow == "auto":
            return end_of_whole_turns(flags, self.seq_len)
        return self.seq_len * (self.overflow == "truncate" and has_target(flags[: self.seq_len]))
