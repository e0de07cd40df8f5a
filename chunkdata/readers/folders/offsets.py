"""Files such as `offsets.npy` or `doc_lengths.npy`, which divide flat tokens into documents.

Those are then read as Megatron's are. For documents of 3, 2 and 4 tokens, the file may hold:

    offsets   0 3 5 9     or only the starts or the ends, or all four in bytes
    lengths   3 2 4
    pairs     0 3, 3 5, 5 9
"""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkdata.arrays import Ints, distinct, offsets_of
from chunkdata.readers.folders.companions import misfit, side_word
from chunkdata.readers.format import part_range
from chunkdata.readers.formats.token_arrays import (
    FlatTokensFormat,
    TokenRowsFormat,
    document_pieces,
    npy_header,
)
from chunkdata.readers.needs import OFFSETS, Needs
from chunkdata.readers.options import Limits
from chunkdata.readers.pieces import Piece
from chunkdata.storage.files import File
from chunkdata.storage.memo import Memo

_INDEX = re.compile(r"idxs?|index|indexes|indices")
_OFFSETS = re.compile(rf"(seq|doc)?(offsets|lens|lengths)|boundaries|sizes|{_INDEX.pattern}")
# Starts alone cannot show that they are all there, except by a last document of a likely length.
_LAST_TO_LONGEST = 4

_known: Memo[Ints] = Memo(64)
_lengths: Memo[list[NDArray[Any]]] = Memo(64)


def names_offsets(word: str) -> bool:
    return bool(_OFFSETS.fullmatch(word))


def is_only_index(name: str) -> bool:
    """Such a name is given to other things too, such as a shuffled order."""
    return bool(_INDEX.fullmatch(side_word(name)))


def offsets_in(side: File, file: File, form: FlatTokensFormat) -> Ints:
    """Where each document of `file` begins, and the last ends. Empty for any other index."""
    tokens, itemsize = form.measure(file)

    def find() -> Ints:
        readings = (each for values in _arrays(side) for each in _readings(values, itemsize))
        is_index = is_only_index(side.name)
        found = [each for each, starts in readings if _fits(each, tokens, starts and not is_index)]
        best = max(found, key=lambda offsets: offsets[-1], default=None)
        return np.zeros(0, np.int64) if best is None else distinct(np.append(best, tokens))

    offsets = _known.of(side, find, (tokens, itemsize))
    if not len(offsets) and not is_only_index(side.name):
        raise misfit(
            f"{side.path} is named like the bounds of the documents in {file.name}, but holds "
            f"neither offsets nor lengths that come to its {tokens} tokens. Check dtype, and that "
            "both files are complete.",
            OFFSETS,
        )
    return offsets


def row_lengths(side: File, file: File, form: TokenRowsFormat) -> NDArray[Any]:
    """How many tokens of each row are no padding."""
    for values in _lengths.of(side, lambda: _arrays(side)):
        if values.size == form.rows and 0 <= values.min() <= values.max() <= form.width:
            return values.reshape(-1)
    raise misfit(
        f"{side.path} is named like the lengths of the rows in {file.name}, but does not hold "
        f"{form.rows} numbers from 0 to {form.width}. Save packed rows with position_ids.npy.",
        OFFSETS,
    )


def _arrays(side: File) -> list[NDArray[Any]]:
    """Its integers: with no header, at each width that they may have."""
    data = side.read(0, side.size)
    if not (header := npy_header(side, data)):
        return [np.frombuffer(data, f"<u{width}") for width in (8, 4, 2) if not len(data) % width]
    shape, by_column, dtype, start = header
    if dtype.kind not in "iuf" or len(data) != header.file_size:
        return []
    values = np.frombuffer(data, dtype, offset=start)
    # NumPy's concatenate makes floats of integers beside an empty list, or of mixed signs.
    if dtype.kind == "f" and not (np.isfinite(values).all() and (values % 1 == 0).all()):
        return []
    return [values.reshape(shape, order="F" if by_column else "C")]


def _readings(stored: NDArray[Any], itemsize: int) -> Iterator[tuple[Ints, bool]]:
    """Offsets that the numbers may stand for, and whether they may lack the last end."""
    values = stored.astype(np.int64)
    if not values.size or values.min() < 0:
        return
    if values.ndim == 2 and values.shape[1] == 2:
        starts, others = values.T
        for ends in others, starts + others:
            if np.array_equal(starts, np.append(0, ends[:-1])):
                yield np.append(0, ends), False
    elif values.size in values.shape:
        values = values.reshape(-1)
        yield np.append(0, values), values[0] == 0
        yield offsets_of(values), False
        if not (values % itemsize).any():
            yield np.append(0, values // itemsize), values[0] == 0


def _fits(offsets: Ints, tokens: int, are_starts: bool) -> bool:
    lengths, rest = np.diff(offsets), tokens - offsets[-1]
    return bool(lengths.min() >= 0 and 0 <= rest <= are_starts * _LAST_TO_LONGEST * lengths.max())


def indexed_pieces(
    file: File,
    form: FlatTokensFormat,
    offsets: Ints,
    share: tuple[int, int],
    needs: Needs,
    limits: Limits,
) -> Iterator[Piece]:
    """The documents that begin in this part, of so many parts, of the file."""
    first, end = offsets.searchsorted(part_range(int(offsets[-1]), *share)).tolist()
    own = offsets[first : end + 1]
    return document_pieces(file, form.dtype, form.header_bytes, own, None, needs, limits)
