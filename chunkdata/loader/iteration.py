"""Taking a loader's batches: in a loop, to look at one, or to pass over some."""

import time
import weakref
from collections.abc import Iterator
from typing import Any

from chunkdata.data.guards import is_lightning_evaluating, refuse_lightning_fit
from chunkdata.errors import ChunkDataError, warn
from chunkdata.loader.engine import Engine
from chunkdata.loader.ledger import Ledger
from chunkdata.loader.legs import next_leg, start_run
from chunkdata.loader.pixels import UNDECODABLE, WithPixels
from chunkdata.loader.run import Run


class Epoch(Iterator[Any]):
    """One epoch. Dropping it, as `break` does, stops the threads and workers."""

    def __init__(self, engine: Engine, run: Run | None) -> None:
        self._engine, self._run = engine, run
        self._has_begun = self._is_done = False
        if run:
            weakref.finalize(self, run.stop)

    def __next__(self) -> Any:
        engine, run = self._engine, self._run
        if self._is_done:
            raise StopIteration
        if run and run.is_stopped:
            raise ChunkDataError(
                "This iterator was ended by an error, or by close(), load_state_dict() or a newer "
                "iter() of its loader. Call iter(loader) again."
            )
        if not self._has_begun:
            self._has_begun = True
            # Not in iter(), where Lightning would bury the error under one of its own.
            refuse_lightning_fit()
        if run and _has_next(engine, run) and run.round:
            batches, step = run.round.batches, run.handed_out
            if schedule := run.leg.schedule:  # It raises if its answers have changed since.
                schedule(0)
                schedule(run.round.before.optimizer_step + int(run.round.course.plan.groups[step]))
            # Before the position moves, since making a batch can be interrupted.
            batch = _await_pixels(engine, run) if type(batches) is WithPixels else batches[step]
            _pass_batch(engine, run)
            engine.last_batch = batches.provenance, step
            return batch
        self._is_done = True
        if run:
            _pass_batch(engine, run)
            run.stop(keep_processes=True)
        _end_epoch(engine)
        raise StopIteration

    def close(self) -> None:
        if self._run:
            self._run.stop()


def begin_epoch(engine: Engine) -> Epoch:
    ledger = _first_ledger(engine, warns=True)
    run = start_run(engine, ledger)
    try:
        is_resumed = engine.is_resumed and not engine.options.rewind
        engine.place(engine.begun(ledger), is_resumed=is_resumed)
        if engine.dataset.epoch != ledger.epoch:  # Another loader has moved it.
            engine.dataset.follow(ledger.epoch)
        return Epoch(engine, run)
    except BaseException:  # Ctrl-C, before anything owns the run
        engine.connection.stop()
        raise


def peek_batch(engine: Engine) -> Any:
    # Before training begins a rank may not have chosen its GPU, which pinning would then pick.
    live = engine.live_run
    run = live or start_run(engine, _first_ledger(engine, warns=False), may_pin=False)
    try:
        if run and _has_next(engine, run) and run.round:
            return run.round.batches[run.handed_out]
        return None
    finally:
        if run and not live:
            run.stop()


def skip_steps(engine: Engine, steps: int) -> None:
    engine.cursor.refuse_going_back(engine.dataset.requests())
    left, before = steps, engine.ledger()
    if before.into_group:
        raise ChunkDataError(
            "skip() was called inside an optimizer step, whose loss is scaled for all of its "
            "batches. Call it when loader.ends_optimizer_step is true."
        )
    run = live = engine.live_run
    if run is None:
        run = start_run(engine, before)
        engine.place(before, is_kept=True, is_resumed=engine.is_resumed)
    try:
        while run and left and _pass_batch(engine, run) and run.round:
            left -= run.round.batches.provenance.closes[run.handed_out - 1]
    finally:
        engine.cursor.count_as_skipped(before)
    if run and not live:
        run.stop()
    if left:
        warn(f"The epoch ended after {steps - left} of the {steps} steps to skip.")


def _first_ledger(engine: Engine, warns: bool) -> Ledger:
    """Where a new iteration begins."""
    ledger, rewinds = engine.ledger(), engine.options.rewind
    if engine.repeats_first_epoch:
        return ledger.rewound(0)
    engine.cursor.refuse_going_back(engine.dataset.requests())
    if engine.blend.refusal and not engine.is_resumed:
        raise ChunkDataError(engine.blend.refusal)
    if engine.cursor.is_kept or not (rewinds or is_lightning_evaluating()):
        return ledger
    if ledger.step and warns and rewinds:
        warn(
            f"iter(loader) starts epoch {ledger.epoch} over, so its first {ledger.step} "
            "batches come again. To go on instead, pass rewind=False; to look at a batch, "
            "call loader.peek(). If you mean to rewind, call loader.dataset.reset() first."
        )
    return ledger.rewound(ledger.epoch)


def _has_next(engine: Engine, run: Run) -> bool:
    if run.handed_out < run.steps and not run.is_outdated:
        return True
    start = time.monotonic()
    try:
        if run.is_outdated and _is_between_steps(engine.cursor.ledger()):
            next_leg(engine, run)
        while not (has_more := run.has_next()) and not _is_over(run):
            next_leg(engine, run)
    except BaseException:
        run.stop()
        raise
    assert run.round is not None
    engine.waited += time.monotonic() - start
    engine.slowest_rank = run.round.slowest_rank
    engine.tell(run.round.notices)
    return has_more


def _pass_batch(engine: Engine, run: Run) -> bool:
    """Move past the next batch, or else past the end of the epoch."""
    has_more, cursor = _has_next(engine, run), engine.cursor
    assert run.round is not None
    run.handed_out += has_more
    cursor.start, cursor.course = run.round.before, run.round.course
    cursor.steps = run.handed_out
    return has_more


def _await_pixels(engine: Engine, run: Run) -> Any:
    """The next batch, once it has them."""
    assert run.round is not None
    start = time.monotonic()
    try:
        batch = run.round.batches[run.handed_out]
    except Exception as error:
        run.fail(error)
        raise
    engine.waited += time.monotonic() - start
    if batch.skipped and not engine.undecodable:
        warn(
            f"Training nothing of samples whose images cannot be decoded, counted in this "
            f"rank's loader.stats as {UNDECODABLE!r}. The first: {batch.skipped[0]}"
        )
    engine.undecodable += len(batch.skipped)
    return batch


def _is_between_steps(ledger: Ledger) -> bool:
    return not ledger.into_group and not ledger.finished


def _is_over(run: Run) -> bool:
    return run.round is not None and run.round.course.plan.ends_epoch


def _end_epoch(engine: Engine) -> None:
    """Move on to the next one, unless the user has chosen another already."""
    last = engine.ledger()
    epoch = engine.epoch + (engine.epoch == engine.cursor.start.epoch)
    epoch = 0 if engine.repeats_first_epoch else epoch
    engine.dataset.follow(epoch)
    engine.place(engine.cursor.ledger(epoch))
    if engine.blend.cycles and last.finished:
        # A final checkpoint must not run the phases again, and may be given a further one.
        engine.cursor.end_of_run = last
