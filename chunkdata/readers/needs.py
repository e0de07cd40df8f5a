"""What the consumer of a reader needs, so that the reader can do less or cut better."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Protocol

OFFSETS = "offsets"  # the kind of side file that says where documents begin


class KnownTokenizer(Protocol):
    fingerprint: str

    def matches(self, fingerprint: str) -> bool: ...


@dataclass(frozen=True)
class Needs:
    piece_bytes: int = 1 << 20
    columns: frozenset[str] | None = None  # None for all; a file may lack some of them
    eos_token_id: int | None = None  # where documents end among flat tokens
    # In lower case. Read where they are, but a table with only these is no use to the consumer.
    optional: frozenset[str] = frozenset()
    presence: frozenset[str] = frozenset()  # likewise, but so large that a value becomes True
    named: frozenset[str] = frozenset()  # by the user; a table that lacks one gives its nearest
    tokenizer: KnownTokenizer | None = None  # which stored ids must fit
    documents: bool = False  # whether it trains whole ones. Others get a text file's lines.
    # The kinds of file beside a token file that it reads: fields, such as "labels", or OFFSETS.
    side_files: frozenset[str] = frozenset()
    arrays: frozenset[str] = frozenset()  # columns whose lists of numbers it takes as arrays
    is_transformed: bool = False  # whether a transform comes first, which may expect lines
    passage_bytes: int = 256 << 10  # of prose
    piece_samples: int = 128  # for a custom reader, in place of `piece_bytes`

    def of_all_columns(self, piece_bytes: int) -> "Needs":
        return replace(self, piece_bytes=piece_bytes, columns=None)

    def among(self, names: Sequence[str]) -> list[str]:
        """The columns to read. All if none is needed, so that an error can list what a row has."""
        pairs = zip(names, self.respell(names), strict=True)
        if not (wanted := {name for name, spelled in pairs if spelled in (self.columns or ())}):
            return list(names)
        lacking = self.named.difference(names)
        wanted.update(each for name in lacking for each in get_close_matches(name, names, 1))
        further = self.optional | self.presence
        return [name for name in names if name in wanted or name.lower() in further]

    def only_present(self, names: Sequence[str]) -> list[str]:
        """Those of the columns that were read whose values become True."""
        if self.columns is None or self.columns.isdisjoint(self.respell(names)):
            return []
        return [name for name in names if name.lower() in self.presence]

    def respell(self, names: Sequence[str]) -> list[str]:
        """A table's column names, with `Text` as `text` for a consumer that reads only `text`."""
        lacking = {name.lower(): name for name in sorted(self.columns or ()) if name not in names}
        renamed = [lacking.get(name.lower(), name) for name in names]
        return renamed if len(set(renamed)) == len(names) else list(names)
