"""Tokenize once: text to Megatron .bin and .idx files, or chats to rows with their masks. Run it
again to continue after an interruption. For many ranks: torchrun ... -m chunkdata tokenize ..."""

from argparse import Namespace
from dataclasses import asdict

from chunkdata.cli import output
from chunkdata.cli.setup import Setup, UsageError
from chunkdata.optimizing.tokenize import tokenize
from chunkdata.processes import launched_ranks
from chunkdata.reporting import say


def run(args: Namespace) -> int:
    setup = Setup(args)
    reader = setup.open(args.paths)
    name, task = setup.needed_task(reader)
    if name not in ("pretrain", "sft"):
        raise UsageError(f"tokenize writes data for --task pretrain or --task sft, not {name}.")
    options = setup.given("file_bytes", "num_workers", "on_error", "overwrite", "storage_options")
    summary = tokenize(reader, task, args.output, **options)
    rank, _ = launched_ranks()
    if rank == 0 and args.json:
        output.print_json({"task": name, "output": args.output, **asdict(summary)})
    elif rank == 0:
        say(f"Wrote {args.output} for {name}: {summary}")
    return 0
