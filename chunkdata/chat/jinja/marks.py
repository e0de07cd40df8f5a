"""The marks by which a value is found again in a template's output.

A value goes through the template between numbered brackets. `collapse` then takes it out, and
leaves a slot with its number.
"""

import re

# Plain ASCII without letters, so that no escape and no change of case touches the marks.
STEM = "~73904"
OPEN, _CLOSE, _SLOT = (f"{STEM}{digit}~" for digit in range(3))
BREAK = f"{STEM}3~"  # keeps a row's text from being read as a control token
IMAGE = f"{STEM}4~"
SLOT_MARK = re.compile(rf"{_SLOT}(\d+)~")
_BRACKETS = re.compile(rf"(\d+)~(.*){_CLOSE}", re.DOTALL)
# Shows whether, and how, a template escapes or rewrites a value.
PROBE = "Ab \"c\" 'd' \\ \t \r\n \n\n\n  <é&> {e} [f], g: h/i_j-k."


def bracket(number: int, text: str = PROBE) -> str:
    return f"{OPEN}{number}~{text}{_CLOSE}"


def collapse(output: str) -> tuple[str, list[str]]:
    """The output with a slot for each pair of brackets, and the texts that they held."""
    first, *parts = output.split(OPEN)
    pieces, held = [first], []
    for part in parts:
        if match := _BRACKETS.match(part):
            pieces += _SLOT, match[1], "~", part[match.end() :]
            held.append(match[2])
    return "".join(pieces), held


def cuts_a_value(output: str) -> bool:
    """If so, the collapsed output lacks that value and the text after it."""
    return output.count(OPEN) != output.count(_CLOSE)
