"""A Hugging Face trainer's steps, length and epochs, and the position that its checkpoints keep."""

import math
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any, NamedTuple

from transformers import TrainerCallback, TrainerState
from transformers.trainer_callback import ExportableState

from chunkdata.integrations.link import Relay, TrainerLink
from chunkdata.loader.adapting import (
    has_max_passes,
    has_phases,
    is_spent,
    phase_steps_left,
    phase_steps_of,
    rows_taken,
)

_MANY_BATCHES = 10**6


class _RunLength(NamedTuple):
    """Of a run that `num_train_epochs` limits. Checkpoints keep it, so it is counted once."""

    steps: int  # of the whole schedule
    epoch_steps: int
    first_epoch: int
    layout: list[float]  # what the count depends on, beside the data


def _decisive(layout: list[float]) -> tuple[float, float]:
    """The epochs, and the rows in an optimizer step. How ranks share those makes no difference."""
    epochs, ranks, batch_size, steps = layout
    # `steps` was rounded up, and a batch may also last several steps.
    batches = Fraction(_MANY_BATCHES, int(steps))
    batches = batches.limit_denominator(max(1, int(256 / batches)))
    return epochs, float(ranks * batch_size * batches)


class TrainingRun(Relay):
    """What Trainer iterates. It outlives the callback, which Trainer may rebuild on a resume."""

    def __init__(self, link: TrainerLink, batches: Callable[[Any], Iterator[Any]]) -> None:
        super().__init__(link.loader, batches)
        self.link = link
        self.length: _RunLength | None = None
        self.end: float = math.inf  # the loader's first epoch that is not trained

    def resume(self, state: TrainerState | None) -> None:
        """From a checkpoint's state, or else from where an earlier `train()` stopped."""
        self.length = None
        if state is not None:
            stored: Any = state.stateful_callbacks
            if ChunkLoaderPosition.__name__ not in stored:
                self.link.load_state_dict(None)
            saved = stored.get(ChunkLoaderPosition.__name__, {}).get("attributes", {})
            if saved.get("position"):
                self.link.load_state_dict(saved["position"])
            if saved.get("length"):
                self.length = _RunLength(*saved["length"])
        else:
            self.link.go_on()

    def limit(self, args: Any, state: TrainerState | None, steps_of: Callable[[int], int]) -> None:
        """Work out the schedule's length. `steps_of` gives the optimizer steps for some batches."""
        loader, saved, epochs = self.loader, self.length, args.num_train_epochs
        if args.max_steps > 0:
            self.length, self.end = None, math.inf
            return
        layout = [epochs, loader.num_replicas, loader.batch_size, steps_of(_MANY_BATCHES)]
        same_layout = saved is not None and _decisive(saved.layout) == _decisive(layout)
        # Phases may have been added, and tell their length with no count.
        is_known = has_phases(loader) and not has_max_passes(loader)
        if is_known or not same_layout or self.link.force or self.link.adapt:
            batches, rows = loader.estimate_steps(exact=True), rows_taken(loader)
            if loader.sets_accumulation:
                each = phase_steps_of(loader, batches)
                taken = min(each, phase_steps_of(loader) - phase_steps_left(loader))
            else:
                each = steps_of(batches)
                taken = int(min(each, rows / _decisive(layout)[1]))
            if not (saved and same_layout and saved.epoch_steps == each):
                own = loader.epoch + math.isinf(rows)
                first = saved.first_epoch if saved else 0 if state else own
                before = (loader.epoch - first) * each + taken if state else 0
                left = max(math.ceil(epochs * each) - before, 0)
                done = state.global_step if state else 0
                self.length = _RunLength(done + left, each, first, layout)
        assert self.length is not None
        # Epochs of packed rows differ by a few steps, so whole ones end with the data.
        self.end = self.length.first_epoch + epochs if epochs == int(epochs) else math.inf


class ChunkLoaderPosition(TrainerCallback, ExportableState):
    """Keeps the position in trainer_state.json, under this class's name."""

    _run: TrainingRun | None = None

    def state(self) -> dict[str, Any]:
        run = self._run
        position = run and run.link.state_dict()
        length = run and run.length
        return {"args": {}, "attributes": {"position": position, "length": length}}

    def on_train_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self._run = objects["train_dataloader"]
        if args.max_steps <= 0:
            state.num_train_epochs = math.ceil(args.num_train_epochs)
        state.stateful_callbacks[type(self).__name__] = self.state()

    def on_step_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        if objects["train_dataloader"].end < math.inf:
            # Trainer must not stop at the counted step while the last epoch has rows.
            state.max_steps = max(state.max_steps, state.global_step + 2)

    def on_step_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        run = objects["train_dataloader"]
        state.epoch = run.loader.epoch + run.loader.progress

    def on_epoch_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        run = objects["train_dataloader"]
        if run.loader.epoch < run.end and not is_spent(run.loader):
            return
        # What Trainer does at its own last step, unless this step had it already.
        step = state.max_steps = state.global_step
        control.should_training_stop = True
        is_saved = state.save_steps and step % state.save_steps == 0
        if args.save_strategy == "steps" and not is_saved:
            control.should_save = True
        if args.eval_strategy == "steps" and step % state.eval_steps and args.eval_delay <= step:
            control.should_evaluate = True

    def on_train_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        state.stateful_callbacks[type(self).__name__] = self.state()  # for `trainer.save_state()`


class StepSize(int):
    """For Trainer's `gradient_accumulation_steps`, in a step that begins after `before` batches.

    Trainer begins and ends a step where its count of batches, modulo that setting, is 0.
    """

    before = 0

    def __rmod__(self, count: int) -> int:
        return (int(count) - self.before) % int(self)

    def __reduce__(self) -> tuple[Any, ...]:  # Checkpoints hold the arguments.
        return int, (int(self),)


class EndOfStep(int):
    """For Trainer's `steps_in_epoch`, at which it ends a step too, and before 5.27 a short one.

    An epoch's length is not known ahead, so this one equals the number of the last fetched batch.
    """

    fetched = 0
    __hash__ = int.__hash__

    def __eq__(self, number: object) -> bool:
        return number == self.fetched
