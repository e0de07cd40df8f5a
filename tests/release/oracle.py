"""What was seen before a state, and what comes after it, are together the raw data."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from tests.release import runs

FEW_STEPS = 2
MOST_ROWS_IN_A_STEP = 12  # of a run with phases


class Contents(NamedTuple):
    """What the raw data holds. Where that is None, the release's own count stands in."""

    sources: list | None  # for each, its documents as sequences of numbers
    added: int | str | None = 2  # a document's tokens beside its numbers, or "random"
    segments: int = 1  # for each sample of a chat task
    passes: int = 1
    in_order: bool = False
    counted: bool = True  # whether `stats` has counted just these documents


def expected_units(case, contents, record):
    if contents.sources is None:
        return runs.unpack(record["whole"])
    documents = [each for source in contents.sources for each in source]
    if case.unit == "segment":
        return runs.count([each[:1] for each in documents] * contents.segments)
    # Nothing predicts the first token of a document.
    counts = runs.count([each[case.unit == "target" :] for each in documents] * contents.passes)
    return Counter({number: times for number, times in counts.items() if number >= 10})


def check_units(case, contents, record, steps):
    after = runs.count(each.units for each in steps)
    assert after, "nothing came after the state"
    counts = runs.unpack(record["seen"]) + after
    expected = expected_units(case, contents, record)
    if case.ends == "all":
        lost, repeated = sorted(expected - counts), sorted(counts - expected)
        assert not lost and not repeated, f"lost {lost[:20]}, repeated {repeated[:20]}"
        return
    assert counts.keys() <= expected.keys()
    if case.ends in ("never", "phases"):
        check_passes(contents, record, steps)
        return
    # How often the rarest and the commonest number of each source came.
    times = [[counts[n] for each in source for n in each] for source in contents.sources]
    spans = [(min(each), max(each)) for each in times]
    assert max(counts.values()) == 1, f"repeated: {spans}"
    if case.ends == "first":
        assert (1, 1) in spans, f"lost: {spans}"
    else:
        dropped = steps[-1].stats["left_out"].get("drop_last_rows", 0)
        assert len(expected - counts) <= 16 * dropped, "lost more than drop_last counted"


def check_passes(contents, record, steps):
    """After each step, as by the end of its pass a repeated row looks like one of the next."""
    seen = runs.unpack(record["seen"])
    sources = [np.concatenate(source) for source in contents.sources]
    counts = np.zeros(1 + max(each.max() for each in sources), int)
    counts[list(seen)] = list(seen.values())
    for number, step in enumerate(steps):
        np.add.at(counts, step.units, 1)
        spans = [(counts[each].min(), counts[each].max()) for each in sources]
        assert all(most - least <= 1 for least, most in spans), (
            f"lost or repeated by step {number}: {spans}"
        )


def check_stats(case, contents, record, steps):
    first, last, released = steps[0].stats, steps[-1].stats, record["last"]
    assert first == first | record["first"]
    tokens = sum(each.tokens for each in steps)
    if tokens and case.unit != "target":  # The overlap of a stride is not counted.
        assert last["tokens"] - first["tokens"] == tokens
    documents = [each for source in contents.sources or () for each in source] * contents.passes
    if case.ends == "phases":  # They are measured in rows, and end with a whole step.
        assert abs(last["rows"] - released["rows"]) < MOST_ROWS_IN_A_STEP
    if case.ends != "all":
        if not last["tokens"]:
            counts = runs.count(each.units for each in steps)
            assert last["samples"] - first["samples"] == sum(counts[each[0]] for each in documents)
        return
    is_known = documents and contents.counted
    assert last["samples"] == (len(documents) if is_known else released["samples"])
    assert last["left_out"] == released["left_out"]
    if is_known and released["tokens"] and isinstance(contents.added, int):
        assert last["tokens"] == sum(len(each) + contents.added for each in documents)
    elif contents.added != "random":
        assert last["tokens"] == released["tokens"]


def check_order(contents, record, steps):
    """Each source goes on where it stopped, which also keeps the pairs of a ParallelDataset."""
    seen, after = runs.unpack(record["seen"]), np.concatenate([each.units for each in steps])
    for source in contents.sources:
        unseen = [n for each in source for n in each if not seen[n]]
        found = after[np.isin(after, unseen)].tolist()
        assert found == unseen[: len(found)], "out of order"


def check_run(story, case, contents, record, steps):
    """Units miss a row that holds only the end of a document, so tokens are counted too."""
    check_units(case, contents, record, steps)
    if story.kind == "loader":
        check_stats(case, contents, record, steps)
    else:
        assert sum(each.tokens for each in steps) == record["unseen_tokens"]


def other_layouts(layout, turn):
    """Two other numbers of ranks, with about as many rows in a step."""
    ranks, batch_size, _ = layout
    others = [each for each in (1, 2, 3) if each != ranks][:2]
    if turn % 7 == 0:
        others[-1] = 5
    others = others[::-1] if turn % 2 else others
    return [(each, max(1, ranks * batch_size // each), 1) for each in others]


def resumed_runs(story, case, folder, state, layouts, turn):
    """The state on its own layout and on a second. Then saved anew, and ended on a third."""
    own, second, third = layouts
    saves = FEW_STEPS + own[2]
    steps = runs.run(story, case, folder, own, state, saves)
    yield steps
    if not story.in_group:  # An optimizer step can be finished only as it began.
        steps = runs.run(story, case, folder, second, state, saves)
        yield steps
    later = max(n for n, each in enumerate(steps[:saves]) if each.ends_group)
    # A state saved before any step has only been translated.
    stops = [(0, own), (later, third)] if story.in_group else [(later if turn % 3 else 0, third)]
    for stop, layout in stops:
        yield steps[: stop + 1] + runs.run(story, case, folder, layout, steps[stop].state)


def check(story, record, corpus, empty_folder, turn=0):
    """`turn` chooses the other ranks, so that the stories try all between them."""
    *_, (folder, (case, contents, layout, *_)) = story.stages(corpus, empty_folder)
    case, state = runs.opened_once(case, folder), record.get("state", story.state)
    plans = [[layout, *other_layouts(layout, turn)]]
    if case.ends == "whole step":  # With steps of one row, nothing may be dropped.
        plans.append([(1, 1, 1)] * 3)
    if is_ordered := contents.in_order and layout[0] == 1 and story.kind != "workers":
        plans.append([(1, size, 1) for size in (5, 4, 3)])
    for layouts in plans:
        for steps in resumed_runs(story, case, folder, state, layouts, turn):
            check_run(story, case, contents, record, steps)
            if is_ordered and layouts is plans[-1]:
                check_order(contents, record, steps)
