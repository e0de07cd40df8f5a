"""The report of `inspect`, as text for a terminal."""

from typing import Any

from chunkdata.cli import output
from chunkdata.cli.guessing import NO_SHAPE

_MOST_FIELDS = 20
_BAR_WIDTH = 40


def show(report: dict[str, Any], guessed: bool) -> None:
    count, size = output.count, output.size
    about = "" if report["exact"] else "about "

    def line(label: str, text: str) -> None:
        output.say(f"{label:<10}{text}")

    line(
        "Files", f"{report['files']:,}, {size(report['bytes'])}, {count(report['chunks'], 'chunk')}"
    )
    for name, entry in report["formats"].items():
        line("Format", f"{name}: {count(entry['files'], 'file')}, {size(entry['bytes'])}")
    if ignored := report["ignored_files"]:
        line("Not data", f"{count(len(ignored), 'file')}, such as {ignored[0]}")
    line("Rows", f"{about}{report['rows']:,}")
    if about:
        sampled = f"{count(report['sampled_rows'], 'row')}, {size(report['sampled_bytes'])}"
        line("Sample", f"{sampled}. The figures below that are not estimates describe it.")
    if fields := list(report["fields"]):
        line("Fields", ", ".join(fields[:_MOST_FIELDS]) + ", ..." * (len(fields) > _MOST_FIELDS))
    if report["shapes"]:
        line("Shapes", output.listing(report["shapes"]))
    if report["task"]:
        line("Task", report["task"] + " (guessed; --task chooses another)" * guessed)
        if "tokens" in report:
            note = ", not counting the bad rows" * bool(report["bad_rows"])
            line("Tokens", f"{about}{report['tokens']:,}{note}")
        else:
            line("Tokens", "unknown without --tokenizer")
    elif report["shapes"]:
        line("Task", NO_SHAPE)
    if "trained_share" in report:
        line("Trained", f"{report['trained_share']:.1%} of the tokens")
    if "lengths" in report:
        line("Lengths", output.listing(report["lengths"]))
        counts = [entry["count"] for entry in report["histogram"]]
        for entry, number in zip(report["histogram"], counts, strict=True):
            bar = "#" * -(-_BAR_WIDTH * number // max(counts))
            share = f"{number / sum(counts):6.1%}"
            line("", f"{entry['from']:>7,} to {entry['to']:>7,} {share} {bar}".rstrip())
    if "seq_len" in report:
        fill = "not packed" if report["fill"] is None else f"{report['fill']:.1%} full"
        rows = count(report["training_rows"], "training row")
        line("Seq len", f"{report['seq_len']:,}: about {rows}, {fill}")
        if report["task"] == "pretrain":
            line("Cut", f"{report['longer_share']:.1%} of documents are longer; no token is lost")
        else:
            line(
                "Cut",
                f"{report['cut_share']:.1%} of samples cut, {report['dropped_share']:.1%} dropped, "
                f"{report['lost_token_share']:.1%} of tokens lost",
            )
    for key, label in (("left_out", "Left out"), ("changed", "Changed")):
        if report[key]:
            line(label, output.listing(report[key]))
    if report["bad_rows"]:
        line("Bad rows", f"{report['bad_rows']:,}; `chunkdata check` lists all. One of them:")
        line("", report["first_bad_row"])
