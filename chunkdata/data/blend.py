"""What a loader needs to know of any dataset to draw from it.

The schedule is a formula, with no state and no coin. The weights divide a line into intervals, and
each row is taken from the source under one point on it. From row to row the point shifts by the
golden ratio, which keeps every run of rows close to the weights:

    sources    |------ a ------|--- b ---|- c -|
    rows        0      2     4     1      3         a b a c a
"""

import bisect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from chunkdata.arrays import Floats, Ints
from chunkdata.data.dataset import ChunkDataset
from chunkdata.errors import ChunkDataError
from chunkdata.hashing import digest
from chunkdata.images.processor import Processor
from chunkdata.randomness import derive
from chunkdata.tally import Tally
from chunkdata.tasks.protocol import Task

Weights = Sequence[float] | Mapping[str, float]

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
# More steps than a loader plans ahead.
_REMEMBERED_STEPS = 1 << 13


class StepShape(NamedTuple):
    """What a phase says of its optimizer steps. 0 leaves it to the loader, or to the task."""

    global_batch: int = 0
    seq_len: int = 0


class WeightFunction:
    """The user's. It is asked ahead of the trainer and again on a resume, so it must not waver."""

    def __init__(self, function: Callable[[int], Weights], names: tuple[str, ...]) -> None:
        self._function, self._names = function, names
        self._first = checked_weights(function(0), names)
        self._answers: dict[int, tuple[int, tuple[float, ...]]] = {}

    def __call__(self, step: int) -> tuple[float, ...]:
        answer, slot = checked_weights(self._function(step), self._names), step % _REMEMBERED_STEPS
        asked, before = self._answers.get(slot, (0, self._first)) if step else (0, self._first)
        if asked == step and before != answer:
            raise ChunkDataError(
                f"The weights' function gave {before} for step {step}, and now gives {answer}. It "
                "is asked ahead of time, and again on a resume, so it must depend on the step "
                "alone. For weights that follow the training, call loader.set_weights."
            )
        self._answers[slot] = step, answer
        return answer


@dataclass(frozen=True)
class Blend:
    """Sources whose rows share batches. Subclasses say what differs in the other kinds."""

    method: ClassVar[str] = "stratified"  # States hold a hash of it.

    sources: dict[str, ChunkDataset]
    # `[phase, source]`; without phases, one row, and for a `schedule` that of step 0.
    table: Floats
    # The epoch ends when "all" sources have run out, when the "first" has, or "never".
    until: Literal["all", "first", "never"] = "all"
    seed: int = 0
    schedule: WeightFunction | None = None  # of the step, counted over all epochs
    phase_ends: tuple[int, ...] = ()  # in tokens; the epoch ends with the last
    max_passes: dict[str, float] = field(default_factory=dict)
    shapes: tuple[StepShape, ...] = ()  # of each phase, if any has one
    join: Callable[..., Any] | None = None  # makes a row from a sample of each source
    is_mixture: bool = True  # False for a plain ChunkDataset
    refusal: str = ""  # why no epoch may begin. A loaded state's may still be finished.
    # From `set_weights`: a phase and its weights, and each source's greatest share so far.
    steered: tuple[int, Floats] | None = None
    peaks: Floats | None = None

    @cached_property
    def datasets(self) -> list[ChunkDataset]:
        return list(self.sources.values())

    @property
    def task(self) -> Task | None:
        """The first of those that make batches."""
        return self.datasets[0].task

    @property
    def processors(self) -> list[Processor | None]:
        return [dataset.task.processor if dataset.task else None for dataset in self.datasets]

    @property
    def seq_len(self) -> int:
        task = self.datasets[0].task
        return task.seq_len if task else 1

    @property
    def width(self) -> int:
        """The places of the sequence that make one row."""
        return 1

    def grain(self, global_batch: int) -> int:
        """The places in succession that go to one source."""
        return 1

    @property
    def makers(self) -> Ints:
        """For each source, the one whose task takes its rows."""
        return np.zeros(len(self.sources), np.int64)

    @property
    def has_source_ids(self) -> bool:
        """Whether batches say which source each row is of."""
        return self.is_mixture and not self.join

    @property
    def delivers_all(self) -> bool:
        """Every source once. The `table` then holds their sizes, and no weights of the user's."""
        return self.until == "all"

    @property
    def ends_with_first(self) -> bool:
        return self.until == "first"

    @property
    def cycles(self) -> bool:
        return self.until == "never"

    @property
    def is_endless(self) -> bool:
        is_limited = len(self.max_passes) == len(self.sources) and not self.schedule
        return self.cycles and not (self.phase_ends or is_limited)

    @property
    def planned_tokens(self) -> float:
        return self.phase_ends[-1] if self.phase_ends else np.inf

    @cached_property
    def most_passes(self) -> list[float]:
        """Over each source in an epoch."""
        default = np.inf if self.cycles else 1
        return [self.max_passes.get(name, default) for name in self.sources]

    @cached_property
    def weights(self) -> Floats:
        """The `table`, as `set_weights` has changed it."""
        weights = self.table.astype(np.float64)
        if self.steered:
            weights[self.steered[0]] = self.steered[1]
        return weights

    def phase_at(self, tokens: int) -> int:
        return bisect.bisect(self.phase_ends[:-1], tokens)

    def shares(self) -> list[float]:
        """Sources share one memory budget, each by the greatest weight that it is known to get."""
        greatest = (self.table / self.table.sum(1, keepdims=True)).max(0)
        if self.peaks is not None:
            greatest = np.maximum(greatest, self.peaks)
        elif not self.phase_ends:
            return list(greatest.tolist())
        return list((greatest / greatest.sum()).tolist())

    def shares_at(self, tokens: int, step: int) -> list[float]:
        """Of the rows, at this point of the run."""
        phase = self.phase_at(tokens)
        weights = np.array(self.schedule(step)) if self.schedule else self.weights[phase]
        return list((weights * self.width / weights.sum()).tolist())

    def progress(self, done: Sequence[float], tokens: int) -> float:
        """Through the epoch, given that through each source's first pass."""
        if self.phase_ends:
            return min(1.0, tokens / self.planned_tokens)
        if self.delivers_all:
            return sum(part * share for part, share in zip(done, self.shares(), strict=True))
        # An endless epoch counts as done once every source has had a pass.
        return min(done) if self.cycles else max(done)

    def judge_round(
        self, before: Tally, after: Tally, unfinished: list[str], is_inherited: bool
    ) -> dict[str, str]:
        """Warnings by kind, or an error, for what the round has left out.

        `unfinished` sources have rows left at the end of the epoch, which an earlier release
        began if it `is_inherited`.
        """
        return {}

    def draw(self, numbers: Ints, weights: Floats, which: Ints) -> Ints:
        """The source of each of these grains, under the weights `weights[which]`."""
        # In whole numbers, so that a row's source does not depend on what is drawn beside it.
        sums = np.cumsum(weights, axis=1)
        edges = (sums / sums[:, -1:] * 2**32).astype(np.int64)
        edges += np.arange(len(weights))[:, None] << 32
        shifts = numbers.astype(np.uint64) * _GOLDEN + np.uint64(derive(self.seed, "schedule"))
        points = (shifts >> np.uint64(32)).astype(np.int64) + (which << 32)
        return np.asarray(np.searchsorted(edges.ravel(), points, "right") - which * len(edges[0]))

    def settings(self) -> dict[str, Any]:
        """What ranks must agree on. A resume may change all of it."""
        return {
            "weights": self.table.tolist(),
            "the way of mixing": [self.method, self.until, self.phase_ends, self.max_passes],
            "the mixture's seed": self.seed,
        } | ({"the phases' global_batch and seq_len": self.shapes} if self.shapes else {})

    def fingerprint(self) -> str:
        """Of all that decides each row's source, but for sizes, which follow from the data."""
        shares = (self.table / self.table.sum(1, keepdims=True)).round(9).tolist()
        own = {"sources": list(self.sources), "weights": not self.delivers_all and shares}
        return digest(self.settings() | own)

    def basis(self, phase: int) -> str:
        """A hash of the phase's own weights, which `set_weights` replaces."""
        own = self.table[phase : phase + 1]
        shares = zip(self.sources, (own / own.sum()).round(9).ravel().tolist(), strict=False)
        return digest([self.delivers_all, sorted(pair for pair in shares if pair[1])])


class PerStepBlend(Blend):
    """Each optimizer step is of one source, whose own task makes its batches."""

    method = "per_stream"

    def grain(self, global_batch: int) -> int:
        return global_batch

    @property
    def makers(self) -> Ints:
        return np.arange(len(self.sources))


def checked_weights(weights: Weights, names: tuple[str, ...]) -> tuple[float, ...]:
    if isinstance(weights, Mapping):
        by_name = {str(name): weight for name, weight in weights.items()}
        if set(by_name) != set(names):
            raise ValueError(f"weights has {sorted(by_name)}, but the sources are {sorted(names)}.")
        weights = [by_name[name] for name in names]
    if len(weights) != len(names):
        raise ValueError(f"There are {len(weights)} weights for the sources {list(names)}.")
    for name, weight in zip(names, weights, strict=True):
        if not hasattr(weight, "__float__") or not 0 <= float(weight) < np.inf:
            raise ValueError(
                f"The weight of the source {name!r} must be a finite number of at least 0, "
                f"not {weight!r}."
            )
    if not any(weights):
        raise ValueError(f"The weights of the sources {list(names)} are all 0. Raise one.")
    return tuple(map(float, weights))
