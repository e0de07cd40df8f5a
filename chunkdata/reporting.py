"""What the user is told: counts of what was left out or changed, and lines for a terminal."""

import os
import sys
import unicodedata
from collections import Counter
from dataclasses import dataclass, field

# Reasons for leaving samples out that the user has asked for, and needs no warning about.
INTENDED = frozenset({"transform", "drop_last_rows", "other_split", "skipped_rows"})


@dataclass
class Tally:
    left_out: Counter[str] = field(default_factory=Counter)
    changed: Counter[str] = field(default_factory=Counter)
    # For each reason that is a fault in the data, the message of its first case.
    examples: dict[str, str] = field(default_factory=dict)

    def add(self, other: "Tally") -> None:
        self.left_out.update(other.left_out)
        self.changed.update(other.changed)
        self.examples = other.examples | self.examples

    def note(self, reason: str, message: str) -> None:
        """Count a sample that is trained although something about it is doubtful."""
        self.changed[reason] += 1
        self.examples.setdefault(reason, message)

    def warnings(self) -> dict[str, str]:
        """By reason, what to tell the user once."""
        skipping = "Skipping bad samples, counted in loader.stats. The first: "
        return {
            reason: example if reason in self.changed else skipping + example
            for reason, example in self.examples.items()
        }

    def copy(self) -> "Tally":
        return Tally(self.left_out.copy(), self.changed.copy(), self.examples.copy())

    @property
    def is_unexpected(self) -> bool:
        """Whether it holds anything that the user has not asked for."""
        return bool(self.changed or self.left_out.keys() - INTENDED)

    def describe(self) -> str:
        parts = (("Left out", self.left_out), ("Changed", self.changed))
        counts = [f"{verb}: {dict(counter)}." for verb, counter in parts if counter]
        return " ".join([*counts, *self.examples.values()])

    def __bool__(self) -> bool:
        return bool(self.left_out or self.changed)


# Lines for people to read. Whatever comes from the data passes through `printable`.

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
