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
from typing import Any, Literal, NamedTuple

import numpy as np

from chunkdata.arrays import Floats, Ints
from chunkdata.data.dataset import ChunkDataset
from chunkdata.errors import ChunkDataError
from chunkdata.hashing import digest
from chunkdata.images.processor import Processor
from chunkdata.randomness import derive

Weights = Sequence[float] | Mapping[str, float]

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
# More steps than a loader plans ahead.
_REMEMBERED_STEPS = 1 << 13


class Shape(NamedTuple):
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
    sources: dict[str, ChunkDataset]
    # `[phase, source]`; without phases, one row, and for a `schedule` that of step 0.
    table: Floats
    method: Literal["stratified", "per_stream", "parallel"] = "stratified"
    # The epoch ends when "all" sources have run out, when the "first" has, or "never".
    until: Literal["all", "first", "never"] = "all"
    seed: int = 0
    schedule: WeightFunction | None = None  # of the step, counted over all epochs
    phase_ends: tuple[int, ...] = ()  # in tokens; the epoch ends with the last
    max_passes: dict[str, float] = field(default_factory=dict)
    shapes: tuple[Shape, ...] = ()  # of each phase, if any has one
    join: Callable[..., Any] | None = None  # of "parallel": makes one sample from one of each
    is_mixture: bool = True  # False for a plain ChunkDataset
    is_aligned: bool = False  # of "parallel": row n of each source must meet row n of the others
    refusal: str = ""  # why no epoch may begin. A loaded state's may still be finished.
    # From `set_weights`: a phase and its weights, and each source's greatest share so far.
    steered: tuple[int, Floats] | None = None
    peaks: Floats | None = None

    @cached_property
    def datasets(self) -> list[ChunkDataset]:
        return list(self.sources.values())

    @property
    def processors(self) -> list[Processor | None]:
        return [dataset.task.processor if dataset.task else None for dataset in self.datasets]

    @property
    def seq_len(self) -> int:
        task = self.datasets[0].task
        return task.seq_len if task else 1

    @cached_property
    def most_passes(self) -> list[float]:
        """Over each source in an epoch."""
        default = np.inf if self.until == "never" else 1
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
        return list((weights / (1 if self.method == "parallel" else weights.sum())).tolist())

    def draw(self, numbers: Ints, weights: Floats, which: Ints) -> Ints:
        """The source of each of these rows of the sequence, under the weights `weights[which]`."""
        # In whole numbers, so that a row's source does not depend on what is drawn beside it.
        edges = (_edges(weights) * 2**32).astype(np.int64)
        edges += np.arange(len(weights))[:, None] << 32
        points = (self._shifts(numbers) >> np.uint64(32)).astype(np.int64) + (which << 32)
        return np.asarray(np.searchsorted(edges.ravel(), points, "right") - which * len(edges[0]))

    def _shifts(self, numbers: Ints) -> Any:
        return numbers.astype(np.uint64) * _GOLDEN + np.uint64(derive(self.seed, "schedule"))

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
        own = {"sources": list(self.sources), "weights": self.until != "all" and shares}
        return digest(self.settings() | own)


def _edges(weights: Floats) -> Floats:
    edges = np.cumsum(weights, axis=1)
    return edges / edges[:, -1:]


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
