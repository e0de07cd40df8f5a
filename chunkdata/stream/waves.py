"""The order of a block's rows under `group_by_length`."""

import numpy as np

from chunkdata.arrays import Ints

_RUN = 8


def in_waves(widths: Ints, phase: int, wave: int) -> Ints:
    """An order whose widths fall and rise once in every `wave` rows, in step on all streams.

    Rows stay in their wave, so they stay shuffled. A run of `_RUN` holds neighbours in width.
    A block that is shorter than a wave is one of its own. With runs of 2:

        widths    8 9 | 4 5 | 0 1 | 2 3 | 6 7
    """
    if len(widths) < wave:
        phase, wave = 0, len(widths) + -len(widths) % _RUN or _RUN
    waves, places = np.divmod(np.arange(len(widths)) + phase, wave)
    heights = np.abs(4 * (places // _RUN) + 1 - 2 * (wave // _RUN))
    if len(widths) % _RUN and not waves[-1]:
        heights[places // _RUN == places[-1] // _RUN] = -1  # A short last batch gets filler rows.
    order = np.empty(len(widths), np.int64)
    order[np.lexsort((heights, waves))] = np.lexsort((widths, waves))
    return order
