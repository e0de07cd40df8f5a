"""`trace` and `find_steps`, against what real loaders handed out."""

import argparse
import gzip
import json
import shutil
from collections import Counter
from itertools import islice

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import chunkdata as cd
from chunkdata.tracing import progress
from tests.support.data import ListReader, NumberTokenizer, numbered_documents, write_jsonl
from tests.support.ranks import on_ranks
from tests.support.recipes import RECIPE, rows_of, run_cli, write_corpus, write_shard

pytestmark = pytest.mark.filterwarnings("ignore:.*max_passes")
TASK = cd.Pretrain(None, 16, eos_token_id=0)


@pytest.fixture
def folder(tmp_path):
    return write_corpus(tmp_path)


def recipe(folder, batch_size=8, **options):
    return cd.load_recipe(folder / "recipe.yaml", batch_size=batch_size, **options)


def record(loader, steps=None):
    """By step: its rows, and the state before it."""
    rows, states = {}, {loader.optimizer_step: loader.state_dict()}
    for batch in islice(loader, steps):
        step = loader.optimizer_step - loader.ends_optimizer_step
        rows.setdefault(step, []).extend(rows_of([batch]))
        if loader.ends_optimizer_step:
            states[step + 1] = loader.state_dict()
    return rows, states


def ids_of(traced):
    return [row["input_ids"] for row in (traced["rows"] if type(traced) is dict else traced.rows)]


def line_of(path, line):
    return json.loads(path.read_text().splitlines()[line - 1])["input_ids"]


def traced(folder, step, *flags):
    return run_cli("trace", folder / "recipe.yaml", "--global-batch=8", f"--step={step}", *flags)


def test_a_step_of_two_ranks_is_rebuilt_with_the_line_of_each_document(folder, monkeypatch):
    (first, states), (second, _) = on_ranks(
        2, lambda: recipe(folder, 2, accumulation_steps=2), record
    )
    monkeypatch.setenv("WORLD_SIZE", "2")  # as in a shell of the job
    monkeypatch.setenv("RANK", "1")
    (folder / "state.json").write_text(json.dumps(states[30]))
    for step, flags in [(0, []), (31, []), (30, ["--state", folder / "state.json"]), (78, [])]:
        result = traced(folder, step, "--json", *flags).json
        assert sorted(ids_of(result)) == sorted(first[step] + second[step])
        for row in result["rows"]:
            for origin, document in zip(row["origins"], row["documents"], strict=True):
                assert origin["source"] in origin["file"].removeprefix(str(folder))
                assert {*document["input_ids"]} <= {
                    0,
                    *line_of(folder / origin["file"], origin["line"]),
                }
    text = traced(folder, 78).out
    assert f"--- {origin['source']}: {origin['file']}, line {origin['line']}: " in text
    for step in (79, 10**12):
        assert "the run ends after 79 steps" in traced(folder, step).err


def test_tracing_inside_the_loop_changes_nothing_and_counts_skipped_steps(folder):
    expected, _ = record(recipe(folder))
    loader, seen = recipe(folder), {}
    for batch in loader:
        seen[loader.optimizer_step - 1] = rows_of([batch])
        if loader.optimizer_step == 10:
            loader.skip(5)
            before = loader.state_dict()
            for step in (3, 12, 20):
                assert ids_of(cd.trace(loader, step)) == expected[step]
            cd.find_steps(loader, "code.jsonl", 1)
            assert loader.state_dict() == before
    assert seen == {step: rows for step, rows in expected.items() if not 10 <= step < 15}


def test_steps_count_on_over_epochs_for_samples_of_any_kind():
    loader = cd.load(ListReader([5, 9, 7]), batch_size=4, streams=2, collate_fn=list)
    steps = [batch for _ in range(3) for batch in loader]
    for step in (0, 5, 6, 17):
        result = cd.trace(loader, step)
        assert ([row["sample"] for row in result.rows], result.epoch) == (steps[step], step // 6)
    assert loader.epoch == 3
    assert f"| {steps[17][0]}" in str(result)
    default = cd.load(ListReader([3, 6]), batch_size=4, collate_fn=list)
    traced = [[row["sample"] for row in cd.trace(default, step).rows] for step in range(3)]
    assert traced == list(default)


def test_an_epoch_that_the_loop_cut_short_does_not_shift_the_later_steps():
    loader, steps = cd.load(ListReader([9] * 9), batch_size=4, streams=2, collate_fn=list), []
    for epoch in range(2):
        loader.dataset.reset(epoch)
        steps += islice(loader, 6)
    for step in (3, 6, 9):
        assert [row["sample"] for row in cd.trace(loader, step).rows] == steps[step]


def test_from_a_state_the_work_does_not_grow_with_the_depth(tmp_path, monkeypatch, capsys):
    class Counting(NumberTokenizer):
        texts = 0

        def encode(self, text):
            Counting.texts += 1
            return super().encode(text)

    write_jsonl(tmp_path / "a.jsonl", [{"text": text} for text in numbered_documents([15] * 6000)])
    task, sizes = cd.Pretrain(Counting(), 16), {"cache_bytes": 8000, "chunk_bytes": 2000}
    loader = cd.load(tmp_path / "a.jsonl", task, batch_size=8, streams=2, **sizes)
    rows, states = record(loader, 700)
    loader.close()
    Counting.texts = 0
    assert ids_of(cd.trace(loader, 699, state=states[697])) == rows[699]
    assert Counting.texts < 1500
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    cd.trace(loader, 9)
    assert "Replaying" in capsys.readouterr().err


def test_states_are_taken_from_whatever_users_have(folder):
    rows, states = record(recipe(folder))
    saved = folder / "saved"
    (saved / "checkpoint-30").mkdir(parents=True)
    (saved / "a.json").write_text(json.dumps(states[10]), "utf-8-sig")
    torch.save(states[20], saved / "b.pt")
    callbacks = {"ChunkLoaderPosition": {"attributes": {"position": states[30]}}}
    trainer = saved / "checkpoint-30"
    (trainer / "trainer_state.json").write_text(json.dumps({"stateful_callbacks": callbacks}))
    (trainer / "config.json").write_text("{}")
    torch.save(argparse.Namespace(), trainer / "training_args.bin")
    evaluation = cd.load(folder / "web", TASK, batch_size=1).state_dict()
    torch.save({"model": torch.ones(3), "eval": evaluation, "data": [states[40]]}, saved / "c.ckpt")
    for step, state in [(12, "a.json"), (20, "b.pt"), (33, trainer), (41, "c.ckpt"), (5, "")]:
        assert ids_of(traced(folder, step, "--json", "--state", saved / state).json) == rows[step]

    # With another seed every state is refused, which shows the one that was chosen.
    (folder / "recipe.yaml").write_text(RECIPE.replace("seed: 7", "seed: 8"))
    for step, name in [(19, "a.json"), (20, "b.pt"), (39, "trainer_state.json"), (70, "c.ckpt")]:
        for given in ([saved], sorted(saved.iterdir())):
            assert f"{name}: The state does not fit" in traced(folder, step, "--state", *given).err

    torch.save({"args": argparse.Namespace(), "data": states[10]}, folder / "code.pt")
    (folder / "cut.json").write_text(json.dumps(states[10])[:100])
    (folder / "edited.json").write_text(json.dumps(states[10] | {"step": 3}))
    for name, message in [
        ("code.pt", "without running their code"),
        ("cut.json", "cut.json is neither whole JSON"),
        ("edited.json", "edited.json: The state is damaged"),
        ("web", "There is no loader state in"),
        ("gone.json", "No such file"),
    ]:
        result = traced(folder, 12, "--state", folder / name)
        assert (result.code, message in result.err) == (1, True), result.err


def test_a_state_from_inside_a_step_serves_the_steps_after_it(folder):
    rows, _ = record(recipe(folder))

    def five_batches(loader):
        list(islice(loader, 5))
        return loader.state_dict()

    state, _ = on_ranks(2, lambda: recipe(folder, 2, accumulation_steps=2), five_batches)
    for step in (2, 3, 9):
        assert ids_of(cd.trace(recipe(folder), step, state=state)) == rows[step]


@pytest.mark.parametrize("change", ["added", "removed", "seq_len"])
def test_a_change_of_the_run_never_gives_other_rows_silently(folder, tmp_path_factory, change):
    old_rows, old = record(recipe(folder), 15)
    before = shutil.copytree(folder, tmp_path_factory.mktemp("old") / "run")
    if change == "added":
        write_shard(folder / "web" / "4.jsonl", 40_001)
    elif change == "removed":
        (folder / "web" / "1.jsonl").unlink()
    else:
        (folder / "recipe.yaml").write_text(RECIPE.replace("seq_len: 16", "seq_len: 32"))
    loader = recipe(folder)
    loader.load_state_dict(old[10], adapt=True)
    rows, new = record(loader, 10)
    today, states = recipe(folder), [old[5], old[10], new[15]]

    with pytest.raises(cd.ChunkDataError, match=r"changed since .* at step 10: web: .*adapt=True"):
        cd.trace(today, 12, state=states)
    assert ids_of(cd.trace(today, 12, state=states, adapt=True)) == rows[12] != old_rows[12]
    assert ids_of(cd.trace(today, 17, state=states)) == rows[17]
    assert ids_of(cd.trace(recipe(before), 7, state=states)) == old_rows[7]
    with pytest.warns(cd.ChunkDataWarning, match="only for steps before that change"):
        assert ids_of(cd.trace(recipe(before), 12, state=states)) == old_rows[12]
    # From the start, only a later state can tell. The loader's own is one.
    for given, state in [(today, new[15]), (loader, None)]:
        with pytest.raises(cd.ChunkDataError, match="did not get from the start to"):
            cd.trace(given, 7, state=state)
    with pytest.raises(cd.ChunkDataError, match="at step 10, a given state still has the old"):
        cd.trace(today, 7, state=states, adapt=True)


@pytest.mark.parametrize("edit", [("web: 0.8", "web: 0.1"), ("4K", "1400")])
def test_a_change_of_weights_or_phases_never_gives_other_rows_silently(folder, edit):
    old_rows, old = record(recipe(folder), 15)
    (folder / "recipe.yaml").write_text(RECIPE.replace(*edit))
    loader = recipe(folder)
    loader.load_state_dict(old[10])
    rows, new = record(loader, 10)
    today, states = recipe(folder), [old[10], new[15]]

    with pytest.raises(cd.ChunkDataError, match="at step 10: The weights, phases"):
        cd.trace(today, 12, state=states)
    assert ids_of(cd.trace(today, 12, state=states, adapt=True)) == rows[12] != old_rows[12]
    assert ids_of(cd.trace(today, 17, state=states)) == rows[17]
    with pytest.raises(cd.ChunkDataError, match="weights or phases changed at step 10"):
        cd.trace(loader, 7)


def test_a_wrong_global_batch_is_noticed(folder):
    _, states = record(recipe(folder), 10)
    with pytest.raises(cd.ChunkDataError, match="5 steps had 40 rows, and not 4 each"):
        cd.trace(recipe(folder), 7, state=[states[5], states[10]], global_batch=4)
    with pytest.warns(cd.ChunkDataWarning, match="had 8 rows, not 4"):
        cd.trace(recipe(folder), 7, state=states[5], global_batch=4)


def mixtures(folder):
    sizes = {"cache_bytes": 8000, "chunk_bytes": 2000}
    web, code = (cd.open_dataset(folder / name, TASK, **sizes) for name in ("web", "code.jsonl"))
    both = {"web": web, "code": code}
    return {
        "phases": lambda: recipe(folder).dataset,
        "one source": lambda: web,
        "once": lambda: cd.CombinedDataset(both),
        "endless": lambda: cd.CombinedDataset(both, [3, 1], cycle=True),
        "by step": lambda: cd.CombinedDataset(both, lambda step: [9, step % 3], cycle=True),
        "per_stream": lambda: cd.CombinedDataset(
            both, [3, 1], cycle=True, batching_method="per_stream"
        ),
    }


@pytest.mark.parametrize(
    "kind", ["phases", "one source", "once", "endless", "by step", "per_stream"]
)
def test_find_gives_the_steps_in_which_the_tokens_arrived(folder, kind):
    loader = cd.ChunkLoader(mixtures(folder)[kind](), 8, streams=5)
    rows, states = record(loader, 250)
    places = [("web/1.jsonl", 1), ("web/2.jsonl", 57), ("web/3.jsonl", 100), ("web/0.jsonl", None)]
    for name, line in places + [("code.jsonl", 33)] * (kind != "one source"):
        lines = [line] if line else range(1, 101)
        tokens = {token for each in lines for token in line_of(folder / name, each)}
        arrived = {step: [n for r in own for n in r if n in tokens] for step, own in rows.items()}
        for options in ({}, {"state": states[20]}, {"start": 7, "stop": len(rows)}):
            _, steps, searched = cd.find_steps(loader, name, line, **options)
            expected = {step for step in searched if arrived.get(step)}
            assert expected <= {*steps}
            # A row may begin with nothing of a document but its end.
            for step in (rows.keys() & steps) - expected:
                assert any(row[0] == 0 for row in rows[step])
            assert len(rows.keys() & steps) <= len(expected) + 2
            if not options:  # It has gone on until all of it had come, or the run was over.
                counts = Counter(token for step in steps for token in arrived.get(step, ()))
                assert counts.keys() == tokens or searched.stop >= len(rows) - 1


def test_find_tokenizes_no_other_source_and_ends_on_an_endless_mixture(folder, monkeypatch):
    read = Counter()

    def source(name):
        def transform(sample):
            read[name] += 1
            return None if sample["input_ids"][0] == 1 else sample

        return cd.open_dataset(folder / name, TASK, transform=transform)

    both = {"web": source("web"), "code": source("code.jsonl")}
    loader = cd.ChunkLoader(cd.CombinedDataset(both, [1, 1], cycle=True), 8, streams=2)
    assert cd.find_steps(loader, "code.jsonl", 5).steps
    assert not read["web"]
    assert cd.find_steps(loader, "web/0.jsonl", 1).steps == []  # It is dropped in every pass.
    loader = cd.ChunkLoader(cd.CombinedDataset(both, [0, 1], cycle=True), 8, streams=2)
    assert cd.find_steps(loader, "web/0.jsonl").steps == []
    loader = cd.ChunkLoader(cd.CombinedDataset(both, lambda _: [0, 1], cycle=True), 8, streams=2)
    monkeypatch.setattr("chunkdata.tracing.finding._IDLE_STEPS", 100)
    with pytest.warns(cd.ChunkDataWarning, match="has had no row since step 0"):
        assert cd.find_steps(loader, "web/0.jsonl").steps == []


def test_find_on_the_command_line_in_other_formats(tmp_path):
    documents = [{"input_ids": [number] * 15} for number in range(1, 41)]
    write_jsonl(tmp_path / "a.jsonl.gz", documents[:20], gzip.open)
    pq.write_table(pa.Table.from_pylist(documents[20:]), tmp_path / "b.parquet", row_group_size=6)
    task = "task: {name: pretrain, seq_len: 16, eos_token_id: 0}"
    (tmp_path / "recipe.yaml").write_text(f"{task}\nsources: {{a: a.jsonl.gz, b: b.parquet}}")
    rows, _ = record(recipe(tmp_path))
    step_of = {row[0]: step for step, own in rows.items() for row in own}

    def find(place, *flags):
        return run_cli(
            "trace", tmp_path / "recipe.yaml", "--global-batch=8", "--find", place, *flags
        )

    assert find("b.parquet:13", "--json").json["steps"][0] == step_of[34]
    assert (
        f"a.jsonl.gz:7 is in step {step_of[7]}."
        in find(f"{tmp_path}/a.jsonl.gz:7", "--until=5").out
    )
    assert "is in steps 0-4." in find("a.jsonl.gz").out
    assert "The last before it begins at line 20" in find("a.jsonl.gz:21").err
    assert "Did you mean 'b.parquet'" in find("b.parqet").err
    assert run_cli("trace", tmp_path / "recipe.yaml", "--global-batch=8").code == 2


def test_find_follows_a_source_that_had_dropped_out_and_may_now_go_on(folder):
    _, states = record(recipe(folder), 75)
    (folder / "recipe.yaml").write_text(
        RECIPE.replace("passes: 2", "passes: 3").replace("6K", "12K")
    )
    loader = recipe(folder)
    loader.load_state_dict(states[75])
    assert loader.stats.sources["code"].passes == 2
    rows, _ = record(loader)
    token = line_of(folder / "code.jsonl", 9)[0]
    (step,) = [step for step, own in rows.items() if any(token in row for row in own)]
    found = cd.find_steps(recipe(folder), "code.jsonl", 9, state=states[75], adapt=True)
    assert step in found.steps


@pytest.mark.parametrize(
    "options",
    [
        {"cycle": True, "weights": [3, 1]},
        {"phases": [{"tokens": "1M", "weights": {"0": 3, "1": 1}}]},
    ],
)
def test_a_run_that_max_passes_ended_with_a_short_step_is_traced_with_its_states(tmp_path, options):
    def make_loader():
        sources = [cd.open_dataset(path, TASK) for path in paths]
        return cd.ChunkLoader(cd.CombinedDataset(sources, max_passes=1, **options), 8)

    samples = [{"input_ids": [*range(15 * n + 1, 15 * n + 16), 0]} for n in range(43)]
    paths = [write_jsonl(tmp_path / f"{n}.jsonl", samples[n::2]) for n in (0, 1)]
    rows, states = record(loader := make_loader())
    assert (len(rows), loader.stats.rows) == (6, 43)
    for given in [states[3], states[6]], [states[3], loader.state_dict()], [*states.values()]:
        for step in 1, 4, 5:
            traced = ids_of(cd.trace(make_loader(), step, state=given))
            assert traced == rows[step][: 3 if step == 5 else 8]
