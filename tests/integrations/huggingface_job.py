"""Trainer, SFTTrainer and Accelerate, for torchrun."""

import math
import sys
import warnings
from pathlib import Path

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from tokenizers import Tokenizer, models
from torch.utils.data import DataLoader
from transformers import PreTrainedTokenizerFast, Trainer, TrainingArguments
from trl import SFTConfig

import chunkdata as cd
from chunkdata.integrations.accelerate import prepare_loader
from chunkdata.integrations.transformers import ChunkTrainer
from chunkdata.integrations.trl import ChunkSFTTrainer
from tests.integrations.training import (
    BATCHES,
    RATE,
    finish_job,
    make_loader,
    make_model,
    recording,
)

# For each number of batches to an optimizer step, the steps to resume after. With 2, the first
# epoch ends on step 3; with 4, it ends on step 2, which is short.
RESUMES = {2: (1, 3, 4, 6), 4: (1, 2)}


def arguments(output, kind=TrainingArguments, **settings):
    defaults = {
        "max_steps": 1,
        "optim": "sgd",
        "learning_rate": RATE,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
        "save_steps": 1,
        "use_cpu": True,
        "bf16": False,
        "report_to": "none",
        "disable_tqdm": True,
    }
    return kind(str(output), **defaults | settings)


def trainer(model, args, **options):
    return ChunkTrainer(model, arguments(**args), **options)


def sft_trainer(model, args, **options):
    words = Tokenizer(models.WordLevel({"<eos>": 0}, unk_token="<eos>"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<eos>")
    config = arguments(kind=SFTConfig, **args)
    return ChunkSFTTrainer(model, config, processing_class=tokenizer, **options)


def saved_in(folder, train_with, accumulation):
    return folder / f"{train_with.__name__}-{accumulation}"


def run_trainer(make, folder, accumulation, resume=None, **settings):
    output, model = saved_in(folder, make, accumulation), make_model()
    args = {
        "output": output,
        "gradient_accumulation_steps": accumulation,
        "max_steps": 2 * math.ceil(BATCHES / accumulation),
        "save_strategy": "no" if resume else "steps",
        "eval_strategy": "no" if resume else "steps",
        "eval_steps": 3,
    }
    evaluation = make_loader(folder, "best_fit")
    made = make(model, args | settings, train_dataset=make_loader(folder), eval_dataset=evaluation)
    with recording(model) as run:
        made.train(resume and str(output / f"checkpoint-{resume}"))
    run.notes = {"epoch": made.state.epoch}
    if not resume:
        run.notes["eval_loss"] = made.evaluate()["eval_loss"]
    return run


def run_accelerate(folder, accumulation, resume=None):
    output = saved_in(folder, run_accelerate, accumulation)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=accumulation)
    llama, loader = make_model(), make_loader(folder)
    model, optimizer = accelerator.prepare(llama, torch.optim.SGD(llama.parameters(), RATE))
    batches = prepare_loader(accelerator, loader)
    if resume:
        accelerator.load_state(output / str(resume))
    with recording(llama) as run:
        for _ in range(loader.epoch, 2):
            for batch in batches:
                with accelerator.accumulate(model):
                    accelerator.backward(model(**batch.for_model(model)).loss)
                    optimizer.step()
                    optimizer.zero_grad()
                if accelerator.sync_gradients and not resume:
                    accelerator.save_state(output / str(len(run.steps)))
    return run


def scheduler_warnings(folder):
    """Of two loops, of which only the first has its scheduler stepped by each process."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for each_process in (True, False):
            accelerator = Accelerator(cpu=True, step_scheduler_with_optimizer=each_process)
            optimizer = torch.optim.SGD(make_model().parameters())
            accelerator.prepare(optimizer, torch.optim.lr_scheduler.LinearLR(optimizer))
            list(prepare_loader(accelerator, make_loader(folder)))
    return [str(each.message) for each in caught if each.category is cd.ChunkDataWarning]


def refusal(action):
    try:
        action()
    except cd.ChunkDataError as error:
        return str(error)


def shard_twice(folder, dispatch, **options):
    dataset = make_loader(folder).dataset
    stock = DataLoader(dataset, 2, collate_fn=dataset.task.collate, **options)
    config = DataLoaderConfiguration(dispatch_batches=dispatch)
    return refusal(lambda: list(Accelerator(cpu=True, dataloader_config=config).prepare(stock)))


def main(folder):
    results = {}
    kinds = {
        "trainer": lambda *args: run_trainer(trainer, *args),
        "trl": lambda *args: run_trainer(sft_trainer, *args),
        "accelerate": run_accelerate,
    }
    for name, run in kinds.items():
        for accumulation, steps in RESUMES.items():
            for resume in (None, *steps):
                results[name, accumulation, resume] = run(folder, accumulation, resume)
                torch.distributed.barrier()  # Rank 0 may still be writing a checkpoint.
    results["scheduler warnings"] = scheduler_warnings(folder)
    alone = make_loader(folder, distributed=False)
    results["alone"] = refusal(trainer(make_model(), {"output": folder}, train_dataset=alone).train)
    stock = Trainer(make_model(), arguments(folder), train_dataset=make_loader(folder).dataset)
    results["sharded twice"] = [
        refusal(stock.train),
        shard_twice(folder, dispatch=False),
        shard_twice(folder, dispatch=True),
        shard_twice(folder, dispatch=True, num_workers=1, multiprocessing_context="spawn"),
    ]
    finish_job(folder, results)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
