"""The checks that every reader, task and dataset must pass.

`make_loader(batch_size)` builds a loader that follows its group, as `cd.load` does. `units(batch)`
lists what a batch delivers (sample ids, tokens), which must arrive exactly once.
"""

import json
from collections import Counter
from itertools import islice

import numpy as np
import torch

from tests.support.ranks import on_ranks


def plain(value):
    """A batch as plain data, to compare."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.tolist()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value


def run_epoch(make_loader, ranks, batch_size, state=None, steps=None):
    """Each rank's batches, and the states (equal on all ranks) before and after each step."""

    def work(loader):
        if state is not None:
            loader.load_state_dict(json.loads(json.dumps(state)))
        batches, states = [], [loader.state_dict()]
        for batch in islice(loader, steps):
            batches.append(batch)
            states.append(loader.state_dict())
        return batches, states

    results = on_ranks(ranks, lambda: make_loader(batch_size), work)
    for _, states in results:
        assert states == results[0][1]
    return [batches for batches, _ in results], results[0][1]


def count_units(batches_by_rank, units):
    return Counter(unit for batches in batches_by_rank for each in batches for unit in units(each))


def check_restore_at_every_step(make_loader, ranks=2, batch_size=2, steps=None):
    """After any step, a fresh loader continues with the same batches and the same states."""
    expected, states = run_epoch(make_loader, ranks, batch_size, steps=steps)
    assert len(states) > 3, "too little data to show anything"
    for step, state in enumerate(states):
        rest = None if steps is None else steps - step
        found, later = run_epoch(make_loader, ranks, batch_size, state, rest)
        assert plain(found) == plain([batches[step:] for batches in expected]), f"step {step}"
        assert later == states[step:], f"step {step}"


def check_resize_chain(make_loader, units, expected, rng, most_ranks=4, most_steps=4):
    """Stop again and again, and go on with other ranks and batch sizes: each unit arrives once."""
    seen, state, chain = Counter(), None, []
    while True:
        link = rng.randint(1, most_ranks), rng.randint(1, 4), rng.randint(0, most_steps)
        ranks, batch_size, steps = link
        chain.append(link)
        batches, states = run_epoch(make_loader, ranks, batch_size, state, steps)
        seen += count_units(batches, units)
        state = states[-1]
        if len(batches[0]) < steps:
            break
    assert seen == Counter(expected), f"(ranks, batch size, steps): {chain}"
