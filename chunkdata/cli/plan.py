"""Say how many tokens each source of a recipe has, what each phase draws, how many passes that
makes, and which source runs dry and when.
"""

from argparse import Namespace
from dataclasses import asdict
from pathlib import Path

from chunkdata.cli import output
from chunkdata.cli.invocation import UsageError
from chunkdata.recipe.planning import plan


def run(args: Namespace) -> int:
    if args.ranks and not args.batch_size:
        raise UsageError("--ranks goes with --batch-size.")
    shape = {name: getattr(args, name) for name in ("global_batch", "batch_size", "ranks")}
    made = plan(args.recipe, exact=args.exact, **shape)
    if args.svg:
        Path(args.svg).write_text(made.svg(), "utf-8")
    if args.json:
        output.print_json(asdict(made))
    else:
        print(made)
    return 0
