"""Which tokens of a rendered conversation are targets, and where it may be cut."""

from collections.abc import Sequence

import numpy as np

from chunkdata.arguments import check_choice
from chunkdata.batch.fields import WEIGHTS
from chunkdata.batch.segments import IGNORE, TYPE_SHIFT, Flags
from chunkdata.chat.renderer import TOKEN_TYPES, Rendered, Span
from chunkdata.chat.shapes.messages import Message, is_trained
from chunkdata.errors import BadSample
from chunkdata.tasks.conversations.task import shared_length
from chunkdata.tasks.sequences import Example

_ROLES = ("system", "user", "assistant", "tool")


class RoleMasks:
    """Turns the types of tokens into their flags."""

    def __init__(self, train_roles: Sequence[str]) -> None:
        given = [train_roles] if isinstance(train_roles, str) else train_roles
        for role in given or [""]:
            check_choice("Each of train_roles", role, _ROLES)
        self.roles = tuple(role for role in _ROLES if role in given)
        self.other_types = {TOKEN_TYPES[role] for role in given if role != "assistant"}
        # From a token's type to its flags: in the history, in messages to train, and in answers.
        self._history, self._messages, self._answers = (
            bytes((kind << TYPE_SHIFT) % 256 | IGNORE * (kind not in kinds) for kind in range(256))
            for kinds in ((), self.other_types, range(256 * ("assistant" in given)))
        )

    def flags(
        self,
        types: bytes,
        spans: Sequence[Span],
        every_turn: bool,
        messages: Sequence[Message] = (),
    ) -> bytearray:
        """Of tokens or of fragments. So few are several times quicker as bytes than in NumPy."""
        flags = bytearray(types.translate(self._messages))
        if not every_turn and len(spans) > 1:
            history, spans = spans[-2].stop, spans[-1:]
            flags[:history] = types[:history].translate(self._history)
        for message, start, stop in spans:
            if not messages or is_trained(messages[message]):
                flags[start:stop] = types[start:stop].translate(self._answers)
        return flags


def end_of_whole_turns(flags: Flags, seq_len: int) -> int:
    """After the last trained turn that fits. 0 if none does."""
    targets, types = np.flatnonzero((flags & IGNORE) == 0), flags >> TYPE_SHIFT
    if targets[-1] < seq_len:
        return int(targets[-1]) + 1
    # A turn ends where another role begins. Inside one, reasoning may be masked.
    last = targets[targets < seq_len]
    last = last[types[last] != types[last + 1]]
    if (types[targets] == TOKEN_TYPES["assistant"]).any():
        last = last[types[last] == TOKEN_TYPES["assistant"]]
    return int(last[-1]) + 1 if len(last) else 0


def joined_turns(turns: list[Example]) -> list[Example]:
    """A turn that a later example holds unchanged, with all before it, is trained there."""
    kept: list[Example] = []
    for turn in reversed(turns):
        targets = np.flatnonzero((turn.flags & IGNORE) == 0)
        hosts = (each for each in kept if shared_length(turn.ids, each.ids) > targets[-1])
        host = next((each for each in hosts if _begins_with_images(each, turn)), None)
        if host is None:
            kept.append(turn)
        else:
            host.flags[targets] = turn.flags[targets]
            if WEIGHTS in host.values.of_tokens:
                host.values.of_tokens[WEIGHTS][targets] = turn.values.of_tokens[WEIGHTS][targets]
    return kept[::-1]


def _begins_with_images(host: Example, turn: Example) -> bool:
    """Different images may have the same tokens."""
    pairs = zip(host.images, turn.images, strict=False)
    return all(ours.stored is theirs.stored for (_, ours), (_, theirs) in pairs)


def ignore_differences(flags: Flags, ours: Rendered, theirs: Rendered | BadSample) -> None:
    """In each turn, from the first token that differs to the last. It works with any renderer."""
    if isinstance(theirs, BadSample):
        raise theirs
    for span, twin in zip(ours.spans, theirs.spans, strict=True):
        ids, others = ours.ids[span.start : span.stop], theirs.ids[twin.start : twin.stop]
        before = shared_length(ids, others)
        after = shared_length(ids[before:][::-1], others[before:][::-1])
        flags[span.start + before : span.stop - after] |= IGNORE
