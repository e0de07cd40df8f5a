"""The command line that the suite and each of its sections take."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from benchmarks.corpus import default_corpus
from benchmarks.inputs import head_of
from benchmarks.peers import use_peers
from benchmarks.report import Findings, targets_table

_QUICK_BYTES = 2_000_000
_BASE_BYTES = 200_000_000


@dataclass(frozen=True)
class Options:
    data: Path
    repeats: int
    quick: bool

    @property
    def fewer_repeats(self) -> int:
        """For runs of several seconds."""
        return max(1, self.repeats // 2)

    @property
    def fewest_repeats(self) -> int:
        """For runs of ten seconds and more."""
        return max(1, self.repeats // 4)

    @property
    def copies(self) -> int:
        """How many copies of the data make about 200 MB."""
        return 1 if self.quick else max(1, round(_BASE_BYTES / self.data.stat().st_size))

    @classmethod
    def of(cls, arguments: argparse.Namespace) -> "Options":
        data = (arguments.data or default_corpus()).absolute()
        if not data.is_file():
            raise SystemExit(f'--data must be a JSONL file with a "text" field; {data} is no file.')
        repeats = (1 if arguments.quick else 5) if arguments.repeats is None else arguments.repeats
        if repeats < 1:
            raise SystemExit(f"--repeats must be at least 1, not {repeats}.")
        return cls(
            head_of(data, _QUICK_BYTES) if arguments.quick else data, repeats, arguments.quick
        )


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--data", type=Path, help='JSONL with "text"; default: text of this machine'
    )
    parser.add_argument("--repeats", type=int, help="runs of each; default 5, fewer of slow ones")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to see that all runs")
    return parser


def run_alone(measure: Callable[[Options], Findings], description: str | None) -> None:
    options = Options.of(make_parser(description).parse_args())
    use_peers()
    findings = measure(options)
    print(findings.markdown)
    if findings.targets:
        print("\n" + targets_table(findings.targets))
