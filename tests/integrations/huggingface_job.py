"""Trainer, SFTTrainer and Accelerate, for torchrun."""

import math

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from tokenizers import Tokenizer, models
from torch.utils.data import DataLoader, IterableDataset
from transformers import LlamaForCausalLM, PreTrainedTokenizerFast, Trainer, TrainingArguments
from trl import SFTConfig

import chunkdata as cd
from chunkdata.integrations.accelerate import prepare_loader
from chunkdata.integrations.transformers import ChunkTrainer
from chunkdata.integrations.trl import ChunkSFTTrainer
from tests.integrations.training import (
    BATCHES,
    RATE,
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


def of_means(make):
    """For a model that says, as Qwen2.5-VL does, that its loss takes no count of targets."""

    def uncounted(model, args, **options):
        model.accepts_loss_kwargs = False
        return make(model, args, **options)

    return uncounted


class Heedless(LlamaForCausalLM):
    """Takes any keyword, as much remote code does, and gives the mean of its own batch."""

    def forward(self, input_ids, labels=None, **options):
        options.pop("num_items_in_batch", None)
        return super().forward(input_ids=input_ids, labels=labels, **options)


def heedless(model, args, **options):
    model.__class__ = Heedless
    return trainer(model, args, **options)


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
        "logging_steps": 1,
    }
    evaluation = make_loader(folder, "best_fit")
    made = make(model, args | settings, train_dataset=make_loader(folder), eval_dataset=evaluation)
    with recording(model) as run:
        made.train(resume and str(output / f"checkpoint-{resume}"))
    tokens = max(log.get("num_tokens", 0) for log in made.state.log_history)
    run.notes = {"epoch": made.state.epoch, "tokens": tokens}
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


def scheduled_rates(folder):
    """Of a prepared scheduler that falls to 0 in an epoch of three optimizer steps."""
    accelerator, rates = Accelerator(cpu=True, gradient_accumulation_steps=2), []
    optimizer = torch.optim.SGD(make_model().parameters(), 3)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 3)
    optimizer, scheduler = accelerator.prepare(optimizer, scheduler)
    for _ in prepare_loader(accelerator, make_loader(folder)):
        with accelerator.accumulate():
            rates += scheduler.get_last_lr()
            optimizer.step()
            scheduler.step()
    return rates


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


class Numbers(IterableDataset):
    def __iter__(self):
        return iter(range(4))


def read_inside_a_prepared_loop(folder):
    """This rank's rows, which are not sharded again, though Accelerate's loop is under way."""
    prepared = Accelerator(cpu=True).prepare(DataLoader(Numbers(), 2))
    return [len(list(make_loader(folder).dataset)) for _ in prepared]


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
    for name, make in {"trainer": trainer, "trl": sft_trainer}.items():
        results[name, "means"] = run_trainer(of_means(make), folder, 4, save_strategy="no")
    results["heedless", "means"] = run_trainer(heedless, folder, 4, save_strategy="no")
    results["rates"] = scheduled_rates(folder)
    alone = make_loader(folder, distributed=False)
    results["alone"] = refusal(trainer(make_model(), {"output": folder}, train_dataset=alone).train)
    stock = Trainer(make_model(), arguments(folder), train_dataset=make_loader(folder).dataset)
    results["sharded twice"] = [
        refusal(stock.train),
        shard_twice(folder, dispatch=False),
        shard_twice(folder, dispatch=True),
        shard_twice(folder, dispatch=True, num_workers=1, multiprocessing_context="spawn"),
    ]
    results["read inside"] = read_inside_a_prepared_loop(folder)
    return results
