"""A loader's position: the ledger as of the batch just handed out."""

from dataclasses import dataclass, replace

import numpy as np

from chunkdata.arrays import Ints
from chunkdata.data.epochs import Requests
from chunkdata.errors import ChunkDataError
from chunkdata.loader.ledger import Course, Ledger, Total
from chunkdata.loader.steering import Steering


@dataclass
class Cursor:
    """So many `steps` into a round. Its ledger is worked out only when someone asks."""

    start: Ledger
    seen: Requests  # those that it has followed
    is_kept: bool = False  # It outlasts a reset to its own epoch, and the next `iter()`.
    is_resumed: bool = False  # Its epoch was loaded, and `reset(epoch)` does not rewind that.
    course: Course | None = None
    steps: int = 0
    # What the course takes for delivered, and the user has skipped.
    skipped_counts: Ints | int = 0
    skipped_steps: int = 0
    end_of_run: Ledger | None = None  # what to save in place of the epoch after a finished run
    steering: Steering | None = None  # if the user has changed that of `start`

    def epoch(self, now: Requests) -> int:
        return self.start.epoch if now.choices == self.seen.choices else now.epoch

    def was_rewound(self, now: Requests) -> bool:
        was_reset = now.resets != self.seen.resets and not self.is_resumed
        was_reset |= now.restarts != self.seen.restarts
        return (was_reset and not self.is_kept) or self.epoch(now) != self.start.epoch

    def refuse_going_back(self, now: Requests) -> None:
        epoch, loaded = self.epoch(now), self.start.epoch
        if self.is_resumed and epoch < loaded and now.restarts == self.seen.restarts:
            raise ChunkDataError(
                f"The loaded state is in epoch {loaded}, and the dataset was then set to epoch "
                f"{epoch}, which has been trained already. Loop over range(loader.epoch, n). To go "
                "back on purpose, call loader.dataset.reset() too, with no epoch."
            )

    def ledger(self, rewound_to: int | None = None) -> Ledger:
        found = self.start.after(self.course, self.steps) if self.course else self.start
        if self.skipped_steps:
            found = found.without(np.asarray(self.skipped_counts), self.skipped_steps)
        if self.steering:
            found = replace(found, steering=self.steering)
        return found if rewound_to is None else found.rewound(rewound_to)

    def settle(self, ledger: Ledger) -> None:
        """At its own ledger, from which other rounds go on."""
        self.start, self.course, self.steering = ledger, None, None
        self.steps = self.skipped_counts = self.skipped_steps = 0

    def steer(self, steering: Steering) -> None:
        self.steering = steering
        if self.end_of_run:
            self.end_of_run = replace(self.end_of_run, steering=steering)

    def count_as_skipped(self, before: Ledger) -> None:
        """All that has been handed out since."""
        after = self.ledger()
        is_delivered = np.arange(len(Total)) != Total.PASSES
        self.skipped_counts = self.skipped_counts + (after.counts - before.counts) * is_delivered
        self.skipped_steps += after.steps - before.steps
