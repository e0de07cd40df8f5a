"""Describe the data from a sample of it: formats, sizes, chunks and row shapes. With a tokenizer,
also its tokens and lengths; with --seq-len, the share that is cut and how full the rows are.
"""

import math
from argparse import Namespace
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from chunkdata.arrays import Ints
from chunkdata.cli import output
from chunkdata.cli.findings import Findings, Parsed, Selection, access_of
from chunkdata.cli.invocation import Invocation
from chunkdata.cli.kinds import NO_SHAPE
from chunkdata.errors import BadSample, warn
from chunkdata.images.reference import Reference
from chunkdata.readers.base import PieceReader
from chunkdata.readers.detection import FEW_FILES
from chunkdata.readers.files import FileReader
from chunkdata.readers.formats.registry import split_name
from chunkdata.readers.needs import Needs
from chunkdata.readers.origins import in_lines
from chunkdata.readers.probing import probe
from chunkdata.reporting import count, say
from chunkdata.stream.geometry import IMAGE_BLOCK_ROWS
from chunkdata.tasks.protocol import TASKS, UNLIMITED, Lengths, Task
from chunkdata.tasks.rows import FILLED, SAMPLES, TARGETS, TOKENS

_MOST_FIELDS = 20
_BAR_WIDTH = 40
_PERCENTILES = {"min": 0, "median": 50, "p90": 90, "p99": 99, "max": 100}
_PROBES = 64

# Data that compresses better than this is sampled less, to bound memory and time.
_MOST_EXPANSION = 16


def run(args: Namespace) -> int:
    invocation = Invocation(args)
    reader = invocation.open(args.paths)
    name, tokenized = invocation.choose([reader])
    task = invocation.task(name, tokenized)
    sampled = _sample(
        reader, args.sample_bytes, task.needs if task else Needs(), invocation.selection
    )
    if refusal := invocation.selection.refusal:
        warn(refusal)
    report: dict[str, Any] = {
        "files": len(reader.files),
        "bytes": reader.size,
        "chunks": len(reader),
        "formats": _formats(reader),
        "ignored_files": list(getattr(reader, "ignored", ())),
        "exact": sampled.scale is None,
        "rows": round(sampled.records * (sampled.scale or 1)),
        "sampled_rows": sampled.records,
        "sampled_bytes": round(sampled.bytes),
        **_shapes(invocation, sampled),
        "task": name,
    }
    if task:
        report |= _tokens(task, sampled)
    elif name:
        sampled.findings.bad += invocation.kinds.misfits(name, sampled.found)
    bad = sampled.findings.bad
    report |= {"bad_rows": len(bad), **output.tally_fields(sampled.findings.tally)}
    if bad:
        report["first_bad_row"] = output.with_flags(f"{in_lines(bad[0][0])}: {bad[0][1]}", args)
    if args.json:
        output.print_json(report)
    else:
        _show(report, invocation.needed, guessed=not (args.task or args.text_field))
    return 0


@dataclass
class _Sampled:
    """A sample of the data."""

    found: list[Parsed] = field(default_factory=list)
    findings: Findings = field(default_factory=Findings)
    records: int = 0
    bytes: float = 0  # as stored
    scale: float | None = None  # how many times it goes into the data; None if it is all of it


def _sample(reader: PieceReader, budget: int, needs: Needs, selection: Selection) -> _Sampled:
    """Reads about `budget` stored bytes: everything, if there is no more than that."""
    needs = needs.of_all_columns(max(4096, budget // _PROBES))
    pieces_of = partial(reader.pieces, needs=needs)
    sampled, room = _Sampled(findings=Findings(access=access_of(reader))), budget * _MOST_EXPANSION
    records, stored = 0, 0.0
    with output.progress("Sampling", min(budget, reader.size)) as bar:
        for piece in probe(pieces_of, reader.chunk_extents(), budget, _PROBES):
            if room > 0:
                sampled.found += sampled.findings.decode(piece, selection)
                sampled.records += len(piece.records)
            records, room = records + len(piece.records), room - int(piece.sizes.sum())
            stored += piece.extent
            bar.update(piece.extent)
            # A stream shows what its records cost only when it next reads ahead.
            if room <= 0 and piece.extent:
                break
    sampled.bytes = stored * sampled.records / records if records else stored
    if room <= 0 or reader.size > budget:
        sampled.scale = reader.size / max(1, sampled.bytes)
    return sampled


def _formats(reader: FileReader) -> dict[str, dict[str, int]]:
    names: dict[object, str] = {}
    formats: dict[str, dict[str, int]] = {}
    for file, form in reader.files:
        key = file.path if len(reader.files) <= FEW_FILES else split_name(file.name)
        if key not in names:
            found = form.of(file)
            codec = getattr(getattr(found, "wrapping", None), "codec", None)
            names[key] = found.name + (f"+{codec}" if codec else "")
        entry = formats.setdefault(names[key], {"files": 0, "bytes": 0})
        entry["files"] += 1
        entry["bytes"] += file.size
    return formats


def _shapes(invocation: Invocation, sampled: _Sampled) -> dict[str, dict[str, int]]:
    shapes: Counter[str] = Counter()
    fields: Counter[str] = Counter()
    for row, _, _ in sampled.found:
        if isinstance(row, Mapping):
            fields.update(str(key) for key, value in row.items() if value is not None)
        try:
            shapes[invocation.kinds.of(row).shape] += 1
        except BadSample:
            shapes["unknown"] += 1
    return {"shapes": dict(shapes.most_common()), "fields": dict(fields.most_common())}


def _tokens(task: Task, sampled: _Sampled) -> dict[str, Any]:
    total = sum(each.bytes for each in sampled.found)
    with output.progress("Tokenizing", 2 * total) as bar:
        tokens, lengths, owners, images = _lengths(task, sampled)
        bar.update(total)
        parts, blocks = [], max(1, total // task.block_bytes)
        if images:  # Then a row's bytes say nothing of its tokens.
            blocks = max(1, int(tokens.sum()) // (IMAGE_BLOCK_ROWS * task.seq_len))
        for block in range(blocks):  # as training packs them
            parts.append(sampled.findings.build(task, sampled.found[block::blocks]).counts)
            bar.update(total / blocks)
    if not len(tokens):
        return {"tokens": 0}
    counts = np.concatenate(parts)
    totals = counts.sum(axis=0).tolist()
    scale = sampled.scale or 1
    marks = np.percentile(lengths, list(_PERCENTILES.values()), method="inverted_cdf")
    report = {
        "tokens": round(int(tokens.sum()) * scale),
        "lengths": dict(zip(_PERCENTILES, map(int, marks), strict=True)),
        "histogram": _histogram(lengths),
    }
    if task.masks_tokens and len(counts):
        report["trained_share"] = totals[TARGETS] / totals[TOKENS]
    if images:
        report["images"] = _describe_images(images, int(tokens.sum()), scale)
    if task.seq_len == UNLIMITED:
        return report
    tally = sampled.findings.tally
    usable = len(np.unique(owners))
    packed = task.is_packed and len(counts)
    return report | {
        "seq_len": task.seq_len,
        "longer_share": float(np.mean(lengths > task.seq_len)),
        "cut_share": tally.changed["truncated"] / usable,
        "dropped_share": max(0, usable - totals[SAMPLES]) / usable,
        "lost_token_share": 1 - totals[TOKENS] / int(tokens.sum()),
        "training_rows": round(len(counts) * scale),
        "fill": totals[FILLED] / (len(counts) * task.seq_len) if packed else None,
    }


def _describe_images(images: Sequence[Reference], tokens: int, scale: float) -> dict[str, Any]:
    """Both sides of a pair, and the parts of a split conversation, have the same images."""
    return {
        "count": round(len({(each.origin, each.name) for each in images}) * scale),
        "token_share": sum(len(each.ids) for each in images) / tokens,
        "largest": max((each.size for each in images), key=math.prod),
    }


def _lengths(task: Task, sampled: _Sampled) -> Lengths:
    # Origins need not differ (a JSON array on one line), so the index stands in for them.
    context = sampled.findings.context(sampled.found).aside()
    return task.measure([each.sample for each in sampled.found], context)


def _histogram(lengths: Ints) -> list[dict[str, int]]:
    """Bins that end at powers of two, as `seq_len` usually does."""
    powers = np.ceil(np.log2(lengths)).astype(np.int64)
    counts = np.bincount(powers).tolist()
    return [
        {"from": 2**power // 2 + 1, "to": 2**power, "count": counts[power]}
        for power in range(powers.min(), len(counts))
    ]


def _show(report: dict[str, Any], needed: str, guessed: bool) -> None:
    about = "" if report["exact"] else "about "

    def line(label: str, text: str) -> None:
        say(f"{label:<10}{text}")

    chunks = count(report["chunks"], "chunk")
    line("Files", f"{report['files']:,}, {output.size(report['bytes'])}, {chunks}")
    for name, entry in report["formats"].items():
        line("Format", f"{name}: {count(entry['files'], 'file')}, {output.size(entry['bytes'])}")
    if ignored := report["ignored_files"]:
        line("Not data", f"{count(len(ignored), 'file')}, such as {ignored[0]}")
    line("Rows", f"{about}{report['rows']:,}")
    if about:
        sampled = f"{count(report['sampled_rows'], 'row')}, {output.size(report['sampled_bytes'])}"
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
            line("Tokens", f"unknown without --{needed}")
    elif report["shapes"]:
        line("Task", NO_SHAPE)
    if images := report.get("images"):
        largest = " x ".join(f"{edge:,}" for edge in images["largest"])
        share = f"{images['token_share']:.1%} of the tokens"
        line("Images", f"{about}{images['count']:,}, with {share}; the largest is {largest}")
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
        if TASKS[report["task"]].splits_samples:
            line("Cut", f"{report['longer_share']:.1%} of documents are longer; no token is lost")
        else:
            line(
                "Cut",
                f"{report['cut_share']:.1%} of samples cut, {report['dropped_share']:.1%} dropped, "
                f"{report['lost_token_share']:.1%} of tokens lost",
            )
    for label, text in output.labelled_counts(report):
        line(label, text)
    if report["bad_rows"]:
        line("Bad rows", f"{report['bad_rows']:,}; `chunkdata check` lists all. One of them:")
        line("", report["first_bad_row"])
