"""At which steps a file or a document was seen.

A row's place depends on how many rows its source has made before it, so that source is tokenized
up to there. Of the other sources of a cycling mixture, only those that can drop out are.
"""

import os
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from chunkdata.arguments import check_int
from chunkdata.data.blend import Blend
from chunkdata.errors import warn
from chunkdata.loader.ledger import Ledger, Total
from chunkdata.loader.loader import ChunkLoader, engine_of
from chunkdata.loader.sequence import schedule
from chunkdata.readers.needs import Needs
from chunkdata.readers.origins import Origin
from chunkdata.readers.shelves import Shelf, find_file, no_document
from chunkdata.tracing.checking import check_course
from chunkdata.tracing.progress import progress
from chunkdata.tracing.replay import Replay, alone
from chunkdata.tracing.states import States, read_states

_ROWS_AT_ONCE = 64
_PLACES_AT_ONCE = 1 << 16
# An endless run is searched no further once a source has had no row for so many steps.
_IDLE_STEPS = 100_000


class FoundSteps(NamedTuple):
    file: str
    steps: list[int]  # all of `searched` that hold it
    searched: range


class _Visit(NamedTuple):
    """Some rows of the source in question, which may be none."""

    step: int
    origins: list[Origin]
    # A loader that stands right after them, if one does, and the source's number in it.
    position: tuple[ChunkLoader, int] | None = None


def find_steps(
    loader: ChunkLoader,
    file: str | os.PathLike[str],
    line: int | None = None,
    *,
    start: int | None = None,
    stop: int | None = None,
    state: States = None,
    global_batch: int | None = None,
    adapt: bool = False,
) -> FoundSteps:
    """The optimizer steps that hold a file, or its document at a line (in a table, a row).

    Args:
        file: Its path, or as much of the end of it as tells it from the others.
        start: The first step to search. By default that of the earliest `state`, or 0.
        stop: The step to stop before. By default the search ends once it has been seen in one pass.

    The other arguments are as for `trace`.
    """
    states = read_states(state)
    start = (states[0].step if states else 0) if start is None else check_int("start", start, 0)
    stop = None if stop is None else check_int("stop", stop, start + 1)
    replay = Replay(loader, states, start, global_batch, adapt)
    blend = replay.blend
    shelves = {name: dataset.source().shelf for name, dataset in blend.sources.items()}
    path, names = find_file(os.fspath(file), {name: own[0] for name, own in shelves.items()})
    holders, own_shelves = [*map(list(shelves).index, names)], list(shelves.values())
    is_steered = bool(len(replay.steering.weights.steps))
    drawn = [n for n in holders if blend.schedule or is_steered or blend.table[:, n].any()]
    documents = [None if line is None else _at_line(*own_shelves[n], path, line) for n in drawn]
    steps, ends = set[int](), list[int]()
    for source, wanted in zip(drawn, documents, strict=True):
        own = Replay(loader, states, start, global_batch, adapt) if ends else replay
        found, end = _search(own, source, path, wanted, start, stop)
        steps |= found
        ends.append(end)
    end = max(start, min(ends, default=start))
    check_course(replay, max(steps, default=end))
    return FoundSteps(path, sorted(steps), range(start, end))


def _search(
    replay: Replay, source: int, path: str, wanted: set[Origin] | None, start: int, stop: int | None
) -> tuple[set[int], int]:
    """The steps found, and the first that was not searched."""
    blend, steps = replay.blend, set[int]()
    can_part = blend.cycles and replay.rules.grain == 1 and len(blend.sources) > 1
    can_part = can_part and not blend.shapes and not replay.steering.steps
    first = drawn = end = replay.start.optimizer_step
    last_pass, pending = None, None
    visits = (_apart if can_part else _together)(replay, source)
    with closing(visits), progress(stop and stop - first) as reach:
        for step, origins, position in visits:
            if stop is not None and step >= stop:
                return steps, stop
            reach(step - first)
            end, drawn = step + 1, step if origins else drawn
            if step < start:
                continue
            if any(each.source == path if wanted is None else each in wanted for each in origins):
                steps.add(step)
            if stop is None and step - drawn > _IDLE_STEPS and not blend.phase_ends:
                warn(f"The search ends, as its source has had no row since step {drawn:,}.")
                break
            if stop is None and position:
                ledger, number = engine_of(position[0]).ledger_of_run(), position[1]
                passes, blocks = _passes(ledger, number), _open_blocks(ledger, number)
                # The pass that is under way may be past the document, but the next is not.
                last_pass = passes + 1 if last_pass is None else last_pass
                if steps and pending is None:
                    last_pass, pending = passes, blocks
                # All rows of a document are in one block, which was open at the first of them.
                if passes > last_pass or (wanted and pending is not None and not blocks & pending):
                    stop = end
    return steps, end


def _passes(ledger: Ledger, source: int) -> int:
    """Grows with each pass that is finished or that an epoch cuts short."""
    return max(int(ledger.counts[source, Total.PASSES]), ledger.epoch + ledger.finished)


def _open_blocks(ledger: Ledger, source: int) -> set[tuple[int, ...]]:
    routes = enumerate(ledger.current()[source].routes)
    return {(n, *at.window, at.fill, at.start) for n, route in routes for at in route if at.row}


def _together(replay: Replay, source: int) -> Generator[_Visit, None, None]:
    is_joined = bool(replay.blend.join)
    with replay.loader:
        for step, rows in replay.steps():
            origins = [each for own, _, some in rows if own == source or is_joined for each in some]
            yield _Visit(step, origins, (replay.loader, source))


def _apart(replay: Replay, source: int) -> Generator[_Visit, None, None]:
    """Reads each source that matters on its own, and takes its rows' places from the schedule."""
    blend, ledger = replay.blend, replay.start
    limits = blend.most_passes
    first, place = ledger.optimizer_step, 0
    # A source that had dropped out goes on if it may have more passes now.
    alive = np.array([not each.is_over for each in ledger.reopened(limits).current()])
    with ExitStack() as stack:
        loaders = {
            number: stack.enter_context(_only(replay, number))
            for number, limit in enumerate(limits)
            if number == source or limit < np.inf
        }
        rows = {number: _rows(loader) for number, loader in loaders.items()}
        while alive[source]:
            drawn = schedule(replay.rules, ledger, alive, place, place + _PLACES_AT_ONCE)
            if not len(drawn):
                return
            for offset in np.flatnonzero(np.isin(drawn, list(rows))).tolist():
                number = int(drawn[offset])
                if (row := next(rows[number], None)) is None:
                    alive[number], drawn = False, drawn[:offset]
                    break
                if number == source:
                    position = (loaders[source], 0) if row[1] else None
                    yield _Visit(first + (place + offset) // replay.rows, row[0], position)
            place += len(drawn)
            yield _Visit(first + (place - 1) // replay.rows, [])


@dataclass(frozen=True)
class _Share(Blend):
    """One source of a mixture, with the streams and the memory that it has there."""

    share: float = 1

    def shares(self) -> list[float]:
        return [self.share]


def _only(replay: Replay, number: int) -> ChunkLoader:
    blend = replay.blend
    name, share = list(blend.sources)[number], blend.shares()[number]
    own = _Share(
        {name: blend.sources[name]},
        np.ones((1, 1)),
        until="never",
        max_passes={key: limit for key, limit in blend.max_passes.items() if key == name},
        share=max(share, 1 / len(blend.sources)) if blend.schedule else share,
    )
    loader = alone(own, _ROWS_AT_ONCE, adds_filler=True)
    ledger, setup = engine_of(replay.loader).saved()
    engine_of(loader).restore(ledger, setup, adapt=True, force=False)  # which forgets the others
    return loader


def _rows(loader: ChunkLoader) -> Iterator[tuple[list[Origin], bool]]:
    """Each row's origins, and whether the loader's position is right after it."""
    for _ in loader:
        for number, origins in enumerate(loader.origins, 1):
            yield origins, number == len(loader.origins)


def _at_line(shelf: Shelf, needs: Needs, path: str, line: int) -> set[Origin]:
    """Reads the file up to there, and tokenizes nothing."""
    line, found, before, noun = check_int("line", line, 0), set[Origin](), None, ""
    for stretch in shelf.scan(path, needs) if shelf.files else ():
        numbers, noun = stretch.numbers, stretch.noun
        found |= {Origin(path, stretch.unit, int(n)) for n in stretch.positions[numbers == line]}
        before = [before, *numbers[numbers < line][-1:].tolist()][-1]
        if numbers.max(initial=-1) > line:
            break
    if not found:
        raise no_document(path, noun, line, before)
    return found
