"""The base of tasks that are a dataclass of a tokenizer, a length and their options."""

import reprlib
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, ClassVar

import numpy as np

from chunkdata.arguments import check_int
from chunkdata.batch.segments import Ids
from chunkdata.errors import ChunkDataError
from chunkdata.readers.needs import Needs
from chunkdata.tally import Tally
from chunkdata.tasks.context import BlockContext
from chunkdata.tasks.documents.id_runs import framed
from chunkdata.tasks.protocol import TASKS, TOKENIZED, UNLIMITED, Lengths, Task
from chunkdata.tokenizing.tokenizer import Tokenizer


@dataclass(eq=False, repr=False)
class TokenizingTask(Task):
    """Each option is a field, and is among the `settings` if it is not at its default."""

    # The fields that decide no row, or for which `settings` has something else.
    not_settings: ClassVar[frozenset[str]] = frozenset({"tokenizer", "pad_to_multiple_of"})

    tokenizer: Any  # becomes a Tokenizer, or stays None
    seq_len: int
    _: KW_ONLY
    pad_token_id: Any = None
    pad_to_multiple_of: int = 1

    def __post_init__(self) -> None:
        self.seq_len = check_int("seq_len", self.seq_len, 2)
        self.pad_to_multiple_of = check_int("pad_to_multiple_of", self.pad_to_multiple_of)
        self._load_tokenizer()
        if self.tokenizer is None and not self.takes & TOKENIZED:
            raise ValueError(f"{type(self).__name__} needs a tokenizer.")
        if self.pad_token_id is None:
            # Padding is masked by position, so any valid id serves.
            known = (self.tokenizer.pad_id, self.tokenizer.eos_id) if self.tokenizer else ()
            self.pad_token_id = next((number for number in known if number is not None), 0)
        self.pad_token_id = check_int("pad_token_id", self.pad_token_id, 0)

    def _load_tokenizer(self) -> None:
        if self.tokenizer is not None:
            self.tokenizer = Tokenizer.of(self.tokenizer, background=True)

    @classmethod
    def for_command(cls, tokenizer: Any, seq_len: int | None, options: dict[str, Any]) -> Task:
        """With no length, nothing is cut or packed."""
        if seq_len is None and any(field.name == "pack" for field in fields(cls)):
            options = options | {"pack": False}
        return super().for_command(tokenizer, seq_len or UNLIMITED, options)

    def measure(self, samples: Sequence[Any], context: BlockContext) -> Lengths:
        uncut = self.with_settings({"seq_len": UNLIMITED, "pack": False})
        return Task.measure(uncut, samples, context)

    def __repr__(self) -> str:
        shown = {"tokenizer": self.tokenizer and f"<{self.tokenizer.fingerprint}>"}
        for name, value in self._options(*(field.name for field in fields(self)[1:])).items():
            shown[name] = type(value).__name__ if name == "renderer" else reprlib.repr(value)
        options = ", ".join(f"{name}={value}" for name, value in shown.items())
        return f"{type(self).__name__}({options})"

    def _options(self, *names: str) -> dict[str, Any]:
        """Those that are not at their defaults. States from before an option lack its name."""
        defaults = {field.name: field.default for field in fields(self)}
        given = {name: getattr(self, name) for name in names if name not in self.unset}
        return {name: value for name, value in given.items() if value != defaults[name]}

    def settings(self) -> dict[str, Any]:
        """Without the fields that a user's subclass adds to a named task: its states lack them."""
        named = next((each for each in type(self).__mro__ if each in TASKS.values()), type(self))
        names = (field.name for field in fields(named) if field.name not in self.not_settings)
        options = {
            name: list(value) if isinstance(value, tuple) else value  # as a stored state has it
            for name, value in self._options(*names).items()
        }
        tokenizer = self.tokenizer and self.tokenizer.fingerprint
        own: dict[str, Any] = {"task": type(self).__name__, "tokenizer": tokenizer}
        own |= {"seq_len": self.seq_len, "pad_token_id": self.pad_token_id}
        return own | options | self.carried.settings()

    @property
    def needs(self) -> Needs:
        return Needs(tokenizer=self.tokenizer)

    def encode_texts(
        self,
        texts: list[str],
        tally: Tally,
        *,
        add_bos: bool = True,
        add_eos: bool = True,
        control: bool = False,
    ) -> list[Ids]:
        """Bare texts, with BOS if the tokenizer itself adds one. Neither end token is doubled.

        With `control`, literals of control tokens become those tokens.
        """
        if not texts or self.tokenizer is None:
            return []
        bos = self.tokenizer.bos_id if add_bos and self.tokenizer.adds_bos else None
        eos = self.tokenizer.eos_id if add_eos else None
        if add_eos and eos is None:
            raise ChunkDataError(
                "Rows of bare text end with EOS, and this tokenizer names none, so the model could "
                "not learn to stop. Pass a tokenizer that has an eos_token."
            )
        encoded = self.tokenizer.encode(texts, tally, control=control)
        ids, offsets = framed(encoded.ids, encoded.offsets, bos, eos)
        return np.split(ids.astype(np.int32, copy=False), offsets[1:-1])

    def _width(self, lengths: Iterable[int]) -> int:
        """Of a batch that is not packed. A loss needs two positions, even in a batch of filler."""
        longest = max([2, *lengths])
        # A collate_fn may bring it the longer rows of a phase.
        return min(longest + -longest % self.pad_to_multiple_of, max(longest, self.seq_len))
