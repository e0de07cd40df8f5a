"""Rebuild an optimizer step of a recipe's run, and show each document with its source, file and
line. With --find, say at which steps a file or a document was seen."""

import re
from argparse import Namespace

from chunkdata.cli import output
from chunkdata.cli.invocation import UsageError
from chunkdata.loader.loader import engine_of
from chunkdata.recipe.loading import load_recipe
from chunkdata.reporting import say
from chunkdata.tracing.finding import find_steps
from chunkdata.tracing.steps import trace


def run(args: Namespace) -> int:
    if not args.find and (args.step is None or args.until is not None):
        raise UsageError("Give --step N, or --find FILE[:LINE]. --until goes with --find.")
    if args.until is not None and args.until <= (args.step or 0):
        raise UsageError("--until must be greater than --step.")
    loader = load_recipe(args.recipe, batch_size=args.global_batch or 1, distributed=False)
    named = [shape.global_batch for shape in engine_of(loader).blend.shapes]
    if not args.global_batch and not (named and all(named)):
        raise UsageError(
            "Give --global-batch ROWS: ranks times batch size times accumulation steps. Only a "
            "recipe whose phases all have a global_batch needs none."
        )
    options = {"state": args.state, "adapt": args.adapt}
    if not args.find:
        step = trace(loader, args.step, **options)
        if args.json:
            output.print_json(vars(step))
        else:
            step.shown().display()
        return 0

    match = re.fullmatch(r"(.+):([0-9]+)", args.find)
    name, line = (match[1], int(match[2])) if match else (args.find, None)
    file, steps, searched = find_steps(
        loader, name, line, start=args.step, stop=args.until, **options
    )
    if args.json:
        bounds = {"start": searched.start, "stop": searched.stop}
        output.print_json({"file": file, "line": line, "steps": steps, "searched": bounds})
        return 0
    place = file if line is None else f"{file}:{line}"
    listed = f"step{'s' * (len(steps) > 1)} {_ranges(steps)}" if steps else "no step"
    say(f"{place} is in {listed}.")
    if searched:
        further = "" if args.until else " --until STEP also searches later passes."
        say(f"Searched steps {searched[0]} to {searched[-1]}.{further}")
    return 0


def _ranges(steps: list[int]) -> str:
    own = set(steps)
    firsts, lasts = ([step for step in steps if step + side not in own] for side in (-1, 1))
    return ", ".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True))
