"""Conversations to masked rows: SFT, tool use, DPO and long agent traces."""

import json
import os
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import chunkdata as cd
from benchmarks.checks import BATCH_SIZE, PAD, SEQ_LEN, expect
from benchmarks.conversations import (
    ChatData,
    Totals,
    Trace,
    chat_data,
    totals_of,
    trace_data,
    with_masks,
)
from benchmarks.inputs import lines_of
from benchmarks.options import Options, run_alone
from benchmarks.processes import Run, in_turn
from benchmarks.report import Findings, Target, median, number, ratio, runs_table, speeds

TITLES = {"chat": "SFT", "tools": "SFT with tools", "preference": "DPO"}
COUNTS = {"chat": 20_000, "tools": 5_000, "preference": 5_000}
METASPACE_COUNT, TRACE_LENGTHS = 8_000, (500, 2_000)
BATCHED = "batched apply_chat_template"
COLUMNS = {"speed": "Samples a second", "padding": "Left unfilled in rows, %", "seconds": "Seconds"}


def _run(data: ChatData, seconds: float, totals: Totals, packed_rows: int = 0) -> Run:
    expect("The sums of ids and targets", totals, data.totals)
    padding = {"padding": 100 * (1 - data.tokens / packed_rows / SEQ_LEN)} if packed_rows else {}
    return {"speed": data.rows / seconds, "seconds": seconds, **padding}


def with_chunkdata(kind: str, data: ChatData) -> Run:
    packs = kind != "preference"
    task = (cd.SFT if packs else cd.Preference)(str(data.tokenizer), SEQ_LEN, pad_token_id=PAD)
    task.tokenizer.wait()  # The others' is loaded beforehand too.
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
    task = cd.SFT(tokenizer, SEQ_LEN)
    seconds = time.perf_counter() - start
    task.tokenizer.wait()
    return {"seconds": seconds, "ready": time.perf_counter() - start}


def each_turn(trace: Trace) -> Run:
    warnings.filterwarnings("ignore", ".*dropped or cut")
    task = cd.SFT(str(trace.tokenizer), SEQ_LEN, pad_token_id=PAD, turns="each", overflow="drop")
    task.tokenizer.wait()
    start = time.perf_counter()
    batches = cd.load(trace.path, task, batch_size=BATCH_SIZE)
    id_sum = sum(int(batch["input_ids"].sum()) for batch in batches)
    seconds = time.perf_counter() - start
    expect("The sum of ids", id_sum, trace.id_sum)
    return {"seconds": seconds}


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


def _head(title: str, data: ChatData) -> str:
    return f"{title}: {data.rows:,} samples of {number(data.tokens / data.rows)} tokens"


def _against_trl(findings: Findings, options: Options, kind: str) -> None:
    title = TITLES[kind]
    data = chat_data(options.data, kind, COUNTS[kind] // (25 if options.quick else 1))
    calls = {"chunkdata": partial(with_chunkdata, kind, data)}
    calls["TRL's preparation"] = partial(with_trl, kind, data)
    repeats = {"chunkdata": options.fewer_repeats}
    if kind == "chat":
        calls[BATCHED] = partial(with_apply_chat_template, data)
        repeats = {"chunkdata": options.repeats}
    runs = in_turn(calls, dict.fromkeys(calls, options.fewest_repeats) | repeats)
    findings.runs[kind] = runs
    table = runs_table(_head(title, data), runs, **COLUMNS, fixed="Seconds for only 8 samples")
    findings.markdown += f"\n\n{table}"
    speedup = ratio(runs, ["TRL's preparation"])
    findings.targets.append(Target(f"{title} against TRL's preparation", speedup, "x", 8, 20))
    if kind == "chat":
        findings.panels["SFT, conversations a second"] = speeds(runs)
        batched = ratio(runs, [BATCHED])
        findings.targets.append(Target("SFT against apply_chat_template", batched, "x", 5, 10))
        _building(findings, options, data)


def _building(findings: Findings, options: Options, data: ChatData) -> None:
    runs = in_turn({"chunkdata": partial(building_a_task, data)}, options.fewer_repeats)
    findings.runs["build"] = runs
    columns = {"seconds": "Seconds", "ready": "Seconds until its fast backend is ready"}
    head = "Building an SFT task from a loaded tokenizer"
    findings.markdown += f"\n\n{runs_table(head, runs, **columns)}"
    seconds = median(runs["chunkdata"], "seconds")
    findings.targets.append(Target("Building a chat task", seconds, " s", 0.5, 0.1, True))


def _metaspace(findings: Findings, options: Options) -> None:
    count = METASPACE_COUNT // (25 if options.quick else 1)
    data = chat_data(options.data, "chat", count, metaspace=True)
    calls = {"chunkdata": partial(with_chunkdata, "chat", data)}
    calls[BATCHED] = partial(with_apply_chat_template, data)
    runs = in_turn(calls, {"chunkdata": options.fewer_repeats, BATCHED: options.fewest_repeats})
    findings.runs["metaspace"] = runs
    subject = "SFT with a Metaspace tokenizer"
    findings.markdown += f"\n\n{runs_table(_head(subject, data), runs, **COLUMNS)}"
    batched = ratio(runs, [BATCHED])
    findings.targets.append(Target(f"{subject} against apply_chat_template", batched, "x", 6, 10))


def _traces(findings: Findings, options: Options) -> None:
    lengths = [length // (5 if options.quick else 1) for length in TRACE_LENGTHS]
    calls = {f"{n:,} messages": partial(each_turn, trace_data(options.data, n)) for n in lengths}
    findings.runs["trace"] = runs = in_turn(calls, options.fewest_repeats)
    head = """One agent trace with `turns="each"`, under Gemma 4's template"""
    findings.markdown += f"\n\n{runs_table(head, runs, seconds='Seconds')}"
    short, long = (median(each, "seconds") for each in runs.values())
    subject = "Time for a trace that is four times as long"
    findings.targets.append(Target(subject, long / short, "x", 4, None, True))


def measure(options: Options) -> Findings:
    findings = Findings(
        "SmolLM2's tokenizer and template (Qwen2.5's template for tools), on turns cut from the "
        "corpus, with stray spaces and newlines at their ends. "
        "chunkdata is timed from the file to the last shuffled batch. TRL, with a process "
        "for each core, is timed only until its dataset is prepared; apply_chat_template does not "
        "pack. All give the same ids and targets, but for a last newline that TRL trains in DPO. "
        "The Metaspace tokenizer is built like Llama 2's, and trained on the corpus.",
        runs={},
    )
    for kind in TITLES:
        _against_trl(findings, options, kind)
    _metaspace(findings, options)
    _traces(findings, options)
    return findings


if __name__ == "__main__":
    run_alone(measure, __doc__)
