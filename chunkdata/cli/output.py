"""What the commands' output shares: errors in the words of flags, bars, sizes and counts."""

import json
import re
import shlex
import sys
from argparse import Namespace
from collections.abc import Mapping
from typing import Any

from tqdm import tqdm  # type: ignore[import-untyped]

from chunkdata.reporting import printable
from chunkdata.tally import Tally

_OPTION = re.compile(
    r"""(?<!\S)(\w+)=("[^"]*"|'[^']*'|\{[^}]*\}|\[\(.*?\)\]|True|(?=[.,]?(?:\s|$)))"""
)


def complain(kind: str, message: str) -> None:
    line = printable(re.sub(r"\.?\n\s*", ". ", message.strip()))
    tqdm.write(f"chunkdata: {kind}: {line}", file=sys.stderr)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, default=str))


def progress(description: str, total: float) -> Any:
    """A bar of bytes, which appears only on a terminal and only if the work takes a while."""
    return tqdm(
        desc=description, total=total, unit="B", unit_scale=True, delay=1, leave=False, disable=None
    )


def with_flags(message: str, args: Namespace) -> str:
    """The library's advice in this command's words: `dtype="uint16"` is `--dtype uint16`."""

    def flag(match: re.Match[str]) -> str:
        name, value = match.groups()
        if name not in args:
            return match[0]
        values = [value.strip("\"'")] if value != "True" else [""]
        if name == "columns" and value:
            values = ["=".join(pair) for pair in re.findall(r'"(\w+)": "?([\w.]+)', value)]
        if name == "filters" and value:
            values = [shlex.quote(value.replace("'", '"'))]
        return " ".join(f"--{name.replace('_', '-')} {each}".strip() for each in values) or match[0]

    return _OPTION.sub(flag, message) if "=" in message else message


def size(number: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB", "TB"):
        if number < 1000 or unit == "TB":
            break
        number /= 1000
    return f"{number:.{0 if unit == 'bytes' else 1}f} {unit}"


def listing(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {number:,}" for name, number in counts.items())


def tally_fields(tally: Tally) -> dict[str, dict[str, int]]:
    return {"left_out": dict(+tally.left_out), "changed": dict(+tally.changed)}


def labelled_counts(report: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Such as `("Left out", "too_long 3")`, for each kind of count that the report has."""
    kinds = [kind for kind in ("left_out", "changed", "ignored_fields") if report.get(kind)]
    return [(kind.replace("_", " ").capitalize(), listing(report[kind])) for kind in kinds]
