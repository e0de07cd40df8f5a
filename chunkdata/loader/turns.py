"""The order in which the streams of a pass give their rows.

Shuffled streams give a row each in turn. Unshuffled ones give all rows of a hand of chunks, which
is the order of the files:

    streams       a: a0 a1 | a2      b: b0 | b1 b2      the bars part their hands
    shuffled      a0 b0 a1 b1 a2 b2
    unshuffled    a0 a1 b0 a2 b1 b2

Nobody has counted the rows, so a stream that has not ended is taken to have plenty. A turn is sure
only once its stream has offered that row.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from chunkdata.arrays import Ints
from chunkdata.loader.passes import Pass
from chunkdata.stream.position import Mark, advance

# The ticks between two turns of the quickest part's streams, and the most for any.
_PERIOD, _LONGEST_PERIOD = 1 << 10, 1 << 30
_PLENTY = 1 << 40


class Turns(NamedTuple):
    """Of one pass, whose streams are numbered from 0."""

    own: Pass
    held: Ints
    ended: NDArray[np.bool_]
    by_hands: bool

    def after(self, taken: Ints, count: int) -> tuple[Ints, int]:
        """The streams of the `count` rows after those taken, and how many of them are sure.

        They are fewer if the pass has no more, or if the last of them is not sure.
        """
        if not self.by_hands or len(self.held) == 1:
            return self._row_by_row(taken, count)
        streams, sizes, before, is_open = [], [], int(taken.sum()), False
        for stint in self._stints():
            streams.append(stint.stream)
            sizes.append(stint.rows if stint.is_offered else 1)
            if is_open := not stint.is_offered:
                break
        stops = np.minimum(np.cumsum([0, *sizes]), before + count)
        turns = np.repeat(np.array(streams, np.int64), np.diff(stops))[before:]
        return turns, min(len(turns), sum(sizes) - is_open - before)

    def forecast(self, count: int, hands: int = 0) -> Ints:
        """About what each stream gives of the next `count` rows, and of at least so many hands."""
        if self.by_hands:
            rows = np.zeros_like(self.held)
            for stint in self._stints():
                if count <= 0 and hands <= 0:
                    break
                rows[stint.stream] += stint.rows if hands > 0 else min(stint.rows, count)
                count, hands = count - stint.rows, hands - (not stint.is_offered)
            return rows + ~self.ended * (max(0, count) // max(1, (~self.ended).sum()))
        live, periods = (self.held > 0) | ~self.ended, self._periods()
        if not live.any():
            return 0 * self.held
        ties = np.arange(len(live)) * (periods.min() / len(live))
        due = np.add(self.own.given, 1) * periods + ties
        until = due[live].min() + count / (1 / periods[live]).sum()
        return np.asarray(np.ceil((until - due) / periods).clip(0) * live, np.int64)

    def _periods(self) -> Ints:
        parts = self.own.parts
        spans = [part.streams / part.pace for part in parts]
        periods = [min(round(_PERIOD * span / min(spans)), _LONGEST_PERIOD) for span in spans]
        return np.repeat(periods, [part.streams for part in parts])

    def _row_by_row(self, taken: Ints, count: int) -> tuple[Ints, int]:
        """A stream's row number n is due at (n + 1) * period. Ties go by the stream's number."""
        held, ended = self.held - taken, self.ended
        limits = np.where(ended, held, count)
        count, streams = min(count, int(limits.sum())), len(held)
        if streams == 1 or not count:
            return np.zeros(count, np.int64), min(count, int(held[0]))
        periods = self._periods()
        due = (self.own.given + taken + 1) * periods
        start, reach = int(due[limits > 0].min()), int(count / (1 / periods[limits > 0]).sum()) + 1
        while (rows := np.clip((start + reach - due) // periods + 1, 0, limits)).sum() < count:
            reach *= 2
        # A tick is a time with the stream's number in its low bits, so sorting ticks is enough.
        bits = streams.bit_length()
        firsts, strides = ((due - start) << bits) + np.arange(streams), periods << bits
        ticks = np.repeat(firsts - (np.cumsum(rows) - rows) * strides, rows)
        ticks += np.repeat(strides, rows) * np.arange(len(ticks))
        ticks.sort()
        unsure = (firsts + held * strides)[~ended]
        sure = int(np.searchsorted(ticks[:count], unsure.min())) if len(unsure) else count
        return ticks[:count] & (1 << bits) - 1, sure

    def _stints(self) -> list["_Stint"]:
        """The blocks on offer and what each stream gives after them, in order of their hands."""
        own, ended, stints = self.own, self.ended.tolist(), []
        fills = (_rows_of_fill(mark, 0) for marks in own.offered for mark in marks)
        hand = max(fills, default=0) or 1
        parts = (
            (number, part) for number, part in enumerate(own.parts) for _ in range(part.streams)
        )
        for stream, (number, part) in enumerate(parts):
            route, marks = own.routes[stream], own.offered[stream]
            stints += [_Stint((number, *part.turn_of(m.position)), stream, m.left) for m in marks]
            if ended[stream]:
                continue
            at, rows = advance(route, marks[-1], marks[-1].left)[0] if marks else route[0], hand
            if at.ranges:
                is_ending = marks and marks[-1].is_last_fill
                rows = _rows_of_fill(marks[-1], at.stop) + 1 if is_ending else _PLENTY
            stints.append(_Stint((number, *part.turn_of(at)), stream, rows, False))
        return sorted(stints, key=lambda stint: stint.turn)


class _Stint(NamedTuple):
    """Rows that one stream gives in succession."""

    turn: tuple[int, ...]
    stream: int
    rows: int
    is_offered: bool = True  # If not, its rows are a guess.


def _rows_of_fill(mark: Mark, start: int) -> int:
    """From this record on, if all blocks are like this one."""
    return mark.end * (mark.records - start) // max(1, mark.position.stop - mark.position.start)
