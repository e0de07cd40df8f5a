"""What `plan` gives, and its text.

A run's tokens are rows times `seq_len`, as in a recipe. Those of a source's pass are its real ones.
A figure is None where it needs a global batch, or ranks and a batch size, that were not given.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from chunkdata.recipe.charts import Period, svg_chart, text_chart
from chunkdata.reporting import abbreviated, count, printable

_SHOWN_CHANGES = 10


@dataclass(frozen=True)
class Moment:
    tokens: int
    step: int | None
    phase: int  # from 1


@dataclass(frozen=True)
class SourcePlan:
    # Of one pass, at the task's `seq_len`:
    tokens: int
    rows: int
    # Over the run:
    drawn: int
    passes: float
    max_passes: float | None
    runs_dry: Moment | None
    validation: float  # the share that is held out, and is in none of these figures
    excluded: int  # names
    fim_rate: float


@dataclass(frozen=True)
class Draw:
    drawn: int
    passes: float


@dataclass(frozen=True)
class PhasePlan:
    tokens: int
    rows: int
    seq_len: int
    global_batch: int | None
    first_step: int | None  # the one that holds its first row
    steps: int | None  # up to the next phase's first
    # Of each rank:
    batch_size: int | None
    accumulation_steps: int | None
    sources: dict[str, Draw]


@dataclass(frozen=True)
class WeightChange:
    step: int
    weights: dict[str, float]  # empty where a resume went back to those of the recipe


@dataclass(frozen=True, repr=False)
class RunPlan:
    """The course of a run. Printing it shows what `chunkdata plan` does."""

    exact: bool
    seq_len: int  # the task's
    tokens: int
    global_batch: int | None  # if all phases have the same
    steps: int | None
    ends_early: bool
    sources: dict[str, SourcePlan]
    phases: list[PhasePlan]
    weight_changes: list[WeightChange]
    mixture: list[Period]

    def svg(self) -> str:
        """The chart of the mixture, as a picture."""
        return svg_chart(self.mixture)

    def __repr__(self) -> str:
        return f"<{self._title()}>"

    def __str__(self) -> str:
        how = "All is counted." if self.exact else "Large sources are sampled; --exact counts all."
        parts = [
            [self._title(), how],
            [*_table(list(self._source_rows())), *self._source_notes()],
            *(self._phase_lines(number, each) for number, each in enumerate(self.phases, 1)),
            self._change_lines(),
            text_chart(self.mixture),
        ]
        return "\n\n".join("\n".join(map(printable, lines)) for lines in parts if lines)

    def _title(self) -> str:
        lengths = _span_of([each.seq_len for each in self.phases])
        title = f"{abbreviated(self.tokens)} tokens in rows of {lengths}"
        if self.steps is None:
            return title
        batches = _span_of([each.global_batch or 0 for each in self.phases])
        return f"{title}, {self.steps:,} steps of {batches} rows"

    def _source_rows(self) -> Iterator[list[str]]:
        yield ["Source", "Tokens", "Drawn", "Passes", "Runs dry"]
        for name, own in self.sources.items():
            when = "no"
            if at := own.runs_dry:
                step = "" if at.step is None else f", step {at.step:,}"
                when = f"after {abbreviated(at.tokens)} tokens{step}, in phase {at.phase}"
            yield [
                name,
                abbreviated(own.tokens),
                abbreviated(own.drawn),
                f"{own.passes:,.2f}",
                when,
            ]

    def _source_notes(self) -> Iterator[str]:
        for name, own in self.sources.items():
            notes = []
            if share := own.validation:
                tokens = abbreviated(own.tokens * share / (1 - share))
                notes.append(f"{100 * share:g}% is held out, about {tokens} more tokens")
            if own.excluded:
                notes.append(f"{count(own.excluded, 'name')} excluded")
            if own.fim_rate:
                notes.append(f"fill-in-the-middle for {100 * own.fim_rate:g}% of documents")
            if notes:
                yield f"{name}: {'; '.join(notes)}"

    def _phase_lines(self, number: int, phase: PhasePlan) -> list[str]:
        start = "" if phase.first_step is None else f", from step {phase.first_step:,}"
        rows = [[f"Phase {number}: {abbreviated(phase.tokens)}{start}", "Share", "Drawn", "Passes"]]
        for name, own in phase.sources.items():
            share = own.drawn / max(1, phase.tokens)
            rows.append([name, f"{share:.1%}", abbreviated(own.drawn), f"{own.passes:,.2f}"])
        shape = f"{count(phase.rows, 'row')} of {phase.seq_len:,} tokens"
        if phase.global_batch:
            shape += f", {phase.global_batch:,} to a step"
        if phase.steps is not None:
            shape += f": {count(phase.steps, 'step')}"
        if phase.batch_size:
            shape += f". A rank accumulates {phase.accumulation_steps} x {phase.batch_size} rows"
        return [*_table(rows), f"{shape}."]

    def _change_lines(self) -> list[str]:
        if not (changes := self.weight_changes):
            return []
        more = f", of which the last {_SHOWN_CHANGES}" * (len(changes) > _SHOWN_CHANGES)
        lines = [f"set_weights: {count(len(changes), 'change')}{more}"]
        for change in changes[-_SHOWN_CHANGES:]:
            shares = ", ".join(f"{name} {share:.1%}" for name, share in change.weights.items())
            lines.append(f"from step {change.step:,}: {shares or 'the weights as given'}")
        return lines


def _span_of(numbers: Sequence[int]) -> str:
    low, high = min(numbers), max(numbers)
    return f"{low:,}" if low == high else f"{low:,} to {high:,}"


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Three columns of figures follow the first."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]

    def aligned(place: int, cell: str) -> str:
        return cell.rjust(widths[place]) if 1 <= place <= 3 else cell.ljust(widths[place])

    return ["  ".join(aligned(*pair) for pair in enumerate(row)).rstrip() for row in cells]
