"""A mixture in which each row is of one source."""

import itertools
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from chunkdata.arguments import check_choice, check_int, check_keys
from chunkdata.data.blend import Blend, PerStepBlend, WeightFunction, checked_weights
from chunkdata.data.compatibility import check_tokenizers, sharing_batches
from chunkdata.data.mixing import RAN_OUT, Datasets, MixedDataset, empty_source
from chunkdata.data.phases import Phases, checked_phases
from chunkdata.stream.estimating import guess_rows

_BLENDS = {kind.method: kind for kind in (Blend, PerStepBlend)}


class CombinedDataset(MixedDataset):
    """Mixes datasets, given as a list or as a dict by name.

    Args:
        weights: Each source's share of the rows, which for packed data means tokens: a list, a dict
            by name, or a function that gives one of these for a step (counted over all epochs).
        iterate_over_all: True delivers every source once, in proportion to its size. False follows
            `weights`, and ends the epoch when a source runs out.
        cycle: Follow `weights` without end, reshuffling each source as it runs out.
        phases: In place of those three: `[{"tokens": "90B", "weights": {...}}, ...]`. Sources
            cycle, and the epoch ends with the last phase. Tokens are rows times `seq_len`.
            A phase may have a `global_batch` in rows, and a `seq_len`, of its own.
        max_passes: For cycling sources: a number such as 2.5, or one for some of them by name. A
            source that reaches it drops out, and the others keep their proportions.
        batching_method: "stratified" mixes sources in each batch. "per_stream" gives each step to
            one source, so that their shapes may differ.
    """

    def __init__(
        self,
        datasets: Datasets,
        weights: Any = None,
        *,
        iterate_over_all: bool = True,
        cycle: bool = False,
        phases: Sequence[Mapping[str, Any]] | None = None,
        max_passes: float | Mapping[str, float] | None = None,
        batching_method: Literal["stratified", "per_stream"] = "stratified",
        seed: int = 0,
    ) -> None:
        super().__init__(datasets)
        check_choice("batching_method", batching_method, list(_BLENDS))
        if cycle not in (True, False, None):
            raise ValueError(
                f"cycle must be True or False, not {cycle!r}. To limit the passes over each "
                "source, pass cycle=True with max_passes."
            )
        cycles = cycle or phases is not None
        until: Any = "never" if cycles else "all" if iterate_over_all else "first"
        if until == "all" and weights is not None:
            raise ValueError(
                "iterate_over_all=True delivers every source exactly once, so it cannot follow "
                "weights. Pass iterate_over_all=False or cycle=True, or leave weights out."
            )
        if until != "all" and (weights is None) == (phases is None):
            raise ValueError(
                "iterate_over_all=False and cycle=True need weights, one a source, or phases, "
                "which have weights of their own."
            )
        if max_passes is not None and not cycles:
            raise ValueError("max_passes limits cycling sources. Pass cycle=True or phases too.")
        names = tuple(self.datasets)
        schedule = WeightFunction(weights, names) if callable(weights) else None
        if phases is not None:
            course = checked_phases(phases, self.datasets)
        elif weights is not None:
            course = Phases([schedule(0) if schedule else checked_weights(weights, names)])
        else:
            course = Phases([self._sizes()])
        if batching_method == "stratified":
            self.datasets = sharing_batches(self.datasets)
        check_tokenizers(self.datasets)
        limits = max_passes if isinstance(max_passes, Mapping) else dict.fromkeys(names, max_passes)
        check_keys("max_passes", map(str, limits), names)
        self._blend = _BLENDS[batching_method](
            self.datasets,
            np.array(course.weights),
            until=until,
            max_passes={str(k): _checked_passes(n) for k, n in limits.items() if n is not None},
            seed=check_int("seed", seed, -(2**63)),
            schedule=schedule,
            phase_ends=course.ends,
            shapes=course.shapes,
        )

    def blend(self) -> Blend:
        return self._blend

    def _sizes(self) -> tuple[float, ...]:
        """In rows. Bytes say little of those: formats differ, and tasks pack or drop samples."""
        if len(self.datasets) == 1:
            return (1.0,)
        rows = []
        for name, dataset in self.datasets.items():
            source = dataset.source()
            guess = guess_rows(source, len(self.datasets))
            if not guess and source.reader.is_custom and not source.has_rows():
                raise empty_source(name)
            rows.append(max(1.0, guess))
        return tuple(rows)

    def _iterate(self) -> Iterator[Any]:
        blend = self._blend
        if (
            isinstance(blend, PerStepBlend)
            or blend.schedule
            or blend.phase_ends
            or blend.max_passes
        ):
            raise ValueError(
                '"per_stream" and weights by step need to know the batches, and phases and '
                "max_passes what all ranks have read. Use a ChunkLoader."
            )
        pairs = zip(self.datasets.values(), blend.shares(), strict=True)
        return self._interleave([dataset.iterate_lap(0, share) for dataset, share in pairs])

    def _interleave(self, iterators: list[Any]) -> Iterator[Any]:
        """With no lockstep, each rank and worker mixes its own share, and runs out on its own."""
        blend, laps, weights = self._blend, [0] * len(iterators), self._blend.table.copy()
        for row in itertools.count():
            if not weights.any():
                return
            source = int(blend.draw(np.array([row]), weights, np.zeros(1, np.int64))[0])
            item = next(iterators[source], RAN_OUT)
            if item is RAN_OUT and blend.cycles:
                name, laps[source] = list(self.datasets)[source], laps[source] + 1
                share = blend.shares()[source]
                iterators[source] = self.datasets[name].iterate_lap(laps[source], share)
                if (item := next(iterators[source], RAN_OUT)) is RAN_OUT:
                    raise empty_source(name, " for this rank or worker; a ChunkLoader shares them")
            if item is not RAN_OUT:
                yield item
            elif blend.ends_with_first:
                return
            else:
                weights[0, source] = 0


def _checked_passes(given: Any) -> float:
    is_number = isinstance(given, numbers.Real) and not isinstance(given, bool)
    if not is_number or not 0 < given < np.inf:
        raise ValueError(f"max_passes must be a number above 0, such as 2 or 2.5, not {given!r}.")
    return float(given) if given % 1 else int(given)
