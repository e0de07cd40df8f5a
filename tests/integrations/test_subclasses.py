"""`class Mine(ChunkTrainer, Other)`, and losses that pass over `num_items_in_batch`."""

import pytest
import torch
from transformers import (
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    Trainer,
)
from trl import RLOOTrainer, SFTTrainer

from chunkdata.integrations.transformers import ChunkTrainer
from tests.integrations.huggingface_job import Heedless, arguments
from tests.integrations.training import (
    check_epochs,
    check_weights,
    make_loader,
    make_model,
    recording,
    write_corpus,
)


def summed(model, inputs):
    labels = inputs.pop("labels")
    logits = model(**inputs).logits[:, :-1].transpose(1, 2)
    return torch.nn.functional.cross_entropy(logits, labels[:, 1:], reduction="sum"), labels


class Counting(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return summed(model, inputs)[0] / num_items_in_batch


class Averaging(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        total, labels = summed(model, inputs)
        return total / (labels != -100).sum()


class SaysItAverages(Averaging):
    loss_is_scaled_for_ga = False


class SaysItCounts(Counting):
    loss_is_scaled_for_ga = True


class Sampling(Trainer):
    def _get_train_sampler(self, train_dataset=None):
        raise AssertionError("never called")


def check_learning(kind, folder, model=None):
    model, loader = model or make_model(), make_loader(write_corpus(folder))
    settings = {"max_steps": 3, "gradient_accumulation_steps": 4, "save_strategy": "no"}
    with recording(model) as run:
        kind(
            model, arguments(folder, Seq2SeqTrainingArguments, **settings), train_dataset=loader
        ).train()
    check_epochs(run.steps, 1)
    check_weights(run.steps, run.weights)


@pytest.mark.parametrize(
    "other", [Seq2SeqTrainer, Counting, Averaging, SaysItAverages, SaysItCounts]
)
def test_another_trainers_loss_gives_the_gradient_of_one_big_batch(tmp_path, other):
    check_learning(type("Mine", (ChunkTrainer, other), {}), tmp_path)


@pytest.mark.parametrize(
    ("bases", "message"),
    [
        ((ChunkTrainer, RLOOTrainer), "cannot feed TRL's RLOOTrainer"),
        ((ChunkTrainer, SFTTrainer), "cannot feed TRL's SFTTrainer"),
        ((Counting, ChunkTrainer), r"Write class Mine\(ChunkTrainer, Counting\)"),
        ((ChunkTrainer, Sampling), "Sampling._get_train_sampler would have no effect"),
    ],
)
def test_a_trainer_that_makes_its_own_batches_is_refused(tmp_path, bases, message):
    with pytest.raises(TypeError, match=message):
        check_learning(type("Mine", bases, {}), tmp_path)


def test_a_method_about_the_data_may_be_given_up(tmp_path):
    check_learning(type("Mine", (ChunkTrainer, Sampling), {"_get_train_sampler": None}), tmp_path)


def test_a_model_that_takes_the_count_and_ignores_it_learns_the_same(tmp_path):
    model = make_model()
    model.__class__ = Heedless
    check_learning(ChunkTrainer, tmp_path, model)
