"""`plan`, against the runs that it plans."""

import gzip
import json
import random
import re
from collections import Counter
from dataclasses import asdict
from itertools import islice
from xml.etree import ElementTree

import numpy as np
import pytest

import chunkdata as cd
from tests.support.data import write_jsonl
from tests.support.ranks import on_ranks
from tests.support.recipes import (
    RECIPE,
    run_cli,
    write_shard,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*max_passes")


@pytest.mark.parametrize("flags", [[], ["--exact"]])
def test_the_plan_says_what_the_run_then_does(write, flags):
    path = write(RECIPE)
    plan = run_cli("plan", path, "--global-batch=8", "--json", *flags).json
    loader, last_of_code = cd.load_recipe(path, batch_size=8), 0
    for batch in loader:
        last_of_code = loader.optimizer_step - 1 if batch["source_ids"].any() else last_of_code
    assert plan["steps"] == loader.optimizer_step
    web, code = plan["sources"].values()
    assert (code["passes"], code["runs_dry"]["phase"], web["runs_dry"]) == (2, 2, None)
    assert 2 * code["tokens"] == loader.stats.sources["code"].tokens
    assert abs(code["runs_dry"]["step"] - last_of_code) <= 1
    assert abs(web["drawn"] / 16 - loader.stats.sources["web"].rows) < 8
    assert [phase["first_step"] for phase in plan["phases"]] == [0, 31]
    assert plan["phases"][0]["sources"]["web"]["drawn"] == 3200


def test_the_plan_warns_of_an_early_end_and_draws_names_as_text(write, tmp_path):
    text = RECIPE.replace("6K", "1M").replace("chunk_bytes", "max_passes: 1, chunk_bytes")
    path = write(text.replace("code:", '"<b>&\\e":'))
    result = run_cli("plan", path, "--svg", tmp_path / "chart.svg")
    assert re.search(r"warning: The run ends after about [\d.]+K of its 1M tokens", result.err)
    assert "# web   o <b>&\\x1b" in result.out
    chart = [line[6:] for line in result.out.splitlines() if line[5:6] == "|"]
    assert "".join(line[0] for line in chart) == "oo########"
    assert "".join(line[-1] for line in chart) == "##########"
    picture = ElementTree.parse(tmp_path / "chart.svg").getroot()
    assert "<b>&\\x1b" in [each.text for each in picture]
    assert [each.get("height") for each in picture if each.get("x") == "56.00"] == [
        "192.00",
        "48.00",
    ]


def test_the_plan_of_many_sources_without_phases(tmp_path):
    for number in range(12):
        write_jsonl(tmp_path / f"{number}.jsonl", [{"input_ids": [1] * 15}] * (number + 1))
    sources = {str(number): f"{number}.jsonl" for number in range(12)}
    task = {"name": "pretrain", "seq_len": 16, "eos_token_id": 0}
    (tmp_path / "recipe.json").write_text(json.dumps({"task": task, "sources": sources}))
    result = run_cli("plan", tmp_path / "recipe.json", "--global-batch=10")
    assert result.out.startswith("1.25K tokens in rows of 16, 8 steps of 10 rows")
    assert "3 others" in result.out


def test_the_plan_scales_up_a_sample_of_a_large_source(tmp_path, monkeypatch):
    monkeypatch.setattr("chunkdata.stream.estimating._PROBES", 8)  # 1 MB in place of 50
    write_shard(tmp_path / "a.jsonl", 10**6, 12_000)
    tokens = (tmp_path / "a.jsonl").read_text().count(",") + 2 * 12_000
    task = "task: {name: pretrain, seq_len: 16, eos_token_id: 0}"
    (tmp_path / "recipe.yaml").write_text(f"{task}\nsources: {{a: a.jsonl}}")
    sampled, exact = (
        run_cli("plan", tmp_path / "recipe.yaml", "--json", *flags).json["sources"]["a"]["tokens"]
        for flags in ([], ["--exact"])
    )
    assert sampled != exact == tokens
    assert sampled == pytest.approx(tokens, rel=0.03)


def test_the_plan_samples_all_along_a_sorted_compressed_file(tmp_path, monkeypatch):
    monkeypatch.setattr("chunkdata.stream.estimating._PROBES", 64)
    monkeypatch.setattr("chunkdata.stream.estimating._PROBE_BYTES", 4096)
    draw = np.random.default_rng(0).integers
    rows = [draw(1, top, 50).tolist() for top in (50_000, 100) for _ in range(8000)]
    text = "".join(f'{{"input_ids": {ids}}}\n' for ids in rows)
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(text.encode(), 1))
    task = "task: {name: pretrain, seq_len: 16, eos_token_id: 0}"
    (tmp_path / "recipe.yaml").write_text(f"{task}\nsources: {{a: a.jsonl.gz}}")
    sampled = run_cli("plan", tmp_path / "recipe.yaml", "--json").json["sources"]["a"]["tokens"]
    assert 51 * len(rows) != sampled == pytest.approx(51 * len(rows), rel=0.03)


def random_recipe(draw):
    """Its phases are so short that some end inside a step, or hold none."""
    lines = RECIPE[: RECIPE.index("  - {tokens")].replace("passes: 2", "passes: 1.5").splitlines()
    for _ in range(draw.randrange(2, 6)):
        phase = {"tokens": draw.choice([50, 1000, 3001]), "weights": {"web": 1, "code": 1}}
        phase["weights"]["web"] = draw.choice([1, 3])
        phase["global_batch"] = draw.choice([None, 5, 13])
        phase["seq_len"] = draw.choice([None, 8, 48])
        lines.append(f"  - {json.dumps(phase)}")
    return "\n".join(lines)


def steps_of(loader, changes=()):
    """For each optimizer step, its batches."""
    steps, changes = [[]], dict(changes)
    for batch in loader:
        steps[-1].append(batch)
        if loader.ends_optimizer_step:
            if loader.optimizer_step in changes:
                loader.set_weights(changes[loader.optimizer_step])
            steps.append([])
    return steps[:-1]


@pytest.mark.parametrize("seed", range(8))
def test_the_plan_has_the_steps_and_shapes_of_a_real_run(write, seed):
    path = write(random_recipe(random.Random(seed)))
    plan = cd.plan(path, global_batch=12, batch_size=3, ranks=2)
    options = {"batch_size": 3, "accumulation_steps": 2}
    loaders = []

    def make():
        loaders.append(cd.load_recipe(path, **options))
        return loaders[-1]

    ranks = on_ranks(2, make, lambda loader: (loader.estimate_steps(), steps_of(loader)))
    (estimate, first), (_, second) = ranks
    assert (plan.steps, estimate) == (len(first), sum(map(len, first)))
    drawn = Counter()
    for phase in plan.phases:
        for step in range(phase.first_step, phase.first_step + phase.steps):
            shape = phase.accumulation_steps, phase.batch_size, phase.seq_len
            assert (len(first[step]), *first[step][0]["input_ids"].shape) == shape
            sources = [
                n for each in first[step] + second[step] for n in each["source_ids"].tolist()
            ]
            assert len(sources) - sources.count(-1) == phase.global_batch
            drawn.update({n: sources.count(n) * phase.seq_len for n in (0, 1)})
    assert plan.tokens == drawn.total() == sum(each.tokens for each in plan.phases)
    for number, (name, source) in enumerate(plan.sources.items()):
        # The schedule is off by a few rows, and each pass pads its last.
        assert source.drawn == pytest.approx(drawn[number], abs=4 * 48)
        passes = loaders[0].stats.sources[name].tokens / source.tokens
        assert source.passes == pytest.approx(passes, abs=0.1)


def test_the_plan_of_a_loader_follows_its_weights_and_exclusions_and_moves_nothing(write):
    path = write(RECIPE.replace(", max_passes: 2", ""))
    loader, plain = cd.load_recipe(path, batch_size=8), cd.plan(path, batch_size=8)
    assert cd.plan(loader) == plain
    batches = list(islice(loader, 5))
    loader.set_weights({"web": 0, "code": 1})  # to the end of the phase, in step 31
    batches += islice(loader, 35)
    loader.set_weights({"web": 9, "code": 1})
    loader.exclude(["code.jsonl:2", "code.jsonl:3"])
    state, plan = loader.state_dict(), cd.plan(loader)
    assert loader.state_dict() == state
    batches += loader
    assert cd.plan(loader) == plan

    assert plan.steps == len(batches)
    rows = Counter(n for batch in batches for n in batch["source_ids"].tolist())
    drawn = [each.drawn / 16 for each in plan.sources.values()]
    assert drawn == pytest.approx([rows[0], rows[1]], abs=4)
    assert abs(drawn[1] - plain.sources["code"].drawn / 16) > 30
    assert [each.step for each in plan.weight_changes] == [5, 40]
    assert "from step 40: web 90.0%, code 10.0%" in str(plan)
    assert "code: 2 names excluded" in str(plan)
    lines = (path.parent / "code.jsonl").read_text().splitlines()[1:3]
    gone = sum(len(json.loads(line)["input_ids"]) + 1 for line in lines)
    assert plan.sources["code"].tokens == plain.sources["code"].tokens - gone


def test_the_command_prints_the_object(write):
    text = RECIPE.replace("4K,", "4K, global_batch: 10,").replace("6K,", "6K, seq_len: 64,")
    path = write(text.replace("max_passes: 2", "validation: 10%"))
    plan = cd.plan(path, global_batch=8, batch_size=2, ranks=2)
    flags = "--global-batch=8", "--batch-size=2", "--ranks=2"
    assert run_cli("plan", path, *flags).out == f"{plan}\n"
    assert run_cli("plan", path, *flags, "--json").json == asdict(plan)
    assert str(plan).startswith("10.1K tokens in rows of 16 to 64, 37 steps of 8 to 10 rows")
    assert "250 rows of 16 tokens, 10 to a step: 25 steps. A rank accumulates 3 x 2" in str(plan)
    assert "96 rows of 64 tokens, 8 to a step: 12 steps. A rank accumulates 4 x 1" in str(plan)
    assert "code: 10% is held out" in str(plan)

    unknown = cd.plan(path)
    assert [(each.first_step, each.steps) for each in unknown.phases] == [(0, 25), (25, None)]
    assert (unknown.steps, unknown.phases[0].accumulation_steps) == (None, None)
    assert "no multiple" in run_cli("plan", path, "--global-batch=9", *flags[1:]).err


def test_any_loader_with_a_task_and_an_end_has_a_plan(folder):
    def dataset(name, task=True):
        return cd.open_dataset(
            folder / name, cd.Pretrain(None, 16, eos_token_id=0) if task else None
        )

    def mixed(*args, **options):
        return cd.CombinedDataset([dataset("web"), dataset("code.jsonl")], *args, **options)

    for each in dataset("web"), mixed(), mixed([1, 1], iterate_over_all=False):
        loader = cd.ChunkLoader(each, 3, accumulation_steps=2)
        plan = cd.plan(loader)
        assert plan.steps == len(steps_of(loader))
        assert plan.tokens / 16 == pytest.approx(loader.stats.rows, abs=3)
    for each, message in [
        (mixed([1, 1], cycle=True), "has no end"),
        (mixed(lambda _: [1, 1], cycle=True), "a function for weights"),
        (dataset("web", False), "needs a task"),
    ]:
        with pytest.raises((ValueError, cd.ChunkDataError), match=message):
            cd.plan(cd.ChunkLoader(each, 3))
    with pytest.raises(ValueError, match="not a CombinedDataset"):
        cd.plan(mixed())
    with pytest.raises(TypeError, match="Did you mean 'exact'"):
        cd.plan(folder / "recipe.yaml", exat=True)
