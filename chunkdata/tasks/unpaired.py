"""Answers that are marked as good or bad, for KTO and its relatives."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch

from chunkdata.arrays import objects, slices_of
from chunkdata.batch.batch import Batch
from chunkdata.batch.fields import NO_VALUES, Values
from chunkdata.batch.segments import IGNORE, Flags, Ids, Segments, has_target
from chunkdata.chat.renderer import Rendered
from chunkdata.chat.shapes.messages import Message, is_trained
from chunkdata.chat.shapes.sample import Sample
from chunkdata.errors import BadSample
from chunkdata.tasks.context import BlockContext
from chunkdata.tasks.conversations.excerpts import newest_that_fit, trained_turns
from chunkdata.tasks.conversations.samples import Portion
from chunkdata.tasks.conversations.task import ChatTask
from chunkdata.tasks.rows import Rows


class Answer(NamedTuple):
    """A prompt and what is judged."""

    ids: Ids
    flags: Flags
    is_desirable: bool
    values: Values = NO_VALUES


class UnpairedBatch(Batch):
    seq_len: int

    def mismatched(self) -> Batch:
        """For KTO's KL term: each prompt with the answer of the real row before it, within seq_len.

        The first row gets that of the last. Filler stays filler.
        """
        ids, targets = self["input_ids"], self["completion_mask"]
        rows, real = torch.arange(len(ids)).to(ids), self["answer_weight"].nonzero()[:, 0]
        others = rows.index_put((real,), real.roll(1))
        starts, lengths = targets.argmax(1), self["attention_mask"].sum(1)
        widths = (starts + (lengths - starts)[others]).clamp(max=self.seq_len)
        columns = torch.arange(max(2, int(widths.max()))).to(ids)
        is_answer, mask = columns >= starts[:, None], (columns < widths[:, None]).long()
        shifts = (starts[others] - starts)[:, None] * is_answer
        taken = others[:, None].where(is_answer, rows[:, None]), (columns + shifts) * mask
        return Batch(
            input_ids=ids[taken],
            attention_mask=mask,
            position_ids=columns * mask,
            segment_ids=mask.clone(),
            completion_mask=targets[taken] * mask,
        )


@dataclass(eq=False, repr=False, kw_only=True)
class Unpaired(ChatTask, task_name="unpaired"):
    """A prompt, an answer, and a `label` or `kto_tag` that says whether the answer is good.

    A row of a batch holds one answer. Of a conversation, the last answer is judged. A pair gives
    two rows.

    Args:
        overflow: For more than `seq_len` tokens: "auto" (the default) takes the row for doubtful.
            Or "truncate" its answer, "drop_oldest" exchanges of its prompt, "drop" it, or "error".

    The other arguments are as for `SFT`.
    """

    reads = frozenset({"desirable", "rejected"})
    batch_type = UnpairedBatch
    released_defaults: ClassVar[Mapping[str, Any]] = {}

    @property
    def layout(self) -> Hashable:
        return "unpaired", self.seq_len

    def _check(self, sample: Sample) -> None:
        super()._check(sample)
        if sample.desirable is None and not sample.rejected:
            raise BadSample(
                "this row does not say whether its answer is good. Name the field that does, as in "
                'columns={"label": "my_thumbs_up"}.',
                "missing_field",
            )
        is_bare = sample.input_ids is not None and sample.loss_mask is None
        if is_bare or sample.text is not None:
            raise BadSample(
                "this row does not say where its answer begins. Give a prompt and a completion, "
                "messages, or input_ids with a completion_mask.",
                "missing_field",
            )

    def build(self, samples: Sequence[Any], context: BlockContext) -> Rows:
        owners, answers = [], []
        for portion in self._read(samples, context):
            for index, own in self._encode(portion, context).items():
                owners += [index] * len(own)
                answers += own
        columns = {"answers": objects(answers), "ids": objects([each.ids for each in answers])}
        return Rows.of(
            columns | context.origin_column([owner] for owner in owners),
            samples=np.diff(owners, prepend=-1) > 0,
            tokens=[len(each.ids) for each in answers],
            targets=1,
        )

    def _encode(self, portion: Portion, context: BlockContext) -> dict[int, list[Answer]]:
        """Each usable sample's answers, within `seq_len`."""
        sides = {index: _sides(sample) for index, sample in portion if sample.input_ids is None}
        conversations = [
            self._conversation(sample, messages)
            for index, sample in portion
            for messages, _ in sides.get(index, ())
        ]
        rendered, found = iter(self._render(conversations, context.tally)), {}
        for index, sample in portion:
            results = [(*side, next(rendered)) for side in sides.get(index, ())]
            try:
                whole, fitted = [], []
                for messages, is_desirable, result in results:
                    if isinstance(result, BadSample):
                        raise result
                    self._check_reasoning(context, index, result, trained_turns(messages))
                    whole.append(_answer(messages, is_desirable, result))
                    fitted.append(self._shortened(sample, messages, whole[-1]))
                if sample.input_ids is not None and sample.loss_mask is not None:
                    flags = _flags(sample.loss_mask)
                    whole.append(Answer(sample.input_ids, flags, bool(sample.desirable)))
                kept = self._fit(index, whole, fitted or whole, context)
            except BadSample as error:
                context.reject(index, error)
                continue
            found[index] = [each._replace(values=sample.carried) for each in kept]
        return found

    def _shortened(self, sample: Sample, messages: list[Message], whole: Answer) -> Answer:
        def attempt(newest: list[Message]) -> Answer | None:
            result = self._try(sample, newest)
            if isinstance(result, BadSample) or len(trained_turns(newest)) < turns:
                return None
            answer = _answer(newest, whole.is_desirable, result)
            return answer if len(answer.ids) <= self.seq_len else None

        if len(whole.ids) <= self.seq_len or self.overflow != "drop_oldest":
            return whole
        turns = len(trained_turns(messages))
        return newest_that_fit(messages, attempt) or whole

    def _fit(
        self, index: int, whole: list[Answer], answers: list[Answer], context: BlockContext
    ) -> list[Answer]:
        """All of a sample's answers, or none. Counts what it cuts or leaves out."""
        longest = max((len(each.ids) for each in answers), default=0)
        end = slice(self.seq_len)
        kept = [each._replace(ids=each.ids[end], flags=each.flags[end]) for each in answers]
        if not answers or not all(has_target(each.flags) for each in answers):
            reason = "no_target"
        elif longest > self.seq_len and self.overflow == "error":
            raise self._too_long(longest)
        elif longest > self.seq_len and self.overflow != "truncate":
            reason = "too_long"
        elif not all(has_target(each.flags) for each in kept):
            reason = "prompt_too_long"
        else:
            if cut := sum(len(each.ids) for each in whole) - sum(len(each.ids) for each in kept):
                context.tally.changed.update(truncated=1, truncated_tokens=cut)
            return kept
        self._leave_out(context, index, reason)
        return []

    def batches(self, rows: Rows, sizes: Sequence[int], batch_size: int) -> list[Batch]:
        answers = rows.columns["answers"].tolist()
        return [self._batch(answers[span], batch_size) for span in slices_of(sizes)]

    def _batch(self, answers: list[Answer], batch_size: int) -> Batch:
        filler = batch_size - len(answers)
        ids, flags = [each.ids for each in answers], [each.flags for each in answers]
        payloads = [each.values.payload(len(each.ids)) for each in answers]
        members = [[number] for number in range(len(answers))] + [[]] * filler
        segments = Segments.of_sequences(members, ids, flags, payloads)
        batch = self._completions(UnpairedBatch, segments, self._width(map(len, ids)))
        verdicts = np.array([each.is_desirable for each in answers] + [False] * filler)
        batch["is_desirable"] = torch.from_numpy(verdicts)
        weights = (np.arange(batch_size) < len(answers)).astype(np.float32)
        batch["answer_weight"] = torch.from_numpy(weights)
        batch.seq_len = self.seq_len
        return batch

    def items(self, rows: Rows) -> list[Any]:
        return list(map(_as_item, rows.columns["answers"]))

    def stack(self, items: list[Any]) -> Batch:
        batch = self._batch(list(map(_from_item, items)), len(items))
        batch["num_items_in_batch"] = batch["answer_weight"].sum().clamp(min=1)
        return batch


def _sides(sample: Sample) -> list[tuple[list[Message], bool]]:
    """Conversations in which only what is judged has weight, and the verdict on each."""
    messages = sample.conversation()
    if sample.chosen and sample.rejected:
        first = len(messages)
        sides = [(messages + sample.chosen, True), (messages + sample.rejected, False)]
    else:
        # A completion may have several turns, and its row has said which messages come before it.
        first = 0 if sample.format == "prompt_completion" else len(messages) - 1
        sides = [(messages, bool(sample.desirable))]
    judged = []
    for whole, is_desirable in sides:
        marked = [each | {"weight": 0} for each in whole[:first]] + whole[first:]
        if turns := trained_turns(marked):
            judged.append((marked[: turns[-1] + 1], is_desirable))
    return judged if len(judged) == len(sides) else []


def _answer(messages: list[Message], is_desirable: bool, rendered: Rendered) -> Answer:
    """Nothing follows the last stop token."""
    mask = np.zeros(rendered.spans[-1].stop if rendered.spans else 0, bool)
    for message, start, stop in rendered.spans:
        mask[start:stop] = is_trained(messages[message])
    return Answer(rendered.ids[: len(mask)], _flags(mask), is_desirable)


def _flags(is_target: Any) -> Flags:
    flags: Flags = np.where(is_target, np.uint8(0), np.uint8(IGNORE))
    flags[:1] = IGNORE
    return flags


def _as_item(answer: Answer) -> dict[str, Any]:
    item: dict[str, Any] = {
        "input_ids": torch.from_numpy(answer.ids.astype(np.int64)),
        "completion_mask": torch.from_numpy((answer.flags == 0).astype(np.int64)),
        "is_desirable": answer.is_desirable,
    }
    if payload := answer.values.payload(len(answer.ids)):
        item["fields"] = {name: torch.tensor(each) for name, each in payload.items()}
    return item


def _from_item(item: dict[str, Any]) -> Answer:
    values = Values({name: each.numpy() for name, each in item.get("fields", {}).items()})
    flags = _flags(item["completion_mask"].numpy())
    return Answer(item["input_ids"].numpy(), flags, bool(item["is_desirable"]), values)
