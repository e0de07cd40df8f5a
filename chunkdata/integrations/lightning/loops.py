"""Where Lightning's loops must be changed from within, since no hook reaches there."""

from typing import Any

from chunkdata.integrations.checks import check_hooks


def accumulate_as_ddp_does(trainer: Any) -> None:
    """DeepSpeed's own count runs on across epochs, and it divides the loss as Lightning has."""
    loop, precision = trainer.fit_loop.epoch_loop, trainer.strategy.precision_plugin
    check_hooks(
        loop, "_should_accumulate", "_accumulated_batches_reached", "_num_ready_batches_reached"
    )

    def should_accumulate() -> bool:  # Lightning asks before each training step.
        ends = loop._accumulated_batches_reached() or loop._num_ready_batches_reached()
        trainer.model.set_gradient_accumulation_boundary(ends)
        return not ends

    def backward(loss: Any, *args: Any, **options: Any) -> None:
        type(precision).backward(
            precision, loss * trainer.accumulate_grad_batches, *args, **options
        )

    loop._should_accumulate, precision.backward = should_accumulate, backward


def align_counters(fit_loop: Any, accumulation_steps: int) -> None:
    """Put Lightning's restored counters where the loader goes on.

    With no length to go by, Lightning skips an epoch after a checkpoint of a last batch, and takes
    an epoch that `max_steps` cut short for a whole one.
    """
    batches, epochs = fit_loop.epoch_loop.batch_progress, fit_loop.epoch_progress
    done, epoch_is_over = batches.current.processed, batches.is_last_batch
    if not done:
        return
    # Gradients are not in a checkpoint, so an unfinished optimizer step starts over.
    undone = done if epoch_is_over else done % accumulation_steps
    for stage in ("ready", "started", "processed", "completed"):
        setattr(batches.current, stage, getattr(batches.current, stage) - undone)
    batches.is_last_batch = False
    for counter in (epochs.total, epochs.current):
        counter.processed = counter.completed = counter.started - (not epoch_is_over)
    fit_loop.restarting = True
