"""KTO, stored references, weights and distillation, for torchrun and for one process."""

import random

import torch
from accelerate.utils import gather_object
from trl import DPOConfig, KTOConfig, SFTConfig

import chunkdata as cd
from chunkdata.integrations.transformers import ChunkTrainer
from chunkdata.integrations.trl import ChunkDPOTrainer, ChunkKTOTrainer, ChunkSFTTrainer
from tests.integrations.huggingface_job import arguments
from tests.integrations.training import Run, make_model
from tests.integrations.trl_job import FIRST_NAME, PAIRS, Watch, make_tokenizer, pair_setup

ONE_EPOCH = {"max_steps": -1, "num_train_epochs": 1, "logging_steps": 1}
# On 2 ranks of 4 rows, the last step has 4 and 2 rows, or 2 and none.
ANSWERS = [
    {"prompt": pair["prompt"], "completion": pair["chosen"], "label": number % 3 > 0}
    for number, pair in enumerate(PAIRS)
]
KTO = {"kto": (13, {"undesirable_weight": 1.5}), "kto short": (9, {"beta": 0.3})}


def log_probability(model, messages):
    """Of the last message."""
    tokenizer = make_tokenizer()
    ids = torch.tensor(tokenizer.apply_chat_template(messages, return_dict=False))
    scores = model(input_ids=ids[None]).logits[0, :-1].log_softmax(-1)
    answer = len(messages[-1]["content"].split()) + 1
    return scores.gather(1, ids[1:, None])[-answer:].sum().item()


def stored_pairs():
    reference = pair_setup("dpo")[2]["ref_model"]
    return [
        pair
        | {
            f"ref_{side}_logps": log_probability(reference, pair["prompt"] + pair[side])
            for side in ("chosen", "rejected")
        }
        for pair in PAIRS
    ]


def tokenized_row(number):
    """With weights, and with the 4 likeliest next tokens of a teacher at each position."""
    rng = random.Random(number)
    ids = [FIRST_NAME + number, *rng.sample(range(10, FIRST_NAME), rng.randint(2, 6))]
    scores = torch.randn(len(ids), FIRST_NAME, generator=torch.Generator().manual_seed(number))
    top = scores.log_softmax(-1).topk(4)
    return {
        "input_ids": ids,
        "weight": rng.choice([0.01, 0.02, 0.05]),  # so that a step's sum is below 1
        "loss_weights": [rng.choice([0, 0.5, 1]) for _ in ids[1:]] + [2],
        "top_ids": top.indices.tolist(),
        "top_logprobs": top.values.tolist(),
    }


TOKENIZED = [tokenized_row(number) for number in range(21)]


class Distilling(ChunkTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        ids, logprobs = inputs.pop("top_ids")[:, :-1], inputs.pop("top_logprobs")[:, :-1]
        is_target = inputs.pop("labels")[:, 1:] != -100
        outputs = model(**inputs)
        scores = outputs.logits[:, :-1].log_softmax(-1).gather(-1, ids)
        loss = -(logprobs.softmax(-1) * scores).sum(-1)[is_target].sum()
        if num_items_in_batch is None:
            loss = loss / is_target.sum().clamp(min=1)
        else:
            loss = loss * self.accelerator.num_processes / num_items_in_batch
        return (loss, outputs) if return_outputs else loss


def train(trainer, model, rows, task, size, args, resume=None, **options):
    """Its notes have, for each step, the numbers of the rows in each batch that had any."""
    watch = Watch()

    def note(module, inputs):
        if module.training and torch.is_grad_enabled():
            names = (inputs[0][inputs[0] >= FIRST_NAME] - FIRST_NAME).tolist()
            watch.seen += [names] * bool(names)

    model.get_input_embeddings().register_forward_pre_hook(note)
    loader, held_out = (cd.load(cd.SequenceReader(rows), task, batch_size=size) for _ in "ab")
    options |= {"train_dataset": loader, "eval_dataset": held_out, "callbacks": [watch]}
    made = trainer(model, args=args, **options)
    made.train(resume)
    notes = {
        "batches": watch.steps,
        "logs": [log for log in made.state.log_history if "loss" in log],
        "evaluation": made.evaluate(),
        "references": gather_object([getattr(made, "ref_model", None) is not None]),
    }
    steps = [sorted({name for batch in step for name in batch}) for step in watch.steps]
    return Run(steps, model.state_dict(), notes)


def kto_setup():
    """The reference is the worse model, or the KL term would be cut to 0."""
    _, model, options = pair_setup("dpo")
    options["ref_model"].lm_head.weight.data *= 4
    return model, options


def run_kto(kind, output, accumulation=1, resume=None):
    (count, settings), (model, options) = KTO[kind], kto_setup()
    args = arguments(
        output, KTOConfig, gradient_accumulation_steps=accumulation, **ONE_EPOCH, **settings
    )
    task = cd.Unpaired(options["processing_class"], 64)
    return train(ChunkKTOTrainer, model, ANSWERS[:count], task, 4, args, resume, **options)


def run_stored(output, pack, accumulation=2, resume=None):
    args = arguments(output, DPOConfig, gradient_accumulation_steps=accumulation, **ONE_EPOCH)
    task = cd.Preference(tokenizer := make_tokenizer(), 64, pack=pack)
    rows, options = stored_pairs(), {"processing_class": tokenizer}
    return train(ChunkDPOTrainer, make_model(), rows, task, 2, args, resume, **options)


def run_tokenized(kind, output, accumulation=2, resume=None):
    settings, options = ONE_EPOCH | {"gradient_accumulation_steps": accumulation}, {}
    task = cd.SFT(None, 12, weighted=True, pack=kind != "weights unpacked")
    trainer, args = ChunkTrainer, arguments(output, **settings)
    if kind == "weights in TRL":
        trainer, args = ChunkSFTTrainer, arguments(output, SFTConfig, **settings)
        options = {"processing_class": make_tokenizer()}
    elif kind == "distillation":
        columns = {"weight": None, "token_weights": None}
        task = cd.SFT(None, 12, fields=["top_ids", "top_logprobs"], columns=columns)
        trainer = Distilling
    return train(trainer, make_model(), TOKENIZED, task, 2, args, resume, **options)


OF_TOKENIZED = ["weights", "weights unpacked", "weights in TRL", "distillation"]


def main(folder):
    results = {kind: run_kto(kind, folder / kind) for kind in KTO}
    results["stored"] = run_stored(folder / "stored", pack=False)
    results |= {kind: run_tokenized(kind, folder / kind) for kind in OF_TOKENIZED}
    return results
