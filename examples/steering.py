"""A run in which everything happens, and an account of every token afterwards.

python examples/steering.py runs/steering

It starts on 2 ranks, is killed and resumed on 3, gains a shard, loses a corrupt one, skips 5 steps,
doubles seq_len, and ends. Every token of the made-up corpus is a number of its own, and in place of
training a model, the ranks write down what they get. Each change is a new recipe file, so that
`chunkdata trace` can still rebuild the steps before it.
"""

import argparse
import itertools
import json
import os
import random
import signal
import subprocess
import sys
from collections import Counter, defaultdict
from pathlib import Path

import torch.distributed as dist
from common import say, start_ranks, stop_ranks

import chunkdata as cd

RECIPE = """\
task: {{name: pretrain, seq_len: {seq_len}, eos_token_id: 0}}
streams: 6
sources:
  web: {{paths: "web/{shards}.jsonl", max_passes: 1, cache_bytes: 12kB, chunk_bytes: 6kB}}
  code: {{paths: code.jsonl}}
phases:
  - {{tokens: 46K, weights: {{web: 80%, code: 20%}}}}
  - {{tokens: 80K, weights: {{web: 50%, code: 50%}}}}
"""
# In the order of their use: the shards, seq_len, and the rows of an optimizer step.
RECIPES = {
    "first": ("{0..7}", 64, 12),
    "grown": ("{0..8}", 64, 12),
    "mended": ("{{0..2},{4..8}}", 64, 12),
    "longer": ("{{0..2},{4..8}}", 128, 6),
}
CORRUPT_SHARD, CORRUPT_LINE = "web/3.jsonl", 80
SAVE_EVERY = 10


def train(folder, recipe, batch_size, steps=None, *, adapt=False, skip=0, killed_at=None):
    """Go on from the newest checkpoint, for some optimizer steps or to the end."""
    accumulation = RECIPES[recipe][2] // (dist.get_world_size() * batch_size)
    path, rank = folder / f"{recipe}.yaml", dist.get_rank()
    with cd.load_recipe(path, batch_size=batch_size, accumulation_steps=accumulation) as loader:
        if checkpoints := sorted((folder / "checkpoints").iterdir()):
            changes = loader.load_state_dict(json.loads(checkpoints[-1].read_text()), adapt=adapt)
            say(f"Step {loader.optimizer_step}: resumed on {loader.num_replicas} ranks.")
            if adapt:
                say(changes)
                note(folder, "changes", repeats=changes.repeated_tokens)
        if skip:
            skipped = [loader.optimizer_step + step for step in range(skip)]
            loader.skip(skip)
            say(f"Skipped the steps {skipped}.")
            note(folder, "skipped", recipe=recipe, steps=skipped)
        dist.barrier()  # All ranks have read the checkpoint before the next is written.
        stop, rows = steps and loader.optimizer_step + steps, []
        for batch in loader:
            rows += batch["input_ids"].where(batch["segment_ids"] > 0, -1).tolist()
            if not loader.ends_optimizer_step:
                continue
            if loader.optimizer_step == killed_at and rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            parts = [None] * dist.get_world_size()
            dist.all_gather_object(parts, rows)
            step, rows = loader.optimizer_step, []
            note(folder, "steps", step=step - 1, recipe=recipe, rows=[*itertools.chain(*parts)])
            if rank == 0 and (step % SAVE_EVERY == 0 or step == stop):
                state = json.dumps(loader.state_dict())
                (folder / "checkpoints" / f"{step:04}.json").write_text(state)
            if step == stop:
                break
        note(folder, "stats", **loader.stats.flat())
    dist.barrier()


def start(folder):
    train(folder, "first", batch_size=3, killed_at=16)


def resume(folder):
    train(folder, "first", batch_size=4, steps=10)
    train(folder, "grown", batch_size=2, adapt=True)  # until it comes to the corrupt line


def finish(folder):
    train(folder, "mended", batch_size=6, steps=10, adapt=True, skip=5)
    train(folder, "longer", batch_size=3, adapt=True)


def note(folder, log, **values):
    if dist.get_rank() == 0:
        with (folder / f"{log}.log").open("a") as stream:
            print(json.dumps(values), file=stream)


def notes(folder, log):
    return [json.loads(line) for line in (folder / f"{log}.log").read_text().splitlines()]


def prepare(folder):
    for name in ("web", "checkpoints"):
        (folder / name).mkdir(parents=True)
    numbers, lengths = itertools.count(1), random.Random(0)
    for name in ["code.jsonl", *(f"web/{shard}.jsonl" for shard in range(9))]:
        documents = [[*itertools.islice(numbers, lengths.randrange(5, 100))] for _ in range(150)]
        lines = [json.dumps({"input_ids": ids}) for ids in documents]
        if name == CORRUPT_SHARD:
            lines[CORRUPT_LINE - 1] = lines[CORRUPT_LINE - 1][:20]
        (folder / name).write_text("\n".join(lines))
    for name, (shards, seq_len, _) in RECIPES.items():
        (folder / f"{name}.yaml").write_text(RECIPE.format(shards=shards, seq_len=seq_len))


def launch(folder, job, ranks, failure=None):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command += ["--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", __file__, folder]
    result = subprocess.run([*command, "--job", job.__name__], capture_output=True, text=True)
    print(result.stdout, end="")
    causes = [line for line in result.stderr.splitlines() if failure and failure in line]
    if bool(result.returncode) != bool(causes) or (failure and not causes):
        sys.exit(f"The job {job.__name__} did not go as the story has it:\n{result.stderr}")
    print(f"The job {'failed: ' + causes[0].strip() if causes else 'has ended.'}", flush=True)


def tokens_in(path):
    lines = path.read_text().splitlines()
    return {n for line in lines if line.endswith("}") for n in json.loads(line)["input_ids"]}


def account(folder):
    """Holds what the ranks wrote down against the raw files, and against the loader's counts."""
    attempts = defaultdict(list)
    for each in notes(folder, "steps"):
        attempts[each["step"]].append(each)
    (skip,), stats = notes(folder, "skipped"), notes(folder, "stats")[-1]
    # What a failed job did after its last checkpoint was done again, or skipped.
    rows = [
        r for step, own in attempts.items() if step not in skip["steps"] for r in own[-1]["rows"]
    ]
    delivered = Counter(token for row in rows for token in row if token >= 0)

    loader = cd.load_recipe(folder / f"{skip['recipe']}.yaml", batch_size=RECIPES["mended"][2])
    states = [path for path in folder.glob("checkpoints/*") if int(path.stem) == skip["steps"][0]]
    traces = [cd.trace(loader, step, state=states, adapt=True) for step in skip["steps"]]
    skipped = Counter(token for each in traces for row in each.rows for token in row["input_ids"])

    corrupt, code = tokens_in(folder / CORRUPT_SHARD), tokens_in(folder / "code.jsonl")
    web, drawn = set().union(*map(tokens_in, folder.glob("web/*"))), delivered + skipped
    figures = {
        "delivered": sum(token in delivered for token in web),
        "skipped": sum(token in skipped and token not in delivered for token in web),
        "removed": sum(token not in drawn for token in corrupt),
        "lost": sum(token not in drawn for token in web - corrupt),
        "repeated": sum(max(0, drawn[token] - 1) for token in web),
    }
    print(f"Of the {len(web):,} tokens of web:")
    for name, count in figures.items():
        print(f"  {name}: {count:,}")
    passes, most = stats["sources/code/passes"], sum(e["repeats"] for e in notes(folder, "changes"))
    print(f"The loader had said that at most {most:,} repeat. It made {passes} passes over code.")
    checks = {
        "none is lost": not figures["lost"],
        "the repeats are within the loader's bound": figures["repeated"] <= most,
        "code is drawn once a pass": {drawn[token] for token in code} <= {passes, passes + 1},
        "no other token arrives": drawn.keys() <= web | code | {0},
        "the loader counts these rows": stats["rows"] == len(rows),
        "the loader counts these tokens": stats["tokens"] == delivered.total(),
        "the loader counts the skipped rows": stats["left_out/skipped_rows"]
        == sum(len(each.rows) for each in traces),
    }
    if failed := [claim for claim, holds in checks.items() if not holds]:
        sys.exit(f"It is not true that {failed[0]}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="a new one, for data, recipes and checkpoints")
    jobs = {job.__name__: job for job in (start, resume, finish)}
    parser.add_argument("--job", choices=jobs, help="what this script runs under torchrun")
    args = parser.parse_args()
    if args.job:
        start_ranks()
        jobs[args.job](args.folder)
        stop_ranks()
        return
    if args.folder.exists():
        parser.error(f"{args.folder} exists. Name a new folder.")
    prepare(args.folder)
    launch(args.folder, start, ranks=2, failure="SIGKILL")
    launch(args.folder, resume, ranks=3, failure=f"{CORRUPT_SHARD}, line {CORRUPT_LINE}")
    launch(args.folder, finish, ranks=2)
    account(args.folder)


if __name__ == "__main__":
    main()
