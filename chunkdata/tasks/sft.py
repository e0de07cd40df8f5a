"""Supervised fine-tuning: conversations to rows in which only the assistant is trained."""

import copy
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from operator import attrgetter
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from chunkdata.arrays import IGNORE_INDEX, offsets_of, slices_of
from chunkdata.batch.batch import Batch
from chunkdata.batch.fields import NO_VALUES, NOTHING, WEIGHTS, Carried, Values
from chunkdata.batch.images import IMAGES, finished, image_payload, placed_by_row
from chunkdata.batch.segments import IGNORE, TYPE_SHIFT, Flags, Payload, Segments
from chunkdata.batch.tensors import LateBatches, cut_items, stack_items
from chunkdata.batch.weights import target_weights, with_turn_weights
from chunkdata.chat.jinja.renderer import JinjaRenderer
from chunkdata.chat.renderer import TOKEN_TYPES, Rendered, Span
from chunkdata.chat.shapes.messages import Message, is_trained
from chunkdata.chat.shapes.sample import Sample
from chunkdata.errors import BadSample, ChunkDataError, check_choice, check_int, warn
from chunkdata.images.reference import Reference
from chunkdata.images.rendering import Images, before_cut, mark_images
from chunkdata.reporting import Tally
from chunkdata.tasks.context import BlockContext
from chunkdata.tasks.conversations.excerpts import (
    Excerpt,
    first_messages,
    newest_that_fit,
    trained_turns,
    turns_that_may_fit,
    with_other_reasoning,
)
from chunkdata.tasks.conversations.samples import Portion
from chunkdata.tasks.conversations.task import ChatTask, Ids, has_target, shared_length
from chunkdata.tasks.packing import tight_fit
from chunkdata.tasks.protocol import Earlier
from chunkdata.tasks.rows import FILLED, Rows

_ROLES = ("system", "user", "assistant", "tool")
_EVERY_TURN = ("auto", "all")
_FEW_TURNS = 8  # so many are rendered one by one, with no look at which of them can fit


class Example(NamedTuple):
    """One conversation, tokenized and masked, of at most `seq_len` tokens."""

    sample: int  # its index in the block
    ids: Ids
    flags: Flags
    part: int = 0  # tells those of one sample apart, at any `seq_len`
    values: Values = NO_VALUES  # may go on beyond the ids, if those are cut
    images: Images = ()

    def cut(self, length: int) -> "Example":
        """At this length, or before the image that stands there."""
        images, length = before_cut(self.images, length)
        return self._replace(ids=self.ids[:length], flags=self.flags[:length], images=images)

    def payload(self) -> Payload:
        return {**self.values.payload(len(self.ids)), **image_payload(self.images, len(self.ids))}

    def as_row(self, carried: Carried = NOTHING) -> dict[str, Any]:
        """The tokenized row from which SFT makes this example again."""
        if self.images:
            raise ChunkDataError(
                f"{self.images[0][1].origin}: this row has images, which a tokenized row cannot "
                "hold. Train on the data as it is: its pixels would be made late in any case."
            )
        row = {
            "input_ids": self.ids,
            "labels": np.where(self.flags & IGNORE, np.int32(IGNORE_INDEX), self.ids),
            "token_types": self.flags >> TYPE_SHIFT,
        }
        if carried.weighs:
            stored = self.values.payload(len(self.ids)).get(WEIGHTS)
            row[WEIGHTS] = target_weights(stored, (self.flags & IGNORE) == 0)
        return row | carried.stored(self.values.part(slice(len(self.ids))))


@dataclass(eq=False, repr=False, kw_only=True)
class SFT(ChatTask):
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
        columns: The data's own names for fields, such as {"prompt": "my_question"}.
        allow_control_tokens: Whether literals of control tokens in rows of bare text become those
            tokens. In messages, those that frame turns never do.
        image_root: Where the images' paths start, and what they must stay under. By default,
            the folder of the data file.
        fetch_urls: Whether images are fetched from the http(s) URLs that rows name.
        max_image_pixels: An image with more is a bad sample.
    """

    released_defaults: ClassVar[Mapping[str, Any]] = {**ChatTask.released_defaults, "turns": "all"}

    takes_images = True

    pack: bool = True
    max_documents: int | None = None
    turns: str | None = None
    train_roles: Sequence[str] = ("assistant",)
    train_reasoning: bool = True
    weighted: bool = False

    def __post_init__(self) -> None:
        self.turns = self.or_default("turns", self.turns, "auto")
        check_choice("turns", self.turns, ("auto", "all", "last", "each"))
        if self.max_documents is not None:
            check_int("max_documents", self.max_documents)
        check_choice("train_reasoning", self.train_reasoning, (True, False))
        check_choice("weighted", self.weighted, (True, False))
        roles = [self.train_roles] if isinstance(self.train_roles, str) else self.train_roles
        for role in roles or [""]:
            check_choice("Each of train_roles", role, _ROLES)
        self.train_roles = tuple(role for role in _ROLES if role in roles)
        self._other_types = {TOKEN_TYPES[role] for role in roles if role != "assistant"}
        # From a token's type to its flags: in the history, in messages to train, and in answers.
        self._history, self._messages, self._answers = (
            bytes((kind << TYPE_SHIFT) % 256 | IGNORE * (kind not in kinds) for kind in range(256))
            for kinds in ((), self._other_types, range(256 * ("assistant" in roles)))
        )
        self._warned_inexact = False
        super().__post_init__()

    def settings(self) -> dict[str, Any]:
        options = self._options("max_documents", "train_roles", "train_reasoning")
        if "train_roles" in options:
            options["train_roles"] = list(self.train_roles)  # as a stored state gives it back
        return super().settings() | {"pack": self.pack, "turns": self.turns, **options}

    @property
    def layout(self) -> Hashable:
        return ("packed", self.seq_len, True) if self.pack else ("padded", self.seq_len)

    def encode(self, samples: Sequence[Any], context: BlockContext) -> list[Example]:
        """The examples of a block, in order and before packing. Counts what it drops or cuts."""
        examples, done = self._encode_plain(samples, context)
        for portion in self.samples.portions(samples, context, self._check, done=done):
            examples += self._encode(portion, context)
        return sorted(examples, key=attrgetter("sample"))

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
        marks = {each: bytes(self._flags_of(each.types, each.spans)) for each in set(layouts)}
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
                examples += self._fit(index, [example], 0, quiet)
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
                marks = _flags(len(sample.input_ids), sample.loss_mask, sample.token_types)
                part = len(found[index])
                found[index].append(Example(index, sample.input_ids, marks, part, sample.carried))
            elif sample.text is not None:
                texts[index] = sample.text + (sample.chosen[0]["content"] if sample.chosen else "")
            else:
                own, lost[index] = self._excerpts(sample, context.tally)
                for excerpt in own:
                    excerpts.append((index, sample, excerpt))

        encoded = self._encode_texts(list(texts.values()), context.tally, add_eos=True)
        for index, ids in zip(texts, encoded, strict=True):
            flags = _flags(len(ids), None, None)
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
            kept += self._fit(index, whole, lost.get(index, 0), context)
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
            kept += (parts := _joined(list(turns)))
            if len(parts) > 1:
                context.tally.changed["split_conversations"] += 1
            messages = samples[index].conversation() + (samples[index].chosen or [])
            if self._other_types and (trailing := len(messages) - trained_turns(messages)[-1] - 1):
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
                if TOKEN_TYPES[messages[number]["role"]] in self._other_types:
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
            _ignore_differences(flags, rendered, self._try(sample, others, last=excerpt.is_last))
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
        def attempt(messages: list[Message]) -> tuple[list[Message], Rendered] | None:
            result = self._try(sample, messages, last=excerpt.is_last)
            if isinstance(result, BadSample) or len(result.ids) > self.seq_len:
                return None
            return messages, result

        turns = trained_turns(excerpt.messages)
        messages = excerpt.messages[: turns[-1] + 1] if turns else excerpt.messages
        has_trailing = len(messages) < len(excerpt.messages)
        return (attempt(messages) if has_trailing else None) or newest_that_fit(messages, attempt)

    def _turn_flags(self, rendered: Rendered, messages: list[Message]) -> Flags:
        types = rendered.token_types.astype(np.uint8, copy=False).tobytes()
        flags = self._flags_of(types, rendered.spans, messages)
        flags[0] |= IGNORE
        return np.frombuffer(flags, np.uint8)

    def _flags_of(
        self, types: bytes, spans: Sequence[Span], messages: Sequence[Message] = ()
    ) -> bytearray:
        """Of tokens or of fragments. So few are several times quicker as bytes than in NumPy."""
        flags = bytearray(types.translate(self._messages))
        if self.turns not in _EVERY_TURN and len(spans) > 1:
            history, spans = spans[-2].stop, spans[-1:]
            flags[:history] = types[:history].translate(self._history)
        for message, start, stop in spans:
            if not messages or is_trained(messages[message]):
                flags[start:stop] = types[start:stop].translate(self._answers)
        return flags

    def _count_inexact(self, tally: Tally) -> None:
        tally.changed["inexact_turns"] += 1
        if not self._warned_inexact:
            self._warned_inexact = True
            warn(
                "This chat template rewrites earlier assistant turns, so they are not trained "
                'as the model generates them. Leave out turns="all" to avoid that. '
                'loader.stats.changed counts such conversations as "inexact_turns".'
            )

    def _fit(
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
        if self.overflow != "auto":
            return self.seq_len * (
                self.overflow == "truncate" and has_target(flags[: self.seq_len])
            )
        targets, types = np.flatnonzero((flags & IGNORE) == 0), flags >> TYPE_SHIFT
        if targets[-1] < self.seq_len:
            return int(targets[-1]) + 1
        # A turn ends where another role begins. Inside one, reasoning may be masked.
        last = targets[targets < self.seq_len]
        last = last[types[last] != types[last + 1]]
        if (types[targets] == TOKEN_TYPES["assistant"]).any():
            last = last[types[last] == TOKEN_TYPES["assistant"]]
        return int(last[-1]) + 1 if len(last) else 0

    def build(self, samples: Sequence[Any], context: BlockContext) -> Rows:
        return self._rows(self.encode(samples, context), context)

    def rebuild(self, samples: Sequence[Any], context: BlockContext, earlier: Earlier) -> Rows:
        """By example, since those of one sample may lie in different rows."""
        done, left, unheeded = (
            set[tuple[int, int]](),
            [*range(len(samples))],
            BlockContext.unheeded(),
        )

        def unseen(task: SFT, context: BlockContext) -> list[Example]:
            found = task.encode([samples[index] for index in left], context.among(left))
            found = [each._replace(sample=left[each.sample]) for each in found]
            return [each for each in found if (each.sample, each.part) not in done]

        for seq_len, stride, delivered in earlier:
            task = self.at_length(seq_len, stride)
            examples = unseen(task, context.aside())
            rows = task._rows([e._replace(sample=n) for n, e in enumerate(examples)], unheeded)
            gone = {at.position for row in rows.columns["origins"][delivered(rows)] for at in row}
            done |= {(examples[n].sample, examples[n].part) for n in gone}
            whole = {examples[n].sample for n in gone}
            whole -= {each.sample for n, each in enumerate(examples) if n not in gone}
            left = [index for index in left if index not in whole]
        return self._rows(unseen(self, context), context)

    def _rows(self, examples: list[Example], context: BlockContext) -> Rows:
        owners = [example.sample for example in examples]
        ids = [example.ids for example in examples]
        flags = [example.flags for example in examples]
        lengths = list(map(len, ids))
        # A sample with several examples counts where its first one is.
        firsts = [before != owner for before, owner in pairwise([-1, *owners])]
        members = tight_fit(lengths, self.seq_len) if self.pack else [[n] for n in range(len(ids))]
        if most := self.max_documents:
            members = [row[at : at + most] for row in members for at in range(0, len(row), most)]
        payloads = [each.payload() for each in examples] if self.carried or self.processor else ()
        segments = Segments.of_sequences(members, ids, flags, payloads)
        used = [sum(map(lengths.__getitem__, row)) for row in members]
        targets: ArrayLike = 0
        if members:
            is_target = (segments.buffers[0].flags & IGNORE) == 0
            targets = np.add.reduceat(is_target, offsets_of(used)[:-1], dtype=np.int32)
        return Rows.of(
            context.origin_column([owners[number] for number in row] for row in members),
            segments,
            samples=[sum(map(firsts.__getitem__, row)) for row in members],
            tokens=used,
            targets=targets,
        )

    def images_in(self, rows: Rows) -> Iterable[Reference]:
        assert rows.segments is not None
        for buffer in set(rows.segments.buffers.tolist()):
            if (references := buffer.payload.get(IMAGES)) is not None:
                yield from references[references.nonzero()]

    def row_ids(self, rows: Rows, row: int) -> ArrayLike:
        assert rows.segments is not None
        return rows.segments.ids(row, self.seq_len * self.pack, self.pad_token_id)

    def batches(self, rows: Rows, sizes: Sequence[int], batch_size: int) -> LateBatches:
        if self.pack:
            return self._late(rows, sizes, batch_size, self.seq_len)
        lengths = rows.counts[:, FILLED].tolist()
        widths = [self._width(lengths[span]) for span in slices_of(sizes)]
        return self._late(rows, sizes, batch_size, widths)

    def _late(
        self, rows: Rows, sizes: Sequence[int], batch_size: int, widths: int | Sequence[int]
    ) -> LateBatches:
        assert rows.segments is not None
        layout = rows.segments, sizes, batch_size, widths, self.pad_token_id
        return LateBatches(
            *layout, attention_mask=not self.pack, token_types=True, carried=self.carried
        )

    def items(self, rows: Rows) -> list[Any]:
        widths = self.seq_len if self.pack else rows.counts[:, FILLED].tolist()
        each = self._late(rows, [1] * len(rows), 1, widths)
        items: list[Any] = [cut_items(each.named_arrays(row))[0] for row in range(len(rows))]
        for row, item in enumerate(items) if self.processor else ():
            if images := each.images(row):
                item["images"] = [(column, image) for _, column, image in images]
        return items

    def collate(self, items: list[Any]) -> Batch:
        return finished(self.without_pixels(items), self.processor)

    def without_pixels(self, items: list[Any]) -> Batch:
        lengths = [len(item["input_ids"]) for item in items]
        width = max(lengths) if self.pack else self._width(lengths)
        if self.processor is None:
            return stack_items([self._pad_item(item, width) for item in items])
        items = [dict(item) for item in items]
        images = placed_by_row([item.pop("images", ()) for item in items])
        batch = stack_items([self._pad_item(item, width) for item in items])
        batch.images = images
        return batch

    def _pad_item(self, item: dict[str, torch.Tensor], width: int) -> dict[str, torch.Tensor]:
        if "images" in item:
            return item  # to be refused
        missing = width - len(item["input_ids"])
        tails = {
            name: tensor.new_zeros(missing, *tensor.shape[1:]) for name, tensor in item.items()
        }
        tails["input_ids"] += self.pad_token_id
        if "labels" in tails:
            tails["labels"] += IGNORE_INDEX
        tails["position_ids"] += torch.arange(missing)
        return {name: torch.cat([tensor, tails[name]]) for name, tensor in item.items()}


def _joined(turns: list[Example]) -> list[Example]:
    """A turn that a later example holds unchanged, with all before it, is trained there."""
    kept: list[Example] = []
    for turn in reversed(turns):
        targets = np.flatnonzero((turn.flags & IGNORE) == 0)
        hosts = (each for each in kept if shared_length(turn.ids, each.ids) > targets[-1])
        host = next((each for each in hosts if _begins_with_images(each, turn)), None)
        if host is None:
            kept.append(turn)
        else:
            host.flags[targets] = turn.flags[targets]
            if WEIGHTS in host.values.of_tokens:
                host.values.of_tokens[WEIGHTS][targets] = turn.values.of_tokens[WEIGHTS][targets]
    return kept[::-1]


def _begins_with_images(host: Example, turn: Example) -> bool:
    """Different images may have the same tokens."""
    pairs = zip(host.images, turn.images, strict=False)
    return all(ours.stored is theirs.stored for (_, ours), (_, theirs) in pairs)


def _ignore_differences(flags: Flags, ours: Rendered, theirs: Rendered | BadSample) -> None:
    """In each turn, from the first token that differs to the last. It works with any renderer."""
    if isinstance(theirs, BadSample):
        raise theirs
    for span, twin in zip(ours.spans, theirs.spans, strict=True):
        ids, others = ours.ids[span.start : span.stop], theirs.ids[twin.start : twin.stop]
        before = shared_length(ids, others)
        after = shared_length(ids[before:][::-1], others[before:][::-1])
        flags[span.start + before : span.stop - after] |= IGNORE


def _flags(length: int, mask: NDArray[np.bool_] | None, types: NDArray[np.uint8] | None) -> Flags:
    """With no `types`, the targets are taken to be the assistant's."""
    if mask is None:
        mask = np.ones(length, bool)
    if types is None:
        types = mask * np.uint8(TOKEN_TYPES["assistant"])
    flags = (types << TYPE_SHIFT | ~mask * np.uint8(IGNORE)).astype(np.uint8, copy=False)
    flags[:1] |= IGNORE
    return flags
