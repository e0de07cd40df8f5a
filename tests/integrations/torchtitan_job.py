"""torchtitan's real Trainer on CPU ranks, for torchrun. The number of ranks chooses the part."""

import tests.integrations.torchtitan_on_cpu  # noqa: F401

# isort: split
import os
import shutil
import sys
import time
from itertools import islice
from pathlib import Path

import torch.distributed as dist
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.loss import CrossEntropyLoss
from torchtitan.components.optim import AdamW, Optim, OptimizersContainer
from torchtitan.components.validator import Validator
from torchtitan.config import DebugConfig, TrainingConfig
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.models.llama3 import build_model_config
from torchtitan.observability.metrics import MetricsProcessor
from torchtitan.trainer import Trainer

import chunkdata as cd
from chunkdata.integrations.torchtitan import ChunkDataLoader
from tests.integrations.training import SEQ_LEN, Run, finish_job

TOKENS = 2 * SEQ_LEN  # of a microbatch
# An epoch has about 22 rows, so with 16 to a step, its second step lacks a microbatch a rank.
STEP_TOKENS, STEPS, SAVED = 16 * SEQ_LEN, 6, (1, 2)


def make_trainer(folder, name, recipe="all", validated=None, steps=STEPS, **options):
    def data(recipe):
        return ChunkDataLoader.Config(recipe=str(folder / f"{recipe}.yaml"), **options)

    parallelism = ParallelismConfig()
    model = build_model_config("debugmodel", parallelism=parallelism, seq_len=SEQ_LEN)
    model.layers = model.layers[:1]
    # Adam with its usual eps, and clipping by a norm summed in float32, would magnify rounding.
    adam = AdamW.Config(pattern=".*", lr=0.02, eps=1e-3)
    return Trainer.Config(
        model=model,
        parallelism=parallelism,
        dump_folder=str(folder / name),
        hf_assets_path=str(folder),
        loss=CrossEntropyLoss.Config(global_vocab_size=model.vocab_size),
        metrics=MetricsProcessor.Config(log_freq=1),
        activation_remat=None,
        debug=DebugConfig(seed=0),
        optim=Optim.Config(optimizer=OptimizersContainer.Config(optimizers=[adam]), max_norm=1e9),
        training=TrainingConfig(
            num_tokens_per_microbatch_per_dp_rank=TOKENS,
            num_tokens_per_train_step=STEP_TOKENS,
            max_context_length=SEQ_LEN,
            steps=steps,
            disable_cuda_graphs=True,
            mixed_precision_param="float32",
        ),
        dataloader=data(recipe),
        validator=validated and Validator.Config(freq=3, steps=100, dataloader=data(validated)),
        checkpointer=CheckpointManager.Config(interval=1, keep_latest_k=0),
    ).build()


def pieces_of(inputs):
    """Each document's piece, whose labels must be its next tokens."""
    real = ~inputs["padding_mask"]
    starts = (inputs["positions"][real] == 0).nonzero()[1:, 0]
    ids, labels = (inputs[name][real].tensor_split(starts) for name in ("input", "labels"))
    pieces = [piece.tolist() for piece in ids if len(piece)]
    assert [each.tolist() for each in labels if len(each)] == [[*p[1:], -100] for p in pieces]
    assert (inputs["labels"][~real] == -100).all() and len(real) == TOKENS
    return pieces


def gathered(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def train(trainer, after_step=lambda step, loader: None):
    run, seen = Run(notes={"losses": [], "norms": [], "validations": [], "counts": []}), []
    model = trainer.engine.model_parts[0]

    def prepare(inputs, stock=model.preprocess_inputs, **options):
        seen.extend(pieces := pieces_of(inputs))
        run.notes["counts"].append(len(pieces))
        return stock(inputs, **options)

    def taken():
        pieces = sorted(piece for each in gathered(seen) for piece in each)
        seen.clear()
        return pieces

    def log(step, loss, most, norm, **others):
        run.steps.append(taken())
        run.notes["losses"].append(loss)
        run.notes["norms"].append(norm)
        after_step(step, trainer.dataloader.loader)

    def log_validation(loss, step):
        run.notes["validations"].append((loss, taken()))

    model.preprocess_inputs = prepare
    trainer.metrics_processor.log, trainer.metrics_processor.log_validation = log, log_validation
    try:
        trainer.train()
    finally:
        trainer.close()
    run.notes["loader"] = trainer.dataloader.loader.optimizer_step
    return run


def refusal(folder, name, **options):
    try:
        train(make_trainer(folder, f"refused-{name}", **options))
    except (cd.ChunkDataError, ValueError) as error:
        return str(error)


def steer(step, loader):
    if step == 1:
        loader.set_weights({"a": 0, "b": 1})


def on_two(folder):
    return {
        "all": train(make_trainer(folder, "all")),
        "split": train(make_trainer(folder, "split", "split", "split")),
        "limited": train(make_trainer(folder, "limited", max_num_documents=3)),
        "steered": train(make_trainer(folder, "steered", "phases", steps=3), steer),
    }


def resumed(folder, name, step, *recipes, **options):
    copy = f"{name}-{step}"
    shutil.rmtree(folder / copy, ignore_errors=True)
    saved = Path("checkpoint", f"step-{step}")
    shutil.copytree(folder / name / saved, folder / copy / saved)
    return train(make_trainer(folder, copy, *recipes, **options))


def on_one(folder):
    results = {("all", step): resumed(folder, "all", step) for step in SAVED}
    results["split"] = resumed(folder, "split", 2, "split", "split")
    results["other files"] = train(make_trainer(folder, "other", "large", "small", steps=1))
    results["trained file"] = refusal(folder, "file", recipe="folder", validated="small")
    results["same recipe"] = refusal(folder, "same", validated="all")
    results["limited"] = resumed(folder, "limited", 2, max_num_documents=3)
    results["steered"] = resumed(folder, "steered", 1, "phases", steps=3)
    results["repeated"] = train(make_trainer(folder, "again", "phases", steps=4, repeat=True))
    results |= {
        name: train(make_trainer(folder, name, name, steps=2)) for name in ("sft", "padded")
    }
    results["refused"] = {
        "end at step 3, but training.steps is 4": refusal(folder, "end", recipe="phases", steps=4),
        "torchtitan keeps the shape": refusal(folder, "ramp", recipe="ramp"),
        "has fields, weights or images": refusal(folder, "weighted", recipe="weighted"),
        "max_num_documents=1 is too few": refusal(folder, "few", max_num_documents=1),
    }
    return results


def on_four(folder):
    """Loaders as a trainer builds them under model parallelism, which wants GPUs."""
    dist.init_process_group("gloo")
    rank, results = dist.get_rank(), {}
    for name, (size, own) in {
        "inner": (2, rank // 2),
        "outer": (2, rank % 2),
        "all": (1, 0),
    }.items():
        config = ChunkDataLoader.Config(recipe=str(folder / "all.yaml"), repeat=False)
        sizes = {"max_context_length": SEQ_LEN, "num_tokens_per_microbatch": TOKENS}
        loader = config.build(dp_world_size=size, dp_rank=own, tokenizer=None, **sizes)
        batches = [pieces_of(each.as_input_dict()) for each in islice(loader, 99)]
        results[name] = gathered((own, batches, loader.state_dict()))
        loader.close()
    return results


if __name__ == "__main__":
    time.sleep = lambda seconds, stock=time.sleep: stock(min(seconds, 0.05))  # Its last 2 seconds.
    folder = Path(sys.argv[1])
    finish_job(folder, {1: on_one, 2: on_two, 4: on_four}[int(os.environ["WORLD_SIZE"])](folder))
