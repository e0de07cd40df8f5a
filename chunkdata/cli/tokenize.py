"""Tokenize once: text to Megatron .bin and .idx files, or chats to rows with their masks. Run it
again to continue after an interruption. For many ranks: torchrun ... -m chunkdata tokenize ..."""

from argparse import Namespace
from dataclasses import asdict

from chunkdata.cli import output
from chunkdata.cli.invocation import Invocation, UsageError
from chunkdata.optimizing.tokenize import tokenize
from chunkdata.processes import launched_ranks
from chunkdata.reporting import say
from chunkdata.tasks.protocol import TASKS


def run(args: Namespace) -> int:
    invocation = Invocation(args)
    reader = invocation.open(args.paths)
    name, task = invocation.needed_task(reader)
    if not task.can_be_stored:
        known = (f"--task {each}" for each in sorted(TASKS) if TASKS[each].can_be_stored)
        raise UsageError(f"tokenize writes data for {' or '.join(known)}, not {name}.")
    options = invocation.given(
        "file_bytes", "num_workers", "on_error", "overwrite", "storage_options", "filters"
    )
    summary = tokenize(reader, task, args.output, **options)
    rank, _ = launched_ranks()
    if rank == 0 and args.json:
        output.print_json({"task": name, "output": args.output, **asdict(summary)})
    elif rank == 0:
        say(f"Wrote {args.output} for {name}: {summary}")
    return 0
