"""Whether a run went on from a replay's start as the loader would now. The next state can tell."""

import math
from dataclasses import replace

from chunkdata.errors import ChunkDataError, warn
from chunkdata.loader.counting import stages
from chunkdata.loader.ledger import Ledger
from chunkdata.loader.passes import Pass
from chunkdata.stream.geometry import Division
from chunkdata.stream.source import Part
from chunkdata.tracing.replay import Replay
from chunkdata.tracing.states import Snapshot


def check_course(replay: Replay, step: int) -> None:
    """Raise or warn if the states show that the run came to `step` in another way."""
    before, later = replay.history.before, replay.history.after
    if not later:
        ranks, batch_size, parts = before[-1].ledger.shape if before else (0, 0, 0)
        if (rows := ranks * batch_size * parts) not in (0, replay.rows) and not replay.blend.shapes:
            warn(
                f"The step before {replay.start_name} had {rows} rows, not {replay.rows}. The "
                "result holds only if the run changed its global batch there."
            )
        return
    saved = next((each for each in later if each.step > step), later[-1])
    if later[0].setup == replay.outdated:
        raise ChunkDataError(
            f"The run was not changed at {replay.start_name}: at step {later[0].step}, "
            f"{later[0].name} still has the old data and settings. Trace with those."
        )
    if changes := replay.changes_since(saved):
        warn(
            f"The run was changed between {replay.start_name} and {saved.name}, at step "
            f"{saved.step}, so the result holds only for steps before that change. That state "
            f"differs so: {changes}"
        )
    elif what := _difference(replay, saved):
        raise ChunkDataError(
            f"The run did not get from {replay.start_name} to {saved.name}, at step {saved.step}, "
            f"with these settings: {what}. Use those of the step's own time, and a state from "
            "after the last change before it."
        )


def _difference(replay: Replay, saved: Snapshot) -> str:
    start, later = replay.start, replay.ledger_at(saved)
    # A run that max_passes has ended is open again once it is loaded.
    later = replace(later, finished=later.finished or saved.ledger.finished)
    if later.mixed_since > start.optimizer_step:
        return f"its weights or phases changed at step {later.mixed_since:,}"
    if replay.blend.shapes:
        return _other_shapes(replay, later)
    is_first = not replay.history.before or (not start.step and later.epoch == start.epoch)
    if is_first and not len(later.steering.weights.steps):
        sources = [dataset.source() for dataset in replay.blend.datasets]
        sizings = replay.rules.sizings(sources)
        for own, source, sizing in zip(later.current(), sources, sizings, strict=True):
            if own.parts and not _is_as_begun(own, source.division(sizing)):
                return "it began with other files, weights, streams or seq_len"
    if later.epoch != start.epoch or later.finished or later.into_group:
        return ""
    steps, rows = later.group - start.group, later.drawn - start.drawn
    # Only the last step of an epoch is short, or the one before it that has lent it rows.
    may_be_short = not replay.rules.adds_filler or any(each.is_over for each in later.current())
    most_lacking = replay.rows * (may_be_short and math.prod(later.shape) == replay.rows)
    if not 0 <= steps * replay.rows - rows < max(1, most_lacking):
        return f"its {steps:,} steps had {rows:,} rows, and not {replay.rows} each"
    if later.tokens_drawn - start.tokens_drawn != rows * replay.blend.seq_len:
        return "some of its steps had another seq_len"
    return ""


def _other_shapes(replay: Replay, later: Ledger) -> str:
    start, rows = replay.start, 0
    if later.epoch != start.epoch or later.finished or later.into_group:
        return ""
    steps = left = later.group - start.group
    for rules, count in stages(replay.rules, tokens=start.tokens_drawn):
        own = min(left, count // rules.global_batch)
        rows, left = rows + own * rules.global_batch, left - own
    if (found := later.drawn - start.drawn) != rows:
        return f"its {steps:,} steps had {found:,} rows, and not {rows:,}"
    return ""


def _is_as_begun(own: Pass, division: Division) -> bool:
    first = Part(division.streams, division.hand)
    return own.parts == (first,) and own.geometry == division.geometry
