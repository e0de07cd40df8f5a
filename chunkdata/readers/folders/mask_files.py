"""Files that mask, weigh or number the tokens beside them, with a value for each token.

OLMo            input_ids.npy and label_mask.npy
open-instruct   token_ids_part_0.npy and labels_mask_part_0.npy
datatrove       a.ds and a.ds.loss
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkdata.errors import ChunkDataError
from chunkdata.readers.folders.companions import misfit, side_word
from chunkdata.readers.format import Format
from chunkdata.readers.formats.token_arrays import FlatTokensFormat, TokenRowsFormat, npy_header
from chunkdata.readers.ids import IdDecoder
from chunkdata.readers.needs import OFFSETS
from chunkdata.readers.pieces import Piece
from chunkdata.storage.files import File

_HEADER_BYTES = 4096


class MaskedRow(dict[str, Any]):
    """Token ids with their masks. To a split it is the ids, as it is for a task that reads none."""


def field_of_mask(name: str) -> str:
    word = side_word(name)
    if "position" in word:
        return "position_ids"
    if "weights" in word:
        return "loss_weights"
    if "attention" in name.lower() or "attn" in name.lower():
        return "attention_mask"
    return "loss_mask" if "mask" in word or "loss" in word else "labels"


def _unusable(mask: File, cause: str) -> ChunkDataError:
    field = field_of_mask(mask.name)
    kind = {"position_ids": "the positions", "loss_weights": "the weights"}.get(field, "a mask")
    return misfit(
        f"{mask.path} is named like {kind} of the tokens beside it, but {cause}. Save rows of "
        "input_ids and such columns, as in Parquet.",
        field,
    )


def with_masks(
    pieces: Iterator[Piece], file: File, form: Format, masks: list[File]
) -> Iterator[Piece]:
    """The same records, each as a row of `input_ids` and masks."""
    if not isinstance(form, FlatTokensFormat | TokenRowsFormat):
        raise _unusable(masks[0], f"none is read for the format of {file.name}")
    itemsize = np.dtype(form.dtype).itemsize
    layouts = [_layout(mask, (file.size - form.header_bytes) // itemsize) for mask in masks]
    for piece in pieces:
        if not len(piece.records):
            yield piece
            continue
        assert isinstance(piece.decoder, IdDecoder)
        runs = [piece.decoder.decode(each, piece.tally) for each in piece.records]
        rows, first = [MaskedRow(input_ids=ids) for ids in runs], int(piece.positions[0])
        if isinstance(form, TokenRowsFormat) and piece.unit == "row":
            first *= form.width
        ends = np.cumsum([len(ids) for ids in runs])
        for mask, (dtype, base) in zip(masks, layouts, strict=True):
            low, high = (base + dtype.itemsize * each for each in (first, first + int(ends[-1])))
            values, name = np.frombuffer(mask.read(low, high), dtype), field_of_mask(mask.name)
            name = "loss_mask" if name == "labels" and dtype.itemsize == 1 else name
            for row, own in zip(rows, np.split(values, ends[:-1]), strict=True):
                row[name] = own
        yield replace(piece, records=list(rows), decoder=None)


def with_lengths(
    pieces: Iterator[Piece], form: TokenRowsFormat, side: File, lengths: NDArray[Any]
) -> Iterator[Piece]:
    """The same rows, each with the `attention_mask` that its length stands for."""
    for piece in pieces:
        rows, padding = [], set()
        records: Any = piece.records
        for record, place in zip(records, piece.positions.tolist(), strict=True):
            if isinstance(piece.decoder, IdDecoder):
                record = MaskedRow(input_ids=piece.decoder.decode(record, piece.tally))
            # A row that is too long for one record comes in parts, named by their first token.
            number, start = (place, 0) if piece.unit == "row" else divmod(place, form.width)
            is_real = np.arange(start, start + len(record["input_ids"])) < lengths[number]
            padding.update(record["input_ids"][~is_real].tolist())
            if len(padding) > 1:
                raise misfit(
                    f"{side.path} gives row {number} beside it {lengths[number]} tokens, but what "
                    "follows such lengths is not one pad token. For padding on the left, save an "
                    "attention_mask.npy.",
                    OFFSETS,
                )
            rows.append(MaskedRow(record, attention_mask=is_real))
        yield replace(piece, records=list(rows), decoder=None) if rows else piece


def _layout(mask: File, tokens: int) -> tuple[np.dtype[Any], int]:
    """The type of its values, and where they begin."""
    if not (header := npy_header(mask, mask.read(0, _HEADER_BYTES))):
        width, rest = divmod(mask.size, max(1, tokens))
        if rest or width not in (1, 2, 4, 8):
            raise _unusable(mask, f"its {mask.size} bytes do not fit their number, {tokens}")
        return np.dtype(f"<i{width}"), 0
    shape, by_column, dtype, start = header
    fits = header.size == tokens and mask.size == header.file_size
    if not fits or by_column or dtype.kind not in "biuf":
        raise _unusable(mask, f"it holds {dtype} of shape {shape}, for {tokens} tokens")
    return dtype, start
