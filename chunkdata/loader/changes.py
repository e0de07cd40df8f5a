"""The account of a resume: what has changed since the state was saved, and what repeats."""

from dataclasses import dataclass, field

from chunkdata.arrays import Ints
from chunkdata.loader.ledger import Total
from chunkdata.stream.position import EarlierRows, Position


@dataclass
class Changes:
    """What a resume changed, and what repeats for that. Printing it gives an account."""

    added: list[str] = field(default_factory=list)  # files; a changed one is removed and added
    removed: list[str] = field(default_factory=list)
    repeated_rows: int = 0  # at most, of the length that they had
    repeated_tokens: int = 0  # at most
    lines: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        if not self.lines:
            return "Nothing has changed."
        tokens = f" ({self.repeated_tokens:,} tokens)" if self.repeated_tokens else ""
        repeats = f"at most {self.repeated_rows:,} rows{tokens} repeat"
        repeats = repeats if self.repeated_rows else "nothing repeats"
        if self.added and self.removed:
            repeats = f"a changed or renamed file is read in full. Of the other files, {repeats}"
        return "\n".join([*self.lines, f"{repeats[0].upper()}{repeats[1:]}."])


@dataclass
class SourceAccount:
    """Enters one source's changes."""

    changes: Changes
    name: str | None  # if there are several
    totals: Ints  # its row of the ledger's
    seq_len: int  # in the state

    def say(self, line: str) -> None:
        self.changes.lines.append(f"{self.name}: {line}" if self.name else line)

    def repeat_block(self, at: Position, seq_len: int) -> None:
        for each in (*at.earlier, EarlierRows(seq_len, 0, at.row, 0)):
            self.changes.repeated_rows += each.rows
            self.changes.repeated_tokens += each.rows * each.seq_len

    def repeat_all(self, line: str) -> None:
        """Where the state has no closer bound than all that the source has delivered."""
        self.say(line)
        rows, tokens = self.totals[[Total.ROWS, Total.TOKENS]].tolist()
        self.changes.repeated_rows += rows
        self.changes.repeated_tokens += max(tokens, rows * self.seq_len)
