"""What a loader has delivered, and what it tells its user about that while it runs."""

from dataclasses import asdict, dataclass, field, replace

from chunkdata.data.blend import Blend
from chunkdata.data.mixing import refuse_gaps, unequal_lengths
from chunkdata.errors import ChunkDataError
from chunkdata.loader.ledger import PASSES, ROWS, SAMPLES, TARGETS, TOKENS, Ledger, Plan
from chunkdata.loader.rules import Rules
from chunkdata.reporting import INTENDED, Tally
from chunkdata.stream.position import EXTENT_SCALE

_LARGE_SHARE = 0.1
_ENOUGH_TO_JUDGE = 1000
EMPTY_BATCH = "empty batch"
EMPTY_BATCH_NOTICE = (
    "There are too few samples to give every rank some in the last step, so this rank gets the "
    "batch []. Still run a step with zero loss, or DDP hangs; or pass drop_last=True."
)


@dataclass(frozen=True)
class SourceStats:
    rows: int
    share: float  # of all delivered rows
    passes: int  # finished passes over the source
    progress: float  # through the current pass, from 0 to 1
    tokens: int
    targets: int


@dataclass(frozen=True)
class Stats:
    """Counts over all ranks and epochs, as of the batch just handed out. Equal on every rank."""

    steps: int
    rows: int
    samples: int
    tokens: int
    padding: int
    targets: int
    left_out: dict[str, int]  # by reason
    changed: dict[str, int]
    sources: dict[str, SourceStats] = field(repr=False)  # `str` has a line for each
    # Since this loader was made. They are timings, so the state leaves them out.
    wait_seconds: float = field(default=0, compare=False)  # this rank's, in `next()`
    slowest_rank: int = field(default=0, compare=False)  # that was waited for longest

    @classmethod
    def of(cls, ledger: Ledger, blend: Blend, waited: float = 0, slowest: int = 0) -> "Stats":
        rows, samples, tokens, padding, targets, _ = ledger.counts.sum(0).tolist()
        sources = {
            name: SourceStats(
                own[ROWS], own[ROWS] / max(rows, 1), own[PASSES], done, own[TOKENS], own[TARGETS]
            )
            for name, own, done in zip(
                blend.sources, ledger.counts.tolist(), _progress(ledger, blend), strict=False
            )
        }
        counts = ledger.steps, rows, samples, tokens, padding, targets
        left_out, changed = dict(+ledger.tally.left_out), dict(+ledger.tally.changed)
        return cls(*counts, left_out, changed, sources, waited, slowest)

    def flat(self) -> dict[str, float]:
        """For loggers: every number under a name such as "sources/web/tokens"."""
        return dict(_flattened(asdict(self), ""))

    def __str__(self) -> str:
        positions = max(1, self.tokens + self.padding)
        lines = [
            f"{self.steps:,} steps, {self.rows:,} rows, {self.samples:,} samples, {self.tokens:,} "
            f"tokens, {self.targets:,} targets, {self.padding / positions:.2%} padding",
            f"waited {self.wait_seconds:.1f} s for data; slowest rank: {self.slowest_rank}",
            *(f"left out, {reason}: {count:,}" for reason, count in self.left_out.items()),
            *(f"changed, {reason}: {count:,}" for reason, count in self.changed.items()),
        ]
        for name, each in self.sources.items() if len(self.sources) > 1 else ():
            passes = each.passes + each.progress % 1
            lines.append(
                f"{name!r}: {each.share:.1%} of rows, {each.tokens:,} tokens, {passes:.2f} passes"
            )
        return "\n".join(lines)


def _flattened(values: dict[str, object], prefix: str) -> list[tuple[str, float]]:
    pairs = []
    for name, value in values.items():
        if isinstance(value, dict):
            pairs += _flattened(value, f"{prefix}{name}/")
        elif isinstance(value, int | float):
            pairs.append((prefix + name, value))
    return pairs


def _progress(ledger: Ledger, blend: Blend) -> list[float]:
    sizes = [max(dataset.source().reader.size, 1) for dataset in blend.sources.values()]
    pairs = zip(ledger.current(), sizes, strict=True)
    return [min(1.0, each.done / EXTENT_SCALE / size) for each, size in pairs]


def epoch_progress(ledger: Ledger, blend: Blend) -> float:
    if ledger.finished:
        return 1.0
    if blend.phase_ends:
        return min(1.0, ledger.tokens_drawn / blend.phase_ends[-1])
    pairs = zip(ledger.laps, _progress(ledger, blend), strict=True)
    done = [1.0 if lap else part for lap, part in pairs]
    if blend.until == "all":
        return sum(part * share for part, share in zip(done, blend.shares(), strict=True))
    # An endless epoch counts as done once every source has had a pass.
    return max(done) if blend.until == "first" else min(done)


def notices(
    rules: Rules, before: Ledger, after: Ledger, plan: Plan, taken: int, handed_over: int
) -> dict[str, str]:
    """Warnings by kind. Raises if the epoch is empty."""
    tally, blend, names = after.tally, rules.blend, list(rules.blend.sources)
    if blend.is_aligned:
        refuse_gaps(Tally(tally.left_out - before.tally.left_out))
    found = {f"sample {reason}": message for reason, message in tally.warnings().items()}
    unmeant = tally.left_out.keys() - INTENDED - {"unreadable_bytes", *tally.doubts}
    dropped = sum(tally.left_out[reason] for reason in unmeant)
    samples = int(after.counts[:, SAMPLES].sum()) + dropped
    if after.finished and not after.step:
        own = replace(tally, left_out=tally.left_out - before.tally.left_out)
        raise ChunkDataError(own.no_rows(after.epoch))
    harmed = dropped + tally.changed["truncated"]
    if harmed > _LARGE_SHARE * samples and (after.finished or samples >= _ENOUGH_TO_JUDGE):
        found["large share"] = (
            f"{harmed} of {samples} samples so far were dropped or cut. Left out: "
            f"{dict(+tally.left_out)}. Changed: {dict(+tally.changed)}. "
            "`chunkdata inspect` shows why."
        )
    found |= _hand_over(rules, after, taken, handed_over)
    is_inherited = after.shuffled_since > after.first_group  # An earlier release began this epoch.
    if plan.unfinished and blend.is_aligned and not is_inherited:
        longer = [names[n] for n in plan.unfinished]
        raise ChunkDataError(unequal_lengths(f"{longer} are longer than another"))
    if plan.unfinished and blend.method == "parallel":
        found["unequal lengths"] = (
            "The epoch ended with the shortest source, so the rest of the sources "
            f"{[names[n] for n in plan.unfinished]} was not read. stats.sources says how much of "
            "each was."
        )
    for name in (names[end.key[0]] for end in plan.ends if not end.follows):
        if name in blend.max_passes:
            found[f"max_passes {name}"] = (
                f"The source {name!r} has reached max_passes={blend.max_passes[name]} and drops "
                "out. The other sources keep their proportions."
            )
    if after.finished and blend.phase_ends and after.tokens_drawn < blend.phase_ends[-1]:
        found["ended early"] = (
            f"The run ends after {after.tokens_drawn:,} of its {blend.phase_ends[-1]:,} tokens: "
            "every source of this phase has reached its max_passes. Raise one, or add data."
        )
    return found


def _hand_over(rules: Rules, ledger: Ledger, taken: int, handed_over: int) -> dict[str, str]:
    """A notice, unless the data is small, unshuffled or one of several sources."""
    (dataset, *others), streams, ranks = rules.blend.datasets, rules.streams.number, rules.ranks
    if streams < ranks:
        return {
            "hand-over": f"streams={streams} is below the {ranks} ranks, so some ranks read for "
            "the others, which is right but slower. Start a run with at least as many streams as "
            "it will ever have ranks."
        }
    if handed_over <= max(taken // 4, _ENOUGH_TO_JUDGE) or others or not dataset.shuffle_cache:
        return {}
    source = dataset.source()
    reader = source.reader
    if len(reader) >= ranks and reader.weighs_bytes and reader.size < source.cache:
        return {}
    return {
        "hand-over": f"{handed_over} of {taken} rows were read by one rank for another, which is "
        f"right but slower. The data is read as {len(ledger.current()[0].routes)} streams. For "
        "more, use more files or chunks than ranks (a compressed file is a single chunk), or a "
        "larger cache_bytes or cache_samples."
    }
