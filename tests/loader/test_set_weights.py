"""Weights that change in flight."""

import json
import pickle
import random
import threading
from itertools import islice

import pytest

import chunkdata as cd
from chunkdata.loader import run
from chunkdata.loader.loader import engine_of
from tests.support.changes import caches, pretrain
from tests.support.data import write_jsonl
from tests.support.ranks import on_ranks
from tests.support.steering import (
    ids_in,
    make_sources,
    mixture,
    rows_of,
    sources_in,
    steered,
    traced,
    unpadded,
)

pytestmark = pytest.mark.filterwarnings("ignore::chunkdata.ChunkDataWarning")

EVEN = {"weights": [1, 1, 1], "cycle": True}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return make_sources(tmp_path_factory.mktemp("data"), a=400, b=200, c=12)


def setting(*weights):
    return lambda loader: loader.set_weights(weights)


SCRIPT = {3: setting(0, 1, 0), 4: setting(1, 0, 0), 9: setting(1, 1, 6), 20: setting(3, 1, 0)}


@pytest.fixture(scope="module")
def unbroken(sources):
    return steered(mixture(sources, 6, **EVEN), SCRIPT, until=30)


def test_weights_hold_from_the_very_next_step(unbroken):
    steps = unbroken[0]
    assert sources_in(steps, [3]) == {1: 6}
    assert sources_in(steps, range(4, 9)) == {0: 30}
    assert sources_in(steps, range(9, 20))[2] == pytest.approx(66 * 0.75, abs=2)
    assert sources_in(steps, range(20, 30)) == pytest.approx({0: 45, 1: 15}, abs=2)
    assert {count for number, count in ids_in(steps).items() if number < 300_000} == {1}


@pytest.mark.parametrize(("ranks", "size", "group"), [(1, 2, 3), (2, 3, 1), (3, 1, 2)])
def test_the_run_is_the_same_on_any_layout(sources, unbroken, ranks, size, group):
    found, _ = steered(mixture(sources, size, group, **EVEN), SCRIPT, until=30, ranks=ranks)
    assert found == unbroken[0]


def test_a_resume_follows_every_change(sources, unbroken):
    steps, states = unbroken
    for step in range(30):
        later = {n: call for n, call in SCRIPT.items() if n > step}
        found, last = steered(mixture(sources, 6, **EVEN), later, state=states[step], until=30)
        assert found == {n: rows for n, rows in steps.items() if n >= step}
        assert last[30] == states[30]


def test_a_trace_follows_every_change(sources, unbroken):
    (steps, states), loader = unbroken, mixture(sources, 6, **EVEN)()
    for step in (2, 3, 4, 9, 15, 20, 29):
        assert traced(loader, step, state=states[30]) == unpadded(steps[step])
        assert traced(loader, step, state=[states[8], states[21]]) == unpadded(steps[step])
    found = cd.find_steps(loader, "c0.jsonl", state=states[30], start=0, stop=30).steps
    own = set(sources["c"].ids("c0.jsonl"))
    assert set(found) >= {n for n in steps if own & ids_in({n: steps[n]}).keys()} > set()
    assert not set(found) & {*range(3, 9), *range(20, 30)}


def test_what_was_read_ahead_is_not_read_again(sources):
    seen = []
    transform = {"transform": lambda sample: seen.append(sample["text"]) or sample}
    script = {step: setting(1, 1 + step % 2, 0) for step in range(1, 25)}
    steered(mixture(sources, of_sources=transform, weights=[1, 1, 0], cycle=True), script, until=25)
    assert len(seen) == len(set(seen)) > 100


def test_samples_that_a_collate_fn_has_changed_are_read_again(tmp_path):
    def make():
        rows = {k: [{"n": 1000 * k + n} for n in range(900)] for k in (1, 2)}
        sources = [cd.open_dataset(write_jsonl(tmp_path / f"{k}.jsonl", rows[k])) for k in rows]
        run = cd.CombinedDataset(sources, [1, 1], cycle=True)
        return cd.ChunkLoader(run, 4, collate_fn=lambda rows: [row.pop("n") for row in rows])

    loader, seen = make(), []
    for batch in islice(loader, 40):
        seen += batch
        loader.set_weights([1, 1 + loader.step % 2])
    assert len(set(seen)) == 160


def test_a_call_inside_a_step_holds_from_the_next_also_after_a_resume(sources):
    loader, resumed = (mixture(sources, 2, 3, weights=[1, 0, 0], cycle=True)() for _ in range(2))
    batches = iter(loader)
    next(batches)
    loader.set_weights({"a": 0, "b": 1})
    resumed.load_state_dict(loader.state_dict())
    rest = [rows_of(batch) for batch in islice(batches, 5)]
    assert [{source for source, _ in rows} for rows in rest] == [{0}, {0}, {1}, {1}, {1}]
    assert [rows_of(batch) for batch in islice(resumed, 5)] == rest


def test_weights_end_with_their_phase(sources):
    phases = [{"tokens": 16 * 20, "weights": {"a": 1}}, {"tokens": 16 * 20, "weights": {"c": 1}}]
    make = mixture(sources, phases=phases)
    steps, states = steered(make, {2: setting(0, 1, 0), 8: setting(1, 0, 0)})
    assert [{source for source, _ in rows} for rows in steps.values()] == [
        {source} for source in (0, 0, 1, 1, 1, 2, 2, 2, 0, 0)
    ]

    def resumed(edited):
        loader = mixture(sources, phases=edited)()
        account = str(loader.load_state_dict(states[3], adapt=True))
        return set(next(iter(loader))["source_ids"].tolist()), account

    assert resumed(phases) == ({1}, "Nothing has changed.")
    found, account = resumed([phases[0], phases[0]])
    assert (found, "weights, phases" in account, "set_weights" in account) == ({1}, True, False)
    found, account = resumed([phases[1], phases[0]])
    assert (found, "set_weights" in account) == ({2}, True)


def test_weights_outlast_an_epoch_a_reset_and_a_copy(sources):
    loader = mixture(sources, weights=[1, 1, 1], iterate_over_all=False)()
    list(islice(loader, 2))
    loader.set_weights([0, 0, 1])
    list(loader)
    assert loader.epoch == 1
    list(islice(loader, 1))
    loader.set_weights([0, 1, 0])
    loader.dataset.reset()
    for each in (pickle.loads(pickle.dumps(loader)), loader):
        assert next(iter(each))["source_ids"].tolist() == [1] * 4


def test_a_source_whose_weight_rises_gets_a_cache_to_match(sources):
    make = mixture(sources, of_sources={"cache_bytes": "60MB"}, weights=[1, 0, 0], cycle=True)
    _, states = steered(make, {2: setting(0, 1, 0)}, until=4)
    assert caches(states[2])[1] < 1e6 < 25e6 < caches(states[4])[1]


def test_a_thousand_changes_keep_the_state_small(sources):
    rng, loader = random.Random(0), mixture(sources, 1, **EVEN)()
    for _ in islice(loader, 1000):
        loader.set_weights([rng.random() for _ in range(3)])
    assert len(json.dumps(loader.state_dict())) < 25_000


@pytest.mark.parametrize(
    ("options", "weights", "message"),
    [
        ({}, [1, 1, 1], "delivers all of its data once"),
        (EVEN, {"a": 1, "b": 1}, "the sources are"),
        (EVEN, {"a": 1, "b": 1, "c": 1, "d": 1}, "the sources are"),
        (EVEN, [0, 0, 0], "all 0"),
        (EVEN, [1, float("nan"), 1], "finite number"),
        (EVEN | {"max_passes": {"c": 1}}, [0, 0, 1], "reached its max_passes"),
    ],
)
def test_weights_that_cannot_hold_are_refused(sources, options, weights, message):
    loader = mixture(sources, **options)()
    list(islice(loader, 20))
    before = loader.state_dict()
    with pytest.raises((ValueError, cd.ChunkDataError), match=message):
        loader.set_weights(weights)
    assert loader.state_dict() == before


@pytest.mark.parametrize("calls", [{0: (2, 1), 1: (2, 2)}, {0: (2, 1), 1: (3, 1)}, {1: (2, 1)}])
def test_ranks_that_disagree_get_an_error_also_if_they_wait_for_each_other(
    sources, monkeypatch, calls
):
    monkeypatch.setattr(run, "_IDLE_SECONDS", 0.02)
    all_reduce = threading.Barrier(2, timeout=60)

    def work(loader):
        step, weight = calls.get(engine_of(loader).connection.find_ranks()[0], (0, 0))
        try:
            for _ in loader:
                all_reduce.wait()
                if loader.step == step:
                    loader.set_weights([weight, 1, 1])
        except cd.ChunkDataError as error:
            all_reduce.abort()
            return str(error)
        except threading.BrokenBarrierError:
            return ""

    messages = [*filter(None, on_ranks(2, mixture(sources, **EVEN), work))]
    assert messages
    assert all("set_weights" in each and "on all ranks" in each for each in messages)


def test_a_rank_may_come_to_the_call_much_later(sources, unbroken, monkeypatch):
    monkeypatch.setattr(run, "_IDLE_SECONDS", 0.01)
    monkeypatch.setattr(run, "_HALTING_SECONDS", 0.01)

    def dawdle(loader):
        threading.Event().wait(0.2 * engine_of(loader).connection.find_ranks()[0])

    found, _ = steered(
        mixture(sources, 3, **EVEN), SCRIPT | {2: dawdle, 8: dawdle}, until=30, ranks=2
    )
    assert found == unbroken[0]


def test_a_rank_that_never_comes_to_the_call_is_an_error_at_the_timeout(sources, monkeypatch):
    monkeypatch.setattr(run, "_IDLE_SECONDS", 0.01)
    has_failed = threading.Event()

    def work(loader):
        next(batches := iter(loader))
        if engine_of(loader).connection.find_ranks()[0]:
            return has_failed.wait(60)
        loader.set_weights([2, 1, 1])
        with pytest.raises(cd.ChunkDataError, match="has not followed within 3 s"):
            next(batches)
        return has_failed.set()

    assert on_ranks(2, mixture(sources, of_loader={"timeout": 3}, **EVEN), work)[1]


def test_a_function_that_changes_its_answer_is_refused(sources):
    live = [1, 1, 1]
    loader = mixture(sources, weights=lambda step: live, cycle=True)()
    with pytest.raises(cd.ChunkDataError, match=r"depend on the step alone.*loader\.set_weights"):
        for _ in islice(loader, 50):
            live[0] += loader.step == 5
    assert loader.step == 5


def test_set_weights_takes_the_place_of_a_function(sources):
    make = mixture(sources, weights=lambda step: [step % 2, 1 - step % 2, 0], cycle=True)
    steps, _ = steered(make, {3: setting(0, 0, 1)}, until=6)
    assert [rows[0][0] for rows in steps.values()] == [1, 0, 1, 2, 2, 2]


def test_a_plain_loader_has_no_weights(sources):
    with pytest.raises(cd.ChunkDataError, match="needs a mixture"):
        cd.load(sources["a"].folder, pretrain(), batch_size=1).set_weights([1])
