"""A release of a library that an adapter cannot work with is refused at construction."""

import configparser

import pytest
from packaging.requirements import Requirement
from transformers import Trainer
from trl import DPOConfig, DPOTrainer, GRPOTrainer

import chunkdata as cd
from chunkdata.integrations.trl import ChunkDPOTrainer
from tests.integrations.huggingface_job import arguments, sft_trainer, trainer
from tests.integrations.training import make_loader, make_model, write_corpus
from tests.integrations.trl_job import make_grpo
from tests.support.torchrun import ROOT


def plain(folder):
    trainer(make_model(), {"output": folder})


def dpo(folder):
    ChunkDPOTrainer(make_model(), args=arguments(folder, DPOConfig))


def grpo(folder):
    make_grpo(folder, lambda **columns: None)


@pytest.mark.parametrize(
    ("make", "owner", "name"),
    [
        (plain, Trainer, "_get_num_items_in_batch"),
        (dpo, DPOTrainer, "_compute_loss"),
        (grpo, GRPOTrainer, "_tokenize_prompts"),
    ],
)
def test_a_method_that_the_library_has_dropped_is_named(tmp_path, monkeypatch, make, owner, name):
    monkeypatch.delattr(owner, name)
    with pytest.raises(cd.ChunkDataError, match=rf"needs {owner.__name__}\.{name}, which \w+ \d"):
        make(tmp_path)


@pytest.mark.parametrize("minor", range(19, 24))
def test_just_the_releases_of_trl_that_the_extra_allows_are_taken(tmp_path, monkeypatch, minor):
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    allowed = Requirement(setup["options.extras_require"]["trl"].split()[-1]).specifier
    monkeypatch.setattr("trl.__version__", version := f"1.{minor}.0")
    loader = make_loader(write_corpus(tmp_path))
    if version in allowed:
        sft_trainer(make_model(), {"output": tmp_path}, train_dataset=loader)
    else:
        with pytest.raises(cd.ChunkDataError, match=rf"this is TRL 1\.{minor}\. Install"):
            sft_trainer(make_model(), {"output": tmp_path}, train_dataset=loader)
