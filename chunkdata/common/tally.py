"""Counts of what was left out or changed, by reason."""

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
