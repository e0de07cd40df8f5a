"""What a step held."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from chunkdata.arguments import check_int
from chunkdata.batch.showing import LEGEND, Shown, describe_rows
from chunkdata.data.blend import Blend
from chunkdata.errors import ChunkDataError
from chunkdata.loader.adapting import phase_steps_left
from chunkdata.loader.loader import ChunkLoader
from chunkdata.readers.origins import LineCounter, Origin
from chunkdata.readers.shelves import Shelf
from chunkdata.storage.urls import is_url
from chunkdata.tasks.protocol import Task
from chunkdata.tracing.checking import check_course
from chunkdata.tracing.progress import progress
from chunkdata.tracing.replay import Replay, ReplayedRow
from chunkdata.tracing.states import States, read_states

# Lines are counted from the start of each file, which must not take much longer than the replay.
_COUNTED_BYTES = 4 << 30
_REMOTE_COST = 16


@dataclass(frozen=True, repr=False)
class Trace:
    """The rows of an optimizer step, as JSON values. Printing it shows them as text."""

    step: int
    epoch: int
    rows: list[dict[str, Any]]

    def shown(self) -> Shown:
        return Shown(self.rows, f"Step {self.step}, in epoch {self.epoch}. {LEGEND}")

    def __str__(self) -> str:
        return str(self.shown())

    def __repr__(self) -> str:
        return f"Trace(step={self.step}, epoch={self.epoch}, {len(self.rows)} rows)"


def trace(
    loader: ChunkLoader,
    step: int,
    *,
    state: States = None,
    global_batch: int | None = None,
    adapt: bool = False,
) -> Trace:
    """Rebuild an optimizer step of a loader. The loader stays as it is.

    Args:
        step: Counted from 0 over the whole run, skipped steps included.
        state: States, checkpoints, or files and folders of them. The nearest before the step is
            taken, which may be the loader's own.
        global_batch: The rows of a step over all ranks. By default the loader's.
        adapt: Whether the run was resumed from that state with today's data, settings and release.
    """
    step = check_int("step", step, 0)
    replay = Replay(loader, read_states(state), step, global_batch, adapt)
    check_course(replay, step)
    blend, first = replay.blend, replay.start.optimizer_step
    end = first + phase_steps_left(replay.loader) if blend.phase_ends else first
    if step < end or not blend.phase_ends:
        with replay.loader, progress(step + 1 - first) as reach:
            for number, rows in replay.steps():
                if number == step:
                    lines = _lines(blend, (origin for row in rows for origin in row.origins))
                    described = [_describe(replay, row, lines) for row in rows]
                    return Trace(step, replay.loader.epoch, described)
                reach(number + 1 - first)
        end = replay.loader.optimizer_step
    given = "" if blend.shapes else f"with {replay.rows} rows a step, "
    raise ChunkDataError(
        f"There is no step {step}: {given}the run ends after {end:,} steps, which count from 0."
    )


def _lines(blend: Blend, origins: Iterable[Origin]) -> dict[Origin, Origin]:
    shelves = (Shelf(dataset.source().reader) for dataset in blend.datasets)
    files = {path: each for shelf in shelves for path, each in shelf.files.items()}
    by_file = defaultdict[str, list[Origin]](list)
    for origin in sorted(set(origins)):
        if origin.unit == "byte" and origin.source in files:
            by_file[origin.source].append(origin)
    lines, budget = dict[Origin, Origin](), _COUNTED_BYTES
    for path, own in by_file.items():
        counter, cost = LineCounter(files[path][0]), _REMOTE_COST if is_url(path) else 1
        own = [origin for origin in own if origin.position * cost <= budget]
        lines |= {origin: counter.locate(origin) for origin in own}
        budget -= own[-1].position * cost if own else 0
    return lines


def _describe(replay: Replay, row: ReplayedRow, lines: dict[Origin, Origin]) -> dict[str, Any]:
    (source, item, origins), blend = row, replay.blend
    origins = [lines.get(origin, origin) for origin in origins]
    name = list(blend.sources)[source]
    named = {"source": name} if blend.has_source_ids else {}
    places = [
        named | {"file": each.source} | ({each.unit: each.position} if each.unit else {})
        for each in origins
    ]
    labels = [f"{name}: {each}" if named else str(each) for each in origins]
    if blend.join or not (task := replay.task_of(source)) or not task.has_segments:
        run = {"trained": False, "tokens": 0, "text": repr(item)}
        label = "; ".join(labels)
        document = {"origin": label, "input_ids": [], "trained_tokens": 0, "runs": [run]}
        return {"sample": item, "origins": places, "documents": [document], "padding": 0}
    batch = task.stack([item])
    described, ids = describe_row(task, batch, labels), batch["input_ids"][0]
    if len(batch["input_ids"]) > 1:  # An unpacked pair is shown as one row, with no padding.
        described["padding"], ids = 0, batch["input_ids"][batch["segment_ids"] > 0]
    return {"input_ids": ids.tolist(), "origins": places, **described}


def describe_row(task: Task, batch: Any, origins: list[str]) -> dict[str, Any]:
    """A batch of one row as `Shown` takes it, with each document named by its origin."""
    lines = describe_rows(batch, getattr(task, "tokenizer", None))  # an unpacked pair has two
    documents = [document for line in lines for document in line["documents"]]
    sides = [{"side": side} for side in task.sides] or [{}]
    labels = [{"origin": origin, **side} for origin in origins for side in sides]
    if len(labels) != len(documents):  # Documents that are not isolated form one.
        labels = [{"origin": "; ".join(each["origin"] for each in labels)}] * len(documents)
    described = {
        "documents": [label | each for label, each in zip(labels, documents, strict=True)],
        "padding": sum(line["padding"] for line in lines),
    }
    if answers := getattr(batch, "answers", None):
        described["answer"] = answers[0]
    return described
