"""Setting up a run, and each further leg of it. All ranks do so together, once they agree."""

import time
from dataclasses import replace
from typing import Any

import torch

from chunkdata.data.blend import Blend
from chunkdata.data.sampler import chunk_order, has_own_order
from chunkdata.errors import ChunkDataError
from chunkdata.hashing import digest
from chunkdata.loader.batches import Assembler
from chunkdata.loader.edition import Edition
from chunkdata.loader.engine import Engine
from chunkdata.loader.holdings import Holdings
from chunkdata.loader.ledger import Ledger
from chunkdata.loader.pixels import with_images
from chunkdata.loader.ranks import Lockstep
from chunkdata.loader.rounds import make_rounds
from chunkdata.loader.run import Leg, Run
from chunkdata.loader.state import encode_position
from chunkdata.stream.pool import Pool
from chunkdata.workers import end_processes


def start_run(engine: Engine, ledger: Ledger, may_pin: bool = True) -> Run | None:
    """None if the epoch has nothing left."""
    connection, options, run = engine.connection, engine.options, None
    lockstep = connection.start()
    try:
        engine.check_open_step(ledger)
        blend = _agreed(engine, ledger, lockstep)
        if ledger.finished:
            return None
        if not ledger.optimizer_step:
            _judge_idle_sources(engine.edition, engine.rules(ledger, blend).blend)
        pins = may_pin and options.pin_memory is not False and torch.cuda.is_available()
        leg = _leg(engine, blend, ledger, lockstep, torch.cuda.current_device() if pins else None)
        run = Run(leg, connection.processes, options.prefetch_factor, options.timeout)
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


def next_leg(engine: Engine, run: Run) -> None:
    """Go on from the batch just handed out."""
    run.halt()
    ledger, lockstep = engine.cursor.ledger(), engine.connection.lockstep()
    engine.cursor.settle(ledger)
    try:
        blend = _agreed(engine, ledger, lockstep)
        run.prepare(_leg(engine, blend, ledger, lockstep, run.leg.cuda_device, run.leg))
    except Exception as error:
        lockstep.leave(error)
        raise
    run.thread.start()


def _leg(
    engine: Engine,
    agreed: Blend,
    ledger: Ledger,
    lockstep: Lockstep,
    cuda_device: int | None,
    before: Leg | None = None,
) -> Leg:
    rules, edition, options = engine.stage_rules(ledger, agreed), engine.edition, engine.options
    blend, steering = rules.blend, ledger.steering.until(ledger.optimizer_step)
    sources = [
        edition.source(name, dataset, steering, options.track_origins)
        for name, dataset in blend.sources.items()
    ]
    if before and before.seq_len != blend.seq_len:  # What it has built is of no use.
        before.pool.stop()
        before.holdings.close()
        before.pool.join(time.monotonic() + options.timeout)
        before = None
    if before:
        pool = before.pool
    else:
        workers = engine.connection.workers(options.num_workers, options.start_method)
        pool = Pool(sources, options.num_threads, workers)
    profiles = edition.at_length(rules.shape.seq_len).profiles
    assembler = Assembler(rules, options.collate_fn, cuda_device is not None, pool.go_on)
    holdings = Holdings(rules, sources, profiles, pool, lockstep, assembler.shows_samples)
    if before:
        holdings.inherit(before.holdings)
    ledger = engine.begun(ledger).reopened(blend.most_passes)
    passes = zip(blend.sources, ledger.current(), enumerate(ledger.laps), strict=True)
    orders = {
        f"the sampler's order ({name})": holdings.order_hash(own, ledger.epoch, key)
        for name, own, key in passes
    }
    lockstep.agree(orders)
    rounds = make_rounds(rules, ledger, holdings, assembler, lockstep)
    if not assembler.shows_samples:
        rounds = with_images(rounds, blend, pool, cuda_device, options.timeout)
    return Leg(rounds, holdings, pool, lockstep, blend.seq_len, blend.schedule, cuda_device)


def _agreed(engine: Engine, ledger: Ledger, lockstep: Lockstep) -> Blend:
    """The blend that all ranks plan by. Raises on all of them unless they would plan alike."""
    blend, setup, options = engine.blend, engine.edition.setup, engine.options
    _place_samplers(blend, ledger.epoch, lockstep.rank, lockstep.ranks)
    if lockstep.ranks == 1:
        return blend
    if blend.delivers_all:  # Sizes may be guessed, through a transform that is random.
        blend = replace(blend, table=lockstep.exchange(blend.table)[0])
    mine: dict[str, Any] = {"sources": setup.names}
    for name, kinds in zip(setup.names, setup.settings, strict=True):
        suffix = f" of source {name!r}" if blend.is_mixture else ""
        mine |= {key + suffix: value for each in kinds.values() for key, value in each.items()}
    mine |= blend.settings() | {
        "batch_size": options.batch_size,
        "drop_last": options.drop_last,
        "accumulation_steps": options.accumulation_steps,
        "streams": options.streams,
        "having a collate_fn": bool(options.collate_fn),
        "track_origins": options.track_origins,
        "epoch": ledger.epoch,
        "step": ledger.step,
    }
    lockstep.agree(mine)
    remedy = "Make each such call on all ranks, at the same step and with the same values."
    lockstep.agree(ledger.steering.describe(), remedy)
    lockstep.agree({"the loaded state": digest(encode_position(ledger, setup))})
    return blend


def _place_samplers(blend: Blend, epoch: int, rank: int, ranks: int) -> None:
    for sampler in (dataset.chunk_sampler for dataset in blend.datasets):
        if sampler.follows_group:
            sampler.rank, sampler.num_replicas = rank, ranks
        if (sampler.rank, sampler.num_replicas) != (rank, ranks):
            raise ChunkDataError(
                f"The sampler has rank={sampler.rank} and num_replicas={sampler.num_replicas}, "
                f"but the loader is rank {rank} of {ranks}: samples would repeat or be "
                "lost. Give the sampler the same numbers and start the process group; pass "
                "group= if not all processes are data-parallel, or distributed=False to run "
                "alone."
            )
        if has_own_order(sampler) and ranks > 1:  # for its check of the shares
            chunk_order(sampler, epoch, ranks, sampler.num_chunks)


def _judge_idle_sources(edition: Edition, blend: Blend) -> None:
    """Each at the length of its first phase. The others are judged as their blocks are built."""
    for number, share in enumerate(blend.shares_at(0, 0)):
        if not share:
            phase = int((blend.table[:, number] > 0).argmax())
            length = blend.shapes[phase].seq_len if blend.shapes else 0
            edition.at_length(length).blend.datasets[number].source().judge.check()
