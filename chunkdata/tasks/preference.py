"""Preference pairs, for DPO and its relatives."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, compress
from operator import not_
from typing import Any, NamedTuple

import numpy as np
import torch

from chunkdata.arrays import IGNORE_INDEX, Ints, objects, slices_of
from chunkdata.batch.batch import Batch
from chunkdata.batch.fields import NO_VALUES, Values
from chunkdata.batch.images import finished, image_payload
from chunkdata.batch.segments import IGNORE, Flags, Segments
from chunkdata.batch.tensors import LateBatches
from chunkdata.chat.renderer import Conversation, Rendered, Span
from chunkdata.chat.shapes.messages import Message, is_trained
from chunkdata.chat.shapes.sample import Sample
from chunkdata.errors import BadSample
from chunkdata.images.reference import Reference
from chunkdata.images.rendering import Images, before_cut
from chunkdata.tally import Tally
from chunkdata.tasks.context import BlockContext
from chunkdata.tasks.conversations.excerpts import newest_that_fit, trained_turns
from chunkdata.tasks.conversations.samples import Portion
from chunkdata.tasks.conversations.task import ChatTask, Ids, has_target, shared_length
from chunkdata.tasks.packing import tight_fit
from chunkdata.tasks.rows import SAMPLES, Rows

# An answer's first characters may merge with the last tokens of the header before it.
_MERGED_TOKENS = 2


class Side(NamedTuple):
    """A prompt and one answer."""

    ids: Ids
    flags: Flags
    # What the template writes after the last stop token. It is in no row.
    ending: tuple[int, ...] = ()
    images: Images = ()

    def cut(self, length: int) -> "Side":
        if length >= len(self.ids):
            return self
        images, length = before_cut(self.images, length)
        return Side(self.ids[:length], self.flags[:length], (), images)


class Pair(NamedTuple):
    chosen: Side
    rejected: Side
    prompt_len: int
    margin: float = 0.0
    reference_logps: tuple[float, float] | None = None
    values: Values = NO_VALUES

    @property
    def length(self) -> int:
        return len(self.chosen.ids) + len(self.rejected.ids)


class PreferenceBatch(Batch):
    # For each real side, the chosen ones first, the ids that the template writes after it.
    endings: list[tuple[int, ...]]
    margins: list[float]  # for each real pair, its row's `margin` or 0
    # For each real pair, its row's `ref_chosen_logps` and `ref_rejected_logps`.
    reference_logps: list[tuple[float, float] | None]

    def train_nothing_of(self, row: int, column: int) -> None:
        """Nor of the other side of its pair."""
        pairs = len(self["pair_weight"])
        rows = torch.arange(len(self["input_ids"]))[:, None].expand_as(self["input_ids"])
        pair_ids = self.get("side_ids", rows) % pairs
        self["pair_weight"][pair_ids[row, column]] = 0
        self["completion_mask"][pair_ids == pair_ids[row, column]] = 0

    def sum_per_side(self, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Each pair's sums over its chosen and its rejected answer, whether packed or not.

        `values[:, t]` belongs to `input_ids[:, t + 1]`, as the log-probabilities of targets do.
        """
        mask = self["completion_mask"][:, 1:].bool()
        if values.shape != mask.shape:
            raise ValueError(
                f"Expected a value for each of input_ids[:, 1:], so {tuple(mask.shape)}, "
                f"not {tuple(values.shape)}."
            )
        # Half precision cannot hold a sum of thousands of log-probabilities.
        values = values.to(torch.promote_types(values.dtype, torch.float32)).where(mask, 0)
        if "side_ids" in self:
            sums = values.new_zeros(2 * len(self["pair_weight"]))
            sums = sums.index_add(0, self["side_ids"][:, 1:].flatten(), values.flatten())
        else:
            sums = values.sum(1)
        chosen, rejected = sums.chunk(2)
        return chosen, rejected


@dataclass(eq=False, repr=False, kw_only=True)
class Preference(ChatTask):
    """Pairs of a chosen and a rejected answer, which share the ids of their prompt.

    Args:
        pack: Whether rows of `seq_len` tokens hold several whole pairs. If not, each side is a row
            of at most `seq_len` tokens, and `batch_size` counts pairs.
        overflow: For a pair that does not fit: "auto" (the default) takes it for doubtful. Or
            "truncate" its answers, "drop_oldest" exchanges of its prompt, "drop" it, or "error".

    The other arguments are as for `SFT`.
    """

    reads = frozenset({"rejected"})
    takes_images = True

    pack: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tokenizer is None:
            raise ValueError("Preference needs a tokenizer.")

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"pack": self.pack}

    @property
    def layout(self) -> Hashable:
        return "pairs", self.seq_len, self.pack

    def row_widths(self, rows: Rows) -> Ints:
        """What each unpacked row needs of a batch's width: its sides stand in separate rows."""
        pairs = (row[0] for row in rows.columns["pairs"])
        return np.array([max(len(p.chosen.ids), len(p.rejected.ids)) for p in pairs], np.int64)

    def blanked(self, rows: Rows, are_gone: Sequence[Sequence[bool]]) -> Rows:
        """The other pairs of a packed row close up."""
        if not self.pack:
            return super().blanked(rows, are_gone)
        marked = zip(rows.columns["pairs"], are_gone, strict=True)
        kept = [list(compress(pairs, map(not_, gone))) for pairs, gone in marked]
        return Rows.of(
            rows.columns | {"pairs": objects(kept)},
            samples=rows.counts[:, SAMPLES],
            tokens=[sum(pair.length for pair in row) for row in kept],
            targets=list(map(len, kept)),
        )

    def images_in(self, rows: Rows) -> Iterable[Reference]:
        sides = (side for row in rows.columns["pairs"] for pair in row for side in pair[:2])
        return (image for side in sides for _, image in side.images)

    def _check(self, sample: Sample) -> None:
        if not sample.chosen or not sample.rejected:
            raise BadSample(
                f"this {sample.format} row is not a pair. Use SFT, or name both answers, as in "
                'columns={"chosen": "my_better", "rejected": "my_worse"}.',
                "missing_field",
            )
        super()._check(sample)

    def build(self, samples: Sequence[Any], context: BlockContext) -> Rows:
        owners, pairs = [], []
        encoded = (self._encode(portion, context) for portion in self._read(samples, context))
        for index, sample, whole in chain.from_iterable(encoded):
            try:
                pair = self._fit(whole)
            except BadSample as error:
                context.reject(index, error)
                continue
            if pair == "too_long" and self.overflow == "drop_oldest":
                attempt = partial(self._with_prompt, sample)
                pair = newest_that_fit(sample.conversation(), attempt) or pair
            if isinstance(pair, str):
                self._leave_out(context, index, pair)
                continue
            if cut := whole.length - pair.length:
                if sample.reference_logps and not self._may_cut(context, index):
                    continue
                context.tally.changed.update(truncated=1, truncated_tokens=cut)
            owners.append(index)
            stored = sample.margin or 0.0, sample.reference_logps, sample.carried
            pairs.append(Pair(*pair[:3], *stored))
        members = [[number] for number in range(len(pairs))]
        if self.pack:
            members = tight_fit([pair.length for pair in pairs], self.seq_len)
        rows = [[pairs[number] for number in row] for row in members]
        counts = list(map(len, rows))
        columns = {"pairs": objects(rows), "ids": objects([row[0].chosen.ids for row in rows])}
        return Rows.of(
            columns | context.origin_column([owners[number] for number in row] for row in members),
            samples=counts,
            tokens=[sum(pair.length for pair in row) for row in rows],
            targets=counts,
        )

    def _may_cut(self, context: BlockContext, index: int) -> bool:
        """For a pair that has stored reference log-probabilities."""
        try:
            self.samples.doubt(
                context,
                index,
                "cut_reference",
                f"this pair is cut to fit seq_len={self.seq_len}, and its stored reference "
                "log-probabilities may be those of the whole. Raise seq_len.",
            )
        except BadSample as error:
            context.reject(index, error)
            return False
        return True

    def _with_prompt(self, sample: Sample, prompt: list[Message]) -> Pair | None:
        """The sample's answers after another prompt, if they fit there."""
        sample = replace(sample, messages=prompt, prompt=None)
        try:
            pair = self._fit(
                _rendered_pair(sample, *self._render(self._sides(sample, Tally()), Tally()))
            )
        except BadSample:
            return None
        return None if isinstance(pair, str) else pair

    def _sides(self, sample: Sample, tally: Tally) -> list[Conversation]:
        prompt, conversations = sample.conversation(), []
        for side in sample.chosen or [], sample.rejected or []:
            messages = prompt + side
            if len(side) > 1 and (turns := trained_turns(side)):
                messages = self._end_at(len(prompt) + turns[-1], sample, messages, tally)
            conversations.append(self._conversation(sample, messages))
        return conversations

    def _encode(self, portion: Portion, context: BlockContext) -> list[tuple[int, Sample, Pair]]:
        """The pairs at their full length, each with its sample and that one's index."""
        texts: list[str] = []
        conversations: list[Conversation] = []
        for _, sample in portion:
            if sample.text is not None:
                sides = sample.chosen or [], sample.rejected or []
                texts += [sample.text + side[0]["content"] for side in sides]
            else:
                conversations += self._sides(sample, context.tally)
        encoded = iter(self._encode_texts(texts, context.tally, add_eos=True))
        rendered = iter(self._render(conversations, context.tally))
        pairs = []
        for index, sample in portion:
            try:
                if sample.text is not None:
                    pair = _text_pair(next(encoded), next(encoded))
                else:
                    results = next(rendered), next(rendered)
                    pair = _rendered_pair(sample, *results)
                    self._check_sides(context, index, sample, results)
                pairs.append((index, sample, pair))
            except BadSample as error:
                context.reject(index, error)
        return pairs

    def _check_sides(
        self, context: BlockContext, index: int, sample: Sample, sides: Sequence[Any]
    ) -> None:
        for rendered, messages in zip(sides, (sample.chosen, sample.rejected), strict=True):
            if rendered.lost_reasoning:
                first = len(sample.conversation())
                turns = (first + turn for turn in trained_turns(messages or []))
                self._check_reasoning(context, index, rendered, turns)

    def _fit(self, pair: Pair) -> Pair | str:
        """The pair within `seq_len`, or the reason to leave it out."""
        chosen, rejected, prompt_len = pair[:3]
        if _are_equal(chosen, rejected):
            return "equal_pair"
        if not has_target(chosen.flags) or not has_target(rejected.flags):
            return "no_target"
        shorter, longer = sorted([len(chosen.ids), len(rejected.ids)])
        # In a shared row, the longer side gives way first.
        limit = max(self.seq_len // 2, self.seq_len - shorter) if self.pack else self.seq_len
        if longer <= limit:
            return pair
        if self.overflow == "error":
            raise self._too_long(pair.length if self.pack else longer)
        if self.overflow != "truncate":
            return "too_long"
        chosen, rejected = chosen.cut(limit), rejected.cut(limit)
        if not has_target(chosen.flags) or not has_target(rejected.flags):
            return "prompt_too_long"
        if _are_equal(chosen, rejected):
            return "equal_after_truncation"
        return Pair(chosen, rejected, prompt_len)

    def batches(self, rows: Rows, sizes: Sequence[int], batch_size: int) -> list[Batch]:
        column = rows.columns["pairs"].tolist()
        return [self._batch(column[span], batch_size) for span in slices_of(sizes)]

    def _batch(self, rows: list[list[Pair]], batch_size: int) -> Batch:
        pairs = [pair for row in rows for pair in row]
        count = len(pairs)
        sides = [pair.chosen for pair in pairs] + [pair.rejected for pair in pairs]
        ids, flags = [side.ids for side in sides], [side.flags for side in sides]
        filler: list[list[int]] = [[]] * (batch_size - len(rows))
        if self.pack:
            by_row = (range(count)[span] for span in slices_of(map(len, rows)))
            members = [[side for n in row for side in (n, count + n)] for row in by_row] + filler
        else:
            members = [[n] for n in range(count)] + filler
            members += [[count + n] for n in range(count)] + filler
        if self.pack:  # A collate_fn may bring it the longer rows of a phase.
            width = max([self.seq_len, *(sum(pair.length for pair in row) for row in rows)])
        else:
            width = self._width(map(len, ids))
        has_images = any(side.images for side in sides)
        owners = zip(pairs * 2, sides, strict=True) if self.carried or has_images else ()
        payloads = [
            {**pair.values.payload(len(side.ids)), **image_payload(side.images, len(side.ids))}
            for pair, side in owners
        ]
        segments = Segments.of_sequences(members, ids, flags, payloads)
        layout = segments, [len(members)], len(members), width, self.pad_token_id
        late = LateBatches(*layout, attention_mask=not self.pack, carried=self.carried)
        arrays = late.named_arrays(0)
        arrays["completion_mask"] = (arrays.pop("labels") != IGNORE_INDEX).astype(np.int64)
        if self.pack:
            laid = zip(members, arrays["segment_ids"], strict=True)
            arrays["side_ids"] = np.stack([np.array([0, *row])[numbers] for row, numbers in laid])
        slots = max(count, 1) if self.pack else batch_size
        arrays["pair_weight"] = (np.arange(slots) < count).astype(np.float32)
        batch = PreferenceBatch.of_new(
            {name: torch.from_numpy(own) for name, own in arrays.items()}
        )
        if has_images:
            batch.images = late.images(0)
        batch.endings = [side.ending for side in sides]
        batch.margins = [pair.margin for pair in pairs]
        batch.reference_logps = [pair.reference_logps for pair in pairs]
        return batch

    def items(self, rows: Rows) -> list[Any]:
        """A dict for each pair. When packed, a list of them for each row."""
        items = [list(map(_as_item, row)) for row in rows.columns["pairs"]]
        return items if self.pack else [item for (item,) in items]

    def collate(self, items: list[Any]) -> Batch:
        return finished(self.without_pixels(items), self.processor)

    def without_pixels(self, items: list[Any]) -> Batch:
        rows = [list(map(_from_item, item if self.pack else [item])) for item in items]
        batch = self._batch(rows, len(rows))
        batch["num_items_in_batch"] = batch["pair_weight"].sum().clamp(min=1)
        return batch


def _are_equal(one: Side, other: Side) -> bool:
    return len(one.ids) == len(other.ids) and np.array_equal(one.ids, other.ids)


def _side(
    ids: Ids, targets: Sequence[tuple[int, int]], ending: tuple[int, ...] = (), images: Images = ()
) -> Side:
    # As bytes, since NumPy would give up the GIL for each side.
    flags = bytearray([IGNORE]) * len(ids)
    for start, stop in targets:
        flags[start:stop] = bytes(len(flags[start:stop]))
    if flags:
        flags[0] = IGNORE
    return Side(ids, np.frombuffer(flags, np.uint8), ending, images)


def _text_pair(chosen: Ids, rejected: Ids) -> Pair:
    start = max(1, min(shared_length(chosen, rejected), len(chosen) - 1, len(rejected) - 1))
    return Pair(
        _side(chosen, [(start, len(chosen))]), _side(rejected, [(start, len(rejected))]), start
    )


def _rendered_pair(
    sample: Sample, chosen: Rendered | BadSample, rejected: Rendered | BadSample
) -> Pair:
    if isinstance(chosen, BadSample):
        raise chosen
    if isinstance(rejected, BadSample):
        raise rejected
    first = len(sample.conversation())
    answers = [[s for s in each.spans if s.message >= first] for each in (chosen, rejected)]
    if not all(answers):
        raise BadSample("a side of this pair has no assistant message. Mend or drop the row.")
    start = min(answers[0][0].start, answers[1][0].start)
    prompt_len = shared_length(chosen.ids[:start], rejected.ids[:start])
    if start - prompt_len > _MERGED_TOKENS:
        raise BadSample(
            "the chat template renders this pair's prompt differently for its two answers, as some "
            "do if only one has reasoning. Make the answers alike in that, or drop the row.",
            "different_prompts",
        )

    def side(rendered: Rendered, spans: list[Span], messages: list[Message]) -> Side:
        # Both sides are scored from the same position, and nothing follows the last stop token.
        targets = [
            (start if number else prompt_len, stop)
            for number, (message, start, stop) in enumerate(spans)
            if is_trained(messages[message - first])
        ]
        ids, images, end = rendered.ids, rendered.images, spans[-1].stop
        if images:
            images, end = before_cut(images, end)
        return _side(ids[:end], targets, tuple(ids[end:].tolist()), images)

    return Pair(
        side(chosen, answers[0], sample.chosen or []),
        side(rejected, answers[1], sample.rejected or []),
        prompt_len,
    )


def _as_item(pair: Pair) -> dict[str, Any]:
    arrays = {
        "prompt_ids": pair.chosen.ids[: pair.prompt_len],
        "chosen_ids": pair.chosen.ids,
        "rejected_ids": pair.rejected.ids,
        "chosen_mask": pair.chosen.flags == 0,
        "rejected_mask": pair.rejected.flags == 0,
    }
    tensors = {name: torch.from_numpy(array.astype(np.int64)) for name, array in arrays.items()}
    endings = {"chosen_ending": pair.chosen.ending, "rejected_ending": pair.rejected.ending}
    item = {**tensors, "prompt_len": pair.prompt_len, "margin": pair.margin, **endings}
    if pair.chosen.images or pair.rejected.images:
        item |= {"chosen_images": pair.chosen.images, "rejected_images": pair.rejected.images}
    if pair.reference_logps:
        item["reference_logps"] = pair.reference_logps
    if pair.values:
        item["fields"] = {name: torch.tensor(each) for name, each in pair.values.of_sample.items()}
    return item


def _from_item(item: dict[str, Any]) -> Pair:
    def side(name: str) -> Side:
        ids, flags = _side(item[f"{name}_ids"].numpy(), [])[:2]
        flags[item[f"{name}_mask"].numpy() != 0] = 0
        return Side(
            ids, flags, tuple(item.get(f"{name}_ending", ())), item.get(f"{name}_images", ())
        )

    values = Values(of_sample={name: each.numpy() for name, each in item.get("fields", {}).items()})
    stored = item.get("margin", 0.0), item.get("reference_logps"), values
    return Pair(side("chosen"), side("rejected"), item["prompt_len"], *stored)
