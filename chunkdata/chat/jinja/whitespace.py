"""What a template does with the whitespace at the ends of a text, which is its pads.

Most copy it or trim it. Sketches with and without pads show which, and then an untidy row can use
the layout of a tidy one. Any other pad goes into the skeleton, where the template sees it.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from chunkdata.chat.jinja.cutting import Outline
from chunkdata.chat.jinja.skeleton import (
    SPOKEN,
    Pads,
    Skeleton,
    Slot,
    padded,
    plain_skeleton,
    slots_of,
)
from chunkdata.chat.jinja.template import Literals
from chunkdata.chat.shapes.messages import Roles

Trim = Callable[[str], str]

_CACHED_RULES = 2048
# Each kind of whitespace stands outside in one of these and inside in the other.
_PADS = ("\n\n\n\r\n\t   \n\n\n", "  \t\r\n\n\n\n  ")
USUAL_SPACE = "".join(sorted(set(_PADS[0])))
# By whether whitespace is copied before a text and after it: what is left of the text.
_TRIMS: dict[tuple[bool | None, bool | None], Trim] = {
    (True, True): str,
    (True, False): str.rstrip,
    (False, True): str.lstrip,
    (False, False): str.strip,
}


def pads_show_all(literals: Literals) -> bool:
    """False if the template looks for whitespace in a way that our pads would not reveal."""
    unseen = literals.tested | {each for each in literals.rewritten if each not in _PADS[0]}
    return not any(map(str.isspace, unseen))


class Whitespace:
    """`outline` takes a skeleton, a config, and whether a generation prompt follows."""

    def __init__(self, outline: Callable[[Skeleton, str, bool], Outline | None]) -> None:
        self._outline = outline
        self._rules = lru_cache(_CACHED_RULES)(self._learn_rules)
        self.trims = lru_cache(_CACHED_RULES)(self._learn_trims)

    def place(
        self, skeleton: Skeleton, values: list[Any], pads: Pads, config: str, prompt: bool
    ) -> Pads:
        """A pad that the template copies joins its value, and one that it trims is dropped.

        Gives the others.
        """
        rules, rest = self._rules(skeleton, config, prompt), {}
        for edge, pad in pads.items():
            copied = rules.get(edge)
            if copied is None or pad.strip(USUAL_SPACE):
                rest[edge] = pad
            elif copied:
                number = edge // 2
                values[number] = values[number] + pad if edge % 2 else pad + values[number]
        return rest

    def _learn_trims(self, roles: Roles, config: str, prompt: bool) -> list[Trim | None]:
        """For each message of a plain chat."""
        rules = self._rules(plain_skeleton(roles), config, prompt)
        return [_TRIMS.get((rules.get(2 * n), rules.get(2 * n + 1))) for n in range(len(roles))]

    def _learn_rules(self, skeleton: Skeleton, config: str, prompt: bool) -> dict[int, bool]:
        """For the edges where whitespace changes nothing else: whether it is copied."""
        slots, tidy = slots_of(skeleton), self._outline(skeleton, config, prompt)
        rules: dict[int, bool] = {}
        for side in (0, 1):
            edges = range(side, 2 * len(slots), 2)
            untidy = {pad: padded(skeleton, dict.fromkeys(edges, pad)) for pad in _PADS}
            outlines = {pad: self._outline(each, config, prompt) for pad, each in untidy.items()}
            rules |= _compare_outlines(tidy, outlines, slots, side)
        return rules


def _compare_outlines(
    tidy: Outline | None, untidy: dict[str, Outline | None], slots: list[Slot], side: int
) -> dict[int, bool]:
    """The rules for whitespace before the values (side 0) or after them (side 1)."""
    copied: dict[int, bool] = {}
    unsafe = set()  # messages
    for pad, other in untidy.items():
        if not tidy or not other or (tidy.exact, tidy.numbers) != (other.exact, other.numbers):
            return {}
        neighbours = [None, *tidy.numbers] if side else [*tidy.numbers, None]
        for number, gap, found in zip(neighbours, tidy.gaps, other.gaps, strict=True):
            is_copy = found == (pad + gap if side else gap + pad)
            if number is None:
                if found != gap:
                    return {}
            elif copied.setdefault(number, is_copy) != is_copy or not (is_copy or found == gap):
                unsafe.add(slots[number].message)
    return {
        2 * number + side: copied.get(number, False)
        for number, slot in enumerate(slots)
        if slot.kind in SPOKEN and slot.message not in unsafe
    }
