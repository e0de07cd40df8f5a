"""Datasets made of several sources."""

import copy
import itertools
import numbers
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from chunkdata.arguments import check_choice, check_count, check_int, check_keys
from chunkdata.batch.fields import Carried
from chunkdata.data.blend import Blend, Shape, WeightFunction, checked_weights
from chunkdata.data.dataset import ChunkDataset
from chunkdata.data.epochs import EpochDataset
from chunkdata.data.iteration import ItemIterator
from chunkdata.data.sampler import DistributedChunkSampler
from chunkdata.errors import ChunkDataError
from chunkdata.randomness import Rngs, derive, takes_rngs
from chunkdata.readers.memory import SequenceReader
from chunkdata.readers.subset import unsplit
from chunkdata.tally import Tally
from chunkdata.tasks.custom import ArrayAdapter, TokenAdapter
from chunkdata.tasks.infilling import LEAST_SEQ_LEN

Datasets = Sequence[ChunkDataset] | Mapping[str, ChunkDataset]

_RAN_OUT = object()
_COUNTED_BYTES = 256 << 20  # of a source whose length is checked at the start
NO_PARALLEL_EXCLUSIONS = (
    "A ParallelDataset cannot exclude documents, since its transform needs a sample of every "
    "source. Let that transform mask them."
)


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
        schedule = WeightFunction(weights, names) if callable(weights) else None
        ends: tuple[int, ...] = ()
        shapes: tuple[Shape, ...] = ()
        if phases is not None:
            table, ends = self._phases(phases)
            shapes = self._shapes(phases)
        elif weights is not None:
            table = [schedule(0) if schedule else checked_weights(weights, names)]
        else:
            table = [self._sizes()]
        if batching_method == "stratified":
            self._check_layouts()
            self._check_processors()
            self._share_fields()
        self._check_tokenizers()
        limits = max_passes if isinstance(max_passes, Mapping) else dict.fromkeys(names, max_passes)
        check_keys("max_passes", map(str, limits), names)
        limits = {str(k): _checked_passes(n) for k, n in limits.items() if n is not None}
        seed = check_int("seed", seed, -(2**63))
        how = batching_method, until, seed, schedule
        self._blend = Blend(self.datasets, np.array(table), *how, ends, limits, shapes)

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
            if not guess and source.reader.is_custom and not source.has_rows():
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
            check_keys(f"Phase {number}", phase, ("tokens", "weights", *Shape._fields))
            check_keys(f"Phase {number}'s weights", map(str, phase["weights"]), names)
            tokens.append(check_count(f"Phase {number}'s tokens", phase.get("tokens")))
            table.append(checked_weights(dict.fromkeys(names, 0) | dict(phase["weights"]), names))
        return table, tuple(itertools.accumulate(tokens))

    def _shapes(self, phases: Sequence[Mapping[str, Any]]) -> tuple[Shape, ...]:
        """Of each phase; none if no phase says anything of them."""
        shapes = []
        for number, phase in enumerate(phases, 1):
            rows, length = phase.get("global_batch"), phase.get("seq_len")
            rows = 0 if rows is None else check_int(f"Phase {number}'s global_batch", rows)
            if length is not None:
                length = self._checked_length(f"Phase {number}'s seq_len", length)
            shapes.append(Shape(rows, length or 0))
        return tuple(shapes) if any(map(any, shapes)) else ()

    def _checked_length(self, title: str, given: Any) -> int:
        length = check_int(title, given, 2)
        for name, dataset in self.datasets.items():
            assert dataset.task is not None
            own, stride = dataset.task.lengths
            if length == own:
                continue
            if isinstance(dataset.task, TokenAdapter | ArrayAdapter):
                cause = "has a task of your own, whose rows may depend on its length"
            elif dataset.source().reader.is_one_shot:
                cause = "can be read only once, and its open rows would have to be packed anew"
            elif stride and length <= own - stride:
                cause = f"has rows that overlap by {own - stride} tokens"
            elif getattr(dataset.task, "infiller", None) and length < LEAST_SEQ_LEN:
                cause = f"has a fim_rate, which needs rows of at least {LEAST_SEQ_LEN} tokens"
            else:
                continue
            raise ValueError(f"{title} cannot be {length}: the source {name!r} {cause}.")
        return length

    def _share_fields(self) -> None:
        """Any source's task may make the batches, which then hold the fields of all."""
        tasks = {name: each.task for name, each in self.datasets.items() if each.task}
        if any(task.carried for task in tasks.values()):
            shared = Carried.merged({name: task.carried for name, task in tasks.items()})
            for name, task in tasks.items():
                self.datasets[name] = own = copy.copy(self.datasets[name])
                own.task = task.with_settings({"carried": replace(task.carried, shared=shared)})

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

    def _check_processors(self) -> None:
        tasks = {name: each.task for name, each in self.datasets.items() if each.task}
        used = {task.processor.settings(): name for name, task in tasks.items() if task.processor}
        if len(used) > 1:
            raise ValueError(
                f"The sources {[*used.values()]} have different processors, so their images cannot "
                'share a batch. Give them one, or pass batching_method="per_stream".'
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
        return self._interleave([dataset.iterate_lap(0, share) for dataset, share in pairs])

    def _interleave(self, iterators: list[Any]) -> Iterator[Any]:
        """With no lockstep, each rank and worker mixes its own share, and runs out on its own."""
        blend, laps, weights = self._blend, [0] * len(iterators), self._blend.table.copy()
        for row in itertools.count():
            if not weights.any():
                return
            source = int(blend.draw(np.array([row]), weights, np.zeros(1, np.int64))[0])
            item = next(iterators[source], _RAN_OUT)
            if item is _RAN_OUT and blend.until == "never":
                name, laps[source] = list(self.datasets)[source], laps[source] + 1
                share = blend.shares()[source]
                iterators[source] = self.datasets[name].iterate_lap(laps[source], share)
                if (item := next(iterators[source], _RAN_OUT)) is _RAN_OUT:
                    raise empty_source(name, " for this rank or worker; a ChunkLoader shares them")
            if item is not _RAN_OUT:
                yield item
            elif blend.until == "first":
                return
            else:
                weights[0, source] = 0


def _checked_passes(given: Any) -> float:
    is_number = isinstance(given, numbers.Real) and not isinstance(given, bool)
    if not is_number or not 0 < given < np.inf:
        raise ValueError(f"max_passes must be a number above 0, such as 2 or 2.5, not {given!r}.")
    return float(given) if given % 1 else int(given)


class ParallelDataset(MixedDataset):
    """One sample from each dataset at a time.

    Args:
        transform: Joins a tuple with one sample of each dataset. Without it, the tuple is the
            sample. If it has a parameter named `rngs`, it gets seeded generators.
        random_pairs: Any samples may meet, as they do if the datasets have different seeds, and
            the epoch ends with the shortest. Otherwise row n meets row n, which needs equal
            lengths, and `shuffle=False` on each dataset.
    """

    def __init__(
        self,
        datasets: Datasets,
        transform: Callable[..., Any] | None = None,
        *,
        random_pairs: bool = False,
    ) -> None:
        super().__init__(datasets)
        if any(dataset.exclude for dataset in self.datasets.values()):
            raise ValueError(NO_PARALLEL_EXCLUSIONS)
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
            sources = {name: each.paired() for name, each in named}
            return replace(blend, sources=sources, is_aligned=True, refusal=self._unevenness)
        if len({sampler.seed for sampler in self._samplers}) > 1:
            return blend
        refusal = (
            f"The sources {shuffled} are each shuffled on their own, so row n of one would not "
            "meet row n of the others. Open all with shuffle=False, or keep fields that belong "
            "together in one record. If any samples may meet, pass random_pairs=True."
        )
        return replace(blend, refusal=refusal)

    @cached_property
    def _unevenness(self) -> str:
        """As far as the start can tell. Otherwise the end of the shortest source does."""
        lengths = {name: _length(each.paired()) for name, each in self.datasets.items()}
        known = {name: length for name, length in lengths.items() if length is not None}
        return unequal_lengths(f"have {known} samples") if len(set(known.values())) > 1 else ""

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
        iterators = [each.iterate_lap(0, share, is_whole=in_order) for each in datasets]
        stream, streams = datasets[0].own_stream()
        pairs = enumerate(self._in_step(iterators))
        key: tuple[int | str, ...] = self.blend().seed, self.epoch, "row"
        if in_order:
            own = itertools.islice(pairs, stream, None, streams)
            return (self._join(samples, Rngs(*key, number)) for number, samples in own)
        return (
            self._join(samples, Rngs(*key, stream + number * streams)) for number, samples in pairs
        )

    def _in_step(self, iterators: list[ItemIterator]) -> Iterator[tuple[Any, ...]]:
        is_aligned = self.blend().is_aligned
        if not is_aligned:
            yield from zip(*iterators, strict=False)
            return
        for samples in itertools.zip_longest(*iterators, fillvalue=_RAN_OUT):
            for iterator in iterators:
                refuse_gaps(iterator.tally)
            if any(each is _RAN_OUT for each in samples):
                pairs = zip(self.datasets, samples, strict=True)
                longer = [name for name, each in pairs if each is not _RAN_OUT]
                raise ChunkDataError(unequal_lengths(f"{longer} are longer than another"))
            yield samples


def _length(dataset: ChunkDataset) -> int | None:
    """None unless its records are its rows, and counting them is quick."""
    source, records, room = dataset.source(), 0, 4 * _COUNTED_BYTES  # once unpacked
    reader, builder = source.reader, source.builder
    if builder.task or builder.filters:
        return None
    if type(dataset.chunk_reader) is SequenceReader:
        return len(dataset.chunk_reader.samples)
    if reader.is_custom or reader.size > _COUNTED_BYTES:
        return None
    needs = builder.needs()
    with suppress(ChunkDataError):  # The run reports faults and gaps, each in its own words.
        for piece in (p for n in range(len(reader)) for p in builder.pieces(reader, needs, n)):
            records, room = records + len(piece.records), room - int(piece.sizes.sum())
            if room < 0 or +piece.tally.left_out:
                return None
        return records
    return None


def unequal_lengths(found: str) -> str:
    return (
        f"The ParallelDataset's sources {found}, so row n of one may not belong to row n of the "
        "others. Mend the data. To pair them as they are and end with the shortest, pass "
        "random_pairs=True, which keeps the order of unshuffled sources."
    )


def refuse_gaps(tally: Tally) -> None:
    """For sources that are paired by their order."""
    if gaps := (+tally.left_out).keys() - {"drop_last_rows", "skipped_rows"}:
        raise ChunkDataError(
            f"A source of the ParallelDataset has left samples out ({', '.join(sorted(gaps))}), so "
            "its later rows would meet the wrong ones. Keep every sample. If all sources leave out "
            "the same rows, or any samples may meet, pass random_pairs=True."
        )
