"""What a section finds, and its Markdown."""

import statistics
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from benchmarks.processes import Run

Runs = Mapping[str, Sequence[Run]]


class Target(NamedTuple):
    measure: str
    value: float
    unit: str
    reach: float
    aim: float | None = None
    at_most: bool = False

    def meets(self, bound: float) -> bool:
        return self.value <= bound if self.at_most else self.value >= bound

    @property
    def verdict(self) -> str:
        if self.aim is not None and self.meets(self.aim):
            return "aim met"
        return "reached" if self.meets(self.reach) else "**missed**"


@dataclass
class Findings:
    markdown: str
    targets: list[Target] = field(default_factory=list)
    runs: Any = None
    # For the chart: by title, each contender's speeds.
    panels: dict[str, dict[str, list[float]]] = field(default_factory=dict)


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def median(runs: Sequence[Run], key: str = "speed") -> float:
    return float(statistics.median(run[key] for run in runs))


def spread(runs: Sequence[Run], key: str = "speed") -> str:
    """The median, and the range if there are several runs."""
    values = [run[key] for run in runs]
    extremes = f" ({number(min(values))} to {number(max(values))})" if len(values) > 1 else ""
    return number(median(runs, key)) + extremes


def speeds(runs: Runs) -> dict[str, list[float]]:
    return {name: [run["speed"] for run in each] for name, each in runs.items()}


def ratio(runs: Runs, rivals: Iterable[str], ours: str = "chunkdata") -> float:
    """Our median speed over that of the best rival."""
    return median(runs[ours]) / max(median(runs[name]) for name in rivals)


def against(
    measure: str, runs: Runs, rivals: Collection[str], unit: str, reach: float, aim: float
) -> Target:
    scale = 100 if unit == "%" else 1
    return Target(measure, scale * ratio(runs, rivals), unit, reach, aim)


def table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def runs_table(first: str, runs: Runs, /, **columns: str) -> str:
    """A row for each contender. `columns` gives a heading for each key of its runs."""
    rows = [
        [name, *(spread(each, key) if key in each[0] else "" for key in columns), len(each)]
        for name, each in runs.items()
    ]
    return table([first, *columns.values(), "Runs"], rows)


def targets_table(targets: Iterable[Target]) -> str:
    def cells(target: Target) -> list[str]:
        figures = target.value, target.reach, target.aim
        shown = ["" if each is None else number(each) + target.unit for each in figures]
        return [target.measure, *shown, target.verdict]

    return table(["Measure", "Measured", "Reach", "Aim", "Verdict"], map(cells, targets))
