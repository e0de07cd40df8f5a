"""What the trainers' tests share: a corpus, a model, a recorder and a plain reference."""

import contextlib
import gc
import random
from collections import Counter
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

import chunkdata as cd
from tests.support.data import NumberTokenizer, ids_of, numbered_documents, write_jsonl
from tests.support.torchrun import torchrun

PAD, RATE, SEQ_LEN, VOCABULARY = 1, 0.1, 8, 200
# 170 tokens: on 2 ranks an epoch has 6 batches of 2 rows, and the last has filler.
TEXTS = numbered_documents(random.Random(0).sample([1, 2, 3, 6, 9, 13] * 4 + [9], 25))
BATCHES = 6


def make_loader(folder, packing="concatenate", **options):
    task = cd.Pretrain(NumberTokenizer(), SEQ_LEN, pad_token_id=PAD, packing=packing)
    return cd.load(folder / "*.jsonl", task, batch_size=2, **options)


def write_corpus(folder):
    for name, texts in [("large.jsonl", TEXTS[:20]), ("small.jsonl", TEXTS[20:])]:
        write_jsonl(folder / name, ({"text": text} for text in texts))
    return folder


def make_model():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=1, initializer_range=0.3, **sizes)
    return LlamaForCausalLM(config)


@dataclass
class Run:
    """For each optimizer step, the pieces of documents that all ranks' models were given."""

    steps: list = field(default_factory=list)
    weights: dict = field(default_factory=dict)
    notes: dict = field(default_factory=dict)


def pieces_of(ids, positions):
    starts = (positions.flatten() == 0).nonzero().flatten()[1:]
    pieces = (piece.tolist() for piece in ids.flatten().tensor_split(starts))
    return [piece for piece in pieces if piece[0] != PAD]


@contextlib.contextmanager
def recording(model, group=None):
    run, pieces = Run(), []

    def on_forward(module, args, inputs):
        if module.training and torch.is_grad_enabled():
            pieces.extend(pieces_of(inputs["input_ids"], inputs["position_ids"]))

    def on_step(*_):
        run.steps.append(pieces.copy())
        pieces.clear()

    with (
        model.register_forward_pre_hook(on_forward, with_kwargs=True),
        register_optimizer_step_post_hook(on_step),
    ):
        yield run
    assert not pieces, "batches after the last optimizer step"
    if dist.is_initialized():
        by_rank = [None] * dist.get_world_size(group)
        dist.all_gather_object(by_rank, run.steps, group)
        run.steps = [[p for step in steps for p in step] for steps in zip(*by_rank, strict=True)]
    run.weights = {name: value.detach() for name, value in model.state_dict().items()}


def run_job(module, folder, ranks=2):
    """What rank 0 of the job left in results.pt."""
    torchrun(ranks, "-m", f"tests.integrations.{module}", write_corpus(folder))
    return torch.load(folder / "results.pt", weights_only=False) | {"folder": folder}


def finish_job(folder, results):
    if dist.get_rank() == 0:
        torch.save(results, folder / "results.pt")
    dist.barrier()
    gc.collect()  # A DDP model that outlives its gloo group can deadlock.
    dist.destroy_process_group()


def loss_per_target(model, pieces):
    """Each piece by itself: no packing, padding, accumulation or ranks."""
    total = 0
    for ids in map(torch.tensor, pieces):
        logits = model(input_ids=ids[None]).logits[0, :-1]
        total += torch.nn.functional.cross_entropy(logits, ids[1:], reduction="sum")
    return total / sum(len(piece) - 1 for piece in pieces)


def evaluation_loss(weights):
    model = make_model()
    model.load_state_dict(weights)
    documents = (torch.tensor(ids_of([text])) for text in TEXTS)
    pieces = [piece.tolist() for ids in documents for piece in ids.split(SEQ_LEN)]
    return loss_per_target(model, pieces).item()


def check_epochs(steps, epochs):
    """The steps fall into `epochs` runs, each with every token once."""
    seen, found = Counter(), 0
    for step in steps:
        seen.update(token for piece in step for token in piece)
        if seen == Counter(ids_of(TEXTS)):
            seen, found = Counter(), found + 1
    assert (found, seen) == (epochs, Counter())


def check_weights(steps, weights):
    """They are what one plain process learns from the same steps."""
    model = make_model()
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for pieces in steps:
        loss_per_target(model, pieces).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(weights, dict(model.state_dict()), atol=1e-5, rtol=1e-4)


def check_resumed(whole, resumed, saved_step):
    assert resumed.steps == whole.steps[saved_step:]
    torch.testing.assert_close(resumed.weights, whole.weights)
