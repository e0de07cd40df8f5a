"""What was decided in mid-run: each change of weights and each exclusion, with its optimizer step.

It is part of the ledger, and so of the state. A resume goes on under it, and a trace replays it.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from chunkdata.arrays import Ints
from chunkdata.data.blend import Blend
from chunkdata.hashing import digest
from chunkdata.stream.excluding import Names
from chunkdata.stream.position import decode_table, encode_table

# The columns of `WeightLog.table`. Each source's share follows, as the bits of a float32.
_STEP, _PHASE, _SHARES = range(3)


class Exclusion(NamedTuple):
    step: int
    source: str
    names: Names


class SavedSteering(Struct):
    sources: tuple[str, ...] = ()
    weights: str = ""
    basis: str = ""
    exclusions: tuple[tuple[int, str, str, str], ...] = ()  # step, source, and its encoded names


@dataclass(frozen=True, eq=False)
class WeightLog:
    """A row for each change. Shares that are all 0 go back to the dataset's own weights."""

    sources: tuple[str, ...] = ()
    table: Ints = field(default_factory=lambda: np.zeros((0, _SHARES), np.int64))
    basis: str = ""  # a hash of the weights that the last change has replaced

    @property
    def steps(self) -> Ints:
        return self.table[:, _STEP]

    @property
    def phases(self) -> Ints:
        return self.table[:, _PHASE]

    def with_change(self, step: int, phase: int, weights: Mapping[str, float]) -> "WeightLog":
        sources = tuple(dict.fromkeys([*self.sources, *weights]))
        shares = np.array([weights.get(name, 0) for name in sources], np.float64)
        bits = (shares / (shares.sum() or 1)).astype(np.float32).view(np.int32)
        more = len(sources) - len(self.sources)
        earlier = np.pad(self.table[self.steps < step], ((0, 0), (0, more)))
        return WeightLog(sources, np.vstack([earlier, [step, phase, *bits]]), self.basis)

    def shares(self, sources: Iterable[str]) -> NDArray[np.float64]:
        """`[change, source]`."""
        own = np.pad(self.table[:, _SHARES:], ((0, 0), (0, 1))).astype(np.int32).view(np.float32)
        columns = {name: column for column, name in enumerate(self.sources)}
        return own[:, [columns.get(name, -1) for name in sources]].astype(np.float64)

    @cached_property
    def encoded(self) -> str:
        """Shares of one change say little of the next, so only steps are stored as differences."""
        table = self.table.copy()
        table[:, _SHARES:] = table[:, _SHARES:].cumsum(0)
        return encode_table(table) if len(table) else ""

    @classmethod
    def decode(cls, saved: SavedSteering) -> "WeightLog":
        if not saved.weights:
            return cls()
        table = decode_table(saved.weights, _SHARES + len(saved.sources))
        table[:, _SHARES:] = np.diff(table[:, _SHARES:], axis=0, prepend=0)
        return cls(saved.sources, table, saved.basis)


@dataclass(frozen=True)
class Steering:
    weights: WeightLog = field(default_factory=WeightLog)
    exclusions: tuple[Exclusion, ...] = ()

    @cached_property
    def steps(self) -> list[int]:
        """From which something holds, in rising order."""
        return sorted({*self.weights.steps.tolist(), *(each.step for each in self.exclusions)})

    def with_weights(self, step: int, blend: Blend, phase: int, own: Sequence[float]) -> "Steering":
        log = self.weights.with_change(step, phase, dict(zip(blend.sources, own, strict=True)))
        return replace(self, weights=replace(log, basis=blend.basis(phase)))

    def with_excluded(self, step: int, names: Mapping[str, Names]) -> "Steering":
        new = (Exclusion(step, source, own) for source, own in sorted(names.items()) if own)
        return replace(self, exclusions=(*self.exclusions, *new))

    def excluded(self, source: str) -> list[Names]:
        return [each.names for each in self.exclusions if each.source == source]

    def until(self, step: int) -> "Steering":
        """As it was when this optimizer step began."""
        if not self.steps or self.steps[-1] <= step:
            return self
        log = replace(self.weights, table=self.weights.table[self.weights.steps <= step])
        return Steering(log, tuple(each for each in self.exclusions if each.step <= step))

    def rewound(self, step: int) -> "Steering":
        """For a run that goes back to this step: what was decided later holds from there."""
        log = self.weights
        if not self.steps or self.steps[-1] <= step:
            return self
        if (log.steps > step).any():
            last = [step, *log.table[-1, _PHASE:]]
            log = replace(log, table=np.vstack([log.table[log.steps < step], last]))
        return Steering(log, tuple(e._replace(step=min(e.step, step)) for e in self.exclusions))

    def applied(self, blend: Blend, first_of_epoch: int) -> Blend:
        """With the weights that were set last, unless they were for a phase of another epoch."""
        log = self.weights
        if not len(log.steps):
            return blend
        shares, phase = log.shares(blend.sources), int(log.table[-1, _PHASE])
        blend = replace(blend, peaks=shares.max(0))
        is_past = bool(blend.phase_ends) and log.steps[-1] < first_of_epoch
        if is_past or not shares[-1].any() or phase >= len(blend.table):
            return blend
        return replace(blend, steered=(phase, shares[-1]), schedule=None)

    def resumed(self, step: int, blend: Blend, phase: int) -> "Steering":
        """Weights that were edited since `set_weights` replaced them are the later decision."""
        log = self.weights
        if not len(log.steps) or not log.table[-1, _SHARES:].any():
            return self
        own = int(log.table[-1, _PHASE])
        if own < phase or log.basis == blend.basis(own):
            return self
        return replace(self, weights=log.with_change(step, own, {}))

    def saved(self) -> SavedSteering:
        exclusions = tuple((step, source, *own.encoded) for step, source, own in self.exclusions)
        log = self.weights
        return SavedSteering(log.sources, log.encoded, log.basis, exclusions)

    @classmethod
    def of(cls, saved: SavedSteering) -> "Steering":
        decoded = (Exclusion(n, source, Names.decode(*own)) for n, source, *own in saved.exclusions)
        return cls(WeightLog.decode(saved), tuple(decoded))

    def describe(self) -> dict[str, str]:
        """For ranks to compare."""
        log, documents = self.weights, sum(len(each.names) for each in self.exclusions)
        last = dict(zip(log.sources, log.shares(log.sources)[-1:].ravel().tolist(), strict=False))
        shares = ", ".join(f"{name} {share:.8g}" for name, share in last.items())
        weights = f"{shares} from step {log.steps[-1]}" if last else "not called"
        names = [(step, source, own.digest) for step, source, own in self.exclusions]
        return {"set_weights": weights, "exclude": f"{documents:,} names, hash {digest(names)}"}
