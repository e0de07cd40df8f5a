import gzip
import io
import json
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers
import zstandard

import chunkdata as cd
from chunkdata.cli import output
from chunkdata.storage.files import File
from tests.support.recipes import TEMPLATE, run_cli, save_bytewise
from tests.support.torchrun import ROOT, torchrun

EOS = 257


@pytest.fixture
def run():
    return run_cli


@pytest.fixture(scope="module")
def bytewise(tmp_path_factory):
    return f"--tokenizer={save_bytewise(tmp_path_factory.mktemp('tokenizer'))}"


def lines(rows):
    return "".join(
        (row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows
    ).encode()


@pytest.fixture
def write(tmp_path):
    def write(rows, name="data.jsonl"):
        (tmp_path / name).write_bytes(rows if isinstance(rows, bytes) else lines(rows))
        return tmp_path / name

    return write


@pytest.fixture
def bytes_read(monkeypatch):
    sizes, read = [], File.read

    def counting(self, start, stop):
        sizes.append(len(data := read(self, start, stop)))
        return data

    monkeypatch.setattr(File, "read", counting)
    return sizes


def chat(question, answer):
    turns = ("user", question), ("assistant", answer)
    return {"messages": [{"role": role, "content": text} for role, text in turns]}


def chat_tokens(question, answer):
    return len(f"_user\n{question}_\n_assistant\n{answer}_\n")


def random_texts(count, longest):
    rng = random.Random(0)
    return [rng.randbytes(rng.randint(1, longest // 2)).hex() for _ in range(count)]


@pytest.mark.parametrize(
    ("row", "task"),
    [
        ({"text": "words", "prompt": "what made them"}, "pretrain"),
        ({"input_ids": [1, 2, 3]}, "pretrain"),
        ({"input_ids": [1, 2, 3], "labels": [-100, 2, 3]}, "sft"),
        (chat("Q", "A"), "sft"),
        ({"instruction": "Q", "output": "A", "text": "Q A"}, "sft"),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, "preference"),
        ({"prompt": "Q"}, "prompts"),
    ],
)
def test_the_task_is_guessed_and_every_command_takes_its_rows(run, write, bytewise, row, task):
    path = write([row] * 3)
    for command in ("inspect", "preview", "check"):
        result = run(command, path, bytewise, "--json")
        assert (result.code, result.json["task"]) == (0, task)
        assert task in run(command, path, bytewise, "--seq-len=64").out
    assert run("check", path).code == 0


def test_inspect_counts_a_small_corpus_exactly(run, write, bytewise, tmp_path):
    write([{"text": "a" * length, "id": 1} for length in (3, 3, 7, 20)])
    write(gzip.compress(b"b" * 99 + b"\n"), "more.txt.gz")
    write(b"# About", "README.md")
    report = run("inspect", tmp_path, bytewise, "--seq-len=16", "--json").json
    assert list(report["formats"]) == ["jsonl", "text+gzip"]
    assert [Path(path).name for path in report["ignored_files"]] == ["README.md"]
    assert (report["exact"], report["rows"], report["tokens"]) == (True, 5, 137)
    assert report["fields"] == {"text": 4, "id": 4}
    bins = {entry["to"]: entry["count"] for entry in report["histogram"]}
    assert bins == {4: 2, 8: 1, 16: 0, 32: 1, 64: 0, 128: 1}
    assert (report["longer_share"], report["training_rows"]) == (0.4, 9)
    assert report["fill"] == 137 / (9 * 16)


def test_inspect_measures_chats_before_the_cut_and_says_what_it_costs(run, write, bytewise):
    pairs = [("Q", "A"), ("Q", "B"), ("Q", "A" * 100), ("Q" * 100, "A")]
    path = write(json.dumps([chat(*pair) for pair in pairs]).encode(), "chats.json")
    report = run("inspect", path, bytewise, "--seq-len=50", "--overflow=truncate", "--json").json
    lengths = [chat_tokens(*pair) for pair in pairs]
    assert (report["tokens"], report["lengths"]["max"]) == (sum(lengths), max(lengths))
    assert (report["cut_share"], report["dropped_share"]) == (0.25, 0.25)
    assert report["fill"] == (2 * lengths[0] + 50) / 100
    assert report["left_out"] == {"prompt_too_long": 1}


@pytest.mark.parametrize("suffix", ["", ".gz", ".zst"])
def test_inspect_estimates_a_large_corpus_from_part_of_it(run, write, bytewise, bytes_read, suffix):
    texts = random_texts(20_000, 800)
    compress = {"": bytes, ".gz": lambda data: gzip.compress(data, 1), ".zst": zstandard.compress}
    path = write(compress[suffix](lines({"text": text} for text in texts)), f"big.jsonl{suffix}")
    report = run("inspect", path, bytewise, "--sample-bytes=1MB", "--json").json
    assert not report["exact"]
    assert report["sampled_rows"] < len(texts) / 3
    assert sum(bytes_read) < path.stat().st_size / 3
    assert report["rows"] == pytest.approx(len(texts), rel=0.06)
    assert report["tokens"] == pytest.approx(sum(map(len, texts)) + len(texts), rel=0.06)


@pytest.mark.parametrize("budget", ["50kB", "300kB"])
def test_inspect_estimates_a_file_that_compresses_very_well(run, write, budget):
    rows = lines({"text": f"{'la ' * 300}{number}"} for number in range(80_000))
    path = write(gzip.compress(rows), "a.jsonl.gz")
    report = run("inspect", path, f"--sample-bytes={budget}", "--json").json
    assert report["rows"] == pytest.approx(80_000, rel=0.1)
    assert report["sampled_rows"] < 8000


def test_a_flag_cannot_be_abbreviated(run, write):
    assert run("inspect", write(["{}"]), "--seq=8").code == 2


def test_inspect_weighs_unlike_files_by_their_size(run, write, tmp_path):
    write([{"text": "a" * 2000}] * 1500, "long.jsonl")
    for number in range(100):
        write([{"text": "a" * 88}] * 100, f"short-{number}.jsonl")
    report = run("inspect", tmp_path, "--sample-bytes=400kB", "--json").json
    assert report["rows"] == pytest.approx(11_500, rel=0.06)


def test_inspect_names_the_fields_of_rows_that_it_does_not_know(run, write, bytewise):
    path = write([{"body": "words", "reply": "more"}])
    shown = run("inspect", path).out
    assert "body, reply" in shown and "--text-field" in shown
    assert run("inspect", path, bytewise, "--text-field=body", "--json").json["tokens"] == 6
    mapped = run("inspect", path, "--columns=prompt=body", "--columns=response=reply", "--json")
    assert mapped.json["task"] == "sft"


@pytest.mark.parametrize(
    ("option", "advice"),
    [("--task=pretrain", "use --task sft"), ("--text-field=body", "'body' holds no text")],
)
def test_inspect_reports_a_wrong_task_or_field_without_a_tokenizer(run, write, option, advice):
    shown = run("inspect", write([chat("Q", "A")] * 3), option).out
    assert "Bad rows  3;" in shown and advice in shown
    assert "guessed" not in shown


def test_inspect_says_that_its_token_count_leaves_out_bad_rows(run, write, bytewise):
    rows = [{"text": "abc"}] * 2
    assert "Tokens    8\n" in run("inspect", write(rows), bytewise).out
    assert "8, not counting the bad rows" in run("inspect", write([*rows, "{"]), bytewise).out


def test_preview_marks_trained_tokens_and_boundaries_without_colour(run, write, bytewise):
    path = write([chat("Hi", "Héllo\nyou"), chat("+ | x", "B")])
    assert run("preview", path, bytewise, "--seq-len=64").out.splitlines()[2:] == [
        "=== Row 1: 60 tokens, 4 of padding",
        f"--- {path}, line 1: 33 tokens, 11 trained",
        r"  | <s>user\n",
        r"  | Hi</s>\n",
        r"  | <s>assistant\n",
        r"+ | Héllo\n",
        r"+ | you</s>",
        r"  | \n",
        f"--- {path}, line 2: 27 tokens, 2 trained",
        r"  | <s>user\n",
        r"  | + | x</s>\n",
        r"  | <s>assistant\n",
        r"+ | B</s>",
        r"  | \n",
    ]


def test_preview_shows_the_rows_that_an_unshuffled_loader_gives(run, write, bytewise):
    path = write([{"text": "é" + text} for text in random_texts(2000, 400)])
    rows = run("preview", path, bytewise, "--seq-len=4096", "-n50", "--json").json["rows"]
    task = cd.Pretrain(bytewise.partition("=")[2], 4096)
    loader = cd.load(path, task, batch_size=50, shuffle=False)
    batch = next(iter(loader))
    loader.close()
    for row, ids, labels in zip(rows, batch["input_ids"], batch["labels"], strict=True):
        documents = row["documents"]
        assert [each for document in documents for each in document["input_ids"]] == ids.tolist()
        runs = [each for document in documents for each in document["runs"]]
        trained = [each["trained"] for each in runs for _ in range(each["tokens"])]
        assert trained == (labels != -100).tolist()
    assert "\ufffd" not in "".join(each["text"] for each in rows[0]["documents"][0]["runs"])


@pytest.mark.parametrize("options", [[], ["--pack", "--seq-len=128"]])
def test_preview_names_the_sides_of_pairs(run, write, bytewise, options):
    path = write([{"prompt": "Q", "chosen": f"good{n}", "rejected": f"bad{n}"} for n in (1, 2)])
    rows = run("preview", path, bytewise, "--json", *options).json["rows"]
    assert [
        (document["origin"][-1], document["side"], each["text"])
        for row in rows
        for document in row["documents"]
        for each in document["runs"]
        if each["trained"]
    ] == [
        (number, side, f"{word}{number}</s>")
        for number in "12"
        for side, word in (("chosen", "good"), ("rejected", "bad"))
    ]


def test_a_chat_template_is_a_file_or_text_as_in_python(run, write, bytewise):
    path, template = write([chat("Q", "A")]), TEMPLATE.replace("<s>", "<s>role ")
    for given in (template, write(template.encode(), "template.jinja")):
        assert "<s>role user" in run("preview", path, bytewise, "--chat-template", given).out


def test_token_files_need_no_tokenizer(run, write):
    path = write(np.array([5, 6, 0, 7, 8, 9, 0], "<u2").tobytes(), "tokens.bin")
    assert "--dtype uint16" in run("inspect", path).err
    options = "--dtype=uint16", "--eos-token-id=0", "--json"
    assert run("inspect", path, *options).json["lengths"]["max"] == 4
    (row,) = run("preview", path, *options).json["rows"]
    assert [document["input_ids"] for document in row["documents"]] == [[5, 6, 0], [7, 8, 9, 0]]


@pytest.mark.parametrize("command", ["inspect", "preview", "check"])
@pytest.mark.parametrize("options", [[], ["--json"]])
def test_control_characters_never_reach_the_terminal(run, write, bytewise, command, options):
    controls = "\x1b\x07\x9b\r\x08\x7f\u202e\u2028"
    rows = [{"question": controls, "answer": controls, controls: 1}] * 2
    rows.append({"messages": [{"role": controls, "content": "x"}]})
    path = write(rows, "a\x1b[2J.jsonl")
    _, out, err = run(command, path, bytewise, "--task=prompts", *options)
    assert not set(out + err) & set(controls)
    assert ("\\u001b" if options else "\\x1b") in out


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_check_lists_every_bad_row_by_its_line(run, write, suffix):
    kinds = [{"text": "fine " * 20}] * 6 + ["", '{"text": "cut', {"txt": "a"}, {"text": 5}]
    rng = random.Random(0)
    chosen = [rng.randrange(len(kinds)) for _ in range(3000)]
    data = b"\xef\xbb\xbf" + lines(kinds[n] for n in chosen)
    path = write(gzip.compress(data) if suffix else data, f"data.jsonl{suffix}")
    expected = [line for line, n in enumerate(chosen, 1) if n > 6]
    result = run("check", path, "--json")
    assert result.code == 1
    assert [(p["unit"], p["position"]) for p in result.json["problems"]] == [
        ("line", line) for line in expected
    ]
    assert result.json["rows"] == len(chosen) - chosen.count(6)
    shown = run("check", path).out.splitlines()
    assert [line.partition(": ")[0] for line in shown[: len(expected)]] == [
        f"{path}, line {line}" for line in expected
    ]


def test_check_reads_a_file_of_bad_rows_only_a_few_times(run, write, bytes_read, monkeypatch):
    monkeypatch.setattr("chunkdata.readers.origins._COUNTED_BYTES", 10_000)
    monkeypatch.delattr("chunkdata.readers.origins.in_lines")  # It rereads for each row.
    path = write(['{"text": "fine"}', '{"text": ' + "x" * 200] * 3000)
    problems = run("check", path, "--json").json["problems"]
    assert [problem["position"] for problem in problems] == list(range(2, 6001, 2))
    assert sum(bytes_read) < 3 * path.stat().st_size


@pytest.mark.parametrize("fails_on_opening", [False, True])
def test_check_goes_on_past_corrupt_files(run, write, tmp_path, fails_on_opening):
    rows = [{"text": text} for text in random_texts(2000, 400)]
    write(gzip.compress(lines(rows))[:-500], "a.jsonl.gz")
    pq.write_table(pa.Table.from_pylist([{"text": "a"}, {"text": None}]), tmp_path / "c.parquet")
    if fails_on_opening:
        write((tmp_path / "c.parquet").read_bytes()[:-20], "b.parquet")
    write([{"text": "a"}, "{"], "d.jsonl")
    write(b"# About", "README.md")
    result = run("check", tmp_path, "--json")
    found = sorted((Path(p["file"]).name, p["unit"]) for p in result.json["problems"])
    damaged = [("a.jsonl.gz", None)] + [("b.parquet", None)] * fails_on_opening
    assert (result.code, found) == (1, [*damaged, ("c.parquet", "row"), ("d.jsonl", "line")])


def test_check_with_a_tokenizer_adds_what_the_template_and_task_refuse(run, write, bytewise):
    calling = chat("Q", "")
    calling["messages"][1]["tool_calls"] = [{"function": {"name": "f", "arguments": {"a": "b"}}}]
    path = write([chat("Q", "A"), calling, chat("Q", "A" * 100)])
    assert run("check", path).code == 0

    def bad_lines(*options):
        problems = run("check", path, bytewise, "--json", *options).json["problems"]
        return [problem["position"] for problem in problems]

    assert bad_lines() == bad_lines("--seq-len=50") == [2]
    assert bad_lines("--seq-len=50", "--overflow=error") == [2, 3]


def test_check_does_not_blame_a_file_for_a_missing_template(run, write, bytewise):
    spec = Path(bytewise.partition("=")[2], "tokenizer.json")
    result = run("check", write([chat("Q", "A")]), "-t", write(spec.read_bytes(), spec.name))
    assert (result.code, result.out) == (1, "")
    assert "--chat-template" in result.err


def test_check_fails_if_nothing_is_left_to_train_on(run, write, bytewise):
    result = run("check", write([chat("Q" * 100, "A")]), bytewise, "--seq-len=50")
    assert result.code == 1
    assert "too_long 1" in result.out
    assert run("check", write([])).code == 1


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["inspect", "absent.jsonl"], 1, "No file"),
        (["check", "absent.jsonl"], 1, "No file"),
        (["preview", "data.jsonl"], 2, "--tokenizer"),
        (["preview", "data.jsonl", "--tokenizer=."], 1, "cannot be loaded"),
        (["preview", "data.jsonl", "TOKENIZER", "--task=preference"], 1, "not a pair"),
        (["preview", "data.jsonl", "TOKENIZER", "--chat-template=no"], 1, "--chat-template no is"),
        (["preview", "data.jsonl", "TOKENIZER", "--renderer=kimi-k3"], 2, "--trust-remote-code"),
        (["inspect", "data.jsonl", "--packing=best_fit"], 2, "does not apply to the task sft"),
        (["inspect", "data.jsonl", "--columns=promt=q"], 2, "The meanings are"),
        (["inspect", "data.jsonl", "--dtype=float32"], 2, "integer type"),
        (["tokenize", "data.jsonl", "out", "TOKENIZER", "--task=prompts"], 2, "not prompts"),
    ],
)
def test_an_error_is_one_line(run, write, bytewise, monkeypatch, arguments, code, message):
    monkeypatch.chdir(write([chat("Q", "A")]).parent)
    arguments = [bytewise if each == "TOKENIZER" else each for each in arguments]
    result = run(*arguments)
    assert (result.code, result.out, result.err.count("\n")) == (code, "", 1)
    assert result.err.startswith("chunkdata: error: ") and message in result.err
    assert message in run(*arguments, "--json").json["error"]


@pytest.mark.parametrize("command", ["inspect", "preview", "check", "tokenize"])
def test_each_command_has_help(run, command):
    assert command in run("--help").out
    result = run(command, "--help")
    assert result.code == 0 and "--seq-len" in result.out
    assert run(command).code == 2


def test_no_command_shows_the_commands(run):
    result = run()
    assert result.code == 2 and "chunkdata check data/" in result.err


@pytest.mark.parametrize(
    ("typo", "advice"),
    [
        (["--seq_len", "512"], "Did you mean --seq-len?"),
        (["--tokeniser=a/long/name/of/a/tokenizer"], "Did you mean --tokenizer?"),
        (["--verbose"], "--help lists the options."),
    ],
)
def test_a_mistyped_flag_is_refused_with_advice(run, write, typo, advice):
    result = run("inspect", write([{"text": "a"}]), *typo)
    assert (result.code, result.out) == (2, "")
    assert "usage: chunkdata inspect" in result.err and advice in result.err


def test_progress_shows_on_a_terminal(run, write, monkeypatch):
    terminal, tqdm = io.StringIO(), output.tqdm
    terminal.isatty = lambda: True
    at_once = {"delay": 0, "mininterval": 0, "file": terminal}
    monkeypatch.setattr(output, "tqdm", lambda **options: tqdm(**options | at_once))
    assert run("check", write([{"text": "a"}]), "--json").json["ok"]
    assert "Checking: 100%" in terminal.getvalue()


def test_tokenize_writes_chats_that_keep_their_masks(run, write, bytewise, tmp_path):
    path, out = write([chat("Q", "A" * 3000), "{"]), tmp_path / "out"
    assert "--on-error skip" in run("tokenize", path, out, bytewise).err
    summary = run("tokenize", path, out, bytewise, "--on-error=skip", "--overwrite", "--json").json
    assert (summary["tokens"], summary["left_out"]) == (
        chat_tokens("Q", "A" * 3000),
        {"bad_record": 1},
    )
    (row,) = run("preview", out, "--json").json["rows"]
    assert row["documents"][0]["trained_tokens"] == 3001
    assert run("inspect", out, "--json").json["tokens"] == summary["tokens"]
    assert "--overwrite" in run("tokenize", path, out, bytewise).err


def test_tokenize_under_torchrun_writes_each_document_once(write, bytewise, tmp_path):
    texts = random_texts(600, 400)
    path, out = write([{"text": text} for text in texts]), tmp_path / "out"
    printed = torchrun(2, "-m", "chunkdata", "tokenize", path, out, bytewise)
    assert printed.count("Wrote") == 1
    tokenizer = tokenizers.Tokenizer.from_file(bytewise.partition("=")[2] + "/tokenizer.json")
    reader = cd.open_reader(out)
    found = [ids.tolist() for index in range(len(reader)) for ids in reader(index)]
    assert found == [[*tokenizer.encode(text).ids, EOS] for text in texts]


def test_the_commands_need_no_extras_and_survive_a_closed_pipe(write, bytewise, tmp_path):
    script = """
import sys
sys.modules.update(dict.fromkeys(["pyarrow", "transformers", "obstore", "PIL", "lightning"]))
from chunkdata.cli.main import main
text, chats, bad, out, tokenizer = sys.argv[1:]
codes = [main([command, chats, tokenizer]) for command in ("inspect", "preview", "check")]
codes += [main(["tokenize", text, out, tokenizer]), main(["tokenize", chats, out + "2", tokenizer])]
print("closing", flush=True)
print(*codes, main(["check", bad]), file=sys.stderr)
"""
    paths = [write([{"text": "a"}]), write([chat("Q", "A")], "c.jsonl")]
    paths += [write(['{"text": "a"}', "{"] * 5000, "bad.jsonl"), tmp_path / "out"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": ROOT}
    with subprocess.Popen([sys.executable, "-c", script, *paths, bytewise], **pipes) as process:
        assert "closing\n" in process.stdout
        process.stdout.close()
        errors = process.stderr.read()
    assert errors.endswith("0 0 0 0 1 141\n") and "[arrow] extra" in errors
    assert "Traceback" not in errors


CALLING = [
    {"from": "human", "value": "Tide?"},
    {"from": "function_call", "value": '{"name": "tide", "arguments": {}}'},
    {"from": "observation", "value": "14:10"},
    {"from": "gpt", "value": "At 14:10."},
]
THINKING = [{"type": "reasoning", "value": "Hm."}, {"type": "text", "value": "Elm."}]
ASKED = [{"from": "human", "value": "A tree?"}]


@pytest.mark.parametrize(
    ("name", "row", "task"),
    [
        ("web.jsonl", {"text": "A page.", "url": "u"}, "pretrain"),
        ("wiki.txt", "A line of an article.", "pretrain"),
        ("alpaca.json", {"instruction": "A tree?", "input": "", "output": "Elm."}, "sft"),
        ("calls.json", {"conversations": CALLING, "tools": '[{"name": "tide"}]'}, "sft"),
        ("parts.jsonl", {"messages": [*ASKED, {"role": "assistant", "content": THINKING}]}, "sft"),
        (
            "pairs.json",
            {"conversations": ASKED, "chosen": CALLING[3], "rejected": CALLING[3] | {"value": "?"}},
            "preference",
        ),
        ("sums.jsonl", {"question": "1 + 1?", "answer": "#### 2"}, "sft"),
    ],
)
def test_common_files_pass_with_no_options(run, tmp_path, name, row, task):
    rows, path = [row] * 30, tmp_path / name
    path.write_bytes(json.dumps(rows, indent=2).encode() if name.endswith("json") else lines(rows))
    for command in ("inspect", "check"):
        result = run(command, path, "--json")
        assert (result.code, result.json["rows"], result.json["task"]) == (0, 30, task)
        assert not result.json["changed"]


@pytest.mark.parametrize("with_tokenizer", [False, True])
def test_check_lists_ignored_fields_and_warns_of_doubtful_ones(
    run, tmp_path, bytewise, with_tokenizer
):
    turns = [{"role": "user", "content": "Q", "time": 1}, {"role": "assistant", "content": "A"}]
    rows = [
        {"id": 1, "question": "Which?", "choices": ["Cork", "Anvil"], "answer": 0, "note": None},
        {"id": 2, "messages": turns, "answer": "7", "system": "S"},
        {"prompt": turns[:1], "completion": "A", "reward_model": {"ground_truth": 1, "style": "s"}},
    ]
    (path := tmp_path / "rows.jsonl").write_bytes(lines(rows))
    command = ["check", path, *[bytewise] * with_tokenizer]
    report = run(*command, "--json").json
    ignored = {"id": 2, "messages[].time": 2, "choices": 1, "reward_model.style": 1}
    assert report["ignored_fields"] == ignored | {"answer": 1, "reward_model.ground_truth": 1}
    assert (report["ok"], report["left_out"]) == (True, {"ignored_choices": 1})
    prompts = run(*command, "--json", "--task=prompts").json
    assert prompts["ignored_fields"] == ignored
    out = run(*command).out
    assert "Ignored fields: id 2" in out and "'choices' is not shown" in out
    assert "--columns choices=None" in out
    assert "Warning" not in run(*command, "--columns", "choices=None").out


def test_check_counts_the_texts_that_a_split_can_leak(run, tmp_path, monkeypatch):
    rows = [{"id": n, "text": f"text {n % 1500}"} for n in range(2000)]
    (path := tmp_path / "rows.jsonl").write_bytes(
        lines(rows + rows[:100])
    )  # equal rows stay together
    report = run("check", path, "--json").json
    assert (report["split_leaks"], report["ignored_fields"]) == (500, {"id": 2100})
    assert "500 rows with the text of another" in run("check", path).out
    monkeypatch.setattr("chunkdata.cli.check._MOST_HASHES", 1200)
    assert 380 < run("check", path, "--json").json["split_leaks"] < 620


def test_the_overrides_of_pretrain_are_flags(run, write, bytewise, tmp_path):
    path = write([{"input_ids": [n, *range(10, 109)], "weight": 0.5} for n in range(1, 5)])
    flags = "--task=pretrain", "--eos-token-id=0", "--ignore-fields=weight", "--id-rows=documents"
    run("tokenize", path, tmp_path / "out", bytewise, *flags)
    assert [ids[-2:].tolist() for ids in cd.open_dataset(tmp_path / "out")] == [[108, 0]] * 4
