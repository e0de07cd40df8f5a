"""The chart of a mixture: each source's share, from the run's first token to its last."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

import numpy as np

from chunkdata.arrays import Floats
from chunkdata.reporting import abbreviated, printable

_COLUMNS, _LINES = 60, 10
_MARKS = "#o=+x%~*@:"
_COLOURS = (
    *("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9"),
    *("#d55e00", "#f0e442", "#332288", "#882255", "#999999"),
)
_LEFT, _TOP, _WIDTH, _HEIGHT = 56, 16, 560, 240


@dataclass(frozen=True)
class Period:
    """A part of the run, in tokens, in which the sources keep their shares."""

    start: int
    stop: int
    shares: dict[str, float]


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


def text_chart(mixture: Sequence[Period]) -> list[str]:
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


def svg_chart(mixture: Sequence[Period]) -> str:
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
