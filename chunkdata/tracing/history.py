"""What the given states, and the loader's own, say of a run around one of its steps."""

from dataclasses import replace

from chunkdata.errors import ChunkDataError
from chunkdata.loader.ledger import Ledger
from chunkdata.loader.loader import ChunkLoader, engine_of
from chunkdata.loader.steering import Steering
from chunkdata.stream.position import ALGORITHM
from chunkdata.tracing.states import Snapshot


class History:
    def __init__(self, loader: ChunkLoader, given: list[Snapshot], step: int) -> None:
        engine, self.step = engine_of(loader), step
        own = Snapshot("the loader's own state", *engine.saved())
        states = _of_this_run(given, own)
        states = [*states, own] if own.step else states
        # A state holds all that was steered before it. Those in a folder may be of a run that was
        # given up, so the loader's own comes first.
        latest = max(states or [own], key=lambda each: (each.step, len(each.ledger.steering.steps)))
        self.latest = own if own.step > step or own.step == latest.step else latest
        # A run that chose its own streams did so by its first number of ranks.
        chosen = next((each.ledger for each in states if each.ledger.streams), own.ledger)
        chosen = own.ledger if loader.streams else chosen
        self.rules = engine.rules(replace(chosen, steering=Steering()))
        self._own = own
        # A loop may have cut an epoch short, so only a state can say where its own began.
        starts = [self._start_of_epoch(each.ledger) for each in states if each.ledger.epoch]
        starts = [each for each in starts if each.step <= step]
        starts = [each for each in starts if not any(each.step <= s.step <= step for s in states)]
        states = sorted([*states, *starts], key=lambda each: each.step)
        self.before = [each for each in states if each.step <= step]
        self.after = states[len(self.before) :]

    def nearest(self) -> list[Snapshot]:
        """The last states before the step. There are several if the run was changed there."""
        return [each for each in self.before if each.step == self.before[-1].step]

    def start_of_run(self) -> Snapshot:
        own = self._own
        epoch = 0 if own.ledger.first_group else own.ledger.epoch
        return own._replace(ledger=Ledger.fresh(len(own.setup.names), epoch, self.rules.streams))

    def _start_of_epoch(self, of: Ledger) -> Snapshot:
        own = self._own
        ledger = replace(
            Ledger.fresh(len(own.setup.names), of.epoch, self.rules.streams),
            first_step=of.first_step,
            first_group=of.first_group,
            steering=own.ledger.steering,
        )
        return Snapshot(f"the start of epoch {of.epoch}", ledger, own.setup)

    def refuse_earlier_release(self, adapt: bool) -> None:
        """It put the rows in another order, which no longer exists here."""
        if not (states := self.before + self.after):
            return
        newest, step = max(states, key=lambda each: each.ledger.shuffled_since), self.step
        since, begin = newest.ledger.shuffled_since, self.before[-1].step if self.before else 0
        cause = "An earlier release of chunkdata, which shuffled in another order,"
        if begin < since:
            remedy = "that release" if step < since else f"a state from step {since:,} or later"
            raise ChunkDataError(
                f"{cause} made the steps before step {since:,}, as {newest.name} shows. "
                f"Trace step {step:,} with {remedy}."
            )
        later = self.before[-1:] + self.after
        if not adapt and not any(each.setup.algorithm == ALGORITHM for each in later):
            raise ChunkDataError(
                f"{cause} saved {newest.name}. If the run went on under it, trace with that "
                "release. If it was resumed from this very state under this one, pass adapt=True."
            )


def _of_this_run(states: list[Snapshot], own: Snapshot) -> list[Snapshot]:
    """A checkpoint may also hold the state of a loader for evaluation, which reads other data."""
    fitting = [each for each in states if each.setup.settings == own.setup.settings]
    checkpoints = {each.checkpoint for each in fitting}
    kept = set(map(id, fitting))
    return [each for each in states if id(each) in kept or each.checkpoint not in checkpoints]
