"""Functions for `optimize`, at the top level of a module so that workers can import them."""

import os
import signal
import time
from pathlib import Path

import chunkdata as cd


def read_back(path, **options):
    reader = cd.open_reader(path, **options)
    return [sample for index in range(len(reader)) for sample in reader(index)]


def write(fn, inputs, folder, **options):
    """`optimize` in this process, quietly."""
    sizes = {} if "chunk_bytes" in options else {"chunk_size": 4}
    return cd.optimize(
        fn, inputs, folder, **{"num_workers": 0, "progress": False} | sizes | options
    )


def same(value):
    return value


def several(number):
    """From none to more than two files' worth of samples."""
    for copy in range(number * 7 % 11):
        yield {"input": number, "copy": copy}


def all_of(inputs):
    return [sample for number in inputs for sample in several(number)]


class Flaky:
    """`several`, which fails before the end of the inputs in `bad`."""

    def __init__(self, bad=()):
        self.bad, self.called = bad, []

    def __call__(self, number):
        self.called.append(number)
        yield from several(number)
        if number in self.bad:
            raise KeyError("label")


def logged(log, number):
    """As `several`, but dies in the middle of the input that `log/die` names."""
    with open(Path(log, "calls"), "a") as calls:
        calls.write(f"{number}\n")
    trigger = Path(log, "die")
    for sample in several(number):
        yield sample
        if sample["copy"] == 5 and trigger.exists() and trigger.read_text() == str(number):
            os.kill(os.getpid(), signal.SIGKILL)


def calls(log):
    """The inputs that `logged` was called for since this was last asked."""
    path = Path(log, "calls")
    numbers = list(map(int, path.read_text().split()))
    path.unlink()
    return numbers


def held_up(log, last, number):
    """Input 0 ends only after input `last` has begun."""
    if number == last:
        Path(log, "last").touch()
    while number == 0 and not Path(log, "last").exists():
        time.sleep(0.01)
    return {"input": number, "pid": os.getpid()}


def int_then_float(number):
    return {"x": number if number < 4 else 0.5}
