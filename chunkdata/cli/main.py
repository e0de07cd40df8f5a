"""The command line: its grammar, and one message and exit code for whatever goes wrong.

A flag is named after its Python option. A command's file has its description and its `run`.
"""

import argparse
import ast
import io
import json
import os
import re
import sys
import warnings
from collections.abc import Callable, Sequence
from difflib import get_close_matches
from typing import Any

import chunkdata
from chunkdata.arguments import check_bytes
from chunkdata.cli import check, inspect, plan, preview, tokenize, trace
from chunkdata.cli.invocation import UsageError
from chunkdata.cli.output import complain, print_json, with_flags
from chunkdata.errors import ChunkDataError, ChunkDataWarning
from chunkdata.readers.formats.registry import FORMATS
from chunkdata.tasks.protocol import TASKS

_EXAMPLES = """examples:
  chunkdata inspect 'data/*.jsonl.zst' --tokenizer openai-community/gpt2 --seq-len 2048
  chunkdata preview chats.json --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct
  chunkdata check data/
  chunkdata tokenize data/ tokens/ --tokenizer openai-community/gpt2
  chunkdata plan recipe.yaml --global-batch 512
  chunkdata trace recipe.yaml --step 4100 --global-batch 512 --state checkpoints/

exit codes: 0 done, 1 bad data or another failure, 2 wrong arguments"""

_FAILED, _MISUSED, _INTERRUPTED, _PIPE_CLOSED = 1, 2, 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    args = _parse(argv)

    def show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
        complain("warning", with_flags(str(message), args))

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", ChunkDataWarning)
            warnings.showwarning = show_warning
            status: int = args.run(args)
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        # Or Python complains again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    except KeyboardInterrupt:
        return _INTERRUPTED
    except Exception as error:
        if args.traceback:
            raise
        message = with_flags(str(error), args)
        if not isinstance(error, ChunkDataError | UsageError | ImportError | OSError | ValueError):
            message = f"{type(error).__name__}: {message} (--traceback shows where)"
        complain("error", message)
        if args.json:
            print_json({"error": message})
        return _MISUSED if isinstance(error, UsageError) else _FAILED


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _make_parser()
    args, unknown = parser.parse_known_args(argv)
    if "command" not in args:
        parser.exit(2, parser.format_help())
    if unknown:
        flags = re.findall(r"--[a-z-]+", args.command.format_help())
        close = get_close_matches(unknown[0].partition("=")[0], flags, 1, cutoff=0.7)
        advice = f"Did you mean {close[0]}?" if close else "--help lists the options."
        args.command.error(f"unrecognized arguments: {' '.join(unknown)}. {advice}")
    return args


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="chunkdata",
        description="See, check and tokenize training data, and plan and trace runs.",
        epilog=_EXAMPLES,
        allow_abbrev=False,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=chunkdata.__version__)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")

    def add(name: str, module: Any, takes: str, summary: str) -> Callable[..., Any]:
        command = commands.add_parser(
            name,
            help=summary,
            description=module.__doc__,
            usage=f"chunkdata {name} {takes} [options]",
            prog=f"chunkdata {name}",
            allow_abbrev=False,  # or a later flag could break a script
        )
        command.set_defaults(run=module.run, command=command)
        option = command.add_argument
        option("--json", action="store_true", help="print the result as one JSON object")
        option("--traceback", action="store_true", help="show Python's traceback for an error")
        if takes == "RECIPE":
            option("recipe", metavar="RECIPE", help="a recipe's YAML file")
            option(
                "--global-batch",
                type=_at_least(1),
                metavar="ROWS",
                help="of an optimizer step, where the phases do not say",
            )
        else:
            _add_data(command, needs_tokenizer=module is tokenize)
        return option

    summary = "formats, sizes, row shapes and token counts, from a sample"
    option = add("inspect", inspect, "PATHS...", summary)
    option(
        "--sample-bytes",
        type=_size,
        default="8MB",
        metavar="SIZE",
        help="about how much to read (default: %(default)s)",
    )

    option = add("preview", preview, "PATHS...", "the first rows, as the model will see them")
    option("-n", "--rows", type=_at_least(1), default=2, metavar="N", help="how many (default: 2)")

    add("check", check, "PATHS...", "read everything, and list the bad rows")

    summary = "write the data tokenized, alone or under torchrun"
    option = add("tokenize", tokenize, "PATHS... OUT", summary)
    option("output", metavar="OUT", help="an empty or new folder, or a URL")
    option("--file-bytes", type=_size, metavar="SIZE", help="about the most that a file holds")
    option("--num-workers", type=_at_least(0), metavar="N", help="use N processes, not threads")
    option("--on-error", choices=("raise", "skip"), help="stop at a bad row (default), or count it")
    option("--overwrite", action="store_true", help="replace earlier output in OUT")

    option = add("plan", plan, "RECIPE", "a recipe's tokens, passes and steps, before it runs")
    option("--batch-size", type=_at_least(1), metavar="ROWS", help="of a rank; adds accumulation")
    option("--ranks", type=_at_least(1), metavar="N", help="data-parallel ones (default: 1)")
    option("--exact", action="store_true", help="count all tokens, in place of a sample")
    option("--svg", metavar="FILE", help="also write the chart of the mixture to this file")

    option = add("trace", trace, "RECIPE", "what a step held, or when a document was seen")
    option("--step", type=_at_least(0), metavar="N", help="from 0; with --find, where to begin")
    option(
        "--state",
        nargs="+",
        action="extend",
        metavar="FILE",
        help="saved states or checkpoints, or folders of them; the nearest before N is taken",
    )
    option("--adapt", action="store_true", help="the run was resumed from that state with changes")
    option("--find", metavar="FILE[:LINE]", help="list the steps that hold this file or document")
    option("--until", type=_at_least(1), metavar="N", help="search all steps before this one")
    return parser


def _add_data(command: argparse.ArgumentParser, needs_tokenizer: bool) -> None:
    option: Callable[..., Any] = command.add_argument
    option("paths", nargs="+", metavar="PATHS", help="files, folders, quoted globs or URLs")

    group = command.add_argument_group("the task")
    option = group.add_mutually_exclusive_group(required=needs_tokenizer).add_argument
    option("-t", "--tokenizer", help="a hub name, folder or file")
    option("--processor", help="in its place, for rows with images: a hub name or folder")
    option = group.add_argument
    option("--trust-remote-code", action="store_true", help="run the tokenizer's own Python code")
    option("--task", choices=sorted(TASKS), help="default: guessed from the rows' shapes")
    option(
        "--seq-len",
        type=_at_least(2),
        metavar="N",
        help="tokens in a row (default: 2048 for pretraining; chats stay whole and unpacked)",
    )
    option(
        "--fields",
        action="append",
        metavar="NAME[=TYPE]",
        help="a column for the batch, as in advantage or scores=sample; may be repeated",
    )
    option(
        "--option",
        type=_setting,
        action="append",
        metavar="NAME=VALUE",
        help="of the task or the format, if it has no flag, as in fim_rate=0.5; may be repeated",
    )

    option = command.add_argument_group("pretraining").add_argument
    option("--text-field", metavar="NAME", help="the field that holds the text (default: text)")
    option("--packing", choices=("concatenate", "best_fit"), help="default: concatenate")
    option("--eos-token-id", type=_at_least(0), metavar="ID", help="the id that ends a document")
    option("--id-rows", choices=("documents", "cut"), help="what rows of ids of one length are")
    option(
        "--ignore-fields",
        action="append",
        metavar="NAME",
        help="a mask, a weight or offsets to pass over; may be repeated",
    )

    option = command.add_argument_group("chats, pairs and prompts").add_argument
    option(
        "--columns",
        type=_pair,
        action="append",
        metavar="MEANING=FIELD",
        help="the data's field for a meaning, as in prompt=my_question; may be repeated",
    )
    option("--chat-template", metavar="TEMPLATE", help="a Jinja file or text, or a template's name")
    option("--renderer", metavar="NAME", help="plain (for base models) or kimi-k3")
    option("--turns", choices=("auto", "all", "last", "each"), help="the assistant turns to train")
    option(
        "--overflow",
        choices=("auto", "truncate", "drop_oldest", "drop", "error"),
        help="for rows over --seq-len",
    )
    option("--keep-doubtful", action="store_true", default=None, help="train doubtful rows anyway")
    option("--weighted", action="store_true", default=None, help="apply fractional weights")
    option("--pack", action=argparse.BooleanOptionalAction, help="put several samples in a row")
    option(
        "--allow-control-tokens",
        action="store_true",
        default=None,
        help="let literals in bare text become control tokens (for pretraining too)",
    )

    option = command.add_argument_group("images").add_argument
    option("--image-root", metavar="FOLDER", help="where paths start (default: beside the data)")
    option("--fetch-urls", action="store_true", default=None, help="get images that rows link to")
    option("--max-image-pixels", type=_at_least(1), metavar="N", help="the limit on one image")

    option = command.add_argument_group("reading").add_argument
    option(
        "--filters",
        type=_literal,
        metavar="LIST",
        help="""the rows to keep, as in '[("score", ">=", 3)]'""",
    )
    option("--format", choices=FORMATS, help="default: by content and name")
    option(
        "--document",
        choices=("line", "paragraph", "prose", "file"),
        help="one sample of a text file",
    )
    option("--dtype", help="of token files with no header, such as uint16")
    option("--encoding", help="of text that is not UTF-8")
    option("--delimiter", metavar="CHARACTER", help="of CSV")
    option("--quoted", action=argparse.BooleanOptionalAction, help="whether CSV has quoted cells")
    option("--skip-rows", type=_at_least(0), metavar="N", help="lines before the CSV header")
    option("--column-names", type=_names, metavar="A,B", help="for CSV with no header")
    option("--max-record-bytes", type=_size, metavar="SIZE", help="the limit on one record")
    option("--max-nesting", type=_at_least(1), metavar="N", help="the limit on JSON's depth")
    option("--chunk-bytes", type=_size, metavar="SIZE", help="the size of a chunk")
    option("--storage-options", type=_object, metavar="JSON", help="for an object store's client")


def _at_least(minimum: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not text.isdecimal() or int(text) < minimum:
            raise argparse.ArgumentTypeError(f"expected a whole number of at least {minimum}")
        return int(text)

    return number


def _size(text: str) -> int:
    try:
        return check_bytes("it", text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def _names(text: str) -> list[str]:
    return text.split(",")


def _pair(text: str) -> tuple[str, str | None]:
    meaning, _, field = text.partition("=")
    if not meaning or not field:
        raise argparse.ArgumentTypeError("expected MEANING=FIELD, as in prompt=my_question")
    return meaning, None if field == "None" else field


def _setting(text: str) -> tuple[str, str]:
    name, sign, value = text.partition("=")
    if not name or not sign:
        raise argparse.ArgumentTypeError("expected NAME=VALUE, as in fim_rate=0.5")
    return name.replace("-", "_"), value


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        raise argparse.ArgumentTypeError(
            """expected a list like '[("score", ">=", 3)]'"""
        ) from None


def _object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        # The text is not repeated, since it may hold a key.
        raise argparse.ArgumentTypeError("""expected a JSON object, as in '{"region": "x"}'""")
    return value
