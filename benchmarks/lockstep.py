"""What keeping two real ranks in step costs."""

from functools import partial
from pathlib import Path

import torch.distributed as dist

from benchmarks.checks import Epoch, Oracle, drain, expect
from benchmarks.options import Options, run_alone
from benchmarks.packing import token_loader
from benchmarks.processes import Run, in_turn, on_ranks
from benchmarks.report import Findings, Target, median, runs_table
from benchmarks.tokens import token_files


def rank_epoch(in_step: bool, files: list[Path], rank: int, ranks: int) -> Epoch:
    own = files if in_step else files[rank::ranks]
    dist.barrier()
    return drain(lambda: token_loader(own, distributed=in_step))._replace(kept=[])


def job(in_step: bool, files: list[Path], oracle: Oracle) -> Run:
    first, second = on_ranks(2, partial(rank_epoch, in_step, files))
    expect("The sum of all ids", first.id_sum + second.id_sum, oracle.id_sum)
    if in_step:
        expect("The steps of rank 1", second.steps, first.steps)
    return {"step": 1000 * max(each.seconds / each.steps for each in (first, second))}


def measure(options: Options) -> Findings:
    files, oracle = token_files(options)
    calls = {
        "in lockstep": partial(job, True, files, oracle),
        "each alone on half the files": partial(job, False, files, oracle),
    }
    runs = in_turn(calls, options.repeats, launch=lambda call: call())
    in_step, alone = (median(each, "step") for each in runs.values())
    note = "An epoch of token files with no training step, on gloo over loopback."
    table = runs_table("Two processes", runs, step="Milliseconds a step")
    target = Target("Lockstep's cost a step on 2 ranks", in_step - alone, " ms", 0.2, 0.05, True)
    return Findings(f"{note}\n\n{table}", [target], runs)


if __name__ == "__main__":
    run_alone(measure, __doc__)
