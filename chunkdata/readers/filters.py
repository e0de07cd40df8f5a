"""`filters=`: conditions on a row's columns, as pyarrow takes them, for rows of any format."""

import json
import operator
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np

from chunkdata.arguments import suggest
from chunkdata.errors import BadSample, Doubtful
from chunkdata.tally import Tally

_ORDERS: dict[str, Callable[[Any, Any], Any]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_OPERATORS = ("==", "=", "!=", *_ORDERS, "in", "not in")
_TRUTHS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}
_PARTITION = re.compile(r"[/\\]([^/\\=]+)=([^/\\]*)(?=[/\\])")
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_ABSENT = object()


class Condition(NamedTuple):
    column: str
    operator: str
    value: Any  # a tuple for "in" and "not in"

    def holds(self, cell: Any) -> bool:
        if isinstance(cell, np.generic):
            cell = cell.item()
        # As in pyarrow, a null equals nothing, and is in no order.
        if cell is None or cell is _ABSENT or (cell == "" and not self._is_about_text):
            return self.operator.endswith("in") and (None in self.value) == (self.operator == "in")
        if self.operator in ("in", "not in"):
            found = (type(cell) is str and cell in self.value) or any(
                operator.eq(*_alike(cell, each)) for each in self.value
            )
            return found == (self.operator == "in")
        if self.operator not in _ORDERS:
            return bool(operator.eq(*_alike(cell, self.value))) == (self.operator == "==")
        try:
            return bool(_ORDERS[self.operator](*_alike(cell, self.value)))
        except (TypeError, ValueError):
            raise BadSample(
                f"filters compares {self.column!r} with {self.value!r}, but here it is "
                f"{repr(cell)[:60]}. Give a value of the column's type."
            ) from None

    def contradicts(self, other: "Condition") -> bool:
        """Whether it is plain that no cell meets both."""
        if self.column != other.column:
            return False
        with suppress(BadSample):
            for one, second in ((self, other), (other, self)):
                if one.operator in ("==", "in"):
                    values = one.value if one.operator == "in" else [one.value]
                    return not any(map(second.holds, values))
            if {self.operator[0], other.operator[0]} == {"<", ">"}:
                return not (self.holds(other.value) and other.holds(self.value))
        return False

    @property
    def _is_about_text(self) -> bool:
        values = self.value if self.operator.endswith("in") else [self.value]
        return any(isinstance(each, str) for each in values)


def _alike(cell: Any, value: Any) -> tuple[Any, Any]:
    """CSV, folder names and YAML have numbers and dates as text."""
    if isinstance(cell, Decimal) and isinstance(value, float):
        return float(cell), value
    if isinstance(cell, str) == isinstance(value, str):
        if isinstance(cell, datetime) and type(value) is date:
            return cell, datetime(value.year, value.month, value.day, tzinfo=cell.tzinfo)
        return cell, value
    return (_as(cell, value), value) if isinstance(cell, str) else (cell, _as(value, cell))


def _as(text: str, other: Any) -> Any:
    with suppress(ValueError, KeyError):
        if isinstance(other, bool):
            return _TRUTHS[text.strip().lower()]
        if isinstance(other, int | float | Decimal):
            return int(text) if text.strip().lstrip("-").isdecimal() else float(text)
        if isinstance(other, date):
            moment = datetime.fromisoformat(text.strip().replace("Z", "+00:00"))
            if not isinstance(other, datetime):
                return moment.date()
            return moment.replace(tzinfo=other.tzinfo and (moment.tzinfo or other.tzinfo))
    return text


@lru_cache(1024)
def partitions_of(path: str) -> dict[str, str | None]:
    """Columns that a file's folders hold, as in split=train/lang=en/."""
    pairs = _PARTITION.findall(path.partition("?")[0])
    return {name: None if text == _NULL_PARTITION else unquote(text) for name, text in pairs}


def _cell(row: Any, column: str, path: str) -> Any:
    if not isinstance(row, Mapping):
        return partitions_of(path).get(column, _ABSENT)
    if (cell := row.get(column, _ABSENT)) is not _ABSENT:
        return cell
    if column in partitions_of(path):
        return partitions_of(path)[column]
    root, _, rest = column.partition(".")
    # In any case, as tasks find their columns.
    cell = next((row[key] for key in row if str(key).lower() == root.lower()), _ABSENT)
    if not rest or cell is None or cell is _ABSENT:
        return cell
    if isinstance(cell, str):  # Tables often hold objects as JSON.
        with suppress(ValueError, RecursionError):
            cell = json.loads(cell)
    return _cell(cell, rest, "")


@dataclass(frozen=True)
class Filters:
    """A row is kept if it meets all conditions of any alternative."""

    alternatives: tuple[tuple[Condition, ...], ...]

    @classmethod
    def of(cls, given: Any) -> "Filters | None":
        if given is None or (isinstance(given, list | tuple) and not given):
            return None
        if not _is_list(given) or not all(map(_is_list, given)):
            raise _malformed(given)
        groups = given if _is_list(given[0][0]) else [given]
        return cls(tuple(tuple(map(_condition, group)) for group in groups))

    @property
    def columns(self) -> frozenset[str]:
        return frozenset(each.column for group in self.alternatives for each in group)

    @property
    def stored_columns(self) -> frozenset[str]:
        """In lower case, with the columns that dotted names lie in."""
        names = [each.lower() for each in self.columns]
        return frozenset({*names, *(each.partition(".")[0] for each in names)})

    def __str__(self) -> str:
        def spelled(condition: Condition) -> str:
            return f"{condition.column} {condition.operator} {condition.value!r}"

        return " or ".join(" and ".join(map(spelled, group)) for group in self.alternatives)

    def keeps(self, row: Any, path: str) -> bool:
        return any(
            all(each.holds(_cell(row, each.column, path)) for each in group)
            for group in self.alternatives
        )

    def may_keep(self, path: str) -> bool:
        """Whether a file's folders leave room for a row that is kept."""
        known = partitions_of(path)
        return any(
            all(each.holds(known[each.column]) for each in group if each.column in known)
            for group in self.alternatives
        )

    def may_overlap(self, other: "Filters") -> bool:
        """Whether both may keep the same row."""
        return not all(
            any(one.contradicts(second) for one, second in product(mine, theirs))
            for mine, theirs in product(self.alternatives, other.alternatives)
        )

    def select(
        self,
        rows: Sequence[Any],
        path_of: Callable[[int], str],
        reject: Callable[[int, BadSample], None],
        tally: Tally,
    ) -> list[int]:
        """The numbers of the rows that it keeps."""
        misnamed, kept = self._misnamed(rows, path_of), []
        for number, row in enumerate(rows):
            try:
                if self.keeps(row, path_of(number)):
                    kept.append(number)
                elif misnamed:
                    reject(number, misnamed)
                else:
                    tally.left_out["filters"] += 1
            except BadSample as error:
                reject(number, error)
        return kept

    def _misnamed(self, rows: Sequence[Any], path_of: Callable[[int], str]) -> Doubtful | None:
        """For a column that none of these rows has. In one that some have, absence is a null."""
        for column in sorted(self.columns):
            cells = (_cell(row, column, path_of(number)) for number, row in enumerate(rows))
            if rows and all(cell is _ABSENT for cell in cells):
                names = [*map(str, rows[0])] if isinstance(rows[0], Mapping) else []
                advice = suggest(column, names) if names else "These samples have no columns."
                return Doubtful(
                    f"filters names the column {column!r}, which these rows lack. {advice}",
                    "missing_filter_column",
                )
        return None


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) > 0


def _malformed(given: Any) -> ValueError:
    return ValueError(
        'filters must be a list of conditions, as in [("score", ">=", 3)], or a list of such '
        f"lists for alternatives, not {given!r}."
    )


def _condition(given: Any) -> Condition:
    if not _is_list(given) or len(given) != 3 or not isinstance(given[0], str):
        raise _malformed(given)
    column, name, value = given
    if name not in _OPERATORS:
        raise ValueError(f"filters has no operator {name!r}. Choose from {', '.join(_OPERATORS)}.")
    is_several = isinstance(value, Collection) and not isinstance(value, str | bytes)
    if is_several != name.endswith("in") or value is None:
        wanted = "a list of values" if name.endswith("in") else "one value, other than None"
        raise ValueError(f"In filters, {column} {name} needs {wanted}, not {value!r}.")
    if is_several:  # A set has another order in each process.
        return Condition(column, name, tuple(sorted(map(_plain, value), key=repr)))
    return Condition(column, "==" if name == "=" else name, _plain(value))


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value
