"""Supervised fine-tuning: conversations to rows in which only the assistant is trained."""

from collections.abc import Hashable, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from chunkdata.chat.renderer import TOKEN_TYPES, Conversation, Rendered
from chunkdata.chat.shapes.sample import Sample
from chunkdata.common.arrays import IGNORE_INDEX, objects, slices_of
from chunkdata.common.checks import check_choice
from chunkdata.errors import BadSample, warn
from chunkdata.tasks.batch import Batch
from chunkdata.tasks.chat import ChatTask, Ids, conversation_of, has_target, trained_turns
from chunkdata.tasks.fitting import tight_fit
from chunkdata.tasks.packed import cut_batches, cut_items, expand, stack_items, with_filler
from chunkdata.tasks.packing import (
    IGNORE,
    START,
    TYPE_SHIFT,
    Flags,
    count_targets,
    lay_out,
)
from chunkdata.tasks.protocol import BlockContext
from chunkdata.tasks.rows import Rows
from chunkdata.tasks.samples import Portion

# From a token's type to its flags.
_TRAINED = bytes((kind << TYPE_SHIFT) % 256 for kind in range(256))
_UNTRAINED = bytes(flags | IGNORE for flags in _TRAINED)


class Example(NamedTuple):
    """One conversation, tokenized and masked, of at most `seq_len` tokens."""

    sample: int  # its index in the block
    ids: Ids
    flags: Flags

    def as_row(self) -> dict[str, NDArray[Any]]:
        """The tokenized row from which SFT makes this example again."""
        return {
            "input_ids": self.ids,
            "labels": np.where(self.flags & IGNORE, np.int32(IGNORE_INDEX), self.ids),
            "token_types": self.flags >> TYPE_SHIFT,
        }


class SFT(ChatTask):
    """Trains what the assistant says. A conversation is never split between rows.

    Args:
        tokenizer: A hub name, a path or an object; None for data that is tokenized already.
        pack: Whether rows of `seq_len` tokens hold several conversations. If not, a row holds one,
            and a batch is padded to its longest row, rounded up to `pad_to_multiple_of`.
        turns: Train "all" assistant turns, only the "last", or "each" as a sample of its own.
        overflow: For more than `seq_len` tokens: "truncate" on the right, "drop", or "error".
        renderer: A name or a ConversationRenderer. None follows the tokenizer.
        chat_template: A template to use instead of the tokenizer's.
        columns: The data's own names for fields, such as {"prompt": "my_question"}.
        allow_control_tokens: Whether literals of control tokens in rows of bare text become those
            tokens. In messages they never do.
    """

    def __init__(
        self,
        tokenizer: Any,
        seq_len: int,
        *,
        pad_token_id: int | None = None,
        pack: bool = True,
        turns: str = "all",
        overflow: str = "truncate",
        renderer: Any = None,
        chat_template: str | None = None,
        columns: Mapping[str, str | None] | None = None,
        pad_to_multiple_of: int = 1,
        allow_control_tokens: bool = False,
    ) -> None:
        check_choice("turns", turns, ("all", "last", "each"))
        check_choice("overflow", overflow, ("truncate", "drop", "error"))
        super().__init__(
            tokenizer,
            seq_len,
            pad_token_id,
            renderer,
            chat_template,
            columns,
            overflow,
            pad_to_multiple_of,
            allow_control_tokens,
        )
        self.pack = pack
        self.turns = turns
        self._warned_inexact = False

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"pack": self.pack, "turns": self.turns}

    @property
    def layout(self) -> Hashable:
        return ("packed", self.seq_len, True) if self.pack else ("padded", self.seq_len)

    def encode(self, samples: Sequence[Any], context: BlockContext) -> list[Example]:
        """The examples of a block, in order and before packing. Counts what it drops or cuts."""
        portions = self._read(samples, context)
        return [example for portion in portions for example in self._encode(portion, context)]

    def _encode(self, portion: Portion, context: BlockContext) -> list[Example]:
        # For each sample, its examples at their full length.
        found: dict[int, list[Example]] = {}
        texts: dict[int, str] = {}
        conversations: list[Conversation] = []
        wanted: list[tuple[int, list[int]]] = []  # for each conversation: its sample, its turns
        for index, sample in portion:
            found.setdefault(index, [])
            if sample.input_ids is not None:
                marks = _flags(len(sample.input_ids), sample.loss_mask, sample.token_types)
                found[index].append(Example(index, sample.input_ids, marks))
            elif sample.text is not None:
                texts[index] = sample.text + (sample.chosen[0]["content"] if sample.chosen else "")
            else:
                for conversation, turns in self._conversations(sample):
                    conversations.append(conversation)
                    wanted.append((index, turns))

        encoded = self._encode_texts(list(texts.values()), context.tally, add_eos=True)
        for index, ids in zip(texts, encoded, strict=True):
            found[index].append(Example(index, ids, _flags(len(ids), None, None)))
        results = self._render(conversations, context.tally)
        for (index, turns), rendered in zip(wanted, results, strict=True):
            if index not in found:
                continue
            if isinstance(rendered, BadSample):
                context.reject(index, rendered)
                del found[index]
                continue
            found[index].append(Example(index, rendered.ids, _turn_flags(rendered, turns)))
            if (
                not rendered.exact
                and self.turns == "all"
                and turns[0] != rendered.spans[-1].message
            ):
                self._count_inexact(context)
        return [kept for index, whole in found.items() for kept in self._fit(index, whole, context)]

    def _check(self, sample: Sample) -> None:
        super()._check(sample)
        is_prompt = sample.prompt is not None or sample.format == "prompt_completion"
        if is_prompt and not sample.chosen and sample.conversation()[-1]["role"] == "user":
            raise BadSample(
                "this row has a prompt but no response. "
                'Name its field, as in columns={"response": "my_answer"}.',
                "missing_field",
            )

    def _conversations(self, sample: Sample) -> list[tuple[Conversation, list[int]]]:
        """What to render of a sample, and the messages to train in each."""
        messages = sample.conversation() + (sample.chosen or [])
        turns = trained_turns(messages)
        if self.turns == "all":
            return [(conversation_of(sample, messages), turns)] if turns else []
        # Later messages are left off, since templates may rewrite a turn once another follows.
        last = max((n for n, each in enumerate(messages) if each["role"] == "assistant"), default=0)
        return [
            (conversation_of(sample, messages[: turn + 1], last=turn == last), [turn])
            for turn in (turns if self.turns == "each" else turns[-1:])
        ]

    def _count_inexact(self, context: BlockContext) -> None:
        context.tally.changed["inexact_turns"] += 1
        if not self._warned_inexact:
            self._warned_inexact = True
            warn(
                "This chat template rewrites earlier assistant turns, so they are not trained "
                'as the model generates them. turns="each" and turns="last" avoid that. '
                'loader.stats.changed counts such conversations as "inexact_turns".'
            )

    def _fit(self, index: int, whole: list[Example], context: BlockContext) -> list[Example]:
        """What remains of one sample's examples within `seq_len`."""
        kept, cut, reason = [], 0, "no_target"
        for example in whole:
            length = len(example.ids)
            if not has_target(example.flags):
                continue
            if length <= self.seq_len:
                kept.append(example)
            elif self.overflow == "error":
                context.reject(index, self._too_long(length))
                return []
            elif self.overflow == "truncate" and has_target(example.flags[: self.seq_len]):
                cut += length - self.seq_len
                kept.append(
                    Example(index, example.ids[: self.seq_len], example.flags[: self.seq_len])
                )
            else:
                cut += length
                reason = "too_long" if self.overflow == "drop" else "prompt_too_long"
        if not kept:
            context.tally.left_out[reason] += 1
        elif cut:
            context.tally.changed.update(truncated=1, truncated_tokens=cut)
        return kept

    def build(self, samples: Sequence[Any], context: BlockContext) -> Rows:
        examples = self.encode(samples, context)
        owners = [example.sample for example in examples]
        ids = [example.ids for example in examples]
        flags = [example.flags for example in examples]
        lengths = list(map(len, ids))
        # A sample with several examples counts where its first one is.
        firsts = [before != owner for before, owner in pairwise([-1, *owners])]
        if not self.pack:
            origins = context.origin_column([owner] for owner in owners)
            return Rows.of(
                {"ids": objects(ids), "flags": objects(flags), **origins},
                samples=firsts,
                tokens=lengths,
                targets=[count_targets(marks) for marks in flags],
            )
        members = tight_fit(lengths, self.seq_len)
        row_ids, row_flags, used = lay_out(members, ids, flags, self.seq_len, self.pad_token_id)
        origins = context.origin_column([owners[number] for number in row] for row in members)
        return Rows.of(
            {"ids": row_ids, "flags": row_flags, **origins},
            samples=[sum(map(firsts.__getitem__, row)) for row in members],
            tokens=used,
            targets=count_targets(row_flags),
        )

    def batches(self, rows: Rows, sizes: Sequence[int], batch_size: int) -> list[Batch]:
        if self.pack:
            ids, flags = with_filler(rows, sizes, batch_size, self.pad_token_id)
            return cut_batches(expand(ids, flags, token_types=True), batch_size)
        return [self._padded(rows[span], batch_size) for span in slices_of(sizes)]

    def _padded(self, rows: Rows, batch_size: int) -> Batch:
        ids, flags = rows.columns["ids"].tolist(), rows.columns["flags"].tolist()
        members = [[row] if row < len(rows) else [] for row in range(batch_size)]
        row_ids, row_flags, _ = lay_out(members, ids, flags, self._width(ids), self.pad_token_id)
        arrays = expand(row_ids, row_flags, attention_mask=True, token_types=True)
        return cut_batches(arrays, batch_size)[0]

    def items(self, rows: Rows) -> list[Any]:
        ids, flags = rows.columns["ids"], rows.columns["flags"]
        if self.pack:
            return cut_items(expand(ids, flags, token_types=True))
        return [
            cut_items(expand(each[None], marks[None], attention_mask=True, token_types=True))[0]
            for each, marks in zip(ids, flags, strict=True)
        ]

    def collate(self, items: list[Any]) -> Batch:
        width = self._width([item["input_ids"] for item in items])
        return stack_items([self._pad_item(item, width) for item in items])

    def _pad_item(self, item: dict[str, torch.Tensor], width: int) -> dict[str, torch.Tensor]:
        missing = width - len(item["input_ids"])
        tails = {name: tensor.new_zeros(missing) for name, tensor in item.items()}
        tails["input_ids"] += self.pad_token_id
        tails["labels"] += IGNORE_INDEX
        tails["position_ids"] += torch.arange(missing)
        return {name: torch.cat([tensor, tails[name]]) for name, tensor in item.items()}


def _turn_flags(rendered: Rendered, turns: list[int]) -> Flags:
    # On arrays this short, bytes are several times quicker than NumPy.
    types = rendered.token_types.astype(np.uint8, copy=False).tobytes()
    flags = bytearray(types.translate(_UNTRAINED))
    for message, start, stop in rendered.spans:
        if message in turns:
            flags[start:stop] = types[start:stop].translate(_TRAINED)
    flags[0] |= START | IGNORE
    return np.frombuffer(flags, np.uint8)


def _flags(length: int, mask: NDArray[np.bool_] | None, types: NDArray[np.uint8] | None) -> Flags:
    """With no `types`, the targets are taken to be the assistant's."""
    if mask is None:
        mask = np.ones(length, bool)
    if types is None:
        types = mask * np.uint8(TOKEN_TYPES["assistant"])
    flags = (types << TYPE_SHIFT | ~mask * np.uint8(IGNORE)).astype(np.uint8, copy=False)
    flags[:1] |= START | IGNORE
    return flags
