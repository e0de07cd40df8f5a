"""What a loader tells its user about an epoch while it runs."""

from chunkdata.common.tally import INTENDED
from chunkdata.errors import ChunkDataError
from chunkdata.loading.assembly import SAMPLE_TOTAL, Delivery
from chunkdata.loading.ledger import Ledger
from chunkdata.loading.planner import Planner
from chunkdata.loading.supply import Supply

_LARGE_SHARE = 0.1
_ENOUGH_TO_JUDGE = 1000


def notices(
    before: Ledger, after: Ledger, supply: Supply, planner: Planner, deliveries: list[Delivery]
) -> dict[str, str]:
    """Warnings by kind. Raises if the epoch has lost all of its samples."""
    tally = after.tally
    found = {
        f"skipped {reason}": f"Skipping bad samples, counted in loader.stats. The first: {example}"
        for reason, example in tally.examples.items()
    }
    dropped = sum(count for reason, count in tally.left_out.items() if reason not in INTENDED)
    samples = after.totals[SAMPLE_TOTAL] + dropped
    if after.finished and not after.step:
        lost = tally.left_out - before.tally.left_out
        if set(lost) - INTENDED and "drop_last_rows" not in lost:
            raise ChunkDataError(
                f"Every sample was left out. {tally.describe()} Check the data, and that seq_len "
                "leaves room for it."
            )
        found["no batches"] = f"Epoch {after.epoch} has no batches. {tally.describe()}"
    harmed = dropped + tally.changed["truncated"]
    if harmed > _LARGE_SHARE * samples and (after.finished or samples >= _ENOUGH_TO_JUDGE):
        found["large share"] = (
            f"{harmed} of {samples} samples so far were dropped or cut. Left out: "
            f"{dict(+tally.left_out)}. Changed: {dict(+tally.changed)}. "
            "`chunkdata inspect` shows why."
        )
    if supply.rows_handed_over > max(supply.rows_taken // 4, _ENOUGH_TO_JUDGE):
        found["hand-over"] = (
            f"{supply.rows_handed_over} of {supply.rows_taken} rows were read by one rank for "
            "another, which is right but slower. Use more files or chunks than ranks; a compressed "
            "file is a single chunk."
        )
    if planner.unfinished_partners:
        found["unequal lengths"] = (
            "The epoch ended with the shortest source, so the rest of the sources "
            f"{planner.unfinished_partners} was not read. stats.sources says how much of each was."
        )
    if supply.rank:
        found.clear()  # They are the same on every rank.
    if any(not each.rows and isinstance(each.batch, list) for each in deliveries):
        found["empty batch"] = (
            "There are too few samples to give every rank some in the last step, so this rank gets "
            "the batch []. Still run a step with zero loss, or DDP hangs; or pass drop_last=True."
        )
    return found
