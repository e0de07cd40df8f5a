"""Conversations to masked rows: SFT, tool use and DPO."""

import json
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import chunkdata as cd
from benchmarks.checks import BATCH_SIZE, PAD, SEQ_LEN, expect
from benchmarks.conversations import ChatData, Totals, chat_data, totals_of, with_masks
from benchmarks.inputs import lines_of
from benchmarks.options import Options, run_alone
from benchmarks.processes import Run, in_turn
from benchmarks.report import Findings, Target, number, ratio, runs_table, speeds

TITLES = {"chat": "SFT", "tools": "SFT with tools", "preference": "DPO"}
COUNTS = {"chat": 20_000, "tools": 5_000, "preference": 5_000}


def _run(data: ChatData, seconds: float, totals: Totals, packed_rows: int = 0) -> Run:
    expect("The sums of ids and targets", totals, data.totals)
    padding = {"padding": 100 * (1 - data.tokens / packed_rows / SEQ_LEN)} if packed_rows else {}
    return {"speed": data.rows / seconds, "seconds": seconds, **padding}


def with_chunkdata(kind: str, data: ChatData) -> Run:
    packs = kind != "preference"
    task = (cd.SFT if packs else cd.Preference)(str(data.tokenizer), SEQ_LEN, pad_token_id=PAD)
    id_sum = targets = target_sum = rows = 0
    start = time.perf_counter()
    for batch in cd.load(data.path, task, batch_size=BATCH_SIZE):
        ids = batch["input_ids"].numpy()
        if packs:
            labels = batch["labels"].numpy()
            trained = labels[labels != -100]
            rows += int(batch["segment_ids"].numpy()[:, 0].sum())
        else:
            trained = ids[batch["completion_mask"].numpy() > 0]
        id_sum += int(ids.sum())
        targets += len(trained)
        target_sum += int(trained.sum())
    return _run(data, time.perf_counter() - start, Totals(id_sum, targets, target_sum), rows)


def building_a_task(data: ChatData) -> Run:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(data.tokenizer)
    start = time.perf_counter()
    cd.SFT(tokenizer, SEQ_LEN)
    return {"seconds": time.perf_counter() - start}


def with_trl(kind: str, data: ChatData) -> Run:
    """Its preparation is what building a trainer does; the model is as small as can be."""
    import datasets
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
    from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

    datasets.disable_progress_bars()
    tokenizer = AutoTokenizer.from_pretrained(data.tokenizer)
    tokenizer.chat_template = data.marked_template
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **sizes)
    model, reference = LlamaForCausalLM(config), LlamaForCausalLM(config)
    with tempfile.TemporaryDirectory() as folder:
        common = {"output_dir": folder, "use_cpu": True, "bf16": False, "report_to": "none"}
        common |= {"max_length": SEQ_LEN, "dataset_num_proc": os.cpu_count()}
        make: Callable[..., Any]
        if kind == "preference":
            make = partial(DPOTrainer, model, reference, DPOConfig(**common))
        else:
            settings = SFTConfig(packing=True, assistant_only_loss=True, **common)
            make = partial(SFTTrainer, model, settings)
        start = time.perf_counter()
        few = datasets.Dataset.from_list(list(map(json.loads, lines_of(data.path)[:8])))
        make(train_dataset=few, processing_class=tokenizer)
        fixed = {"fixed": time.perf_counter() - start}  # mostly for pickling the tokenizer
        start = time.perf_counter()
        raw = datasets.Dataset.from_json(str(data.path), cache_dir=folder)
        prepared = make(train_dataset=raw, processing_class=tokenizer).train_dataset
        seconds = time.perf_counter() - start
        rows = prepared.to_list()
    if kind == "preference":
        # TRL counts the newline after the stop token as part of the completion.
        sides = ((row, row[side]) for row in rows for side in ("chosen_ids", "rejected_ids"))
        totals = Totals.of((row["prompt_ids"] + ids[:-1], ids[:-1]) for row, ids in sides)
        return _run(data, seconds, totals) | fixed
    trained = ((row["input_ids"], [each for each in row["labels"] if each != -100]) for row in rows)
    return _run(data, seconds, Totals.of(trained), len(rows)) | fixed


def with_apply_chat_template(data: ChatData) -> Run:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(data.tokenizer)
    start = time.perf_counter()
    rows = list(map(json.loads, data.path.read_bytes().splitlines()))
    masked = with_masks(tokenizer, rows, data.marked_template)
    return _run(data, time.perf_counter() - start, totals_of(masked))


def measure(options: Options) -> Findings:
    findings = Findings(
        "SmolLM2's tokenizer and template (Qwen2.5's template for tools), on turns cut from the "
        "corpus, with stray spaces and newlines at their ends. "
        "chunkdata is timed from the file to the last shuffled batch. TRL, with a process "
        "for each core, is timed only until its dataset is prepared; apply_chat_template does not "
        "pack. All give the same ids and targets, but for a last newline that TRL trains in DPO.",
        runs={},
    )
    for kind, title in TITLES.items():
        data = chat_data(options.data, kind, COUNTS[kind] // (25 if options.quick else 1))
        calls = {"chunkdata": partial(with_chunkdata, kind, data)}
        calls["TRL's preparation"] = partial(with_trl, kind, data)
        if kind == "chat":
            calls["batched apply_chat_template"] = partial(with_apply_chat_template, data)
        ours = options.repeats if kind == "chat" else options.fewer_repeats
        runs = in_turn(calls, dict.fromkeys(calls, options.fewest_repeats) | {"chunkdata": ours})
        findings.runs[kind] = runs
        head = f"{title}: {data.rows:,} samples of {number(data.tokens / data.rows)} tokens"
        columns = {"speed": "Samples a second", "padding": "Left unfilled in rows, %"}
        columns |= {"seconds": "Seconds", "fixed": "Seconds for only 8 samples"}
        findings.markdown += "\n\n" + runs_table(head, runs, **columns)
        speedup = ratio(runs, ["TRL's preparation"])
        findings.targets.append(Target(f"{title} against TRL's preparation", speedup, "x", 8, 20))
        if kind == "chat":
            findings.panels["SFT, conversations a second"] = speeds(runs)
            batched = ratio(runs, ["batched apply_chat_template"])
            findings.targets.append(Target("SFT against apply_chat_template", batched, "x", 5, 10))
            builds = in_turn({"chunkdata": partial(building_a_task, data)}, {"chunkdata": ours})
            findings.runs["build"] = builds
            head = "Building an SFT task from a loaded tokenizer"
            findings.markdown += "\n\n" + runs_table(head, builds, seconds="Seconds")
    return findings


if __name__ == "__main__":
    run_alone(measure, __doc__)
