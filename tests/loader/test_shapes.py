"""Phases with a `global_batch` and a `seq_len` of their own."""

from collections import Counter
from itertools import islice

import pytest

import chunkdata as cd
from tests.support.changes import pretrain
from tests.support.data import NumberTokenizer, write_jsonl
from tests.support.ranks import on_ranks
from tests.support.resume import check_restore_at_every_step
from tests.support.steering import ids_in, make_sources, mixture, steered, traced, unpadded

pytestmark = pytest.mark.filterwarnings("ignore::chunkdata.ChunkDataWarning")

BOTH = {"a": 2, "b": 1}
PHASES = [
    {"tokens": 16 * 10, "global_batch": 3, "weights": {"a": 1}},
    {"tokens": 16 * 30, "global_batch": 7, "weights": BOTH},
    {"tokens": 48 * 12, "global_batch": 5, "seq_len": 48, "weights": BOTH},
    {"tokens": 8 * 40, "global_batch": 11, "seq_len": 8, "weights": {"b": 1}},
]
# A step is of the phase in which it begins: 192, 640, 1360 and 1536 tokens.
SHAPES = [(3, 16)] * 4 + [(7, 16)] * 4 + [(5, 48)] * 3 + [(11, 8)] * 2


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return make_sources(tmp_path_factory.mktemp("data"), a=200, b=80)


@pytest.fixture(scope="module")
def unbroken(sources):
    return steered(mixture(sources, phases=PHASES))


def test_each_step_has_the_shape_and_the_sources_of_its_phase(unbroken):
    steps = unbroken[0].values()
    assert [(len(rows), *{len(row) for _, row in rows}) for rows in steps] == SHAPES
    assert [{n for n, _ in rows} for rows in steps] == [{0}] * 4 + [{0, 1}] * 7 + [{1}] * 2


@pytest.mark.parametrize(("ranks", "size", "group"), [(1, 1, 1), (2, 3, 5), (3, 2, 1), (4, 64, 2)])
def test_any_layout_gives_the_same_steps(sources, unbroken, ranks, size, group):
    make = mixture(sources, size, group, phases=PHASES)
    assert steered(make, ranks=ranks)[0] == unbroken[0]

    def work(loader):
        assert loader.sets_accumulation
        found = [
            (
                b["input_ids"].shape,
                loader.batches_left_in_step,
                b["num_items_in_batch"],
                b["labels"],
            )
            for b in loader
        ]
        assert loader.estimate_steps() == len(found)
        return found

    found, targets, shapes = on_ranks(ranks, make, work), 0, iter(SHAPES)
    for batches in zip(*found, strict=True):
        (rows, length), left, count, _ = batches[0]
        assert rows <= max(1, min(size, size * 16 // length))
        targets += sum(int((each[3] != -100).sum()) for each in batches)
        if not left:
            assert (length, float(count) * ranks) == (next(shapes)[1], pytest.approx(targets))
            targets = 0
    assert next(shapes, None) is None


def test_a_resume_at_any_step_on_other_ranks_goes_on_alike(sources, unbroken):
    steps, states = unbroken
    for step, state in states.items():
        found, _ = steered(mixture(sources, 2, phases=PHASES), state=state, ranks=1 + step % 3)
        assert found == {n: rows for n, rows in steps.items() if n >= step}


def test_a_resume_inside_a_step_goes_on_alike(sources):
    check_restore_at_every_step(lambda size: mixture(sources, size, phases=PHASES)(), 2, 2)


@pytest.mark.parametrize(
    ("options", "workers"), [({}, 0), ({}, 1), ({"packing": "best_fit"}, 0), ({"stride": 12}, 0)]
)
def test_no_token_is_lost_or_repeated_at_a_boundary(sources, options, workers):
    lengths = [16, 40, 8, 16, 64]
    phases = [{"tokens": 300, "seq_len": n, "weights": {"a": 1}} for n in lengths]
    phases[-1]["tokens"] = "1M"
    dataset = cd.open_dataset(sources["a"].folder, pretrain(**options), chunk_bytes=1500)
    run = cd.CombinedDataset({"a": dataset}, phases=phases, max_passes=1)
    seen, widths = Counter(), []
    with cd.ChunkLoader(run, 2, streams=3, num_workers=workers) as loader:
        for batch in loader:
            widths.append(batch["input_ids"].shape[1])
            seen.update(batch["input_ids"][batch["segment_ids"] > 0].tolist())
        assert loader.stats.tokens == len(sources["a"].ids()) + 200
    del seen[0]
    assert seen.keys() == set(sources["a"].ids())
    assert "stride" in options or set(seen.values()) == {1}
    assert [n for n, after in zip(widths, [*widths[1:], 0], strict=True) if n != after] == lengths


def test_a_phase_with_only_a_length_keeps_the_loaders_global_batch(sources):
    phases = [{"tokens": 192, "weights": BOTH}, {"tokens": 768, "seq_len": 64, "weights": BOTH}]
    loader = mixture(sources, 3, 2, phases=phases)()
    found = [(*batch["input_ids"].shape, loader.ends_optimizer_step) for batch in loader]
    assert (
        found == [(3, 16, False), (3, 16, True)] * 2 + ([(1, 64, False)] * 5 + [(1, 64, True)]) * 2
    )


def test_a_length_that_is_edited_at_a_resume_holds_at_once(sources):
    def phases(length):
        return [{"tokens": "1M", "seq_len": length, "weights": BOTH}]

    first, states = steered(mixture(sources, phases=phases(32), max_passes=1), until=5)
    rest, _ = steered(mixture(sources, phases=phases(24), max_passes=1), state=states[5])
    assert {len(row) for rows in rest.values() for _, row in rows} == {24}
    assert ids_in(first | rest) == Counter(sources["a"].ids() + sources["b"].ids())


def test_a_step_that_has_begun_keeps_its_shape(sources):
    loader = mixture(sources, 1, phases=PHASES)()
    next(iter(loader))
    same, other = (mixture(sources, 1, phases=PHASES[n:])() for n in (0, 1))
    same.load_state_dict(loader.state_dict())
    assert same.batches_left_in_step == loader.batches_left_in_step == 2
    with pytest.raises(cd.ChunkDataError, match="global_batch is 3 in the state but 7 here"):
        other.load_state_dict(loader.state_dict())


def test_skip_and_peek_cross_a_boundary(sources, unbroken):
    def make():
        return mixture(sources, phases=PHASES)()

    loader = make()
    loader.skip(8)
    assert loader.peek()["input_ids"].shape[1] == 48
    loader = make()
    batches = iter(loader)
    list(islice(batches, 2))
    loader.skip(7)
    assert (loader.optimizer_step, loader.stats.rows) == (9, 6)
    assert loader.stats.left_out["skipped_rows"] == 2 * 3 + 4 * 7 + 5
    found, _ = steered(make, state=loader.state_dict())
    assert found == {n: rows for n, rows in unbroken[0].items() if n >= 9}


def test_trace_gives_every_step(sources, unbroken):
    (steps, states), loader = unbroken, mixture(sources, 1, phases=PHASES)()
    for step, rows in steps.items():
        assert traced(loader, step) == unpadded(rows)
        assert traced(loader, step, state=[states[5], states[10]]) == unpadded(rows)
    with pytest.raises(cd.ChunkDataError, match="ends after 13 steps"):
        cd.trace(loader, 13)
    origin = cd.trace(loader, 12).rows[0]["origins"][0]
    assert 12 in cd.find_steps(loader, origin["file"], origin["line"], stop=13).steps


def test_a_source_of_a_later_phase_is_judged_at_that_phases_length():
    def make(length):
        rows = [{"input_ids": [5] * 30, "labels": [-100] * 20 + [5] * 10}] * 20
        chats = cd.open_dataset(rows, cd.SFT(None, 16))
        text = cd.open_dataset([{"text": "1 2 3"}] * 50, cd.Pretrain(NumberTokenizer(), 16))
        phases = [{"tokens": 64, "weights": {"text": 1}}]
        phases += [{"tokens": 128, "seq_len": length, "weights": {"chats": 1}}]
        return cd.ChunkLoader(cd.CombinedDataset({"text": text, "chats": chats}, phases=phases), 2)

    loader = make(32)
    assert [batch["input_ids"].shape[1] for batch in loader] == [16] * 2 + [32] * 4
    assert not loader.stats.left_out
    with pytest.raises(cd.ChunkDataError, match="seq_len=20"):
        iter(make(20))


class Own(cd.TokenTask):
    seq_len = 16

    def encode(self, sample):
        yield {"input_ids": [1, 2]}


@pytest.mark.parametrize(
    ("task", "shape", "message"),
    [
        (pretrain(), {"global_batch": 0}, "global_batch must be a whole number"),
        (pretrain(), {"seq_len": 1.5}, "seq_len must be a whole number"),
        (pretrain(stride=8), {"seq_len": 8}, "overlap by 8 tokens"),
        (Own(), {"seq_len": 32}, "a task of your own"),
    ],
)
def test_a_shape_that_cannot_be_is_refused_at_once(task, shape, message):
    with pytest.raises(ValueError, match=message):
        phases = [{"tokens": 99, "weights": {"a": 1}} | shape]
        cd.CombinedDataset({"a": cd.open_dataset([{"text": "1"}], task)}, phases=phases)


def test_trace_takes_the_last_state_of_a_run_that_max_passes_has_ended(sources):
    phases = [{"tokens": "1M", "global_batch": 11, "weights": dict.fromkeys(sources, 1)}]
    make = mixture(sources, phases=phases, max_passes=1)
    steps, states = steered(make)
    assert len(steps[max(steps)]) < 11
    assert traced(make(), 2, state=states[max(states)]) == unpadded(steps[2])


@pytest.mark.parametrize("pack", [True, False])
@pytest.mark.parametrize("kind", [cd.SFT, cd.Preference])
def test_the_tasks_collate_serves_a_collate_fn_at_any_length(tmp_path, kind, pack):
    rows = [
        {"prompt": "Hi", "chosen": "yes " * (1 + n * 7 % 60), "rejected": "No"} for n in range(60)
    ]
    task = kind("openai-community/gpt2", 48, renderer="plain", pack=pack, overflow="drop")
    phases = [{"tokens": 600, "seq_len": n, "weights": {"0": 1}} for n in (100, 44)]
    data = cd.CombinedDataset(
        [cd.open_dataset(write_jsonl(tmp_path / "a.jsonl", rows), task)], phases=phases
    )
    own = list(cd.ChunkLoader(data, 1))
    data.reset(0)
    collated = list(cd.ChunkLoader(data, 1, collate_fn=lambda items: task.collate(items)))
    assert max(each["input_ids"].shape[1] for each in own) > 48
    for one, other in zip(own, collated, strict=True):
        ids, others = (each["input_ids"][each["segment_ids"] > 0] for each in (one, other))
        assert ids.tolist() == others.tolist()
