"""Random chains of shapes, weights, exclusions, resumes and resizes."""

import os
import random
from collections import Counter

import pytest

from tests.support.changes import FIRST_ID
from tests.support.steering import ids_in, make_sources, mixture, steered, traced, unpadded

pytestmark = pytest.mark.filterwarnings("ignore::chunkdata.ChunkDataWarning")

SEEDS = int(os.environ.get("CHUNKDATA_TEST_SEEDS", "10"))


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return make_sources(tmp_path_factory.mktemp("data"), a=160, b=60, c=10)


def random_weights(rng):
    weights = {name: rng.choice([0, 1, 2, 5]) for name in "abc"}
    return weights | {rng.choice("abc"): 3}


def expected_steps(phases, changes):
    """For each step: its rows, their length, and each source's expected rows, and whether any."""
    ends = [sum(each["tokens"] for each in phases[: n + 1]) for n in range(len(phases))]
    shapes = [(each["global_batch"], each["seq_len"]) for each in phases]
    weights, tokens, steps = [each["weights"] for each in phases], 0, []
    while tokens < ends[-1]:
        phase = sum(tokens >= end for end in ends)
        (rows, length), expected = shapes[phase], Counter()
        weights[phase] = changes.get(len(steps), weights[phase])
        for _ in range(rows):
            while (
                phase + 1 < len(ends)
                and tokens >= ends[phase]
                and shapes[phase + 1] == (rows, length)
            ):
                phase += 1
            total = sum(weights[phase].values())
            expected.update({n: weights[phase][name] / total for n, name in enumerate("abc")})
            tokens += length
        steps.append((rows, length, expected))
    return steps


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_chain_of_changes_and_resizes(sources, seed):
    rng = random.Random(seed)
    phases = [
        {
            "tokens": rng.randint(200, 1500),
            "global_batch": rng.choice([1, 4, 4, 7]),
            "seq_len": rng.choice([8, 16, 16, 40]),
            "weights": random_weights(rng),
        }
        for _ in range(rng.randint(2, 4))
    ]
    total = len(expected_steps(phases, {}))
    changes = {rng.randrange(total): random_weights(rng) for _ in range(5)}
    documents = [
        (f"{file}:{line}", ids)
        for each in sources.values()
        for file, own in each.files.items()
        for line, ids in enumerate(own, 1)
    ]
    exclusions = {rng.randrange(total): dict(rng.sample(documents, 12)) for _ in range(3)}

    def script(first, excludes=True):
        def call(loader):
            if weights := changes.get(loader.optimizer_step):
                loader.set_weights(weights)
            if excludes and (names := exclusions.get(loader.optimizer_step)):
                loader.exclude(list(names))

        return dict.fromkeys(range(first, total), call)

    steps, state, step = {}, None, 0
    while step < total:
        make = mixture(sources, rng.randint(1, 5), rng.randint(1, 3), phases=phases)
        until = min(total, step + rng.randint(1, 1 + total // 3))
        calls = script(step + bool(state))  # A state has the calls of its own step.
        found, states = steered(make, calls, state=state, until=until, ranks=rng.randint(1, 4))
        steps, state, step = steps | found, states[until], until

    make = mixture(sources, phases=phases)
    assert steps == steered(make, script(0))[0]
    step = rng.randrange(total)
    assert traced(make(), step, state=state) == unpadded(steps[step])

    plain, gone, seen = steered(make, script(0, excludes=False))[0], set(), Counter()
    for step, (rows, length, expected) in enumerate(expected_steps(phases, changes)):
        assert [len(row) for _, row in steps[step]] == [length] * rows
        drawn = Counter(source for source, _ in steps[step])
        assert all(
            abs(drawn[n] - expected[n]) < 2.5 and (expected[n] or not drawn[n]) for n in range(3)
        )
        gone.update(*exclusions.get(step, {}).values())
        before, after = (ids_in({step: each[step]}) for each in (plain, steps))
        assert after == Counter({n: count for n, count in before.items() if n not in gone})
        # No token comes again before all others of its source have come.
        seen += before
        for each in sources.values():
            counts = [seen[n] for n in each.ids()]
            assert max(counts) - min(counts) <= 1
    assert min(seen) >= FIRST_ID
