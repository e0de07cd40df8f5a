"""Decoders whose own loss neither shifts the labels nor takes a count of targets."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import TrainingArguments

import chunkdata as cd
from chunkdata.integrations.transformers import ChunkTrainer
from tests.integrations.training import loss_per_target, make_model
from tests.support.data import NumberTokenizer
from tests.sweep.tiny import tiny_model

DOCUMENTS = [[5, 6, 7], list(range(10, 17)), [20, 21, 22, 23, 24]]


def make_loader(**options):
    rows = cd.SequenceReader([{"input_ids": ids, "labels": ids} for ids in DOCUMENTS])
    task = cd.SFT(NumberTokenizer(), 8, renderer="plain", pack=False)
    return cd.load(rows, task, batch_size=2, **options)


def without_dropout(name):
    return tiny_model(name, dropout=0.0).eval()


@pytest.mark.parametrize("name", ["Bart", "MBart", "Pegasus", "Marian", "TrOCR", "Bart+LoRA"])
def test_a_steps_losses_add_up_to_the_loss_per_next_token(name):
    model = without_dropout(f"{name.removesuffix('+LoRA')}ForCausalLM")
    if "LoRA" in name:
        model = get_peft_model(model, LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM"))
    ids = torch.tensor(DOCUMENTS[:1])
    own = model(input_ids=ids, labels=ids).loss
    losses = [model(**batch.for_model(model)).loss for batch in make_loader(accumulation_steps=2)]
    torch.testing.assert_close(sum(losses), loss_per_target(model, DOCUMENTS))
    assert model(input_ids=ids, labels=ids).loss == own


def test_trainer_gives_bart_the_gradient_of_one_big_batch(tmp_path):
    model = without_dropout("BartForCausalLM")
    loss = loss_per_target(model, DOCUMENTS)
    gradients = torch.autograd.grad(loss, list(model.parameters()), allow_unused=True)
    norm = torch.cat([each.flatten() for each in gradients if each is not None]).norm()
    settings = {"max_steps": 1, "logging_steps": 1, "save_strategy": "no", "use_cpu": True}
    args = TrainingArguments(tmp_path, gradient_accumulation_steps=2, **settings)
    made = ChunkTrainer(model, args, train_dataset=make_loader())
    made.train()
    log = made.state.log_history[0]
    assert (log["loss"], log["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)


def test_under_the_compiler_bart_is_mended_and_other_models_keep_one_graph():
    def inputs(model, **options):
        return torch.compile(lambda: batch.for_model(model), backend="eager", **options)()

    batch = make_loader().peek()
    assert "shift_labels" not in inputs(make_model(), fullgraph=True)
    assert "shift_labels" in inputs(without_dropout("BartForCausalLM"))
