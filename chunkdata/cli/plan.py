"""Say how many tokens each source of a recipe has, what each phase draws, how many passes that
makes, and which source runs dry and when.
"""

from argparse import Namespace
from collections.abc import Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import replace
from html import escape
from pathlib import Path
from threading import Event
from typing import Any

import numpy as np

from chunkdata.arrays import Floats
from chunkdata.cli import output
from chunkdata.errors import warn
from chunkdata.loader.counting import count_steps, stretches
from chunkdata.loader.ledger import Ledger
from chunkdata.loader.rules import Rules
from chunkdata.mixing import empty_source
from chunkdata.processes import usable_cores
from chunkdata.recipe.loading import load_recipe
from chunkdata.reporting import printable, say
from chunkdata.stream.geometry import Division
from chunkdata.stream.source import Size, Source

# Decompressing is cheap next to tokenizing, so the sample is spread over 20 times its size.
_REACH = 20


def run(args: Namespace) -> int:
    loader = load_recipe(args.recipe, batch_size=args.global_batch or 1, distributed=False)
    rules = loader._rules(loader._ledger())
    blend = rules.blend
    plan = {"exact": args.exact} | _plan(rules, _measure(rules, args.exact), args.global_batch)
    if args.svg:
        Path(args.svg).write_text(_svg_chart(plan["mixture"]), "utf-8")
    if args.json:
        output.print_json(plan)
    else:
        _show(plan)
    if plan["ends_early"]:
        warn(
            f"The run ends after about {_rounded(plan['tokens'])} of its "
            f"{_rounded(blend.phase_ends[-1])} tokens: every source of a phase reaches "
            "its max_passes. Raise one, or add data."
        )
    return 0


def _measure(rules: Rules, exact: bool) -> list[Size]:
    """A pass over each source."""
    sources = [dataset.source() for dataset in rules.blend.sources.values()]
    bar = output.progress("Counting", sum(source.reader.size for source in sources))
    has_ended = Event()

    def advance(stored: float) -> None:
        if has_ended.is_set():  # Or Ctrl-C would wait for whole streams.
            raise CancelledError
        bar.update(stored)

    def measure(source: Source, division: Division, lane: int) -> Size:
        if exact:
            return source.count(division, 0, [lane], advance)
        size = source.estimate(division, 0, _REACH)
        advance(source.reader.size)
        return size

    pool = ThreadPoolExecutor(usable_cores())
    try:
        divisions = pool.map(Source.division, sources, rules.sizings(sources))
        jobs = [
            [pool.submit(measure, source, each, n) for n in range(each.lanes if exact else 1)]
            for source, each in zip(sources, divisions, strict=True)
        ]
        return [Size.total([job.result() for job in own]) for own in jobs]
    finally:
        has_ended.set()
        pool.shutdown(wait=False, cancel_futures=True)
        bar.close()


def _plan(rules: Rules, measured: list[Size], batch: int | None) -> dict[str, Any]:
    """A run's tokens are rows times seq_len, as in a recipe. A source's are its real ones."""
    blend, rows = rules.blend, [size.rows for size in measured]
    names, seq_len = list(blend.sources), blend.seq_len
    if 0 in rows:
        raise empty_source(names[rows.index(0)])
    limits = blend.max_passes if blend.phase_ends else dict.fromkeys(names, 1)
    drawn, done, mixture = np.zeros((len(blend.table), len(names))), 0.0, []
    dry: dict[int, dict[str, int | None]] = {}

    def moment(row: float) -> dict[str, int | None]:
        return {"tokens": round(row) * seq_len, "step": batch and round(row) // batch}

    limited = rules._replace(blend=replace(blend, max_passes=limits))
    for phase, length, shares, runs_dry in stretches(limited, rows):
        span = {"start": round(done) * seq_len, "stop": round(done + length) * seq_len}
        mixture.append(span | {"shares": dict(zip(names, shares.tolist(), strict=True))})
        drawn[phase] += length * shares
        done += length
        dry |= {source: moment(done) | {"phase": phase + 1} for source in runs_dry}

    def draws(count: float, source: int) -> dict[str, float]:
        return {"drawn": round(count * seq_len), "passes": round(float(count / rows[source]), 4)}

    sources = {
        name: {"tokens": measured[n].tokens, "rows": rows[n], **draws(drawn[:, n].sum(), n)}
        | {"max_passes": limits.get(name), "runs_dry": dry.get(n)}
        for n, name in enumerate(names)
    }
    phases = [
        {
            "tokens": round(own.sum()) * seq_len,
            "first_step": moment(before)["step"],
            "sources": {name: draws(own[n], n) for n, name in enumerate(names) if own[n]},
        }
        for own, before in zip(drawn, drawn.sum(1).cumsum() - drawn.sum(1), strict=True)
    ]
    tokens = round(done) * seq_len
    return {
        "seq_len": seq_len,
        "tokens": tokens,
        "global_batch": batch,
        "steps": batch and count_steps(rules, rows, Ledger.fresh(len(names), 0)),
        "ends_early": bool(blend.phase_ends) and tokens < blend.phase_ends[-1],
        "sources": sources,
        "phases": phases,
        "mixture": mixture,
    }


def _show(plan: dict[str, Any]) -> None:
    batch = plan["global_batch"]

    def when(at: dict[str, Any] | None) -> str:
        if not at:
            return "no"
        step = f", step {at['step']:,}" if batch else ""
        return f"after {_rounded(at['tokens'])} tokens{step}, in phase {at['phase']}"

    steps = f", {plan['steps']:,} steps of {batch:,} rows" if batch else ""
    say(f"{_rounded(plan['tokens'])} tokens in rows of {plan['seq_len']:,}{steps}")
    say("All is counted." if plan["exact"] else "Large sources are sampled; --exact counts all.")
    table = [["Source", "Tokens", "Drawn", "Passes", "Runs dry"]]
    for name, own in plan["sources"].items():
        figures = _rounded(own["tokens"]), _rounded(own["drawn"]), f"{own['passes']:,.2f}"
        table.append([name, *figures, when(own["runs_dry"])])
    _table(table)
    for number, phase in enumerate(plan["phases"], 1):
        start = f", from step {phase['first_step']:,}" if batch else ""
        table = [
            [f"Phase {number}: {_rounded(phase['tokens'])}{start}", "Share", "Drawn", "Passes"]
        ]
        for name, own in phase["sources"].items():
            share = own["drawn"] / max(1, phase["tokens"])
            table.append([name, f"{share:.1%}", _rounded(own["drawn"]), f"{own['passes']:,.2f}"])
        _table(table)
    say()
    for line in _text_chart(plan["mixture"]):
        say(line)


def _table(rows: Sequence[Sequence[str]]) -> None:
    """Three columns of figures follow the first."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    say()
    for row in cells:
        aligned = [
            cell.rjust(width) if 1 <= place <= 3 else cell.ljust(width)
            for place, (cell, width) in enumerate(zip(row, widths, strict=True))
        ]
        say("  ".join(aligned).rstrip())


def _rounded(tokens: float) -> str:
    """As a recipe writes them: 90B."""
    for suffix in ("", "K", "M", "B", "T"):
        if tokens < 999.5 or suffix == "T":
            break
        tokens /= 1000
    return f"{tokens:.3g}{suffix}" if tokens < 999.5 else f"{tokens:,.0f}{suffix}"


# The chart of the mixture: each source's share, from the run's first token to its last.


_COLUMNS, _LINES = 60, 10
_MARKS = "#o=+x%~*@:"
_COLOURS = (
    *("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9"),
    *("#d55e00", "#f0e442", "#332288", "#882255", "#999999"),
)
_LEFT, _TOP, _WIDTH, _HEIGHT = 56, 16, 560, 240


def _layers(mixture: Sequence[dict[str, Any]]) -> tuple[list[str], Floats, Floats]:
    """Names, the shares `[stretch, name]`, and each stretch's fraction of the run."""
    names = list(mixture[0]["shares"])
    shares = np.array([list(each["shares"].values()) for each in mixture])
    widths = np.array([each["stop"] - each["start"] for each in mixture]) / mixture[-1]["stop"]
    if len(names) > len(_MARKS):
        largest = np.sort(np.argsort(-(widths @ shares), kind="stable")[: len(_MARKS) - 1])
        names = [*(names[n] for n in largest), f"{len(names) - len(largest)} others"]
        shares = np.column_stack([shares[:, largest], 1 - shares[:, largest].sum(1)])
    return list(map(printable, names)), shares, widths


def _text_chart(mixture: Sequence[dict[str, Any]]) -> list[str]:
    names, shares, widths = _layers(mixture)
    across = np.searchsorted(widths.cumsum(), (np.arange(_COLUMNS) + 0.5) / _COLUMNS)
    tops, lines = shares.cumsum(1)[across], []
    for line in range(_LINES, 0, -1):
        marks = "".join(_MARKS[n] for n in (tops < (line - 0.5) / _LINES).sum(1))
        label = f"{line / _LINES:.0%}" if line % (_LINES // 2) == 0 else ""
        lines.append(f"{label:>4} |{marks}")
    end = f"{_rounded(mixture[-1]['stop'])} tokens"
    legend = "   ".join(f"{mark} {name}" for mark, name in zip(_MARKS, names, strict=False))
    return [*lines, f"     +{'-' * _COLUMNS}", f"      0{end:>{_COLUMNS - 1}}", f"      {legend}"]


def _svg_chart(mixture: Sequence[dict[str, Any]]) -> str:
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
        label(_LEFT + tick * _WIDTH, bottom + 18, _rounded(tick * mixture[-1]["stop"]), "middle")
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
