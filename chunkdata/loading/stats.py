"""What a loader has delivered."""

from dataclasses import dataclass

from chunkdata.loading.ledger import Ledger
from chunkdata.mixing.blend import Blend, source_size
from chunkdata.shuffling.blocks import EXTENT_SCALE


@dataclass(frozen=True)
class SourceStats:
    rows: int
    share: float  # of all delivered rows
    passes: int  # finished passes over the source
    progress: float  # through the current pass, from 0 to 1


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
    sources: dict[str, SourceStats]

    @classmethod
    def of(cls, ledger: Ledger, blend: Blend) -> "Stats":
        rows = sum(source.rows for source in ledger.sources.values())
        sources = {
            name: SourceStats(
                source.rows,
                source.rows / max(rows, 1),
                source.passes,
                min(1.0, source.done / EXTENT_SCALE / max(source_size(blend.sources[name]), 1)),
            )
            for name, source in ledger.sources.items()
        }
        steps, samples, tokens, padding, targets = ledger.totals
        left_out, changed = dict(+ledger.tally.left_out), dict(+ledger.tally.changed)
        return cls(steps, rows, samples, tokens, padding, targets, left_out, changed, sources)


def epoch_progress(ledger: Ledger, blend: Blend) -> float:
    if ledger.finished:
        return 1.0
    stats = Stats.of(ledger, blend).sources
    done = [1.0 if source.lap else stats[name].progress for name, source in ledger.sources.items()]
    if blend.until == "all":
        return sum(part * share for part, share in zip(done, blend.cache_shares(), strict=True))
    # An endless epoch counts as done once every source has had a pass.
    return max(done) if blend.until == "first" else min(done)
