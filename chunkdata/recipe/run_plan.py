"""What `plan` gives, its text, and the chart of its mixture.

A run's tokens are rows times `seq_len`, as in a recipe. Those of a source's pass are its real ones.
A figure is None where it needs a global batch, or ranks and a batch size, that were not given.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape

import numpy as np

from chunkdata.arrays import Floats
from chunkdata.reporting import abbreviated, count, printable

_SHOWN_CHANGES = 10

_COLUMNS, _LINES = 60, 10
_MARKS = "#o=+x%~*@:"
_COLOURS = (
    *("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9"),
    *("#d55e00", "#f0e442", "#332288", "#882255", "#999999"),
)
_LEFT, _TOP, _WIDTH, _HEIGHT = 56, 16, 560, 240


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


@dataclass(frozen=True)
class Period:
    """A part of the run, in tokens, in which the sources keep their shares."""

    start: int
    stop: int
    shares: dict[str, float]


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
        return _svg_chart(self.mixture)

    def __repr__(self) -> str:
        return f"<{self._title()}>"

    def __str__(self) -> str:
        how = "All is counted." if self.exact else "Large sources are sampled; --exact counts all."
        parts = [
            [self._title(), how],
            [*_table(list(self._source_rows())), *self._source_notes()],
            *(self._phase_lines(number, each) for number, each in enumerate(self.phases, 1)),
            self._change_lines(),
            _text_chart(self.mixture),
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


def _layers(mixture: Sequence[Period]) -> tuple[list[str], Floats, Floats]:
    """Names, the shares `[stretch, name]`, and each stretch's fraction of the run."""
    names = list(mixture[0].shares)
    shares = np.array([list(each.shares.values()) for each in mixture])
    widths = np.array([each.stop - each.start for each in mixture]) / mixture[-1].stop
    if len(names) > len(_MARKS):
        largest = np.sort(np.argsort(-(widths @ shares), kind="stable")[: len(_MARKS) - 1])
        names = [*(names[n] for n in largest), f"{len(names) - len(largest)} others"]
        shares = np.column_stack([shares[:, largest], 1 - shares[:, largest].sum(1)])
    return list(map(printable, names)), shares, widths


def _text_chart(mixture: Sequence[Period]) -> list[str]:
    names, shares, widths = _layers(mixture)
    across = np.searchsorted(widths.cumsum(), (np.arange(_COLUMNS) + 0.5) / _COLUMNS)
    tops, lines = shares.cumsum(1)[across], []
    for line in range(_LINES, 0, -1):
        marks = "".join(_MARKS[n] for n in (tops < (line - 0.5) / _LINES).sum(1))
        label = f"{line / _LINES:.0%}" if line % (_LINES // 2) == 0 else ""
        lines.append(f"{label:>4} |{marks}")
    end = f"{abbreviated(mixture[-1].stop)} tokens"
    legend = "   ".join(f"{mark} {name}" for mark, name in zip(_MARKS, names, strict=False))
    return [*lines, f"     +{'-' * _COLUMNS}", f"      0{end:>{_COLUMNS - 1}}", f"      {legend}"]


def _svg_chart(mixture: Sequence[Period]) -> str:
    names, shares, widths = _layers(mixture)
    right, bottom, parts = _LEFT + _WIDTH, _TOP + _HEIGHT, []

    def box(x: float, y: float, width: float, height: float, colour: str) -> None:
        size = f'width="{width:.2f}" height="{height:.2f}"'
        parts.append(f'<rect x="{x:.2f}" y="{y:.2f}" {size} fill="{colour}"/>')

    def label(x: float, y: float, text: str, anchor: str) -> None:
        parts.append(f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(text)}</text>')

    full_width, full_height = right + 48 + 8 * max(map(len, names)), bottom + 48
    box(0, 0, full_width, full_height, "white")
    for own, width, start in zip(shares, widths, widths.cumsum() - widths, strict=True):
        for share, top, colour in zip(own, own.cumsum(), _COLOURS, strict=False):
            x, y = _LEFT + start * _WIDTH, bottom - top * _HEIGHT
            if share > 0:
                box(x, y, width * _WIDTH, share * _HEIGHT, colour)
    for tick in np.linspace(0, 1, 5):
        label(_LEFT - 6, bottom - tick * _HEIGHT + 4, f"{tick:.0%}", "end")
        label(_LEFT + tick * _WIDTH, bottom + 18, abbreviated(tick * mixture[-1].stop), "middle")
    label(_LEFT + _WIDTH / 2, bottom + 38, "tokens", "middle")
    for place, (name, colour) in enumerate(reversed(list(zip(names, _COLOURS, strict=False)))):
        box(right + 16, _TOP + 22 * place, 12, 12, colour)
        label(right + 34, _TOP + 22 * place + 11, name, "start")
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {full_width} {full_height}" '
            'font-family="sans-serif" font-size="13" shape-rendering="crispEdges">',
            "<title>Each source's share of the rows over the run</title>",
            *parts,
            "</svg>\n",
        ]
    )
