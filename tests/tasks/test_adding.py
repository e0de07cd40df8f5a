"""The task of CONTRIBUTING.md's "Add a task" works everywhere, with nothing else changed."""

import random
import sys
from collections import Counter
from dataclasses import dataclass
from types import ModuleType

import numpy as np
import pytest
import tokenizers

import chunkdata as cd
from chunkdata.tasks.protocol import TASKS
from chunkdata.tasks.sequences import Example, SequenceTask
from tests.support.data import write_jsonl
from tests.support.docs import blocks_of, snippets_of
from tests.support.recipes import run_cli, save_bytewise
from tests.support.resume import check_resize_chain
from tests.support.torchrun import ROOT

TEXTS = [f"{number:03} and so on, {number:03}" for number in range(40)]  # 18 tokens, and the EOS


@pytest.fixture(scope="module")
def package():
    """`chunkdata/__init__.py` with the guide's line, and the guide's file where that looks."""
    (source,) = (each for each in snippets_of("CONTRIBUTING.md") if "SequenceTask" in each)
    (line,) = (text for _, text in blocks_of("CONTRIBUTING.md") if " as Endings" in text)
    package, module = ModuleType("package"), ModuleType(line.split()[1])
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, module.__name__, module)
        exec(source, vars(module))
        exec(line + (ROOT / "chunkdata" / "__init__.py").read_text("utf-8"), vars(package))
        yield package
    del TASKS["endings"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory, package):
    folder = tmp_path_factory.mktemp("endings")
    write_jsonl(folder / "texts.jsonl", [{"text": text} for text in TEXTS])
    save_bytewise(folder / "tokenizer")
    return folder


def test_its_line_exports_it(package):
    assert sorted(package.__all__) == sorted([*cd.__all__, "Endings"])
    assert not [name for name in cd.__all__ if isinstance(getattr(cd, name), ModuleType)]


def test_a_recipe_names_it_and_is_planned_and_traced(package, folder):
    task = "{name: endings, tokenizer: ./tokenizer, seq_len: 40, share: 25%}"
    (path := folder / "recipe.yaml").write_text(f"task: {task}\nsources: {{a: texts.jsonl}}")
    loader = cd.load_recipe(path, batch_size=20)
    (batch,) = loader
    assert type(loader.task) is package.Endings
    trained = loader.task.tokenizer.decode(batch["labels"][batch["labels"] >= 0])
    assert sorted(trained.split("</s>")[:-1]) == [text[-3:] for text in TEXTS]
    assert run_cli("plan", path, "--json").json["sources"]["a"]["tokens"] == 40 * 19
    rows = run_cli("trace", path, "--step=0", "--global-batch=20", "--json").json["rows"]
    assert [row["input_ids"] for row in rows] == batch["input_ids"].tolist()


def test_the_commands_take_it(folder):
    given = folder / "texts.jsonl", "--task=endings", "-t", folder / "tokenizer", "--json"
    report = run_cli("inspect", *given, "--seq-len=16").json
    assert (report["tokens"], report["cut_share"], report["fill"]) == (40 * 19, 1, 1)
    assert report["trained_share"] == 6 / 16
    (document,) = run_cli("preview", *given).json["rows"][0]["documents"]
    assert [each["text"] for each in document["runs"]] == ["000 and so", " on, 000</s>"]
    assert run_cli("check", *given).json["ok"]
    assert run_cli("check", *given, "--seq-len=8").json["left_out"] == {"too_long": 40}
    assert run_cli("inspect", given[0], "--json").json["task"] == "pretrain"

    write_jsonl(path := folder / "mixed.jsonl", [{"text": "a"}, {"prompt": "Q", "response": "A"}])
    for flags in given[1:], ("--task=endings", "--json"):
        problems = run_cli("check", path, *flags).json["problems"]
        assert [each["position"] for each in problems] == [2]


def test_the_commands_set_its_option(folder):
    given = "preview", folder / "texts.jsonl", "--task=endings", "-t", folder / "tokenizer"
    (document,) = run_cli(*given, "--json", "--option", "share=25%").json["rows"][0]["documents"]
    assert document["runs"][-1]["text"] == "000</s>"
    for wrong, advice in {
        "shar=1": "Did you mean 'share'",
        "share=half": "--option share must be",
        "seq-len=4": "flag of its own: --seq-len",
    }.items():
        result = run_cli(*given, "--option", wrong)
        assert result.code == 2 and advice in result.err, result.err


def test_a_task_with_rows_of_its_own_is_judged_by_itself_alone(tmp_path, monkeypatch):
    class Joined(SequenceTask):
        def encode(self, samples, context):
            left, right = ([row[side] for row in samples] for side in ("left", "right"))
            firsts = self.encode_texts(left, context.tally, add_eos=False)
            seconds = self.encode_texts(right, context.tally, add_bos=False)
            for index, parts in enumerate(zip(firsts, seconds, strict=True)):
                yield Example.of(index, np.concatenate(parts))

    monkeypatch.setitem(TASKS, "joined", Joined)
    write_jsonl(path := tmp_path / "rows.jsonl", [{"left": "a", "right": "b"}])
    result = run_cli("check", path, "--task=joined")
    assert result.code == 0 and "Only syntax was checked. --tokenizer" in result.out

    file = str(save_bytewise(tmp_path / "tokenizer") / "tokenizer.json")
    tokenizer = tokenizers.Tokenizer.from_file(file)
    bos = [("<s>", tokenizer.token_to_id("<s>"))]
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, bos)
    tokenizer.save(file)
    shown = run_cli("preview", path, "--task=joined", "-t", tmp_path / "tokenizer", "--json").json
    assert "".join(run["text"] for run in shown["rows"][0]["documents"][0]["runs"]) == "<s>ab</s>"


def test_it_resumes_on_other_ranks_but_not_with_other_options(package, folder):
    task = package.Endings(folder / "tokenizer", 20)

    def load(batch_size, task=task):
        return cd.load(folder / "texts.jsonl", task, batch_size=batch_size)

    def texts(batch):
        real = batch["input_ids"][batch["segment_ids"].any(1)]
        return [task.tokenizer.decode(row[:18]) for row in real]

    check_resize_chain(load, texts, Counter(TEXTS), random.Random(0))
    with load(2) as loader:
        next(iter(loader))
        state = loader.state_dict()
    with pytest.raises(cd.ChunkDataError, match=r"share is unset in the state but 0\.1"):
        load(2, package.Endings(task.tokenizer, 20, share=0.1)).load_state_dict(state)
    with pytest.raises(ValueError, match="Endings needs a tokenizer"):
        package.Endings(None, 20)


def test_a_subclass_does_not_take_over_a_name():
    before = dict(TASKS)
    type("SFT", (cd.SFT,), {})
    with pytest.raises(ValueError, match="'sft' is that of SFT"):
        type("Mine", (cd.SFT,), {}, task_name="SFT")
    assert before == TASKS and TASKS["sft"] is cd.SFT


def test_the_fields_of_a_users_subclass_are_no_settings(folder):
    """States that it stored with an earlier release lack them, and must open."""

    @dataclass(eq=False, repr=False, kw_only=True)
    class SFT(cd.SFT):
        pad_token_id: int = 0
        note: str = ""

    def loader(kind, **options):
        task = kind(folder / "tokenizer", 40, max_documents=2, **options)
        return cd.load(folder / "texts.jsonl", task, batch_size=4)

    first, second = loader(cd.SFT, pad_token_id=0), loader(SFT, note="second try")
    assert second.task.settings() == first.task.settings()
    next(batches := iter(first))
    second.load_state_dict(first.state_dict())
    assert next(iter(second))["input_ids"].tolist() == next(batches)["input_ids"].tolist()
