"""What tells one job from another, so that only the same job continues an unfinished output."""

import functools
import inspect
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np
import torch

from chunkdata.hashing import best_digest, digest
from chunkdata.readers.memory import Indexable

# The entries of a job that may change on request, since a failing function needs mending.
CODE, CALLED = "code", "called"
_SAMPLED_INPUTS = 16


def describe_function(function: Callable[..., Any] | None) -> dict[str, Any]:
    """Its name, its bound arguments and its source, as far as they can be told."""
    if function is None:
        return {"function": None}
    arguments: list[Any] = []
    while isinstance(function, functools.partial):
        arguments += [function.args, function.keywords]
        function = function.func
    named: Any = function if hasattr(function, "__qualname__") else type(function)
    own = {"function": named.__qualname__, "arguments": best_digest(arguments), CODE: _code(named)}
    called = sorted(filter(None, map(_code, _called_by(named))))
    return own | ({CALLED: digest(called)} if called else {})


def _code(named: Any) -> str | None:
    try:
        return digest(inspect.getsource(named))
    except (OSError, TypeError):  # built in, or typed at a prompt
        return None


def _called_by(named: Any) -> list[Any]:
    """The functions of its own module that it names, and those that they name."""
    found, pending = [named], [*vars(named).values()] if inspect.isclass(named) else [named]
    while pending:
        if not inspect.isfunction(function := getattr(each := pending.pop(), "__func__", each)):
            continue
        codes, values = [function.__code__], list[Any]()
        for code in codes:
            codes += filter(inspect.iscode, code.co_consts)
            values += map(function.__globals__.get, code.co_names)
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # not assigned yet
                values.append(cell.cell_contents)
        for value in filter(inspect.isfunction, values):
            if value.__module__ == named.__module__ and value not in found:
                found.append(value)
                pending.append(value)
    return found[1:]


def describe_inputs(inputs: Indexable) -> str:
    count = len(inputs)
    if isinstance(inputs, range):
        return repr(inputs)
    if isinstance(inputs, np.ndarray | torch.Tensor):
        found = best_digest(inputs)
    elif isinstance(inputs, list | tuple):
        try:  # many times quicker, for millions of paths
            found = digest(msgspec.msgpack.encode(inputs, enc_hook=os.fspath, order="sorted"))
        except (TypeError, ValueError, OverflowError):
            found = best_digest(inputs)
    else:  # Indexing may be costly, as with a torch Dataset.
        numbers = range(0, count, -(-count // _SAMPLED_INPUTS))
        found = digest([inputs[number] for number in numbers], outline=True)
    return f"{count} inputs, hash {found}"
