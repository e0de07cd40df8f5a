"""Datasets made of several sources, and what a loader needs to know of any dataset to draw from it.

The schedule is a formula, with no state and no coin. The weights divide a line into intervals, and
each row is taken from the source under one point on it. From row to row the point shifts by the
golden ratio, which keeps every run of rows close to the weights:

    sources    |------ a ------|--- b ---|- c -|
    rows        0      2     4     1      3         a b a c a
"""

import bisect
import itertools
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np

from chunkdata.arrays import Floats, Ints
from chunkdata.dataset import ChunkDataset, EpochDataset
from chunkdata.errors import ChunkDataError, check_choice, check_count, check_int, check_keys
from chunkdata.hashing import Rngs, derive, digest, takes_rngs
from chunkdata.readers.subset import unsplit
from chunkdata.reporting import Tally
from chunkdata.sampler import DistributedChunkSampler
from chunkdata.stream.iteration import StreamIterator

Datasets = Sequence[ChunkDataset] | Mapping[str, ChunkDataset]
Weights = Sequence[float] | Mapping[str, float]

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_RAN_OUT = object()


@dataclass(frozen=True)
class Blend:
    sources: dict[str, ChunkDataset]
    # `[phase, source]`; without phases, one row, and for a `schedule` that of step 0.
    table: Floats
    method: Literal["stratified", "per_stream", "parallel"] = "stratified"
    # The epoch ends when "all" sources have run out, when the "first" has, or "never".
    until: Literal["all", "first", "never"] = "all"
    seed: int = 0
    schedule: Callable[[int], Sequence[float]] | None = None  # by step, counted over all epochs
    phase_ends: tuple[int, ...] = ()  # in tokens; the epoch ends with the last
    max_passes: dict[str, int] = field(default_factory=dict)
    join: Callable[..., Any] | None = None  # of "parallel": makes one sample from one of each
    is_mixture: bool = True  # False for a plain ChunkDataset
    is_aligned: bool = False  # of "parallel": row n of each source must meet row n of the others
    refusal: str = ""  # why no epoch may begin. A loaded state's may still be finished.

    @cached_property
    def datasets(self) -> list[ChunkDataset]:
        return list(self.sources.values())

    @property
    def seq_len(self) -> int:
        task = self.datasets[0].task
        return task.seq_len if task else 1

    @cached_property
    def most_passes(self) -> list[float]:
        """Over each source in an epoch."""
        default = np.inf if self.until == "never" else 1
        return [self.max_passes.get(name, default) for name in self.sources]

    def shares(self) -> list[float]:
        """Sources share one memory budget, each by the greatest weight that it is known to get."""
        greatest = (self.table / self.table.sum(1, keepdims=True)).max(0)
        return list((greatest / greatest.sum() if self.phase_ends else greatest).tolist())

    def shares_at(self, tokens: int, step: int) -> list[float]:
        """Of the rows, at this point of the run."""
        phase = bisect.bisect(self.phase_ends[:-1], tokens)
        weights = np.array(self.schedule(step)) if self.schedule else self.table[phase]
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
        }

    def fingerprint(self) -> str:
        """Of all that decides each row's source, but for sizes, which follow from the data."""
        shares = (self.table / self.table.sum(1, keepdims=True)).round(9).tolist()
        own = {"sources": list(self.sources), "weights": self.until != "all" and shares}
        return digest(self.settings() | own)


def _edges(weights: Floats) -> Floats:
    edges = np.cumsum(weights, axis=1)
    return edges / edges[:, -1:]


def empty_source(name: str, where: str = "") -> ChunkDataError:
    return ChunkDataError(f"The source {name!r} has no rows{where}. Remove it, or check its data.")


class MixedDataset(EpochDataset):
    """A dataset of named sources, all in the same epoch."""

    def __init__(self, datasets: Datasets) -> None:
        named = datasets.items() if isinstance(datasets, Mapping) else enumerate(datasets)
        self.datasets: dict[str, ChunkDataset] = {str(name): dataset for name, dataset in named}
        if not self.datasets:
            raise ValueError("datasets is empty. Give at least one ChunkDataset.")
        names: dict[object, str] = {}
        for name, dataset in self.datasets.items():
            if not isinstance(dataset, ChunkDataset):
                raise ValueError(
                    f"The source {name!r} is a {type(dataset).__name__}. Sources must be "
                    "ChunkDatasets, as open_dataset makes them."
                )
            if (other := names.setdefault(_identity(dataset), name)) != name:
                raise ValueError(
                    f"The sources {other!r} and {name!r} are the same data. "
                    "List it once; to see more of it, give it a weight."
                )
            if not dataset.source().reader.size:
                raise empty_source(name)
        self.follow(self.epoch)

    def __repr__(self) -> str:
        names = ", ".join(map(repr, list(self.datasets)[:5]))
        more = f" and {len(self.datasets) - 5} more" * (len(self.datasets) > 5)
        first = next(iter(self.datasets.values()))
        return f"{type(self).__name__}({names}{more}; the first is {first!r})"

    @abstractmethod
    def blend(self) -> Blend: ...

    @cached_property
    def _samplers(self) -> list[DistributedChunkSampler]:
        return [dataset.chunk_sampler for dataset in self.datasets.values()]


def _identity(dataset: ChunkDataset) -> object:
    """Equal for datasets that give the same rows in the same order."""
    reader = dataset.source().reader
    files = tuple(file.path for file, _ in getattr(reader, "files", ()))
    data = (files, reader.fingerprint()) if files else id(dataset.chunk_reader)
    return data, id(dataset.transform), dataset.chunk_sampler.seed, repr(dataset.row_settings())


def blend_of(dataset: object) -> Blend:
    if isinstance(dataset, MixedDataset):
        return dataset.blend()
    if isinstance(dataset, ChunkDataset):
        # "0" is also the name of the first source of a list, so a run can add sources later.
        return Blend({"0": dataset}, np.ones((1, 1)), is_mixture=False)
    raise ValueError(
        "dataset must be a ChunkDataset, CombinedDataset or ParallelDataset, not a "
        f"{type(dataset).__name__}. Wrap other data in a reader, such as SequenceReader."
    )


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
        max_passes: For cycling sources: a number, or one for some of them by name. A source that
            reaches it drops out, and the others keep their proportions.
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
        max_passes: int | Mapping[str, int] | None = None,
        batching_method: Literal["stratified", "per_stream"] = "stratified",
        seed: int = 0,
    ) -> None:
        super().__init__(datasets)
        check_choice("batching_method", batching_method, ("stratified", "per_stream"))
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
        schedule = partial(_scheduled, weights, names) if callable(weights) else None
        ends: tuple[int, ...] = ()
        if phases is not None:
            table, ends = self._phases(phases)
        elif weights is not None:
            table = [schedule(0) if schedule else _checked(weights, names)]
        else:
            table = [self._sizes()]
        if batching_method == "stratified":
            self._check_layouts()
        self._check_tokenizers()
        limits = max_passes if isinstance(max_passes, Mapping) else dict.fromkeys(names, max_passes)
        check_keys("max_passes", map(str, limits), names)
        limits = {str(k): check_int("max_passes", n) for k, n in limits.items() if n is not None}
        seed = check_int("seed", seed, -(2**63))
        self._blend = Blend(
            self.datasets, np.array(table), batching_method, until, seed, schedule, ends, limits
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
            guess = source.guess_rows(len(self.datasets))
            if not (guess or source.reader.weighs_bytes or source.has_rows()):
                raise empty_source(name)
            rows.append(max(1.0, guess))
        return tuple(rows)

    def _phases(self, phases: Any) -> tuple[list[tuple[float, ...]], tuple[int, ...]]:
        lengths = {each.task and each.task.seq_len for each in self.datasets.values()}
        if None in lengths or len(lengths) > 1:
            raise ValueError(
                "Phases count rows times seq_len, so all sources need tasks of one seq_len."
            )
        if not isinstance(phases, Sequence) or not phases:
            raise ValueError(f"phases must be a list of at least one phase, not {phases!r}.")
        table, tokens, names = [], [], tuple(self.datasets)
        for number, phase in enumerate(phases, 1):
            if not isinstance(phase, Mapping) or not isinstance(phase.get("weights"), Mapping):
                raise ValueError(
                    f'Phase {number} must be like {{"tokens": "2B", "weights": {{...}}}}.'
                )
            check_keys(f"Phase {number}", phase, ("tokens", "weights"))
            check_keys(f"Phase {number}'s weights", map(str, phase["weights"]), names)
            tokens.append(check_count(f"Phase {number}'s tokens", phase.get("tokens")))
            table.append(_checked(dict.fromkeys(names, 0) | dict(phase["weights"]), names))
        return table, tuple(itertools.accumulate(tokens))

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

    def _check_tokenizers(self) -> None:
        used: dict[str, Any] = {
            name: getattr(each.task, "tokenizer", None) for name, each in self.datasets.items()
        }
        prints: dict[str, Any] = {
            name: used[name].fingerprint
            if used[name]
            else getattr(unsplit(dataset.chunk_reader), "recorded_tokenizer", None)
            for name, dataset in self.datasets.items()
        }
        known = [name for name, fingerprint in prints.items() if fingerprint]
        # A tokenizer also matches those that it has only added tokens to.
        largest = max(known, key=lambda name: int(prints[name].split()[0]), default="")
        for name in known:
            if prints[name] != prints[largest] and not (
                used[largest] and used[largest].matches(prints[name])
            ):
                raise ValueError(
                    f"The sources {largest!r} and {name!r} have different tokenizers "
                    f"({prints[largest]} and {prints[name]}), so one id would stand for two "
                    "tokens. Give them the same tokenizer, or tokenize the files again."
                )

    def _iterate(self) -> Iterator[Any]:
        blend = self._blend
        if blend.method == "per_stream" or blend.schedule or blend.phase_ends or blend.max_passes:
            raise ValueError(
                '"per_stream" and weights by step need to know the batches, and phases and '
                "max_passes what all ranks have read. Use a ChunkLoader."
            )
        pairs = zip(self.datasets.values(), blend.shares(), strict=True)
        return self._interleave([dataset.stream_iterator(0, share) for dataset, share in pairs])

    def _interleave(self, streams: list[Any]) -> Iterator[Any]:
        """With no lockstep, each rank and worker mixes its own share, and runs out on its own."""
        blend, laps, weights = self._blend, [0] * len(streams), self._blend.table.copy()
        for row in itertools.count():
            if not weights.any():
                return
            source = int(blend.draw(np.array([row]), weights, np.zeros(1, np.int64))[0])
            item = next(streams[source], _RAN_OUT)
            if item is _RAN_OUT and blend.until == "never":
                name, laps[source] = list(self.datasets)[source], laps[source] + 1
                share = blend.shares()[source]
                streams[source] = self.datasets[name].stream_iterator(laps[source], share)
                if (item := next(streams[source], _RAN_OUT)) is _RAN_OUT:
                    raise empty_source(name, " for this rank or worker; a ChunkLoader shares them")
            if item is not _RAN_OUT:
                yield item
            elif blend.until == "first":
                return
            else:
                weights[0, source] = 0


def _scheduled(function: Any, names: tuple[str, ...], step: int) -> tuple[float, ...]:
    return _checked(function(step), names)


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


class ParallelDataset(MixedDataset):
    """One sample from each dataset at a time. The epoch ends with the shortest.

    Args:
        transform: Joins a tuple with one sample of each dataset. Without it, the tuple is the
            sample. If it has a parameter named `rngs`, it gets seeded generators.
        random_pairs: Any samples may meet, as they do if the datasets have different seeds.
            Otherwise row n meets row n, which needs `shuffle=False` on each dataset.
    """

    def __init__(
        self,
        datasets: Datasets,
        transform: Callable[..., Any] | None = None,
        *,
        random_pairs: bool = False,
    ) -> None:
        super().__init__(datasets)
        self.random_pairs = bool(random_pairs)
        if transform is not None and not callable(transform):
            raise ValueError(f"transform must be a function, not {transform!r}.")
        self.transform = transform
        self._wants_rngs = transform is not None and takes_rngs(transform)

    def blend(self) -> Blend:
        seed = derive(*(dataset.chunk_sampler.seed for dataset in self.datasets.values()))
        weights = np.ones((1, len(self.datasets)))
        blend = Blend(self.datasets, weights, "parallel", "first", seed, join=self._join)
        if self.random_pairs or len(self.datasets) == 1:
            return blend
        named = self.datasets.items()
        shuffled = [
            name for name, each in named if each.shuffle_cache or each.chunk_sampler.shuffle
        ]
        if not shuffled:
            return replace(
                blend, sources={name: each.paired() for name, each in named}, is_aligned=True
            )
        if len({sampler.seed for sampler in self._samplers}) > 1:
            return blend
        refusal = (
            f"The sources {shuffled} are each shuffled on their own, so row n of one would not "
            "meet row n of the others. Open all with shuffle=False, or keep fields that belong "
            "together in one record. If any samples may meet, pass random_pairs=True."
        )
        return replace(blend, refusal=refusal)

    def _join(self, samples: tuple[Any, ...], rngs: Rngs) -> Any:
        if self.transform is None:
            return samples
        try:
            joined = self.transform(samples, **({"rngs": rngs} if self._wants_rngs else {}))
        except Exception as error:
            raise ChunkDataError(
                f"Joining samples of {list(self.datasets)} failed with {type(error).__name__}: "
                f"{error}. The samples were {repr(samples)[:200]}."
            ) from error
        if joined is None:
            raise ChunkDataError(
                "A ParallelDataset's transform returned None, but it cannot drop samples: the step "
                "is planned already. Drop them in the transform of a source."
            )
        return joined

    def _iterate(self) -> Iterator[Any]:
        """With no lockstep, each rank and worker ends with its own shortest share.

        Sources are cut into chunks at different rows. So where their order pairs them, each rank
        and worker reads all of them, and keeps its share of the pairs.
        """
        if refusal := self.blend().refusal:
            raise ChunkDataError(refusal)
        datasets, share = self.blend().datasets, 1 / len(self.datasets)
        in_order = not any(each.shuffle_cache for each in datasets)
        streams = [each.stream_iterator(0, share, is_whole=in_order) for each in datasets]
        lane, lanes = datasets[0].lane()
        pairs = enumerate(self._in_step(streams))
        key: tuple[int | str, ...] = self.blend().seed, self.epoch, "row"
        if in_order:
            own = itertools.islice(pairs, lane, None, lanes)
            return (self._join(samples, Rngs(*key, number)) for number, samples in own)
        return (self._join(samples, Rngs(*key, lane + number * lanes)) for number, samples in pairs)

    def _in_step(self, streams: list[StreamIterator]) -> Iterator[tuple[Any, ...]]:
        is_aligned = self.blend().is_aligned
        for samples in zip(*streams, strict=False):
            for stream in streams if is_aligned else ():
                refuse_gaps(stream.tally)
            yield samples


def refuse_gaps(tally: Tally) -> None:
    """For sources that are paired by their order."""
    if gaps := (+tally.left_out).keys() - {"drop_last_rows", "skipped_rows"}:
        raise ChunkDataError(
            f"A source of the ParallelDataset has left samples out ({', '.join(sorted(gaps))}), so "
            "its later rows would meet the wrong ones. Keep every sample. If all sources leave out "
            "the same rows, or any samples may meet, pass random_pairs=True."
        )
