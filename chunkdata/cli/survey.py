"""What `check` learns from the rows that are not bad: their unused fields, and repeated texts."""

from array import array
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from chunkdata.chat.shapes.fields import names_in
from chunkdata.chat.shapes.tokenized import BOUND_NAMES
from chunkdata.cli.reading import Findings, Found
from chunkdata.cli.setup import Setup
from chunkdata.common.tally import Tally
from chunkdata.errors import BadSample
from chunkdata.recipe import TASKS
from chunkdata.tasks.chat import ChatTask
from chunkdata.tasks.documents import field_of
from chunkdata.tasks.protocol import Task
from chunkdata.tasks.samples import SampleReader

_MOST_NAMES = 1000  # rows may have ids for keys
_MOST_HASHES = 4_000_000


class Survey:
    def __init__(self, setup: Setup, name: str | None, task: Task | None) -> None:
        self.ignored: Counter[str] = Counter()
        self._name, self._text_field = name, setup.args.text_field or "text"
        self._reads_text = bool(setup.args.tokenizer) or task is None
        self._chats: SampleReader | None = None
        if isinstance(task, ChatTask):
            self._chats = task.samples
        elif name and name != "pretrain":
            self._chats = SampleReader(setup.guesser.shapes, TASKS[name].reads)
        # For one text in `_rarity`, chosen by its hash: that hash, and the hash of its whole row.
        self._hashes, self._rarity = array("q"), 1

    def note_doubts(self, found: list[Found], tally: Tally) -> None:
        """What a task would warn of, as far as that shows without a tokenizer."""
        if self._chats:
            rows, context = [each.sample for each in found], Findings(tally=tally).context(found)
            graded = "answer" in self._chats.reads
            list(self._chats.portions(rows, context, lambda sample: None, wants_answer=graded))

    def add(self, found: list[Found]) -> None:
        for row, _, _ in found:
            if self._name and isinstance(row, Mapping):
                with suppress(BadSample):  # which is reported as a bad row
                    self._add_row(row)
        while len(self._hashes) > 2 * _MOST_HASHES:
            self._rarity *= 2
            pairs = self._distinct()
            self._hashes = array("q", pairs[pairs[:, 0] % self._rarity == 0].tobytes())

    def _add_row(self, row: Mapping[str, Any]) -> None:
        content: Any
        if self._chats:
            sample, ignored = self._chats.account(row)
            ids = None if sample.input_ids is None else sample.input_ids.tobytes()
            content = ids or (sample.text, sample.conversation(), sample.chosen)
        else:
            field = field_of(row, self._text_field, self._reads_text)
            content = row[field]
            used = (field,) if isinstance(content, str) else (field, *BOUND_NAMES)
            ignored = [name for name in names_in(row, set()) if name not in used]
        self.ignored.update(
            name for name in ignored if name in self.ignored or len(self.ignored) < _MOST_NAMES
        )
        if (text := _hash(content)) % self._rarity == 0:
            self._hashes.extend((text, _hash(row)))

    def _distinct(self) -> Any:
        return np.unique(np.frombuffer(self._hashes, np.int64).reshape(-1, 2), axis=0)

    def leaks(self) -> int:
        """How many distinct records repeat the text of another. An estimate for very many rows."""
        pairs = self._distinct()
        return (len(pairs) - len(np.unique(pairs[:, 0]))) * self._rarity


def _hash(value: Any) -> int:
    return hash(value.tobytes() if isinstance(value, np.ndarray) else str(value))
