"""Prompts to generate from, for GRPO and evaluation."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, ClassVar

import numpy as np
import torch

from chunkdata.arrays import objects, slices_of
from chunkdata.batch.batch import Batch
from chunkdata.batch.fields import Values
from chunkdata.batch.segments import Ids, Payload, joined_payload
from chunkdata.chat.renderer import Rendered
from chunkdata.chat.shapes.messages import Message
from chunkdata.chat.shapes.sample import Sample
from chunkdata.errors import BadSample
from chunkdata.images.reference import Placed, Reference
from chunkdata.readers.needs import Needs
from chunkdata.tally import Tally
from chunkdata.tasks.context import BlockContext
from chunkdata.tasks.conversations.excerpts import newest_that_fit
from chunkdata.tasks.conversations.task import ChatTask
from chunkdata.tasks.protocol import RowKind
from chunkdata.tasks.rows import Rows


class PromptBatch(Batch):
    """Each attribute has an entry for each row: None for filler, and where the data has none."""

    answers: list[Any]
    reasoning: list[str | None]
    labels: list[Any]
    messages: list[list[Message] | None]
    columns: list[Any]  # the row as it was read, if the task has `keep_columns`

    def for_model(self, model: torch.nn.Module) -> dict[str, Any]:
        """Keyword arguments for `forward` or `generate`. Nothing is packed, so a cache is safe."""
        inputs = super().for_model(model)
        names = "input_ids", "attention_mask", "position_ids", *self.image_keys
        return {name: inputs[name] for name in names if name in inputs}

    def train_nothing_of(self, row: int, column: int) -> None:
        self["prompt_weight"][row] = 0


@dataclass(eq=False, repr=False, kw_only=True)
class Prompts(ChatTask, task_name="prompts"):
    """Conversations up to the opening of the assistant's turn, padded on the left.

    A row's last assistant message is not part of its prompt, but the reference.

    Args:
        overflow: For a prompt of more than `seq_len` tokens: "drop" it, "drop_oldest" exchanges of
            it, or "error". "auto" (the default) is an error, since a score must cover every
            question; under an RL trainer, the row is doubtful.

    The other arguments are as for `SFT`.
    """

    takes = ~RowKind(0)  # any
    guessed_for = RowKind.PROMPT
    takes_images = True
    batch_type = PromptBatch
    reads = frozenset({"answer", "labels"})
    overflows = ("auto", "drop", "drop_oldest", "error")
    released_defaults: ClassVar[Mapping[str, Any]] = {"overflow": "drop", "keep_doubtful": True}
    # Set by a trainer whose reward functions get all of a row's columns.
    keep_columns = False

    def settings(self) -> dict[str, Any]:
        return super().settings() | ({"keep_columns": True} if self.keep_columns else {})

    @property
    def needs(self) -> Needs:
        return Needs() if self.keep_columns else super().needs

    @property
    def layout(self) -> Hashable:
        return "prompts", self.seq_len

    def build(self, samples: Sequence[Any], context: BlockContext) -> Rows:
        references: dict[int, dict[str, Any]] = {}
        prompts: dict[int, Ids | BadSample] = {}
        texts: dict[int, str] = {}
        chats: dict[int, Sample] = {}
        values: dict[int, Values] = {}
        portions = self._read(samples, context, wants_answer=not self.keep_columns)
        for index, sample in chain.from_iterable(portions):
            references[index] = reference = _reference(sample)
            values[index] = sample.carried
            if self.keep_columns:
                reference["columns"] = samples[index]
            if sample.input_ids is not None:
                prompts[index] = _before_last_answer(sample.input_ids, sample)
            elif sample.text is not None:
                texts[index] = sample.text
            elif reference["messages"]:
                chats[index] = sample
        encoded = self._encode_bare(list(texts.values()), context.tally, add_eos=False)
        prompts.update(zip(texts, encoded, strict=True))
        conversations = [self._conversation(chats[n], references[n]["messages"]) for n in chats]
        results = self._render(conversations, context.tally, generation_prompt=True)
        for (index, sample), result in zip(chats.items(), results, strict=True):
            if isinstance(result, BadSample):
                prompts[index] = result
                continue
            if len(result.ids) > self.seq_len and self.overflow == "drop_oldest":
                result = self._shorten(sample, references[index], result, context.tally)
            prompts[index] = result.ids
            if result.images:
                references[index]["images"] = result.images

        kept: dict[int, Ids] = {}
        for index in references:
            ids = prompts.get(index)
            if isinstance(ids, BadSample):
                context.reject(index, ids)
            elif ids is None or not len(ids):
                self._leave_out(context, index, "empty_prompt")
            elif len(ids) <= self.seq_len:
                kept[index] = ids
            elif self.overflow == "auto" and self.keep_columns:
                self._leave_out(context, index, "prompt_too_long")
            elif self.overflow in ("auto", "error"):
                context.reject(index, self._too_long(len(ids)))
            else:
                context.tally.left_out["prompt_too_long"] += 1
        for index, ids in kept.items() if self.carried else ():
            payload = values[index].payload(len(ids))
            references[index]["fields"] = {name: np.array(each) for name, each in payload.items()}
        columns = {
            "ids": objects(list(kept.values())),
            "reference": objects([references[index] for index in kept]),
        }
        return Rows.of(
            columns | context.origin_column([index] for index in kept),
            tokens=list(map(len, kept.values())),
            targets=1,
        )

    def _shorten(
        self, sample: Sample, reference: dict[str, Any], whole: Rendered, tally: Tally
    ) -> Rendered:
        """The newest exchanges that fit, which the reference then holds too; else the whole."""
        attempt = partial(self._if_it_fits, sample, prompt=True)
        found = newest_that_fit(reference["messages"], attempt)
        if found is None:
            return whole
        reference["messages"], newest = found
        tally.changed.update(truncated=1, truncated_tokens=len(whole.ids) - len(newest.ids))
        return newest

    def images_in(self, rows: Rows) -> Iterable[Reference]:
        return (image for each in rows.columns["reference"] for _, image in each.get("images", ()))

    def batches(self, rows: Rows, sizes: Sequence[int], batch_size: int) -> list[Batch]:
        items = self.items(rows)
        return [self._batch(items[span], batch_size) for span in slices_of(sizes)]

    def _batch(self, items: list[dict[str, Any]], batch_size: int) -> Batch:
        width = self._width(len(item["input_ids"]) for item in items)
        ids = torch.full((batch_size, width), self.pad_token_id)
        mask, images = torch.zeros_like(ids), []
        for row, item in enumerate(items):
            start = width - len(item["input_ids"])
            ids[row, start:], mask[row, start:] = item["input_ids"], 1
            images += [Placed(row, start + at, image) for at, image in item.get("images", ())]
        batch = PromptBatch(
            input_ids=ids,
            attention_mask=mask,
            position_ids=(mask.cumsum(1) - 1).clamp(min=0),
            segment_ids=mask.clone(),
            prompt_weight=mask[:, -1].float(),
        )
        for name, array in self._fields(items, batch_size, width).items():
            batch[name] = torch.from_numpy(array)
        if images:
            batch.images = images
        batch.answers, batch.reasoning, batch.labels, batch.messages, batch.columns = (
            [item.get(name) for item in items] + [None] * (batch_size - len(items))
            for name in ("answer", "reasoning", "labels", "messages", "columns")
        )
        return batch

    def _fields(self, items: list[dict[str, Any]], batch_size: int, width: int) -> Payload:
        payloads, spans = list[Payload](), []
        for item in items if self.carried else ():
            length = len(item["input_ids"])
            payloads += [{}, item.get("fields", {})]
            spans += [slice(0, width - length), slice(0, length)]
        filler = slice(0, (batch_size - len(items)) * width)
        payload = joined_payload([*payloads, {}], [*spans, filler])
        return self.carried.arrays(payload, (batch_size, width))

    def items(self, rows: Rows) -> list[Any]:
        return [
            {"input_ids": torch.from_numpy(ids.astype(np.int64)), **reference}
            for ids, reference in zip(rows.columns["ids"], rows.columns["reference"], strict=True)
        ]

    def stack(self, items: list[Any]) -> Batch:
        batch = self._batch(items, len(items))
        batch["num_items_in_batch"] = batch["prompt_weight"].sum().clamp(min=1)
        return batch


def _reference(sample: Sample) -> dict[str, Any]:
    """The messages of a sample's prompt, and what to grade an answer against."""
    messages = sample.conversation() + (sample.chosen or [])[:1]
    last = messages.pop() if messages and messages[-1]["role"] == "assistant" else {}
    answer = last.get("content") or last.get("tool_calls")
    return {
        "messages": messages or None,
        "answer": answer if sample.answer is None else sample.answer,
        "reasoning": last.get("reasoning_content", sample.reasoning),
        "labels": sample.labels,
    }


def _before_last_answer(ids: Ids, sample: Sample) -> Ids:
    if sample.loss_mask is None:
        return ids
    starts = np.flatnonzero(np.diff(sample.loss_mask.astype(np.int8), prepend=0) > 0)
    return ids[: starts[-1]] if len(starts) else ids
