"""The loader's promises for SFT, Preference and Prompts, and files of every usual shape."""

import json
import math
import random
import re
from collections import Counter

import pytest

import chunkdata as cd
from tests.support.chat import template as stock_template
from tests.support.conversations import (
    chat,
    decode,
    load_all,
    runs,
    segments,
    tokenizer,
)
from tests.support.data import write_jsonl
from tests.support.k3 import K3Tokenizer
from tests.support.resume import (
    check_resize_chain,
    check_restore_at_every_step,
    count_units,
    plain,
    run_epoch,
)

pytestmark = pytest.mark.filterwarnings("ignore:One chunk fills the shuffle cache")

# For each task: its options, and the marks that one row of the data must deliver.
TASKS = {
    "sft": ("SFT", {}, "pbqc"),
    "sft unpacked": ("SFT", {"pack": False}, "pbqc"),
    "sft by turn": ("SFT", {"turns": "each"}, "pbpbqc"),
    "preference": ("Preference", {}, "pbqcpbqr"),
    "preference packed": ("Preference", {"pack": True}, "pbqcpbqr"),
    "prompts": ("Prompts", {}, "pbq"),
}


def marks(batch):
    found = [mark for ids in segments(batch) for mark in re.findall(r"\b[a-z]\d+", decode(ids))]
    if hasattr(batch, "answers"):
        asked = [mark[1:] for mark in found if mark[0] == "q"]
        assert [answer[1:] for answer in batch.answers if answer] == asked
    return found


def source(name, rng, folder, rows):
    def row(n):
        prompt = chat(f"p{n}" + " and" * rng.randint(0, 30), f"b{n}", f"q{n}", system="S")
        return {"prompt": prompt, "chosen": f"c{n}", "rejected": f"r{n}"}

    cuts = [0, *sorted(rng.sample(range(1, rows), 2)), rows]
    for part in range(3):
        write_jsonl(folder / f"{part}.jsonl", map(row, range(cuts[part], cuts[part + 1])))
    kind, options, letters = TASKS[name]
    task = getattr(cd, kind)(tokenizer(), 250 if kind == "Preference" else 120, **options)
    sizes = {"chunk_bytes": rng.choice([400, 10_000]), "cache_bytes": rng.choice([2000, 100_000])}

    def make_loader(batch_size, **more):
        return cd.load(folder, task, batch_size=batch_size, **sizes, **more)

    return make_loader, [f"{letter}{n}" for n in range(rows) for letter in letters]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", TASKS)
def test_every_row_arrives_once_in_the_fewest_steps_also_over_resizes(name, seed, tmp_path):
    rng = random.Random(f"{name} {seed}")
    make_loader, expected = source(name, rng, tmp_path, rng.randint(3, 50))
    ranks, batch_size = rng.randint(1, 4), rng.randint(1, 3)
    batches, _ = run_epoch(make_loader, ranks, batch_size)

    assert count_units(batches, marks) == Counter(expected)
    rows = sum(int(b["segment_ids"][:batch_size].any(1).sum()) for each in batches for b in each)
    assert [len(each) for each in batches] == [math.ceil(rows / (ranks * batch_size))] * ranks
    assert plain(run_epoch(make_loader, ranks, batch_size)[0]) == plain(batches)
    check_resize_chain(make_loader, marks, expected, rng)


@pytest.mark.parametrize("name", TASKS)
def test_a_restore_at_any_step_continues_identically(name, tmp_path):
    make_loader, _ = source(name, random.Random(name), tmp_path, 27)
    check_restore_at_every_step(make_loader)


def test_a_worker_process_does_not_change_the_batches(tmp_path):
    make_loader, _ = source("preference packed", random.Random(0), tmp_path, 27)
    found, _ = run_epoch(lambda batch_size: make_loader(batch_size, num_workers=1), 1, 2)
    assert plain(found) == plain(run_epoch(make_loader, 1, 2)[0])


@pytest.mark.parametrize(
    "change",
    [{"turns": "last"}, {"columns": {"prompt": "q"}}, {"chat_template": stock_template("qwen3")}],
)
def test_a_state_is_refused_under_other_settings(change):
    reader = cd.SequenceReader([chat("Q", "A")])
    state = cd.load(reader, cd.SFT(tokenizer(), 64), batch_size=1).state_dict()
    with pytest.raises(cd.ChunkDataError, match=r"turns|columns|renderer"):
        other = cd.load(reader, cd.SFT(tokenizer(), 64, **change), batch_size=1)
        other.load_state_dict(state)
        next(iter(other))


def public_row(shape, n):
    """Laid out as the rows of well-known public datasets, with their stray whitespace."""
    asked, answer = f" What is {n} × 2?\n", f"It is {2 * n}.\n\n"
    function = {"name": f"times_{n % 3}", "description": "Multiplies.", "parameters": {}}
    call = json.dumps({"name": function["name"], "arguments": {"by": n} if n % 4 else {}})

    def turns(**said):
        return [{"from": role, "value": text} for role, text in said.items()]

    def parts(role, **said):
        return {"role": role, "content": [{"type": k, "value": v} for k, v in said.items()]}

    return {
        "alpaca": {"instruction": asked, "input": "Be exact." * (n % 2), "output": answer},
        "gsm8k": {"question": asked, "answer": f"{answer}#### {2 * n}"},
        "pairs": {
            "conversations": turns(human=asked),
            "chosen": turns(gpt=answer)[0],
            "rejected": turns(gpt=answer if n == 7 else "No idea.")[0],
        },
        "glaive": {
            "conversations": turns(human=asked, function_call=call, observation="{}", gpt=answer),
            "tools": json.dumps([function]),
        },
        "reasoning": {
            "messages": [
                parts("user", text=asked),
                parts("assistant", reasoning="\nA tool knows.\n", tool_call=call),
                parts("tool", text=str(2 * n)),
                parts("assistant", text=answer),
            ],
            "tools": json.dumps([{"type": "function", "function": function}]),
        },
    }[shape]


@pytest.mark.filterwarnings("ignore::chunkdata.ChunkDataWarning")
@pytest.mark.parametrize(
    ("shape", "kind", "template"),
    [
        ("alpaca", "SFT", None),
        ("gsm8k", "SFT", None),
        ("gsm8k", "Prompts", None),
        ("pairs", "SFT", None),
        ("pairs", "Preference", None),
        ("glaive", "SFT", "qwen2_5"),
        ("reasoning", "SFT", "qwen3"),
    ],
)
def test_a_file_like_a_public_one_loads_whole_with_no_options(shape, kind, template, tmp_path):
    path = tmp_path / "data.json"
    path.write_text(json.dumps([public_row(shape, n) for n in range(30)], indent=2))
    task = getattr(cd, kind)(tokenizer(), 1024, chat_template=template and stock_template(template))
    batches, stats = load_all(path, task, batch_size=4)

    equal = int(kind == "Preference")
    assert stats.left_out == ({"equal_pair": equal} if equal else {})
    assert stats.samples == 30 - equal
    assert "truncated" not in stats.changed
    if template:
        trained = [t for b in batches for row in b["labels"] for t in runs(row, row != -100)]
        assert sum(turn.count("<tool_call>\n{") for turn in trained) == 30
        assert not any("<tool_response>" in turn for turn in trained)


def test_all_tasks_work_with_the_kimi_k3_renderer():
    reference = K3Tokenizer()
    renderer = cd.K3Renderer(reference)
    answers = [{"role": "assistant", "content": text, "reasoning_content": "Hmm."} for text in "AB"]
    rows = [{"prompt": "Q", "chosen": answers[0], "rejected": answers[1]}]
    prompt = reference.apply_chat_template(chat("Q"), tokenize=True)
    sides = [
        reference.apply_chat_template(
            [*chat("Q"), each], tokenize=True, add_generation_prompt=False
        )
        for each in answers
    ]
    sft, pairs, prompts = (
        load_all(rows, task(None, 256, renderer=renderer), 1)[0][0]
        for task in (cd.SFT, cd.Preference, cd.Prompts)
    )
    assert (segments(sft), segments(pairs), segments(prompts)) == (sides[:1], sides, [prompt])
    answer = sides[0][len(prompt) :]
    assert sft["labels"][sft["labels"] != -100].tolist() == answer
    assert pairs["input_ids"][0][pairs["completion_mask"][0] > 0].tolist() == answer
