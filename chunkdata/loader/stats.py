"""What a loader has delivered."""

from dataclasses import asdict, dataclass, field

from chunkdata.data.blend import Blend
from chunkdata.loader.ledger import Ledger, Total
from chunkdata.stream.position import EXTENT_SCALE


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
        totals = zip(blend.sources, ledger.counts.tolist(), _progress(ledger, blend), strict=False)
        sources = {
            name: SourceStats(
                rows=own[Total.ROWS],
                share=own[Total.ROWS] / max(rows, 1),
                passes=own[Total.PASSES],
                progress=done,
                tokens=own[Total.TOKENS],
                targets=own[Total.TARGETS],
            )
            for name, own, done in totals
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
    pairs = zip(ledger.laps, _progress(ledger, blend), strict=True)
    done = [1.0 if lap else part for lap, part in pairs]
    return blend.progress(done, ledger.tokens_drawn)
