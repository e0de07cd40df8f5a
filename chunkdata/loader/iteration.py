"""A loader's iteration: how it starts, hands out batches, turns to a new leg, and ends."""

import time
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from chunkdata.data.guards import refuse_lightning_fit
from chunkdata.errors import ChunkDataError, warn
from chunkdata.loader.agreement import agreed
from chunkdata.loader.batches import Assembler
from chunkdata.loader.holdings import Holdings
from chunkdata.loader.ledger import Ledger
from chunkdata.loader.pixels import UNDECODABLE, WithPixels, with_images
from chunkdata.loader.ranks import Lockstep
from chunkdata.loader.rounds import make_rounds
from chunkdata.loader.rules import Rules
from chunkdata.loader.run import Leg, Run
from chunkdata.loader.verifying import judge_idle_sources
from chunkdata.processes import WorkerProcess, end_processes
from chunkdata.stream.pool import Pool, start_processes

if TYPE_CHECKING:
    from chunkdata.loader.loader import ChunkLoader


class Epoch(Iterator[Any]):
    """One epoch. Dropping it, as `break` does, stops the threads and workers."""

    def __init__(self, loader: "ChunkLoader", run: Run | None) -> None:
        self._loader, self._run = loader, run
        self._has_begun = self._is_done = False
        if run:
            weakref.finalize(self, run.stop)

    def __next__(self) -> Any:
        loader, run = self._loader, self._run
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
        if run and has_next(loader, run) and run.round:
            batches, step = run.round.batches, run.handed_out
            if schedule := run.leg.schedule:  # It raises if its answers have changed since.
                schedule(0)
                schedule(run.round.before.optimizer_step + int(run.round.course.plan.groups[step]))
            # Before the position moves, since making a batch can be interrupted.
            batch = _await(loader, run) if type(batches) is WithPixels else batches[step]
            pass_batch(loader, run)
            loader._last_batch = batches.provenance, step
            return batch
        self._is_done = True
        if run:
            pass_batch(loader, run)
            run.stop(keep_processes=True)
        _end_epoch(loader)
        raise StopIteration

    def close(self) -> None:
        if self._run:
            self._run.stop()


def start_run(loader: "ChunkLoader", ledger: Ledger, may_pin: bool = True) -> Run | None:
    """Collective. None if the epoch has nothing left."""
    connection, run = loader._connection, None
    lockstep = connection.start()
    try:
        loader._check_group(ledger)
        rules = _agree(loader, ledger, lockstep)
        if ledger.finished:
            return None
        if not ledger.optimizer_step:
            judge_idle_sources(loader._edition, rules)
        pins = may_pin and loader._pin_memory is not False and torch.cuda.is_available()
        leg = _leg(loader, rules, ledger, lockstep, torch.cuda.current_device() if pins else None)
        run = Run(leg, connection.processes, loader._prefetch_factor, loader._timeout)
        run.is_outdated = ledger.steering.until(ledger.optimizer_step) is not ledger.steering
        connection.run = run  # first, so that close() finds whatever has started
        run.thread.start()
        return run
    except BaseException as error:
        end_processes(connection.processes)
        if run:
            run.stop()
        elif isinstance(error, Exception):
            lockstep.leave(error)
        raise


def has_next(loader: "ChunkLoader", run: Run) -> bool:
    if run.handed_out < run.steps and not run.is_outdated:
        return True
    start = time.monotonic()
    try:
        if run.is_outdated and _is_between_steps(loader):
            _turn(loader, run)
        while not (has_more := run.has_next()) and not _is_over(run):
            _turn(loader, run)
    except BaseException:
        run.stop()
        raise
    assert run.round is not None
    loader._waited += time.monotonic() - start
    loader._slowest_rank = run.round.slowest_rank
    for kind in run.round.notices.keys() - loader._said:
        loader._said.add(kind)
        warn(run.round.notices[kind])
    return has_more


def pass_batch(loader: "ChunkLoader", run: Run) -> bool:
    """Move past the next batch, or else past the end of the epoch."""
    has_more, cursor = has_next(loader, run), loader._cursor
    assert run.round is not None
    run.handed_out += has_more
    cursor.start, cursor.course = run.round.before, run.round.course
    cursor.steps = run.handed_out
    return has_more


def _turn(loader: "ChunkLoader", run: Run) -> None:
    """Collective. Go on from the batch just handed out, in a new leg."""
    run.halt()
    ledger, lockstep = loader._cursor.ledger(), loader._connection.next_leg()
    loader._cursor.settle(ledger)
    try:
        rules = _agree(loader, ledger, lockstep)
        run.prepare(_leg(loader, rules, ledger, lockstep, run.leg.cuda_device, run.leg))
    except Exception as error:
        lockstep.leave(error)
        raise
    run.thread.start()


def _leg(
    loader: "ChunkLoader",
    rules: Rules,
    ledger: Ledger,
    lockstep: Lockstep,
    cuda_device: int | None,
    before: Leg | None = None,
) -> Leg:
    rules, edition = loader._stage(rules, ledger), loader._edition
    blend, steering = rules.blend, ledger.steering.until(ledger.optimizer_step)
    sources = [
        edition.source(name, dataset, steering, loader._track_origins)
        for name, dataset in blend.sources.items()
    ]
    if before and before.seq_len != blend.seq_len:  # What it has built is of no use.
        before.pool.stop()
        before.holdings.close()
        before.pool.join(time.monotonic() + loader._timeout)
        before = None
    pool = before.pool if before else Pool(sources, loader._threads, _workers(loader))
    profiles = edition.at_length(rules.shape.seq_len).profiles
    shows_samples = bool(loader.collate_fn or blend.join)
    holdings = Holdings(rules, sources, profiles, pool, lockstep, shows_samples)
    if before:
        holdings.inherit(before.holdings)
    ledger = loader._begun(ledger).reopened(blend.most_passes)
    passes = zip(blend.sources, ledger.current(), enumerate(ledger.laps), strict=True)
    orders = {
        f"the sampler's order ({name})": holdings.order_hash(own, ledger.epoch, key)
        for name, own, key in passes
    }
    lockstep.agree(orders)
    assembler = Assembler(rules, loader.collate_fn, cuda_device is not None, pool.go_on)
    rounds = make_rounds(rules, ledger, holdings, assembler, lockstep)
    if not loader.collate_fn and blend.method != "parallel":
        rounds = with_images(rounds, blend, pool, cuda_device, loader._timeout)
    return Leg(rounds, holdings, pool, lockstep, blend.seq_len, blend.schedule, cuda_device)


def _workers(loader: "ChunkLoader") -> list[WorkerProcess]:
    processes = loader._connection.processes
    if len(processes) != loader.num_workers:
        end_processes(processes)
        processes += start_processes(loader.num_workers, loader._start_method)
    return processes


def _agree(loader: "ChunkLoader", ledger: Ledger, lockstep: Lockstep) -> Rules:
    names = "batch_size", "drop_last", "accumulation_steps", "streams"
    options = {name: getattr(loader, name) for name in names}
    options |= {"having a collate_fn": bool(loader.collate_fn)}
    options |= {"track_origins": loader._track_origins}
    blend = agreed(loader._blend, loader._edition.setup, options, ledger, lockstep)
    return loader._rules(ledger, blend)


def _await(loader: "ChunkLoader", run: Run) -> Any:
    """The next batch, which may have to wait for its pixels."""
    assert run.round is not None
    start = time.monotonic()
    try:
        batch = run.round.batches[run.handed_out]
    except Exception as error:
        run.fail(error)
        raise
    loader._waited += time.monotonic() - start
    if batch.skipped and not loader._undecodable:
        warn(
            f"Training nothing of samples whose images cannot be decoded, counted in this "
            f"rank's loader.stats as {UNDECODABLE!r}. The first: {batch.skipped[0]}"
        )
    loader._undecodable += len(batch.skipped)
    return batch


def _is_between_steps(loader: "ChunkLoader") -> bool:
    ledger = loader._cursor.ledger()
    return not ledger.into_group and not ledger.finished


def _is_over(run: Run) -> bool:
    return run.round is not None and run.round.course.plan.ends_epoch


def _end_epoch(loader: "ChunkLoader") -> None:
    """Move on to the next one, unless the user has chosen another already."""
    last = loader._ledger()
    epoch = loader.epoch + (loader.epoch == loader._cursor.start.epoch)
    loader.dataset.follow(epoch)
    loader._place(loader._cursor.ledger(epoch))
    if loader._blend.until == "never" and last.finished:
        # A final checkpoint must not run the phases again, and may be given a further one.
        loader._cursor.end_of_run = last
