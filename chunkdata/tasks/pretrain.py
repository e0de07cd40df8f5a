"""Pretraining: documents to packed rows."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np

from chunkdata.arguments import check_choice, check_int, check_keys
from chunkdata.arrays import Ints, join_arrays, objects, offsets_of
from chunkdata.batch.batch import Batch
from chunkdata.batch.fields import Carried
from chunkdata.batch.segments import IGNORE, Buffer, Ids, Segments, entries, joined_payload
from chunkdata.batch.tensors import LateBatches, cut_items, stack_items
from chunkdata.images.locating import ImageOptions
from chunkdata.readers.needs import OFFSETS, Needs
from chunkdata.tasks.context import BlockContext
from chunkdata.tasks.documents.encoder import DocumentEncoder
from chunkdata.tasks.documents.further_fields import ANSWER_NAMES, FURTHER_NAMES, HEEDED_NAMES
from chunkdata.tasks.documents.id_runs import narrowest
from chunkdata.tasks.documents.infilling import (
    LEAST_SEQ_LEN,
    Infiller,
    TextExcerpt,
    check_rate,
    find_fim_tokens,
    rejoined,
)
from chunkdata.tasks.documents.table import Documents, named_apart, without_rows
from chunkdata.tasks.documents.text_field import IDS_FIELD, DocumentReader
from chunkdata.tasks.packing import Packing, around_whole, end_to_end, limited, whole_where_they_fit
from chunkdata.tasks.protocol import Earlier, Lengths, RowKind, RowReader, Task
from chunkdata.tasks.rows import Rows
from chunkdata.tokenizing.tokenizer import Tokenizer

_IGNORABLE = FURTHER_NAMES | {OFFSETS}


class Pretrain(Task, task_name="pretrain"):
    """Packs documents into rows of `seq_len` tokens.

    Args:
        tokenizer: A hub name, a path or an object; None for data that is tokenized already.
        text_field: "text" unless given. Naming it says that a summary or answer is not wanted.
        ignore_fields: Masks, weights, answers and offsets that are to have no effect.
        id_rows: Whether rows of ids are "documents", which get BOS and EOS, or "cut" from a
            stream. By default their widths and EOS tokens tell.
        packing: "concatenate" joins documents and cuts every `seq_len` tokens. "best_fit" splits
            only documents that are longer than a row, and pads a little.
        isolate_documents: Whether attention and positions stop at the ends of documents.
        max_documents: A row with more isolated documents becomes several, which are padded.
        stride: Start a row every `stride` tokens. The overlap is context, and is not trained twice.
        add_bos: None adds BOS only if the tokenizer itself does, or `bos_token_id` is given.
        allow_control_tokens: Whether a literal such as "<|endoftext|>" in a document becomes that
            token. By default it does where it frames a text, and not where a sentence mentions it.
        fim_rate: The share of documents that are trained as fill-in-the-middle.
        fim_tokens: Those before the prefix, the suffix and the middle, as texts or ids, and maybe
            one that ends the middle. By default the tokenizer's.
        fields: Columns of numbers for the batch, such as ["teacher"], as `[B, T, ...]`. A mapping
            declares what the data does not show, as in {"scores": "sample float32 optional"}.
        weighted: Whether rows and tokens may have weights other than 0 and 1. Batches then have
            `target_weights` in place of `labels`, for `batch.weighted_loss`.
    """

    guessed_for = RowKind.TEXT | RowKind.IDS
    takes = guessed_for | RowKind.MASKED_IDS | RowKind.CAPTION
    splits_samples = True
    can_be_stored = True
    released_defaults: ClassVar[Mapping[str, Any]] = {
        "allow_control_tokens": False,
        "ignore_fields": sorted({*HEEDED_NAMES, OFFSETS}),
        "id_rows": "documents",
    }

    def __init__(
        self,
        tokenizer: Any,
        seq_len: int,
        *,
        pad_token_id: int | None = None,
        eos_token_id: int | None = None,
        bos_token_id: int | None = None,
        text_field: str | None = None,
        ignore_fields: Sequence[str] | None = None,
        id_rows: str | None = None,
        packing: str = "concatenate",
        isolate_documents: bool = True,
        max_documents: int | None = None,
        stride: int | None = None,
        add_bos: bool | None = None,
        add_eos: bool = True,
        allow_control_tokens: bool | None = None,
        fim_rate: float = 0.0,
        fim_tokens: Sequence[int | str] | None = None,
        fields: Any = None,
        weighted: bool = False,
    ) -> None:
        self.seq_len = check_int("seq_len", seq_len, 2)
        self.stride = self.seq_len if stride is None else check_int("stride", stride)
        if self.stride > self.seq_len:
            raise ValueError(f"stride={stride} would skip tokens. Keep it within {seq_len=}.")
        check_choice("packing", packing, ("concatenate", "best_fit"))
        self.packing = packing
        self.isolate_documents = isolate_documents
        self.max_documents = None
        if max_documents is not None:
            self.max_documents = check_int("max_documents", max_documents)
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
        ignored = self.or_default("ignore_fields", ignore_fields, ())
        ignored = [name.lower() for name in ([ignored] if isinstance(ignored, str) else ignored)]
        check_keys("ignore_fields", ignored, _IGNORABLE)
        check_choice("id_rows", id_rows, (None, "documents", "cut"))
        self._encoder = DocumentEncoder(
            self.tokenizer,
            text_field or "text",
            bos_id if add_bos else None,
            eos_id,
            pad_id,
            add_eos,
            self.or_default("allow_control_tokens", allow_control_tokens, None),
            _IGNORABLE.difference(ignored, ANSWER_NAMES if text_field else ()),
            self.or_default("id_rows", id_rows, None),
        )
        check_choice("weighted", weighted, (True, False))
        self.carried = Carried.of(fields, weighted)
        self.infiller = self._infiller(fim_rate, fim_tokens) if check_rate(fim_rate) else None

    def _infiller(self, rate: float, given: Sequence[int | str] | None) -> Infiller:
        if self.tokenizer is None:
            raise ValueError("fim_rate cuts texts at their characters, so it needs a tokenizer.")
        if self.seq_len < LEAST_SEQ_LEN:
            raise ValueError(f"fim_rate needs a seq_len of at least {LEAST_SEQ_LEN}.")
        encoder = self.encoder
        tokens = find_fim_tokens(self.tokenizer, given, encoder.eos_id)
        eos_id = encoder.eos_id if encoder.add_eos else None
        return Infiller(self.tokenizer, float(rate), tokens, encoder.bos_id, eos_id)

    def with_settings(self, values: Mapping[str, Any]) -> "Pretrain":
        own = self.settings() | dict(values)
        control, heeded = own["allow_control_tokens"], _IGNORABLE - {*own["ignore_fields"]}
        encoder = replace(self.encoder, control=control, heeded=heeded, id_rows=own["id_rows"])
        others = {name: values[name] for name in values.keys() - Pretrain.released_defaults.keys()}
        return super().with_settings(others | {"_encoder": encoder})

    def __repr__(self) -> str:
        shown = {name: repr(value) for name, value in self.settings().items() if name != "task"}
        shown["tokenizer"] = f"<{self.tokenizer.fingerprint}>" if self.tokenizer else "None"
        return f"{type(self).__name__}({', '.join(map('='.join, shown.items()))})"

    def settings(self) -> dict[str, Any]:
        own: dict[str, Any] = {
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
            "ignore_fields": sorted(_IGNORABLE - self.encoder.heeded),
            "id_rows": self.encoder.id_rows,
        }
        if self.max_documents:
            own["max_documents"] = self.max_documents
        if self.infiller:
            own |= {"fim_rate": self.infiller.rate, "fim_tokens": self.infiller.tokens.ids}
        return own | self.carried.settings()

    @property
    def is_packed(self) -> bool:
        return True

    @property
    def layout(self) -> Hashable:
        return "packed", self.seq_len, self.isolate_documents

    @property
    def needs(self) -> Needs:
        columns = frozenset({self.encoder.text_field, IDS_FIELD})
        needs = Needs(
            columns=columns,
            eos_token_id=self.encoder.eos_id,
            optional=self.encoder.heeded - {OFFSETS},
            tokenizer=self.tokenizer,
            documents=True,
            side_files=self.encoder.heeded,
        )
        return self.carried.needs(needs)

    @property
    def encoder(self) -> DocumentEncoder:
        """With the fields as they are known now. They are learned from a source's first rows."""
        if self._encoder.carried is not self.carried:
            self._encoder = replace(self._encoder, carried=self.carried)
        return self._encoder

    def why_not(self, seq_len: int) -> str | None:
        if seq_len <= (overlap := self.seq_len - self.stride):
            return f"rows that overlap by {overlap} tokens"
        if self.infiller and seq_len < LEAST_SEQ_LEN:
            return f"a fim_rate, which needs rows of at least {LEAST_SEQ_LEN} tokens"
        return None

    def build(self, samples: Sequence[Any], context: BlockContext) -> Rows:
        return self.rebuild(samples, context, ())

    def rebuild(self, samples: Sequence[Any], context: BlockContext, earlier: Earlier) -> Rows:
        excerpts: list[TextExcerpt] = []
        if self.infiller:
            texts, owners = self.encoder.texts(samples, context)
            excerpts, texts, owners = self.infiller.choose(texts, owners, context)
            plain = self.encoder.encode_texts(texts, owners, context)
        else:
            plain = self.encoder.encode(samples, context)
            if context.track_origins and context.is_as_read:
                plain, context = named_apart(plain, samples, context)
        for seq_len, stride, delivered in earlier:
            task = self.at_length(seq_len, stride)
            documents, excerpts, packing = task._packed(plain, excerpts)
            gone = delivered(task._rows(documents, packing, context))
            left, owners = without_rows(documents, packing, gone)
            # An excerpt is whole in its row, so what is left of a text is characters again.
            owners -= len(plain.starts)
            excerpts = rejoined([excerpts[number] for number in owners[owners >= 0]])
            plain = left.only(owners < 0)._replace(arrays=plain.arrays)
        documents, _, packing = self._packed(plain, excerpts)
        return self._rows(documents, packing, context)

    def _packed(
        self, plain: Documents, excerpts: list[TextExcerpt]
    ) -> tuple[Documents, list[TextExcerpt], Packing]:
        """All documents, of which the last are the excerpts as they fit in rows of this length."""
        if not excerpts or not self.infiller:
            pack = end_to_end if self.packing == "concatenate" else whole_where_they_fit
            return plain, [], self._limited(pack(plain.offsets, self.seq_len, self.stride))
        parts = self.infiller.rearrange(excerpts, self.seq_len)
        documents = _followed_by(plain, parts)
        if self.packing == "concatenate" and self.stride >= self.seq_len:
            packing = around_whole(documents.offsets, self.seq_len, len(parts))
        else:
            packing = whole_where_they_fit(documents.offsets, self.seq_len, self.stride)
        return documents, [excerpt for excerpt, _ in parts], self._limited(packing)

    def _limited(self, packing: Packing) -> Packing:
        if not (self.max_documents and self.isolate_documents):
            return packing
        return packing._replace(bounds=limited(packing.bounds, self.max_documents))

    def _rows(self, documents: Documents, packing: Packing, context: BlockContext) -> Rows:
        numbers, starts, lengths, overlaps, bounds = packing
        opens = np.full(len(numbers), self.isolate_documents)
        opens[bounds[:-1]] = True
        untrained = np.maximum(overlaps, opens | (starts > 0))
        begins = starts + overlaps == 0
        if documents.begins is not None:
            begins &= documents.begins[numbers]

        places = documents.starts[numbers] + starts
        bases = offsets_of([*map(len, documents.arrays)])
        owners = bases[1:].searchsorted(places, "right")
        table = entries(places - bases[owners], lengths, untrained, opens)
        flags, targets = None, lengths - untrained
        if documents.ignored is not None:
            flags, ignored = documents.ignored * np.uint8(IGNORE), offsets_of(documents.ignored)
            targets -= ignored[places + lengths] - ignored[places + untrained]
        buffers = objects([Buffer(ids, flags, documents.payload) for ids in documents.arrays])
        segments = Segments(table, buffers[owners], bounds)

        def by_row(values: Any) -> Ints:
            return np.add.reduceat(values, bounds[:-1], dtype=np.int64)

        filled = by_row(lengths)
        spans = pairwise(bounds)
        return Rows.of(
            context.origin_column(documents.samples[numbers[low:high]] for low, high in spans),
            segments,
            samples=by_row(begins),
            tokens=filled - by_row(overlaps),
            filled=filled,
            targets=by_row(targets),
        )

    def batches(self, rows: Rows, sizes: Sequence[int], batch_size: int) -> LateBatches:
        assert rows.segments is not None
        shape = sizes, batch_size, self.seq_len
        mask = not self.isolate_documents
        return LateBatches(
            rows.segments, *shape, self.pad_token_id, attention_mask=mask, carried=self.carried
        )

    def items(self, rows: Rows) -> list[Any]:
        if not len(rows):
            return []
        return cut_items(self.batches(rows, [len(rows)], len(rows)).named_arrays(0))

    def stack(self, items: list[Any]) -> Batch:
        return stack_items(items)

    @classmethod
    def for_command(cls, tokenizer: Any, seq_len: int | None, options: dict[str, Any]) -> Task:
        if tokenizer is None and "eos_token_id" not in options:
            options = options | {"add_eos": False}
        return super().for_command(tokenizer, seq_len, options)

    def measure(self, samples: Sequence[Any], context: BlockContext) -> Lengths:
        documents = self.encoder.encode(samples, context)
        return Lengths(np.diff(documents.offsets), np.diff(documents.offsets), documents.samples)

    @property
    def row_reader(self) -> RowReader:
        return DocumentReader(self.encoder.text_field, bool(self.tokenizer))

    @classmethod
    def bare_row_reader(cls, options: Mapping[str, Any], images: ImageOptions | None) -> RowReader:
        return DocumentReader(options.get("text_field") or "text", True)


def _followed_by(plain: Documents, parts: list[tuple[TextExcerpt, Ids]]) -> Documents:
    (own,), excerpts = plain.arrays, [excerpt for excerpt, _ in parts]
    ids = join_arrays([own, *(ids for _, ids in parts)], np.int32)
    offsets = offsets_of([len(ids) for _, ids in parts])
    begins = np.ones(len(plain.starts), bool) if plain.begins is None else plain.begins
    payloads = [plain.payload, *(each.text.values.payload(len(its)) for each, its in parts)]
    spans = [slice(0, len(own)), *(slice(0, len(its)) for _, its in parts)]
    return Documents(
        [ids.astype(narrowest(ids.max()), copy=False)],
        np.append(plain.starts, len(own) + offsets[:-1]),
        np.append(plain.offsets, plain.offsets[-1] + offsets[1:]),
        np.append(plain.samples, [each.text.sample for each in excerpts]),
        begins=np.append(begins, [each.start == each.text.start for each in excerpts]),
        payload=joined_payload(payloads, spans),
    )
