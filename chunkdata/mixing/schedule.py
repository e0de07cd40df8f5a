"""How many rows each rank takes from each source in a step: a formula, with no state and no coin.

The weights divide a line into intervals. A batch lays evenly spaced points on it, and takes a row
from the source under each. From step to step the points shift by the golden ratio, which keeps
every run of steps close to the weights:

    sources    |------ a ------|--- b ---|- c -|
    step 0      x       x       x       x           a a b b
    step 1          x       x       x       x       a a b c
"""

import numpy as np

from chunkdata.common.arrays import Floats, Ints
from chunkdata.common.seeding import derive

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def quotas(weights: Floats, steps: Ints, sizes: Ints, seed: int) -> Ints:
    """`[step, source, rank]` from weights `[step, source]` and each rank's batch size."""
    shifts = steps.astype(np.uint64) * _GOLDEN + np.uint64(derive(seed, "schedule"))
    phases = (shifts >> np.uint64(40)) / 2**24
    # Ranks interleave their points, so the global batch is evenly spaced too.
    phases = (phases[:, None] + np.arange(len(sizes)) / len(sizes)) % 1
    edges = np.cumsum(weights, axis=1)
    edges /= edges[:, -1:]
    reached = np.floor(edges[:, :, None] * sizes + phases[:, None, :]).astype(np.int64)
    return np.diff(np.minimum(reached, sizes), axis=1, prepend=0)


def spread(total: int, limits: Ints) -> Ints:
    """Hand out up to `total`, one at a time to each in turn that is below its limit."""
    if total >= limits.sum():
        return limits.copy()
    ordered = np.sort(limits)
    below = np.cumsum(ordered) - ordered
    above = np.arange(len(limits), 0, -1)
    first = int(np.searchsorted(below + ordered * above, total, "right"))
    level, extra = divmod(total - int(below[first]), int(above[first]))
    given = np.minimum(limits, level)
    given[np.flatnonzero(limits > level)[:extra]] += 1
    return given
