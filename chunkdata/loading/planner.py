"""Planning steps: how many rows each rank gets from each source, and when the epoch ends.

A plan depends only on how many rows each rank really has, never on when it offered them. With 2
ranks, batches of 3, and 9 and 4 rows:

    step 0    rank 0: own own own    rank 1: own own own
    step 1    rank 0: own own own    rank 1: own given
    step 2    rank 0: own            rank 1: given         (step 1 held a row back for this)
"""

import numpy as np

from chunkdata.common.arrays import Floats, Ints
from chunkdata.loading.supply import Supply
from chunkdata.mixing.blend import Blend
from chunkdata.mixing.schedule import spread


class Planner:
    def __init__(self, blend: Blend, supply: Supply, batch_size: int, drop_last: bool) -> None:
        self._blend, self._supply, self._drop_last = blend, supply, drop_last
        self._first_step, self._step = supply.ledger.first_step, supply.ledger.step
        ranks = supply.held.shape[1]
        self._full = np.full(ranks, batch_size)
        self._step_rows = ranks * batch_size
        # A source with fewer rows than this has run out.
        pooled = blend.method == "stratified"
        self._least = self._step_rows if drop_last and not pooled else 1
        # For each step of this round, the source whose task fills a rank's empty batch.
        self.step_sources: list[int] = []
        self.ended = False
        self.unfinished_partners: list[str] = []

    def plan_round(self, steps: int, group: int, into_group: int) -> None:
        """Plan up to `steps` steps, and then to the end of an accumulation group.

        Beyond its first step, a round goes only as far as the rows on offer reach.
        """
        self.step_sources = []
        weights = self._weights(1)[0]
        self._supply.refresh(shares=(weights / weights.sum()).tolist())
        while not self.ended:
            planned = len(self.step_sources)
            missing = -(into_group + planned) % group
            steps = min(steps, self._supply.steps_ahead)
            if planned and not missing and (planned >= steps or self._running_low()):
                return
            if not self._plan_steady(missing or max(1, steps - planned)):
                self._plan_step()

    def _weights(self, steps: int) -> Floats:
        return self._blend.weights(self._first_step + self._step + np.arange(steps))

    def _running_low(self) -> bool:
        held = self._supply.held[self._supply.alive()]
        return bool(held.sum() < 2 * self._step_rows)

    def _quotas(self, weights: Floats, sizes: Ints) -> Ints:
        return self._blend.quotas(weights, self._step + np.arange(len(weights)), sizes)

    def _plan_steady(self, steps: int) -> bool:
        """Plan at once the steps that `_plan_step` would fill with each rank's own rows."""
        supply, weights = self._supply, self._weights(steps)
        alive = supply.alive() if self._blend.until == "all" else np.arange(weights.shape[1])
        if not len(alive):
            return False
        mask = np.zeros(weights.shape[1])
        mask[alive] = 1
        wanted = self._quotas(weights * mask, self._full)
        # With this much to spare, no source is near its end, nor is the epoch.
        spare = self._full[0] if self._drop_last else 1
        fits = (wanted.cumsum(0) + spare <= supply.held)[:, alive].all((1, 2))
        count = int(fits.sum())
        if count:
            supply.take_own(len(self.step_sources), wanted[:count])
            self._advance(wanted[:count])
        return count > 0

    def _plan_step(self) -> None:
        weights = self._weights(1)
        if self._blend.until == "never":
            wanted = self._quotas(weights, self._full)
        elif self._is_over():
            return self._end()
        else:
            wanted = self._finite_quotas(weights)
        step = len(self.step_sources)
        # Where every rank has its own rows, there is nothing to decide.
        easy = (wanted[0] <= self._supply.held).all(1)
        self._supply.take_own(step, wanted * easy[:, None])
        for source in np.flatnonzero(~easy).tolist():
            self._supply.take(step, source, wanted[0, source])
        self._advance(wanted)
        if self._blend.until != "never" and self._is_over():
            self._end()
        return None

    def _advance(self, wanted: Ints) -> None:
        self._step += len(wanted)
        self.step_sources += wanted.sum(2).argmax(1).tolist()

    def _left(self, weights: Floats) -> Ints:
        """Counted far enough to see the last two steps coming."""
        left = np.zeros(weights.shape[1], np.int64)
        drawn = np.flatnonzero(weights[0])
        left[drawn] = self._supply.left(drawn, 2 * self._step_rows)
        return left

    def _is_over(self) -> bool:
        weights = self._weights(1)
        left = self._left(weights)
        run_out = (left < self._least)[weights[0] > 0]
        if self._drop_last and left.sum() < self._step_rows:
            return True
        return bool(run_out.all() if self._blend.until == "all" else run_out.any())

    def _finite_quotas(self, weights: Floats) -> Ints:
        left = self._left(weights)
        weights = weights * (left >= self._least)
        if self._blend.method == "parallel":
            return self._quotas(weights, self._sizes(int(left.min())))
        if self._blend.method == "per_stream":
            source = self._quotas(weights, self._full)[0, :, 0].argmax()
            return self._quotas(weights, self._sizes(int(left[source])))
        wanted = self._quotas(weights, self._sizes(int(left.sum())))
        while (excess := wanted[0].sum(1) - left).max() > 0:
            # The other sources make up for one that runs out within the step.
            source = excess.argmax()
            unmet = spread(int(excess[source]), wanted[0, source])
            wanted[0, source] -= unmet
            weights[0, source] = 0
            wanted += self._quotas(weights, unmet)
        return wanted

    def _sizes(self, left: int) -> Ints:
        """Each rank's rows in this step, when `left` rows remain."""
        ranks = len(self._full)
        rows = min(left, self._step_rows)
        if 0 < left - rows < ranks and left >= 2 * ranks and not self._drop_last:
            rows = left - ranks  # so that the last step has a row for every rank
        return spread(rows, self._full)

    def _end(self) -> None:
        self.ended = True
        drop_below = self._step_rows if self._drop_last else 1
        unfinished = self._supply.end_epoch(len(self.step_sources), drop_below)
        if self._blend.method == "parallel":
            self.unfinished_partners = unfinished
