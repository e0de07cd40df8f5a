"""Lines for people to read. Whatever comes from the data passes through `printable`."""

import os
import sys
import unicodedata

# Controls, invisible and direction-changing characters, surrogates, and line separators.
_UNSAFE = frozenset({"Cc", "Cf", "Cs", "Zl", "Zp"})
_JOINERS = "\u200c\u200d"  # needed by emoji and by several scripts


def printable(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(
        ascii(each)[1:-1]
        if unicodedata.category(each) in _UNSAFE and each not in _JOINERS
        else each
        for each in text
    )


def say(line: str = "", *, highlight: bool = False) -> None:
    line = printable(line)
    if highlight and sys.stdout.isatty() and not os.environ.get("NO_COLOR"):
        line = f"\x1b[32m{line}\x1b[0m"
    print(line)


def count(number: float, noun: str) -> str:
    return f"{number:,.0f} {noun}{'s' * (round(number) != 1)}"


def abbreviated(tokens: float) -> str:
    """As a recipe writes them: 90B."""
    for suffix in ("", "K", "M", "B", "T"):
        if tokens < 999.5 or suffix == "T":
            break
        tokens /= 1000
    return f"{tokens:.3g}{suffix}" if tokens < 999.5 else f"{tokens:,.0f}{suffix}"
