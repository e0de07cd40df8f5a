"""Rows of ids that are no documents: a stream that was cut to one width, or padded up to it.

cut       a a a . b b  |  b b . c c c       its EOS tokens (.) end documents, and no row does
padded    a a a . _ _  |  b b _ _ _ _       a document each, once the padding is gone
"""

from collections import Counter
from typing import NamedTuple

import numpy as np

from chunkdata.arrays import Bools, Ints
from chunkdata.batch.segments import Ids

# Rows of one width with no EOS were cut if that is a multiple of _CUT_ROW. Under _LONG_ROW they
# are documents, unless it is a power of two. Of the others it is unclear.
_CUT_ROW, _LONG_ROW, _SHORT_ROW = 128, 64, 16
_FEWEST_ALIKE = 3  # Fewer may be of one width by chance.


class Verdicts(NamedTuple):
    lows: Ints  # where each row's own tokens begin, and end
    highs: Ints
    is_cut: Bools
    is_packed: Bools  # whether an EOS within it ends a document
    is_unclear: Bools  # whether it may as well be a document as cut


def judge_rows(
    ids: Ids,
    offsets: Ints,
    widths: Ints,
    eos: int | None,
    pad: int | None,
    indexed: bool,
    id_rows: str | None,
) -> Verdicts | None:
    """None if all rows are plain documents. `widths` are as stored, and 0 where bounds are known.

    An index says where the documents of an `indexed` file are, unless those are of one width.
    `id_rows` is what the user has said of the rows.
    """
    lows, highs = offsets[:-1], offsets[1:]
    is_row = (widths > 0) & (highs > lows)
    if not is_row.any():
        return None
    is_full = is_row & (highs - lows == widths)
    is_common = is_row & np.isin(widths, _common(widths[is_row]))
    indexed = indexed and id_rows != "cut"
    if indexed and not is_common.any():
        return None
    is_row &= is_common | (not indexed)
    lows, highs = lows.copy(), highs.copy()
    for edges, step in ((highs, -1), (lows, 1)):
        rows = np.flatnonzero(is_row & is_full & (highs - lows > 1))
        spans = lows[rows], highs[rows]
        edges[rows] += step * _padding(ids, *spans, step, is_common[rows], eos, pad)
    is_packed, is_ended = np.zeros(len(lows), bool), np.zeros(len(lows), bool)
    if eos is not None:
        ends = np.flatnonzero(ids == eos)
        # One that begins a row may be its BOS.
        is_packed = is_row & (ends.searchsorted(highs - 1) > ends.searchsorted(lows + 1))
        is_ended = ids[highs - 1] == eos
    is_cut, is_unclear = is_row & (highs - lows == widths), np.zeros(len(lows), bool)
    if id_rows:
        is_cut &= id_rows == "cut"
        return Verdicts(lows, highs, is_cut, is_packed | is_cut, is_unclear)
    is_cut &= is_common
    are_many = is_common.sum() >= _FEWEST_ALIKE
    if not (is_cut & is_packed & (_is_round(widths, _SHORT_ROW) | (is_cut.sum() > 1))).any():
        is_sure = _is_round(widths, _CUT_ROW) | (are_many & (widths > 1) & (widths % _CUT_ROW < 2))
        is_telling = are_many & (_is_round(widths, _SHORT_ROW) | (widths >= _LONG_ROW))
        # Beside shorter rows, those of the greatest width were truncated.
        is_cut &= ~is_ended & (is_sure | (is_telling & (widths == widths.max())))
        is_unclear = is_cut & ~is_sure & (is_cut == is_row).all()
    return Verdicts(lows, highs, is_cut, is_packed | is_cut, is_unclear)


def _is_round(widths: Ints, least: int) -> Bools:
    """A power of two, or one more for the shifted labels."""
    even = widths - widths % 2
    return np.asarray((even >= least) & (even & (even - 1) == 0))


def _common(widths: Ints) -> Ints:
    """The width of most rows, and those to which a good part was cut."""
    values, counts = np.unique(widths, return_counts=True)
    of_most = (counts == len(widths)) | ((2 * counts > len(widths)) & (counts > 2))
    of_many = (10 * counts >= len(widths)) & (counts >= 8) & _is_round(values, _LONG_ROW)
    return np.asarray(values[of_most | of_many])


def _padding(
    ids: Ids,
    lows: Ints,
    highs: Ints,
    step: int,
    is_common: Bools,
    eos: int | None,
    pad: int | None,
) -> Ints:
    """How many tokens of it each row has: at its start for a `step` of 1, and for -1 at its end."""
    places = lows if step > 0 else highs - 1
    tokens, runs = ids[places].astype(np.int64), np.ones(len(lows), np.int64)
    for row in np.flatnonzero(tokens == ids[places + step]).tolist():
        differs = ids[lows[row] : highs[row]][::step] != tokens[row]
        runs[row] = differs.argmax() if differs.any() else len(differs)
    has_more = runs < highs - lows
    # The first EOS after a document is its own.
    padding = (runs - (has_more & (step < 0))) * ((tokens == eos) & (runs > 1))
    follows_eos = (ids[places + step * runs * has_more] == eos) & (step < 0)
    repeated = has_more & (runs > 1) & (tokens != eos) & (is_common | (tokens == pad))
    for token, rows in Counter(tokens[repeated].tolist()).most_common(1):
        # Text may end in a repeated token too, but seldom, and then has that token elsewhere.
        own = tokens == token
        shows = own & (runs > 1) & (follows_eos | ((runs > 3) & (token <= 0)))
        if token == pad or token < 0 or 10 * shows.sum() >= len(runs):
            return np.asarray(padding + runs * own)
        if (rows > 2 or runs[own].max() >= 8) and (ids == token).sum() == runs[own].sum():
            return np.asarray(padding + runs * own)
    return np.asarray(padding)
