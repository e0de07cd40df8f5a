"""What a loader tells its user after a round. Each kind of notice is a warning, once."""

from dataclasses import replace

from chunkdata.errors import ChunkDataError
from chunkdata.loader.ledger import Ledger, Plan, Total
from chunkdata.loader.rules import Rules
from chunkdata.tally import INTENDED

_LARGE_SHARE = 0.1
_ENOUGH_TO_JUDGE = 1000
EMPTY_BATCH = "empty batch"
EMPTY_BATCH_NOTICE = (
    "There are too few samples to give every rank some in the last step, so this rank gets the "
    "batch []. Still run a step with zero loss, or DDP hangs; or pass drop_last=True."
)


def notices(
    rules: Rules, before: Ledger, after: Ledger, plan: Plan, taken: int, handed_over: int
) -> dict[str, str]:
    """Warnings by kind. Raises if the epoch is empty."""
    tally, blend, names = after.tally, rules.blend, list(rules.blend.sources)
    unfinished = [names[number] for number in plan.unfinished]
    is_inherited = after.shuffled_since > after.first_group
    found = blend.judge_round(before.tally, tally, unfinished, is_inherited)
    found |= {f"sample {reason}": message for reason, message in tally.warnings().items()}
    unmeant = tally.left_out.keys() - INTENDED - {"unreadable_bytes", *tally.doubts}
    dropped = sum(tally.left_out[reason] for reason in unmeant)
    samples = int(after.counts[:, Total.SAMPLES].sum()) + dropped
    if after.finished and not after.step:
        own = replace(tally, left_out=tally.left_out - before.tally.left_out)
        raise ChunkDataError(own.no_rows(after.epoch))
    harmed = dropped + tally.changed["truncated"]
    if harmed > _LARGE_SHARE * samples and (after.finished or samples >= _ENOUGH_TO_JUDGE):
        found["large share"] = (
            f"{harmed} of {samples} samples so far were dropped or cut. Left out: "
            f"{dict(+tally.left_out)}. Changed: {dict(+tally.changed)}. "
            "`chunkdata inspect` shows why."
        )
    found |= _hand_over(rules, after, taken, handed_over)
    for name in (names[end.key[0]] for end in plan.ends if not end.follows):
        if name in blend.max_passes:
            found[f"max_passes {name}"] = (
                f"The source {name!r} has reached max_passes={blend.max_passes[name]} and drops "
                "out. The other sources keep their proportions."
            )
    if after.finished and blend.phase_ends and after.tokens_drawn < blend.phase_ends[-1]:
        found["ended early"] = (
            f"The run ends after {after.tokens_drawn:,} of its {blend.phase_ends[-1]:,} tokens: "
            "every source of this phase has reached its max_passes. Raise one, or add data."
        )
    return found


def _hand_over(rules: Rules, ledger: Ledger, taken: int, handed_over: int) -> dict[str, str]:
    """A notice, unless the data is small, unshuffled or one of several sources."""
    (dataset, *others), streams, ranks = rules.blend.datasets, rules.streams.number, rules.ranks
    if streams < ranks:
        return {
            "hand-over": f"streams={streams} is below the {ranks} ranks, so some ranks read for "
            "the others, which is right but slower. Start a run with at least as many streams as "
            "it will ever have ranks."
        }
    if handed_over <= max(taken // 4, _ENOUGH_TO_JUDGE) or others or not dataset.shuffle_cache:
        return {}
    source = dataset.source()
    reader = source.reader
    if len(reader) >= ranks and not reader.is_custom and reader.size < source.cache:
        return {}
    return {
        "hand-over": f"{handed_over} of {taken} rows were read by one rank for another, which is "
        f"right but slower. The data is read as {len(ledger.current()[0].routes)} streams. For "
        "more, use more files or chunks than ranks (a compressed file is a single chunk), or a "
        "larger cache_bytes or cache_samples."
    }
