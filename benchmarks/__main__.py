"""Runs chunkdata and its peers in turn, and prints Markdown tables against the targets."""

import importlib
import json
import sys
import time
import traceback
from dataclasses import asdict
from typing import Any

from benchmarks import chart, machine
from benchmarks.cache import FOLDER, ROOT
from benchmarks.options import Options, make_parser
from benchmarks.peers import use_peers
from benchmarks.report import Target, targets_table

SECTIONS = {
    "stages": "Where the time goes",
    "jsonl": "Raw JSONL",
    "tokens": "Token files",
    "cores": "On more cores",
    "foreign": "Mosaic's and LitData's own files",
    "chat": "Fine-tuning",
    "images": "Images",
    "reader": "A reader in pure Python",
    "start": "The first batch",
    "step": "Beside a training step",
    "lockstep": "Lockstep",
    "shuffle": "Shuffle quality",
    "guarantees": "Guarantees",
    "faults": "Killed ranks",
    "scaling": "Scaling and memory",
    "planning": "A thousand ranks",
    "mixing": "Many sources",
    "steering": "Steering",
    "storage": "Object storage",
    "optimize": "Preparing data ahead of time",
}


def run_section(name: str, options: Options) -> dict[str, Any]:
    print(f"{name}:", file=sys.stderr, flush=True)
    start = time.monotonic()
    findings = importlib.import_module(f"benchmarks.{name}").measure(options)
    print(f"{name} took {time.monotonic() - start:.0f} s", file=sys.stderr, flush=True)
    return asdict(findings)


def markdown(setup: str, sections: dict[str, Any]) -> str:
    targets = [Target(*each) for section in sections.values() for each in section["targets"]]
    parts = [setup, *([f"## Targets\n\n{targets_table(targets)}"] if targets else [])]
    parts += [f"## {SECTIONS[name]}\n\n{each['markdown']}" for name, each in sections.items()]
    return "\n\n".join(parts) + "\n"


def main() -> None:
    parser = make_parser(__doc__)
    names = f"any of {', '.join(SECTIONS)}; with none, only report what is saved"
    parser.add_argument("--only", nargs="*", choices=SECTIONS, metavar="SECTION", help=names)
    arguments = parser.parse_args()
    options = Options.of(arguments)
    use_peers()
    for_the_record = not (arguments.quick or arguments.data)
    stem = FOLDER / ("results" if for_the_record else "trial")
    results, setup = stem.with_suffix(".json"), machine.describe(options.data)
    saved = json.loads(results.read_text()) if results.exists() else {}
    # Figures from other hardware, versions or data must not be mixed with these.
    sections = saved["sections"] if saved.get("setup") == setup else {}
    chosen, failed = list(SECTIONS) if arguments.only is None else arguments.only, []
    for name in chosen:
        try:
            sections[name] = run_section(name, options)
        except Exception:  # The other sections' figures are still worth having.
            traceback.print_exc()
            sections.pop(name, None)
            failed.append(name)
        sections = {each: sections[each] for each in SECTIONS if each in sections}
        results.write_text(json.dumps({"setup": setup, "sections": sections}, indent=1))

    stem.with_suffix(".md").write_text(markdown(setup, sections))
    print(
        markdown(setup, {name: sections[name] for name in chosen or sections if name not in failed})
    )
    if panels := {
        title: bars for each in sections.values() for title, bars in each["panels"].items()
    }:
        picture = ROOT / "docs" / "performance.svg" if for_the_record else stem.with_suffix(".svg")
        chart.draw(panels, picture)
        print(f"The chart is {picture}.", file=sys.stderr)
    print(f"All sections so far are in {results} and {stem.with_suffix('.md')}.", file=sys.stderr)
    if failed:
        raise SystemExit(f"Failed, and left out of the results: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
