"""Pretraining: documents to packed rows."""

from collections.abc import Hashable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from chunkdata.arrays import Ints
from chunkdata.errors import check_choice, check_int
from chunkdata.readers.pieces import Needs
from chunkdata.tasks.batch import Batch
from chunkdata.tasks.documents import (
    FURTHER_FIELDS,
    IDS_FIELD,
    DocumentEncoder,
    Documents,
    narrowest,
)
from chunkdata.tasks.packing import (
    IGNORE,
    PAD,
    START,
    Flags,
    best_fit,
    count_targets,
    cut_items,
    expand,
    lay_out,
    packed_batches,
    pad_tail,
    stack_items,
    with_filler,
)
from chunkdata.tasks.protocol import SAMPLES, BlockContext, Earlier, Rows, Task
from chunkdata.tokenizing.tokenizer import Tokenizer


class Pretrain(Task):
    """Packs documents into rows of `seq_len` tokens.

    Args:
        tokenizer: A hub name, a path or an object; None for data that is tokenized already.
        packing: "concatenate" joins documents and cuts every `seq_len` tokens. "best_fit" splits
            only documents that are longer than a row, and pads a little.
        isolate_documents: Whether attention and positions stop at the ends of documents.
        stride: Start a row every `stride` tokens. The overlap is context, and is not trained twice.
        add_bos: None adds BOS only if the tokenizer itself does, or `bos_token_id` is given.
        allow_control_tokens: Whether a literal such as "<|endoftext|>" in a document becomes that
            token. By default it stays text.
    """

    def __init__(
        self,
        tokenizer: Any,
        seq_len: int,
        *,
        pad_token_id: int | None = None,
        eos_token_id: int | None = None,
        bos_token_id: int | None = None,
        text_field: str = "text",
        packing: str = "concatenate",
        isolate_documents: bool = True,
        stride: int | None = None,
        add_bos: bool | None = None,
        add_eos: bool = True,
        allow_control_tokens: bool = False,
    ) -> None:
        self.seq_len = check_int("seq_len", seq_len, 2)
        self.stride = self.seq_len if stride is None else check_int("stride", stride)
        if self.stride > self.seq_len:
            raise ValueError(f"stride={stride} would skip tokens. Keep it within {seq_len=}.")
        check_choice("packing", packing, ("concatenate", "best_fit"))
        self.packing = packing
        self.isolate_documents = isolate_documents
        self.tokenizer = None if tokenizer is None else Tokenizer.of(tokenizer)

        def token_id(role: str, given: int | None) -> int | None:
            if given is None:
                return getattr(self.tokenizer, f"{role}_id", None)
            return check_int(f"{role}_token_id", given, 0)

        bos_id, eos_id = token_id("bos", bos_token_id), token_id("eos", eos_token_id)
        if add_bos is None:
            add_bos = bos_token_id is not None or bool(self.tokenizer and self.tokenizer.adds_bos)
        for role, wanted, number in (("bos", add_bos, bos_id), ("eos", add_eos, eos_id)):
            if wanted and number is None:
                raise ValueError(
                    f"Pretrain does not know the {role.upper()} token. "
                    f"Pass {role}_token_id=, or add_{role}=False if documents need none."
                )
        pad_id = token_id("pad", pad_token_id)
        # Padding is masked by position, so any valid id serves.
        self.pad_token_id = (eos_id or 0) if pad_id is None else pad_id
        self.encoder = DocumentEncoder(
            self.tokenizer,
            text_field,
            bos_id if add_bos else None,
            eos_id,
            add_eos,
            allow_control_tokens,
        )

    def __repr__(self) -> str:
        shown = {name: repr(value) for name, value in self.settings().items() if name != "task"}
        shown["tokenizer"] = f"<{self.tokenizer.fingerprint}>" if self.tokenizer else "None"
        return f"{type(self).__name__}({', '.join(map('='.join, shown.items()))})"

    def settings(self) -> dict[str, Any]:
        return {
            "task": "Pretrain",
            "tokenizer": self.tokenizer and self.tokenizer.fingerprint,
            "seq_len": self.seq_len,
            "packing": self.packing,
            "isolate_documents": self.isolate_documents,
            "stride": self.stride,
            "text_field": self.encoder.text_field,
            "bos_token_id": self.encoder.bos_id,
            "eos_token_id": self.encoder.eos_id,
            "pad_token_id": self.pad_token_id,
            "add_eos": self.encoder.add_eos,
            "allow_control_tokens": self.encoder.control,
        }

    @property
    def layout(self) -> Hashable:
        return "packed", self.seq_len, self.isolate_documents

    @property
    def needs(self) -> Needs:
        columns = frozenset({self.encoder.text_field, IDS_FIELD})
        return Needs(
            columns=columns,
            eos_token_id=self.encoder.eos_id,
            unweighed=FURTHER_FIELDS,
            tokenizer=self.tokenizer,
        )

    def build(self, samples: Sequence[Any], context: BlockContext) -> Rows:
        return self._pack(self.encoder.encode(samples, context), context)

    def rebuild(self, samples: Sequence[Any], context: BlockContext, earlier: Earlier) -> Rows:
        """Packs the tokens' places as their ids were packed, to see which have been delivered."""
        whole = self.encoder.encode(samples, context)
        left = np.arange(len(whole.ids), dtype=np.int32)
        for seq_len, stride, delivered in earlier:
            rows = self.at_length(seq_len, stride)._pack(_fragments(whole, left), context)
            left = left[~np.isin(_own_rows(rows), delivered(rows))]
        rows = self._pack(_fragments(whole, left), context)
        is_first = np.isin(left, whole.offsets)
        rows.counts[:, SAMPLES] = np.bincount(_own_rows(rows)[is_first], minlength=len(rows))
        is_padding = (rows.columns["flags"] & PAD) != 0
        ids = whole.ids[np.where(is_padding, 0, rows.columns["ids"])].astype(np.int32)
        ids[is_padding] = self.pad_token_id
        return Rows(rows.columns | {"ids": ids}, rows.counts)

    def _pack(self, documents: Documents, context: BlockContext) -> Rows:
        # With room to pad the last row.
        flags = np.zeros(len(documents.ids) + self.seq_len, np.uint8)
        if self.isolate_documents:
            flags[documents.offsets[:-1]] = START | IGNORE
        if self.packing == "best_fit" or not len(documents.samples):
            return self._best_fit(documents, flags, context)
        return self._concatenate(documents, flags, context)

    def _row_starts(self, tokens: int) -> range:
        return range(0, max(1, tokens - (self.seq_len - self.stride)), self.stride)

    def _concatenate(self, documents: Documents, flags: Flags, context: BlockContext) -> Rows:
        tokens = int(documents.offsets[-1])
        starts = np.array(self._row_starts(tokens))
        stops = np.minimum(starts + self.seq_len, tokens)

        def cut(stream: NDArray[Any]) -> NDArray[Any]:
            if self.stride == self.seq_len:
                return stream[: len(starts) * self.seq_len].reshape(-1, self.seq_len)
            rows: NDArray[Any] = sliding_window_view(stream, self.seq_len)[starts]
            return rows

        dtype = np.promote_types(documents.ids.dtype, narrowest(self.pad_token_id))
        ids = np.empty(len(flags), dtype)
        ids[:tokens] = documents.ids
        row_ids, row_flags = cut(ids), cut(flags)
        pad_tail(row_ids[-1], row_flags[-1], stops[-1] - starts[-1], self.pad_token_id)
        row_flags[:, 0] |= START | IGNORE
        row_flags[1:, : self.seq_len - self.stride] |= IGNORE
        begun = np.searchsorted(documents.offsets[:-1], stops)
        first = np.searchsorted(documents.offsets, starts, "right") - 1
        members = (documents.samples[low:high] for low, high in zip(first, begun, strict=True))
        return Rows.of(
            {"ids": row_ids, "flags": row_flags} | context.origin_column(members),
            samples=np.diff(begun, prepend=0),
            tokens=np.diff(stops, prepend=0),
            filled=stops - starts,
            targets=count_targets(row_flags),
        )

    def _best_fit(self, documents: Documents, flags: Flags, context: BlockContext) -> Rows:
        overlap = self.seq_len - self.stride
        ids = documents.ids.astype(np.int32, copy=False)  # once, or lay_out would for each part
        part_ids, part_flags, owners, continues = [], [], [], []
        for number, (low, high) in enumerate(pairwise(documents.offsets.tolist())):
            for start in self._row_starts(high - low):
                part = slice(low + start, min(low + start + self.seq_len, high))
                marks = flags[part]
                if start:
                    marks = marks.copy()
                    marks[0] = flags[low] | IGNORE
                    marks[:overlap] |= IGNORE
                part_ids.append(ids[part])
                part_flags.append(marks)
                owners.append(documents.samples[number])
                continues.append(start > 0)
        members = best_fit(list(map(len, part_ids)), self.seq_len)
        row_ids, row_flags, used = lay_out(
            members, part_ids, part_flags, self.seq_len, self.pad_token_id
        )
        row_flags[:, 0] |= START | IGNORE
        continued = np.array([sum(continues[part] for part in row) for row in members], np.int64)
        origins = context.origin_column([owners[part] for part in row] for row in members)
        return Rows.of(
            {"ids": row_ids, "flags": row_flags, **origins},
            samples=np.array([len(row) for row in members], np.int64) - continued,
            tokens=used - continued * overlap,
            filled=used,
            targets=count_targets(row_flags),
        )

    def batches(self, rows: Rows, sizes: Sequence[int], batch_size: int) -> list[Batch]:
        ids, flags = with_filler(rows, sizes, batch_size, self.pad_token_id)
        return packed_batches(ids, flags, batch_size, attention_mask=not self.isolate_documents)

    def items(self, rows: Rows) -> list[Any]:
        ids, flags = rows.columns["ids"], rows.columns["flags"]
        return cut_items(expand(ids, flags, attention_mask=not self.isolate_documents))

    def collate(self, items: list[Any]) -> Batch:
        return stack_items(items)


def _fragments(whole: Documents, places: NDArray[np.int32]) -> Documents:
    """The runs of these places within documents, as documents whose ids are the places."""
    starts = np.flatnonzero((np.diff(places, prepend=-2) > 1) | np.isin(places, whole.offsets))
    documents = np.searchsorted(whole.offsets, places[starts], "right") - 1
    return Documents(places, np.append(starts, len(places)), whole.samples[documents])


def _own_rows(rows: Rows) -> Ints:
    """For rows of places: in rising order of place, the row that has it as more than overlap."""
    flags = rows.columns["flags"]
    numbers, columns = np.nonzero((flags & PAD) == 0)
    order = np.argsort(flags[numbers, columns] & IGNORE, kind="stable")
    _, firsts = np.unique(rows.columns["ids"][numbers, columns][order], return_index=True)
    return numbers[order[firsts]]
