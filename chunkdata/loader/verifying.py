"""Finding out at the start what a source would only show once the run draws from it."""

from contextlib import closing
from itertools import islice

from chunkdata.errors import ChunkDataError
from chunkdata.loader.edition import Edition
from chunkdata.loader.ledger import Ledger
from chunkdata.loader.rules import Rules
from chunkdata.tasks.custom import ArrayAdapter, TokenAdapter

# The open blocks of a source with a smaller share are not all reached in the first steps.
_RARE = 0.01


def judge_idle_sources(edition: Edition, rules: Rules) -> None:
    """Each at the length of its first phase. The others are judged as their blocks are built."""
    blend = rules.blend
    for number, share in enumerate(blend.shares_at(0, 0)):
        if not share:
            phase = int((blend.table[:, number] > 0).argmax())
            length = blend.shapes[phase].seq_len if blend.shapes else 0
            edition.at_length(length).blend.datasets[number].source().judge.check()


def verify_open_blocks(edition: Edition, rules: Rules, ledger: Ledger, also_others: bool) -> None:
    """A state cannot hash the user's code, so only building its open blocks shows a change."""
    shares = rules.blend.shares_at(ledger.tokens_drawn, ledger.optimizer_step)
    for number, (name, own) in enumerate(zip(edition.blend.sources, ledger.current(), strict=True)):
        dataset, is_rare = edition.blend.datasets[number], shares[number] < _RARE
        if not own.geometry or own.is_over or not (is_rare or also_others):
            continue
        has_code = dataset.transform or isinstance(dataset.task, TokenAdapter | ArrayAdapter)
        if dataset.task and own.lengths and own.lengths != dataset.task.lengths:
            dataset = dataset.with_task(dataset.task.at_length(*own.lengths))
        source = edition.source(name, dataset, ledger.steering)
        if source.reader.is_one_shot or (source.reader.weighs_bytes and not has_code):
            continue
        pairs = zip(
            own.readings(source, ledger.epoch, ledger.laps[number]), own.routes, strict=True
        )
        opened = ((reading, at) for reading, route in pairs for at in route if at.is_checked)
        for reading, at in islice(opened, None if is_rare else 1):
            try:
                with closing(reading.blocks((at,))) as blocks:
                    next(blocks, None)
            except ChunkDataError as error:
                if not edition.blend.is_mixture:
                    raise
                raise ChunkDataError(f"The source {name!r}: {error}") from error
