"""Conversations with photographs, through SmolVLM's processor: speed, fill and memory."""

import json
import time
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageOps

import chunkdata as cd
from benchmarks.checks import expect
from benchmarks.options import Options, run_alone
from benchmarks.photos import conversations, embedded, named, photos
from benchmarks.processes import Run, fresh, in_turn, peak_megabytes, spawned
from benchmarks.report import Findings, Target, median, number, ratio, runs_table, table
from chunkdata.processes import usable_cores

MODEL, SEQ_LEN, BATCH_SIZE = "HuggingFaceTB/SmolVLM-256M-Instruct", 4096, 2
ALONE = "The processor alone"
TOKENS_A_TILE = 64
STOPS = 5  # in an epoch, at which the run for memory takes a batch


def load_processor() -> Any:
    from transformers import AutoProcessor

    return AutoProcessor.from_pretrained(MODEL)


def task_of(processor: Any) -> cd.SFT:
    return cd.SFT(processor, SEQ_LEN, image_root=photos())


def mark(ids: torch.Tensor, tiles: torch.Tensor) -> tuple[int, int]:
    """Of a conversation's ids, and of some pixels of each tile."""
    return zlib.crc32(ids.numpy().tobytes()), zlib.crc32(tiles[..., ::37, ::41].numpy().tobytes())


def marks_in(batch: cd.Batch, placeholder: int) -> Iterator[tuple[int, int]]:
    tiles = batch.get("pixel_values", torch.zeros(1, 0, 1, 1))[0]
    for ids, segments in zip(batch["input_ids"], batch["segment_ids"], strict=True):
        for own in (ids[segments == each] for each in segments.unique() if each):
            count = int((own == placeholder).sum()) // TOKENS_A_TILE
            yield mark(own, tiles[:count])
            tiles = tiles[count:]


def process(processor: Any, rows: list[dict[str, Any]]) -> tuple[list[tuple[int, int]], float]:
    """Each conversation by itself, from its paths, in a thread for each core. And the seconds."""
    folder = photos()

    def one(row: dict[str, Any]) -> tuple[int, int]:
        messages = json.loads(json.dumps(row["messages"]))
        for part, name in zip(messages[0]["content"], row["images"], strict=False):
            part["path"] = str(folder / name)
        options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
        found = processor.apply_chat_template(messages, **options)
        return mark(found["input_ids"][0], found.get("pixel_values", torch.zeros(1, 0, 1, 1))[0])

    start = time.perf_counter()
    with ThreadPoolExecutor(usable_cores()) as pool:
        return list(pool.map(one, rows)), time.perf_counter() - start


def images_in(rows: list[dict[str, Any]]) -> int:
    return sum(len(row["images"]) for row in rows)


def processor_alone(count: int) -> Run:
    marks, seconds = process(load_processor(), rows := conversations(count))
    return {"speed": images_in(rows) / seconds, "marks": marks}


def ours(count: int) -> Run:
    processor, data, steps = load_processor(), named(count), []
    task, start = task_of(processor), time.perf_counter()
    with cd.load(data, task, batch_size=BATCH_SIZE, num_threads=usable_cores()) as loader:
        for batch in loader:
            steps.append(([*marks_in(batch, processor.image_token_id)], time.perf_counter()))
    return {
        "speed": images_in(conversations(count)) / (steps[-1][1] - start),
        "first": steps[0][1] - start,
        "steps": [marks for marks, _ in steps],
    }


def first_batch_alone(rows: list[dict[str, Any]]) -> Run:
    return {"first": process(load_processor(), rows)[1]}


def by_trl(count: int) -> Run:
    """With as many conversations to a step as are sure to fit the same number of positions."""
    from trl.trainer.sft_trainer import DataCollatorForVisionLanguageModeling

    processor, rows, folder = load_processor(), conversations(count), photos()
    longest = max(len(item["input_ids"]) for item in unpacked(processor, count))
    size, collate = (
        BATCH_SIZE * SEQ_LEN // longest,
        DataCollatorForVisionLanguageModeling(processor),
    )
    tokens, positions = [], []
    for start in range(0, count - size + 1, size):
        examples = [
            row
            | {"images": [ImageOps.exif_transpose(Image.open(folder / a)) for a in row["images"]]}
            for row in rows[start : start + size]
        ]
        mask = collate(examples)["attention_mask"]
        tokens.append(int(mask.sum()))
        positions.append(mask.numel())
    return {"size": size, "tokens": sum(tokens) / len(tokens), "real": sum(tokens) / sum(positions)}


def unpacked(processor: Any, count: int) -> cd.ChunkDataset:
    task = cd.SFT(processor, SEQ_LEN, pack=False, image_root=photos())
    return cd.open_dataset(named(count), task)


def through_an_epoch(data: Path, samples: int, stops: int) -> Run:
    """All rows are made. Pixels are made at a few stops, since they take all the time."""
    with cd.load(data, task_of(load_processor()), batch_size=BATCH_SIZE) as loader:
        steps = loader.estimate_steps() * 9 // 10  # The estimate may be too high.
        stride, batches = max(1, steps // stops), iter(loader)
        for _ in range(stops):
            loader.skip(stride - 1)
            batch = next(batches)
            tiles = batch["pixel_values"].shape[1] if batch.images else 0
            expect("A batch with images has pixels", tiles >= len(batch.images), True)
        peak = peak_megabytes()
        expect("Rows left out", set(loader.stats.left_out) - {"skipped_rows"}, set())
        (source,) = cd.plan(loader, exact=True).sources.values()
    return {"samples": samples, "fill": 100 * source.tokens / source.rows / SEQ_LEN, "peak": peak}


def measure(options: Options) -> Findings:
    # Even the smaller Parquet must be larger than the loader's cache.
    count, base, stops = (6, 10, 1) if options.quick else (80, 600, STOPS)
    named(count), photos()
    calls = {"chunkdata": partial(ours, count), ALONE: partial(processor_alone, count)}
    runs = in_turn(calls, options.fewer_repeats)
    wanted = runs[ALONE][0]["marks"]
    for run in runs["chunkdata"]:
        found = [each for step in run["steps"] for each in step]
        expect("Each conversation's ids and pixels", sorted(found), sorted(wanted))
    rows = [conversations(count)[wanted.index(each)] for each in run["steps"][0]]
    runs[ALONE][0] |= fresh(partial(first_batch_alone, rows))
    late = median(runs["chunkdata"], "first") - runs[ALONE][0]["first"]
    for run in runs[ALONE]:
        run["first"] = runs[ALONE][0]["first"]

    kinds = {
        "JSONL with paths": lambda times: named(base * times),
        "Parquet that holds them": partial(embedded, base),
    }
    sizes = {
        (kind, times): spawned(partial(through_an_epoch, data(times), base * times, stops))
        for kind, data in kinds.items()
        for times in (1, 10)
    }
    trl = fresh(partial(by_trl, count))
    fill = sizes["JSONL with paths", 10]["fill"]
    useful = BATCH_SIZE * SEQ_LEN * fill / 100

    speed = 100 * ratio(runs, [ALONE])
    targets = [
        Target("Images: speed against the processor alone", speed, "%", 90),
        Target("Images: first batch, beyond the processor's time", late, " s", 2, None, True),
    ]
    for kind in kinds:
        small, large = sizes[kind, 1], sizes[kind, 10]
        growth = large["peak"] / small["peak"]
        targets += [
            Target(f"Images: fill, {kind}", large["fill"], "%", 95),
            Target(f"Images: peak memory, {kind}", large["peak"], " MB", 1500, None, True),
            Target("The same, against a tenth of the data", growth, "x", 1.1, None, True),
        ]
    parts = [
        f"JPEGs of 0.2 to 12 megapixels, a third of them turned by EXIF, through the processor of "
        f"{MODEL}, in batches of [{BATCH_SIZE}, {SEQ_LEN}]. Three in ten conversations have no "
        f"image. Both sides have {usable_cores()} threads, and give the same ids and pixels.",
        runs_table(
            f"{count} conversations", runs, speed="Images a second", first="Seconds to a batch"
        ),
        table(
            ["Images in", "Conversations", "Rows full, %", "Peak memory, MB"],
            [[kind, *map(number, run.values())] for (kind, _), run in sizes.items()],
        ),
        table(
            [f"In at most {BATCH_SIZE * SEQ_LEN:,} positions", "Tokens a step", "Not padding, %"],
            [
                ["chunkdata", number(useful), number(fill)],
                [
                    f"TRL's vision collator, {trl['size']} conversations",
                    *map(number, (trl["tokens"], 100 * trl["real"])),
                ],
            ],
        ),
    ]
    return Findings("\n\n".join(parts), targets, runs)


if __name__ == "__main__":
    run_alone(measure, __doc__)
