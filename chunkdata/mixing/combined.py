"""Several sources, interleaved by size or by weight."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from chunkdata.common.arrays import Floats, Ints
from chunkdata.common.checks import check_choice, check_int
from chunkdata.mixing.blend import (
    Blend,
    Datasets,
    FixedWeights,
    MixedDataset,
    empty_source,
    source_size,
)
from chunkdata.mixing.schedule import quotas
from chunkdata.readers.subset import kept_fraction

Weights = Sequence[float] | Mapping[str, float]
_RAN_OUT = object()


class CombinedDataset(MixedDataset):
    """Mixes datasets, given as a list or as a dict by name.

    Args:
        weights: Each source's share of the rows, which for packed data means tokens: a list, a dict
            by name, or a function that gives one of these for a step (counted over all epochs).
        iterate_over_all: True delivers every source once, in proportion to its size. False follows
            `weights`, and ends the epoch when a source runs out.
        cycle: Follow `weights` without end, reshuffling each source as it runs out.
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
        batching_method: Literal["stratified", "per_stream"] = "stratified",
        seed: int = 0,
    ) -> None:
        super().__init__(datasets)
        check_choice("batching_method", batching_method, ("stratified", "per_stream"))
        until: Any = "never" if cycle else "all" if iterate_over_all else "first"
        if until == "all" and weights is not None:
            raise ValueError(
                "iterate_over_all=True delivers every source exactly once, so it cannot follow "
                "weights. Pass iterate_over_all=False or cycle=True, or leave weights out."
            )
        if until != "all" and weights is None:
            raise ValueError("iterate_over_all=False and cycle=True need weights, one a source.")
        names = tuple(self.datasets)
        schedule: Any
        if callable(weights):
            schedule = ScheduledWeights(weights, names)
        else:
            schedule = FixedWeights(_checked(self._sizes() if weights is None else weights, names))
        if batching_method == "stratified":
            self._check_layouts()
        seed = check_int("seed", seed, -(2**63))
        self._blend = Blend(self.datasets, schedule, batching_method, until, seed)
        self._blend.cache_shares()  # Calls a schedule once, so that a bad one fails here.

    def blend(self) -> Blend:
        return self._blend

    def _sizes(self) -> list[float]:
        datasets = self.datasets.values()
        # Bytes and a custom reader's chunks have no common unit, but every source has chunks.
        by_chunks = any(dataset.recipe().is_custom for dataset in datasets)
        return [
            kept_fraction(each.chunk_reader)
            * (each.chunk_sampler.num_chunks if by_chunks else source_size(each))
            for each in datasets
        ]

    def _check_layouts(self) -> None:
        layouts = {name: each.task and each.task.layout for name, each in self.datasets.items()}
        (first, layout), *others = layouts.items()
        for name, other in others:
            if other != layout:
                raise ValueError(
                    f"The sources {first!r} and {name!r} make rows that cannot share a batch "
                    f"({layout} and {other}). Give them the same task settings, or pass "
                    'batching_method="per_stream".'
                )

    def _iterate(self) -> Iterator[Any]:
        if self._blend.method == "per_stream" or isinstance(self._blend.weights, ScheduledWeights):
            raise ValueError(
                '"per_stream" and weights by step need to know the batches. Use a ChunkLoader.'
            )
        shares = self._blend.cache_shares()
        pairs = zip(self.datasets.values(), shares, strict=True)
        return self._interleave([dataset.lane_iterator(0, share) for dataset, share in pairs])

    def _interleave(self, lanes: list[Any]) -> Iterator[Any]:
        """With no lockstep, each rank and worker mixes its own share, and runs out on its own."""
        blend, laps = self._blend, [0] * len(lanes)
        weights = blend.weights(np.zeros(1, np.int64))
        for draw in itertools.count():
            if not weights.any():
                return
            source = int(quotas(weights, np.array([draw]), np.array([1]), blend.seed).argmax())
            item = next(lanes[source], _RAN_OUT)
            if item is _RAN_OUT and blend.until == "never":
                name, laps[source] = list(self.datasets)[source], laps[source] + 1
                share = blend.cache_shares()[source]
                lanes[source] = self.datasets[name].lane_iterator(laps[source], share)
                if (item := next(lanes[source], _RAN_OUT)) is _RAN_OUT:
                    raise empty_source(name, " for this rank or worker; a ChunkLoader shares them")
            if item is not _RAN_OUT:
                yield item
            elif blend.until == "first":
                return
            else:
                weights[0, source] = 0


@dataclass(frozen=True)
class ScheduledWeights:
    function: Any
    names: tuple[str, ...]

    def __call__(self, steps: Ints) -> Floats:
        return np.array([_checked(self.function(step), self.names) for step in steps.tolist()])


def _checked(weights: Weights, names: tuple[str, ...]) -> tuple[float, ...]:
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
