"""Checks of what users pass as arguments. Each error names the argument and what it may be."""

import difflib
import numbers
import re
from collections.abc import Collection, Iterable
from decimal import Decimal


def check_int(name: str, value: object, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
    return int(value)


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def check_bytes(name: str, value: int | str) -> int:
    """A size given as a number of bytes, or as text such as "64MB" or "1.5 GiB"."""
    if not isinstance(value, str):
        return check_int(name, value)
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", value.lower())
    if not match:
        raise ValueError(f'{name} must be a number of bytes or a size like "64MB", not {value!r}.')
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix) + 1 if prefix else 0
    return check_int(name, int(float(number) * (1024 if binary else 1000) ** power))


def check_count(name: str, value: object) -> int:
    """A number of tokens, given as 2000000, 2e6 or "2M"; also with K, B and T."""
    text = re.sub(r"[_\s]", "", str(value)).lower()
    match = re.fullmatch(r"(\d+(?:\.\d*)?(?:e\+?\d{1,2})?)([kmbt]?)", text)
    count = Decimal(match[1]) * 1000 ** " kmbt".index(match[2] or " ") if match else 0
    if not 1 <= count < 2**62 or count != int(count):
        raise ValueError(f"{name} must be a whole number like 2000000, 2e6 or 2M, not {value!r}.")
    return int(count)


def check_keys(owner: str, keys: Iterable[object], known: Collection[str]) -> None:
    for key in keys:
        if key not in known:
            raise ValueError(f"{owner} has no {key!r}. {suggest(str(key), known)}")


def suggest(name: str, known: Collection[str]) -> str:
    if close := difflib.get_close_matches(name.lower(), known, 1):
        return f"Did you mean {close[0]!r}?"
    return f"Choose from {', '.join(map(repr, sorted(known)))}."
