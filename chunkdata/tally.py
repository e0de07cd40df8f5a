"""Counts of what was left out or changed, and what the user is told of them."""

from collections import Counter
from dataclasses import dataclass, field

# Reasons for leaving samples out that the user has asked for, and needs no warning about.
INTENDED = frozenset(
    {"transform", "filters", "other_split", "excluded", "excluded_tokens"}
    | {"drop_last_rows", "skipped_rows"}
)
# Counts the rows of blocks in which no row has a name that `columns` gives.
UNKNOWN_COLUMN = "unknown_column"
# Counts the documents that `fim_rate` has rearranged, which needs no warning either.
FILLED_IN = "fill_in_the_middle"


@dataclass
class Tally:
    left_out: Counter[str] = field(default_factory=Counter)
    changed: Counter[str] = field(default_factory=Counter)
    # For each reason that is a fault in the data, the message of its first case.
    examples: dict[str, str] = field(default_factory=dict)
    doubts: Counter[str] = field(default_factory=Counter)  # the part of `left_out` that is doubtful

    def add(self, other: "Tally") -> None:
        self.left_out.update(other.left_out)
        self.changed.update(other.changed)
        self.doubts.update(other.doubts)
        self.examples = other.examples | self.examples

    def note(self, reason: str, message: str) -> None:
        """Count a sample that is trained with a change that its owner should hear of."""
        self.changed[reason] += 1
        self.examples.setdefault(reason, message)

    def warnings(self) -> dict[str, str]:
        """By reason, what to tell the user once."""
        return {reason: self._lead(reason) + example for reason, example in self.examples.items()}

    def _lead(self, reason: str) -> str:
        if reason in self.doubts:
            return f"Leaving out doubtful rows, counted in loader.stats as {reason!r}. The first: "
        skipping = "Skipping bad samples, counted in loader.stats. The first: "
        return "" if reason in self.changed else skipping

    def copy(self) -> "Tally":
        counts = self.left_out.copy(), self.changed.copy()
        return Tally(*counts, self.examples.copy(), self.doubts.copy())

    def no_rows(self, epoch: int) -> str:
        """Why an epoch is empty, and what to do."""
        if not self.left_out:
            return f"Epoch {epoch} has no batches: the reader gave no samples. Check its files."
        if "drop_last_rows" in self.left_out:
            cause = "There are too few rows for one step. Pass drop_last=False, or a smaller batch."
        elif "filters" in self.left_out:
            cause = "Every sample was left out. Check the values in filters."
        elif self.left_out.keys() == {"other_split"}:
            cause = "No sample falls in this split. Give it a larger share."
        elif "transform" in self.left_out:
            cause = "Every sample was left out. Check that the transform returns its sample."
        else:
            cause = "Every sample was left out. Check the data, and that seq_len has room for it."
        return f"Epoch {epoch} has no batches. {cause} {self.describe()}"

    @property
    def is_unexpected(self) -> bool:
        """Whether it holds anything that the user has not asked for."""
        return bool(self.changed.keys() - {FILLED_IN} or self.left_out.keys() - INTENDED)

    @property
    def needs_judging(self) -> bool:
        return bool(self.doubts or self.changed[UNKNOWN_COLUMN])

    def describe(self) -> str:
        parts = (("Left out", self.left_out), ("Changed", self.changed))
        counts = [f"{verb}: {dict(counter)}." for verb, counter in parts if counter]
        return " ".join([*counts, *self.examples.values()])

    def __bool__(self) -> bool:
        return bool(self.left_out or self.changed)
