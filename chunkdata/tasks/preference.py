"""Preference pairs, for DPO and its relatives."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, compress
from operator import not_
from typing import Any

import numpy as np
import torch

from chunkdata.arrays import Ints, objects, slices_of
from chunkdata.batch.batch import Batch
from chunkdata.batch.images import image_payload
from chunkdata.batch.segments import Segments, has_target
from chunkdata.chat.renderer import Conversation
from chunkdata.chat.shapes.messages import Message
from chunkdata.chat.shapes.sample import Sample
from chunkdata.errors import BadSample
from chunkdata.images.reference import Reference
from chunkdata.tally import Tally
from chunkdata.tasks.context import BlockContext
from chunkdata.tasks.conversations.excerpts import newest_that_fit, trained_turns
from chunkdata.tasks.conversations.pairs import (
    Pair,
    are_equal,
    pair_as_item,
    pair_from_item,
    rendered_pair,
    text_pair,
)
from chunkdata.tasks.conversations.samples import Portion
from chunkdata.tasks.conversations.task import ChatTask
from chunkdata.tasks.packing import tight_fit
from chunkdata.tasks.protocol import RowKind
from chunkdata.tasks.rows import SAMPLES, Rows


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
class Preference(ChatTask, task_name="preference"):
    """Pairs of a chosen and a rejected answer, which share the ids of their prompt.

    Args:
        pack: Whether rows of `seq_len` tokens hold several whole pairs. If not, each side is a row
            of at most `seq_len` tokens, and `batch_size` counts pairs.
        overflow: For a pair that does not fit: "auto" (the default) takes it for doubtful. Or
            "truncate" its answers, "drop_oldest" exchanges of its prompt, "drop" it, or "error".

    The other arguments are as for `SFT`.
    """

    takes = guessed_for = RowKind.PAIR
    takes_images = True
    batch_type = PreferenceBatch
    reads = frozenset({"rejected"})
    sides = "chosen", "rejected"

    pack: bool = False

    @property
    def is_packed(self) -> bool:
        return self.pack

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
                rendered_pair(sample, *self._render(self._sides(sample, Tally()), Tally()))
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
        encoded = iter(self._encode_bare(texts, context.tally, add_eos=True))
        rendered = iter(self._render(conversations, context.tally))
        pairs = []
        for index, sample in portion:
            try:
                if sample.text is not None:
                    pair = text_pair(next(encoded), next(encoded))
                else:
                    results = next(rendered), next(rendered)
                    pair = rendered_pair(sample, *results)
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
        if are_equal(chosen, rejected):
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
        if are_equal(chosen, rejected):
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
            # A collate_fn may bring it the longer rows of a phase.
            width = max([self.seq_len, *(sum(pair.length for pair in row) for row in rows)])
        else:
            members = [[n] for n in range(count)] + filler
            members += [[count + n] for n in range(count)] + filler
            width = self._width(map(len, ids))
        has_images = any(side.images for side in sides)
        owners = zip(pairs * 2, sides, strict=True) if self.carried or has_images else ()
        payloads = [
            {**pair.values.payload(len(side.ids)), **image_payload(side.images, len(side.ids))}
            for pair, side in owners
        ]
        segments = Segments.of_sequences(members, ids, flags, payloads)
        batch = self._completions(PreferenceBatch, segments, width)
        if self.pack:
            laid = zip(members, batch["segment_ids"].numpy(), strict=True)
            side_ids = np.stack([np.array([0, *row])[numbers] for row, numbers in laid])
            batch["side_ids"] = torch.from_numpy(side_ids)
        slots = max(count, 1) if self.pack else batch_size
        batch["pair_weight"] = torch.from_numpy((np.arange(slots) < count).astype(np.float32))
        batch.endings = [side.ending for side in sides]
        batch.margins = [pair.margin for pair in pairs]
        batch.reference_logps = [pair.reference_logps for pair in pairs]
        return batch

    def items(self, rows: Rows) -> list[Any]:
        """A dict for each pair. When packed, a list of them for each row."""
        items = [list(map(pair_as_item, row)) for row in rows.columns["pairs"]]
        return items if self.pack else [item for (item,) in items]

    def stack(self, items: list[Any]) -> Batch:
        rows = [list(map(pair_from_item, item if self.pack else [item])) for item in items]
        batch = self._batch(rows, len(rows))
        batch["num_items_in_batch"] = batch["pair_weight"].sum().clamp(min=1)
        return batch
