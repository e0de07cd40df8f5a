"""Phases by tokens, `max_passes`, the caches of sources whose weight rises, and `stats`."""

import re
import time
from collections import Counter
from functools import partial

import numpy as np
import pytest

import chunkdata as cd
from tests.support.changes import FIRST_ID, Shards, caches, pretrain, run
from tests.support.data import ListReader
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore::chunkdata.ChunkDataWarning")

PHASES = [
    {"tokens": 50 * 16, "weights": {"a": 1}},
    {"tokens": 200 * 16, "weights": {"b": 3, "c": 1}},
    {"tokens": 33 * 16, "weights": {"a": 1}},
]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    found = {}
    for number, (name, documents) in enumerate({"a": 300, "b": 100, "c": 30}.items(), 1):
        found[name] = Shards(tmp_path_factory.mktemp(name), FIRST_ID * number)
        found[name].write("0.jsonl", [2 + n % 11 for n in range(documents)])
    return found


def mixture(sources, batch_size=4, seq_len=16, streams=None, accumulation_steps=1, **options):
    def make():
        datasets = {
            name: cd.open_dataset(each.folder, pretrain(seq_len), chunk_bytes=900, cache_bytes=2500)
            for name, each in sources.items()
        }
        dataset = cd.CombinedDataset(datasets, **options)
        group = accumulation_steps
        return cd.ChunkLoader(dataset, batch_size, streams=streams, accumulation_steps=group)

    return make


def names_by_step(stretch):
    """A row that holds nothing but a last EOS has no name."""
    return [Counter(" abc"[max(row) // FIRST_ID] for row in step) for step in stretch.rows()]


def rows_by_source(stats):
    return {name: each.rows for name, each in stats.sources.items()}


@pytest.mark.parametrize("streams", [None, 4])
@pytest.mark.parametrize("layout", [(1, 7, 1), (2, 3, 2), (3, 1, 1), (4, 5, 1)])
def test_a_boundary_falls_on_the_same_row_for_every_layout(sources, streams, layout):
    ranks, batch_size, group = layout
    make, size = mixture(sources, batch_size, 16, streams, group, phases=PHASES), np.prod(layout)
    found, steps = run(make, ranks=ranks), -(-283 // size)
    assert [len(step) for step in found.rows()] == [size] * steps
    for step, names in enumerate(names_by_step(found)):
        of_a = sum(not 50 <= row < 250 for row in range(step * size, (step + 1) * size))
        assert of_a - names[" "] <= names["a"] <= of_a
    rows = rows_by_source(found.stats)
    assert (rows["a"], rows["b"] + rows["c"]) == (steps * size - 200, 200)
    assert rows["c"] == pytest.approx(50, abs=2)
    assert on_ranks(ranks, make, cd.ChunkLoader.estimate_steps)[0] == steps * group


@pytest.mark.parametrize("streams", [None, 4])
def test_neither_a_resize_nor_a_skip_nor_a_new_length_moves_a_boundary(sources, streams):
    make = partial(mixture, sources, streams=streams, phases=PHASES)
    first = run(make(5), steps=2, ranks=2, skip=1)  # 30 rows of 16 tokens
    second = run(make(1, 32), first.states[-1], 6, ranks=3, adapt=True)  # 10 and 8 of 32
    assert rows_by_source(second.stats)["a"] == 20 + 10
    rest = run(make(1, 8), second.states[-1], adapt=True)
    assert len(rest.steps) == (283 * 16 - 30 * 16 - 18 * 32) // 8
    assert rows_by_source(rest.stats)["a"] == 30 + 33 * 2


def test_a_finished_run_stays_finished_and_goes_on_with_a_further_phase(sources):
    state = run(mixture(sources, phases=PHASES[:1])).states[-1]
    assert run(mixture(sources, phases=PHASES[:1]), state).steps == []
    rest = run(mixture(sources, phases=PHASES[:2]), state)
    assert sum(map(len, rest.rows())) == 200
    assert not any(names["a"] for names in names_by_step(rest))


@pytest.mark.parametrize("streams", [None, 4])
def test_a_state_saved_after_the_loop_does_not_run_the_phases_again(sources, streams):
    short, longer = (mixture(sources, streams=streams, phases=PHASES[:n]) for n in (1, 2))
    loader, expected = short(), run(longer, run(short).states[-1]).steps
    assert len(list(loader)) == 13
    restarted = short()
    restarted.load_state_dict(loader.state_dict())
    assert list(restarted) == []
    for each in (loader, restarted):
        assert run(longer, each.state_dict()).steps == expected
    loader.dataset.reset(1)
    assert len(run(short, loader.state_dict()).steps) == 13


@pytest.mark.parametrize("streams", [None, 4])
@pytest.mark.parametrize("method", ["stratified", "per_stream"])
def test_a_source_at_its_max_passes_drops_out_and_the_others_keep_their_proportions(
    sources, streams, method
):
    phases = [{"tokens": 240 * 16, "weights": {"a": 1, "b": 2, "c": 3}}]
    options = {"streams": streams, "phases": phases, "batching_method": method}
    make = mixture(sources, 3, max_passes={"c": 2}, **options)
    with pytest.warns(cd.ChunkDataWarning, match="'c' has reached max_passes=2"):
        found = run(make, ranks=2)
    seen, rows = found.counted(), rows_by_source(found.stats)
    assert {seen[n] for n in sources["c"].ids()} == {2} == {found.stats.sources["c"].passes}
    assert rows["b"] / rows["a"] == pytest.approx(2, rel=0.15)
    for step in (7, 30):
        assert run(make, found.states[step], ranks=2).steps == found.steps[step:]


@pytest.mark.parametrize("streams", [None, 4])
@pytest.mark.parametrize("phases", [None, [{"tokens": "1M", "weights": dict.fromkeys("abc", 1)}]])
def test_a_run_ends_when_all_sources_are_at_their_limit_and_goes_on_if_that_is_raised(
    sources, streams, phases
):
    how = {"phases": phases} if phases else {"cycle": True, "weights": [1, 1, 1]}
    make, once = partial(mixture, sources, streams=streams, **how), Counter()
    for each in sources.values():
        once.update(each.ids())
    first = run(make(max_passes=1), ranks=2)
    assert first.counted() == once
    assert run(make(max_passes=1), first.states[-1]).steps == []
    more = run(make(max_passes=2), first.states[-1], ranks=3)
    assert more.counted() == once
    assert [each.passes for each in more.stats.sources.values()] == [2, 2, 2]


@pytest.mark.parametrize(
    ("rise", "streams"),
    [("phase", None), ("phase", 8), ("resume", None), ("resume", 8), ("function", 8)],
)
def test_a_source_whose_weight_rises_gets_a_cache_to_match(sources, rise, streams):
    def make(**options):
        datasets = {name: cd.open_dataset(sources[name].folder, pretrain()) for name in "ab"}
        return cd.ChunkLoader(cd.CombinedDataset(datasets, **options), 4, streams=streams)

    low, high, state = {"a": 99, "b": 1}, {"a": 1, "b": 99}, None
    if rise == "phase":
        options = {"phases": [{"tokens": 128, "weights": each} for each in (low, high)]}
    elif rise == "function":
        options = {"cycle": True, "weights": lambda step: high if step > 1 else low}
    else:
        state = run(partial(make, cycle=True, weights=low), steps=2).states[-1]
        assert caches(state)[1] <= 4 << 20
        options = {"cycle": True, "weights": high}
    assert caches(run(partial(make, **options), state, 4).states[-1])[1] > 30 << 20


@pytest.mark.parametrize("streams", [None, 4])
def test_stats_give_each_sources_tokens_and_targets(sources, streams):
    make = mixture(sources, streams=streams, phases=PHASES)
    first = run(make, steps=9, ranks=2)
    rest = run(make, first.states[-1], ranks=3)
    tokens, targets = Counter(), Counter()
    for batch in (batch for step in first.steps + rest.steps for batch in step):
        columns = batch["source_ids"], batch["segment_ids"], batch["labels"]
        for source, segments, labels in zip(*columns, strict=True):
            tokens["abc"[source]] += np.count_nonzero(segments)
            targets["abc"[source]] += sum(label != -100 for label in labels[1:])
    stats, flat = rest.stats, rest.stats.flat()
    assert {name: each.tokens for name, each in stats.sources.items()} == tokens
    assert {name: each.targets for name, each in stats.sources.items()} == targets
    assert (flat["sources/b/tokens"], flat["targets"]) == (tokens["b"], targets.total())
    assert {"wait_seconds", "slowest_rank", "steps"} < flat.keys()
    assert {type(value) for value in flat.values()} == {int, float}


@pytest.mark.parametrize("streams", [None, 3])
def test_stats_name_the_rank_that_the_others_wait_for(streams):
    def slow(sample):
        time.sleep(0.01)
        return sample

    transforms = iter([None, slow, None])

    def make():
        options = {"streams": streams, "transform": next(transforms), "cache_samples": 10}
        return cd.load(ListReader([10] * 12), batch_size=5, **options)

    def work(loader):
        assert loader.stats.wait_seconds == 0
        start = time.monotonic()
        list(loader)
        return loader.stats, time.monotonic() - start

    for stats, seconds in on_ranks(3, make, work):
        assert stats.slowest_rank == 1
        assert 0.1 < stats.wait_seconds <= seconds


@pytest.mark.parametrize("streams", [None, 4])
@pytest.mark.parametrize("method", ["stratified", "per_stream"])
@pytest.mark.parametrize("limit", [0.3, 2.5])
def test_max_passes_may_end_inside_a_pass_which_goes_on_if_it_is_raised(
    sources, streams, method, limit
):
    how = {"cycle": True, "weights": [1, 1, 1], "streams": streams, "batching_method": method}
    make, ids = partial(mixture, sources, **how), sources["b"].ids()
    limits = {"a": 1, "b": limit, "c": 1}
    with pytest.warns(cd.ChunkDataWarning, match=f"'b' has reached max_passes={limit}"):
        first = run(make(6, max_passes=limits))
    seen = first.counted()
    assert {seen[n] for n in ids} == {int(limit), int(limit) + 1}
    assert sum(seen[n] for n in ids) / len(ids) == pytest.approx(limit, abs=0.05)
    own = first.stats.sources["b"]
    assert own.passes + own.progress == pytest.approx(limit, abs=0.03)
    assert run(make(2, max_passes=limits), ranks=3).rows() == first.rows()
    for step in range(3, len(first.steps), 7):
        assert run(make(6, max_passes=limits), first.states[step]).steps == first.steps[step:]
    seen += run(make(max_passes=limits | {"b": 3}), first.states[-1]).counted()
    assert {seen[n] for n in ids} == {3}


def test_stats_give_the_passes_of_a_small_source_and_what_a_transform_drops(tmp_path):
    for name in "ab":
        Shards(tmp_path / name).write("0.jsonl", [7] * 100)  # a row each

    def every_other(sample):
        return sample if int(sample["text"][:6]) % 14 == FIRST_ID % 14 else None

    datasets = {
        "a": cd.open_dataset(tmp_path / "a", pretrain(8)),
        "b": cd.open_dataset(tmp_path / "b", pretrain(8), transform=every_other),
    }
    phases = [{"tokens": 347 * 8, "weights": {"a": 1}}, {"tokens": "1M", "weights": {"b": 1}}]
    loader = cd.ChunkLoader(cd.CombinedDataset(datasets, phases=phases, max_passes={"b": 2}), 1)
    list(loader)
    assert re.search(r"'a': .* 3\.47 passes", str(loader.stats))
    assert loader.stats.left_out == {"transform": 100}


@pytest.mark.parametrize("adapt", [False, True])
def test_a_changed_transform_of_an_idle_source_is_refused_at_the_load(sources, adapt):
    def make(transform):
        datasets = {
            "a": cd.open_dataset(sources["a"].folder, pretrain(), transform=transform),
            "b": cd.open_dataset(sources["b"].folder, pretrain()),
            "c": cd.open_dataset(sources["c"].folder, pretrain()),
        }
        return cd.ChunkLoader(cd.CombinedDataset(datasets, phases=PHASES), 4)

    state = run(partial(make, dict), steps=20).states[-1]
    make(dict).load_state_dict(state, adapt=adapt)
    changed = make(lambda sample: {"text": sample["text"] + " 5"})
    with pytest.raises(
        cd.ChunkDataError, match=r"The source 'a': .* transform or task has changed"
    ):
        changed.load_state_dict(state, adapt=adapt)
    assert changed.step == 0
    changed.load_state_dict(state, force_override_state_dict=True)
    assert len(list(changed)) == 51


def test_adapt_tells_of_other_weights(sources):
    state = run(mixture(sources, cycle=True, weights=[1, 1, 1]), steps=3).states[-1]
    for weights, account in ([2, 2, 2], "Nothing has changed"), ([1, 2, 1], "The weights, phases"):
        loader = mixture(sources, cycle=True, weights=weights)()
        assert str(loader.load_state_dict(state, adapt=True)).startswith(account)
