"""Recipes."""

import json
import os
import re
from collections import Counter

import pytest
import zstandard as zstd

import chunkdata as cd
from chunkdata.tokenizing import tokenizer as tokenizing
from tests.support.data import real_tokens, write_jsonl
from tests.support.ranks import on_ranks
from tests.support.recipes import (
    CODE,
    RECIPE,
    rows_of,
    run_cli,
    save_bytewise,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*max_passes")


def all_rows(path):
    return rows_of(cd.load_recipe(path, batch_size=8))


def test_a_recipe_is_the_mixture_that_python_would_build(folder, write, tmp_path, monkeypatch):
    task = cd.Pretrain(None, 16, eos_token_id=0)
    sources = {
        "web": cd.open_dataset(folder / "web", task, seed=7, cache_bytes=8000, chunk_bytes=2000),
        "code": cd.open_dataset(folder / "code.jsonl", task, seed=7),
    }
    phases = [
        {"tokens": 4000, "weights": {"web": 0.8, "code": 0.2}},
        {"tokens": 6000, "weights": {"web": 0.5, "code": 0.5}},
    ]
    mixture = cd.CombinedDataset(sources, phases=phases, max_passes={"code": 2}, seed=7)
    monkeypatch.chdir(tmp_path)
    path = os.path.relpath(write(RECIPE))
    assert all_rows(path) == rows_of(cd.ChunkLoader(mixture, 8, streams=5))

    loader = cd.load_recipe(write(RECIPE.replace("streams: 5", "")), batch_size=2)
    assert (loader.streams, loader.rewind) == (None, False)
    with pytest.raises(TypeError, match=r"no option 'seed'.* goes in the recipe"):
        cd.load_recipe(path, batch_size=2, seed=1)


def test_a_recipe_means_the_same_however_it_is_typed_and_saved(write):
    expected = all_rows(write(RECIPE))
    for old, new in [
        *(("4K", each) for each in ["4000", "4e3", "4.0E+3", "4_000", "0.004M", "'4 k'", "04000"]),
        ("{web: 0.8, code: 0.2}", "{code: 20%, web: '80 %'}"),
        ("{web: 0.8, code: 0.2}", "{web: 8e-1, code: .2}"),
        ("{web: 0.5, code: 0.5}", "{<<: {web: &half 1, code: 9}, code: *half}"),
        ("seed: 7\nstreams: 5", "seed: &twice 7\nstreams: &twice 5"),
        ("seed: 7", "seed: 007  # not octal"),
        ("code:", "no:"),
        ("web/*.jsonl", "./web/../web/{0..3}.jsonl"),
        ("code.jsonl,", "[code.jsonl], shuffle: yes,"),
        ("\n", "\r\n"),
        ("task:", "---\ntask:"),
    ]:
        assert old in RECIPE
        assert all_rows(write(RECIPE.replace(old, new))) == expected, new
    for encoding in ("utf-8-sig", "utf-16"):
        assert all_rows(write(RECIPE, encoding)) == expected


@pytest.mark.parametrize(
    ("old", "new", "line", "message"),
    [
        ("phases:", "phase:", 7, "no key 'phase'. Did you mean 'phases'"),
        ("seq_len", "seqlen", 1, "Did you mean 'seq_len'"),
        ("pretrain", "pretraining", 1, "no task 'pretraining'. Did you mean 'pretrain'"),
        ("max_passes", "max_pases", 6, "Did you mean 'max_passes'"),
        ("max_passes: 2", "text_feild: a", 6, "Did you mean 'text_field'"),
        ("tokens: 6K", "token: 6K", 9, "Did you mean 'tokens'"),
        ("code: 0.5", "cod: 0.5", 9, "no source 'cod'. Did you mean 'code'"),
        ("sources:", "sources:\n  books: web/0.jsonl", 5, "No phase uses the source 'books'"),
        ("streams: 5", "seed: 5", 3, "'seed' is given on line 2 already"),
        ("code: 0.5", "web: 0.5", 9, "'web' is given on line 9 already"),
        ("seq_len: 16, ", "", 1, "task lacks 'seq_len'"),
        ("paths: code.jsonl, ", "", 6, "code lacks 'paths'"),
        ("4K", "4,000", 8, "no comma in a number"),
        ("0.8", "0,8", 8, "no comma in a number"),
        ("web: 0.8", "web:0.8", 8, "space after each colon"),
        ("4K", "4.000", 8, "no point between its thousands"),
        ("4K", "4KB", 8, "like 2000000, 2e6 or 2M, not '4KB'"),
        ("4K", "1.5", 8, "whole number"),
        ("4K", "1e999999999", 8, "whole number"),
        ("seq_len: 16", "seq_len: 8k", 1, "written out in digits, not '8k'"),
        ("seq_len: 16", "seq_len: 1", 1, "seq_len must be a whole number of at least 2"),
        ("0.8", "80%", 8, "must all have the sign"),
        ("0.8, code: 0.2", "80%, code: 30%", 8, "add up to 100%"),
        ("0.8, code: 0.2", "0, code: 0", 8, "all 0"),
        *(("0.8", each, 8, "a weight such as") for each in ["-1", ".nan", ".inf", "yes", "1:30"]),
        *(("passes: 2", f"passes: {each}", 6, "above 0, such as") for each in ["0", "-1", "two"]),
        ("max_passes: 2", "fim_rate: half", 6, "a number such as 0.5"),
        ("max_passes: 2", "\n    fim_rate: 50", 7, "from 0 to 1"),
        ("max_passes: 2", "exclude: cod.jsonl:1", 6, "Did you mean 'code.jsonl'"),
        ("max_passes: 2", "exclude: [code.jsonl:1,\n  code.jsonl:61]", 7, "No document begins"),
        ("max_passes: 2", "exclude: web/0.jsonl:1", 6, "This source has no file web/0.jsonl"),
        ("max_passes: 2", "exclude: 'web: code.jsonl:1'", 6, "a file of the source 'web'"),
        ("max_passes: 2", "\n    exclude: gone.txt", 7, "gone.txt cannot be read"),
        ("6K", "6K, global_batch: 0", 9, "whole number of at least 1"),
        ("6K", "6K, global_batch: 4M", 9, "written out in digits, not '4M'"),
        ("6K", "6K, seq_len: 1", 9, "whole number of at least 2"),
        ("6K", "6K, batch_size: 4", 9, "Pass batch_size to load_recipe"),
        ("2}\nphases:\n  - {", "2, stride: 4}\nphases:\n  - {seq_len: 8, ", 8, "overlap by 12"),
        ("max_passes: 2", "shuffle: nope", 6, "true or false"),
        ("max_passes: 2", "\n    packing: tight", 7, "packing must be one of"),
        ("max_passes: 2", "\n    format: xml", 7, "format must be one of"),
        ("max_passes: 2", "storage_options: anon", 6, "must be keys with values, not 'anon'"),
        ("max_passes: 2", "isolate_documents: no", 5, "'web' and 'code' .* cannot share a batch"),
        ("max_passes: 2", "seq_len: 32", 4, "one seq_len"),
        ("code.jsonl", "gone.jsonl", 6, "No file is at or matches .*gone.jsonl"),
        ("code.jsonl", "*.jsonl", 6, "put quotes around"),
        ("  code:", "\tcode:", 6, "Indent with spaces"),
        ("streams: 5", "streams: 99999999999", 3, "at most"),
        ("streams: 5", "batch_size: 5", 3, "Pass batch_size to load_recipe"),
        ("seq_len", "trust_remote_code: true, seq_len", 1, "data, never code"),
        ("max_passes: 2", "transform: os.getcwd", 6, "data, never code"),
        ("seed: 7", "seed: !!python/object/apply:os.getpid []", 2, "never code"),
        ("phases:", "---\nphases:", 8, "second document"),
        (RECIPE[RECIPE.index("phases") :], "", 6, "max_passes needs phases"),
        (RECIPE, "", 1, "must be keys with values, not empty"),
        ("seed: 7", "seed: &a [*a]", 2, "No &a is complete"),
        pytest.param("seed: 7", "seed: " + "[" * 100_000, 2, "deeper than 20", id="deep"),
        pytest.param(
            "seed: 7",
            "seed: [&a0 x" + "".join(f", &a{n + 1} [{f'*a{n}, ' * 30}]" for n in range(15)) + "]",
            2,
            "aliases written out",
            id="aliases",
        ),
    ],
)
def test_a_mistake_is_named_with_its_line(write, old, new, line, message):
    assert old in RECIPE
    path = write(RECIPE.replace(old, new))
    with pytest.raises(
        cd.ChunkDataError, match=f"^{re.escape(str(path))}, line {line}: .*{message}"
    ):
        cd.load_recipe(path, batch_size=1)


def test_a_file_that_is_too_large_or_not_utf_8_is_refused(write, monkeypatch):
    with pytest.raises(cd.ChunkDataError, match="larger than 1,048,576 bytes"):
        cd.load_recipe(write(RECIPE + "#" * 2**20), batch_size=1)
    with pytest.raises(cd.ChunkDataError, match="line 10: This is not text in UTF-8"):
        cd.load_recipe(write(RECIPE + "# café\n", "cp1252"), batch_size=1)
    monkeypatch.setattr("chunkdata.recipe.reading._MOST_VALUES", 30)
    with pytest.raises(cd.ChunkDataError, match="line 6: The file has more than 30 keys"):
        cd.load_recipe(write(RECIPE), batch_size=1)


def test_without_phases_everything_arrives_once(folder, write):
    text = "task: {name: pretrain, seq_len: 16, eos_token_id: 0}\nsources: {a: web, b: code.jsonl}"
    loader = cd.load_recipe(write(text), batch_size=8)
    lines = [line for path in folder.glob("**/*.jsonl") for line in path.read_text().splitlines()]
    expected = [n for line in lines for n in [*json.loads(line).get("input_ids", []), 0]]
    assert Counter(n for batch in loader for n in real_tokens(batch)) == Counter(expected)


def test_the_place_of_a_source_in_the_file_does_not_change_its_order(write):
    lines = RECIPE.splitlines(keepends=True)
    lines[4], lines[5] = lines[5], lines[4]
    first, second = (all_rows(write(text)) for text in (RECIPE, "".join(lines)))
    for is_code in (False, True):
        own = [[row for row in rows if (max(row) >= CODE) == is_code] for rows in (first, second)]
        assert own[0][:150] == own[1][:150]


def test_a_phase_ends_on_the_same_row_for_every_layout(write):
    text = RECIPE.replace("0.8, code: 0.2", "1").replace("web: 0.5, ", "").replace("4K", "4001")
    path, before = write(text.replace("6K", "1K")), []
    for ranks, batch_size, accumulation in [(1, 1, 1), (1, 7, 3), (2, 3, 2), (3, 4, 1), (5, 2, 2)]:
        options = {"batch_size": batch_size, "accumulation_steps": accumulation}
        parts = on_ranks(ranks, lambda: cd.load_recipe(path, **options), rows_of)  # noqa: B023
        rows, step = [row for part in parts for row in part], ranks * batch_size * accumulation
        before.append(sorted(row for row in rows if max(row) < CODE))
        assert len(before[-1]) == 251  # 4,001 tokens in rows of 16
        assert len(rows) == -(-313 // step) * step
    assert all(each == before[0] for each in before)


def test_sources_have_tasks_of_their_own_and_share_one_tokenizer(folder, write, monkeypatch):
    write_jsonl(folder / "text.json", [{"text": "plain", "content": "other"}])
    write_jsonl(folder / "chat.json", [{"q": "Hi", "a": "Ho", "rejected": "No"}])
    (folder / "own.jinja").write_text("{% for m in messages %}{{ m.content }}</s>{% endfor %}")
    loaded, describe = [], tokenizing.describe
    monkeypatch.setattr(tokenizing, "describe", lambda name: loaded.append(name) or describe(name))
    text = """
task: {name: pretrain, tokenizer: tokenizer, seq_len: 32, packing: best_fit}
sources:
  a: text.json
  b: {paths: text.json, text_field: content}
  c: {paths: chat.json, task: sft, chat_template: own.jinja, columns: {prompt: q, response: a, rejected: null}}
"""  # noqa: E501
    loader = cd.load_recipe(write(text), batch_size=1)
    texts = [loader.task.tokenizer.decode(real_tokens(batch)) for batch in loader]
    assert sorted(texts) == ["Hi</s>Ho</s>", "other</s>", "plain</s>"]
    assert loaded == [str(folder / "tokenizer")]


@pytest.mark.parametrize("name", ["SFT", "Preference", "Prompts"])
def test_any_task_can_be_named_planned_and_traced(folder, write, name):
    row = {"prompt": "Hi", "chosen": "Yes", "rejected": "No way"}
    write_jsonl(
        folder / "one.json", [row if name == "Preference" else {"prompt": "Hi", "response": "Yes"}]
    )
    task = f"{{name: {name.lower()}, tokenizer: ./tokenizer, seq_len: 64}}"
    path = write(f"task: {task}\nsources: {{a: one.json}}")
    (batch,) = loader = cd.load_recipe(path, batch_size=1)
    assert type(loader.task) is getattr(cd, name)
    assert run_cli("plan", path, "--json").json["sources"]["a"]["tokens"] == loader.stats.tokens
    (traced,) = cd.trace(loader, 0).rows
    assert traced["input_ids"][: len(real_tokens(batch))] == real_tokens(batch)
    assert traced["origins"] == [{"source": "a", "file": str(folder / "one.json"), "line": 1}]


WHOLE_RUN = """\
task: {name: pretrain, tokenizer: HuggingFaceTB/SmolLM2-135M, seq_len: 2048}
sources:
  web: {paths: "web/*.jsonl.zst", filters: [[score, ">=", 3]], validation: 0.001, exclude: ["web/07.jsonl.zst:1812"]}
  code: {paths: code/, text_field: content, fim_rate: 0.5, max_passes: 2.5}
phases:
  - {tokens: 5B, global_batch: 256, weights: {web: 0.8, code: 0.2}}
  - {tokens: 85B, global_batch: 1024, weights: {web: 0.8, code: 0.2}}
  - {tokens: 10B, global_batch: 128, seq_len: 16384, weights: {web: 0.5, code: 0.5}}
"""  # noqa: E501


def test_a_recipe_with_every_feature_loads_and_is_planned(tmp_path):
    for name in ("web", "code", "HuggingFaceTB"):
        (tmp_path / name).mkdir()
    rows = [{"text": f"This is page {n}.", "score": 2 + n % 4} for n in range(8000)]
    write_jsonl(tmp_path / "web/07.jsonl.zst", rows, zstd.open)
    write_jsonl(tmp_path / "code/a.jsonl", [{"content": f"x = {n}"} for n in range(2000)])
    (path := tmp_path / "recipe.yaml").write_text(WHOLE_RUN)

    tokenizer = save_bytewise(tmp_path / "HuggingFaceTB/SmolLM2-135M")
    with pytest.raises(cd.ChunkDataError, match=r"line 4: fim_rate needs tokens.*fim_tokens="):
        cd.load_recipe(path, batch_size=8)
    save_bytewise(tokenizer, "<fim_prefix>", "<fim_suffix>", "<fim_middle>")
    assert cd.load_recipe(path, batch_size=8).peek()["input_ids"].shape == (8, 2048)
    assert list(cd.load_validation(path, batch_size=8)) == ["web"]

    plan = cd.plan(path, batch_size=8, ranks=16)
    shapes = [(each.steps, each.accumulation_steps, each.batch_size) for each in plan.phases]
    assert shapes == [(9537, 2, 8), (40532, 8, 8), (4768, 8, 1)]
    web, code = plan.sources.values()
    assert (web.validation, web.excluded, code.fim_rate, code.passes) == (0.001, 1, 0.5, 2.5)

    path.write_text(WHOLE_RUN.replace("16384", "8"))
    with pytest.raises(cd.ChunkDataError, match=r"line 8: .*'code' has a fim_rate"):
        cd.load_recipe(path, batch_size=8)


def test_phases_with_shapes_and_a_part_of_a_pass_are_those_of_python(folder, write):
    text = RECIPE.replace("4K,", "4K, global_batch: 5,").replace("passes: 2", "passes: 1.5")
    path = write(text.replace("6K,", "6K, global_batch: 3, seq_len: 32,"))
    loader = cd.load_recipe(path, batch_size=2)
    phases = [
        {"tokens": 4000, "global_batch": 5, "weights": {"web": 0.8, "code": 0.2}},
        {"tokens": 6000, "global_batch": 3, "seq_len": 32, "weights": {"web": 0.5, "code": 0.5}},
    ]
    options = {"phases": phases, "max_passes": {"code": 1.5}, "seed": 7}
    mixture = cd.CombinedDataset(loader.dataset.datasets, **options)
    rows = rows_of(cd.load_recipe(path, batch_size=2))
    assert rows == rows_of(cd.ChunkLoader(mixture, 2, streams=5))
    traced = run_cli("trace", path, "--step=51", "--json").json["rows"]
    assert [row["input_ids"] for row in traced] == rows[253:256]
    result = run_cli("trace", write(text), "--step=51")
    assert result.code == 2 and "Give --global-batch" in result.err


@pytest.mark.parametrize(
    "names",
    [
        "[../data/a.jsonl:2, b/a.jsonl:3]",
        "['data/a.jsonl, line 2', {file: b/a.jsonl, line: 3}]",
        "\n      - web: ../data/a.jsonl, line 2\n      - b/a.jsonl:3",
        "names.txt",
    ],
)
def test_excluded_names_and_files_of_names_are_relative_to_the_recipe(names, tmp_path, monkeypatch):
    for name in ("data/b", "run"):
        (tmp_path / name).mkdir(parents=True)
    write_jsonl(tmp_path / "data/a.jsonl", [{"input_ids": [n, n]} for n in range(1, 11)])
    write_jsonl(tmp_path / "data/b/a.jsonl", [{"input_ids": [n, n]} for n in range(11, 21)])
    (tmp_path / "run/names.txt").write_text("# spam\n../data/a.jsonl:2\n../data/b/a.jsonl:3\n")
    (path := tmp_path / "run/recipe.yaml").write_text(
        "task: {name: pretrain, seq_len: 16, eos_token_id: 0}\n"
        f"sources:\n  web:\n    paths: ../data\n    validation: 0.5\n    exclude: {names}"
    )
    monkeypatch.chdir(tmp_path / "data/b")
    sides = cd.load_recipe(path, batch_size=2), cd.load_validation(path, batch_size=2)["web"]
    seen = {token for loader in sides for batch in loader for token in real_tokens(batch)}
    assert seen == set(range(21)) - {2, 13}
