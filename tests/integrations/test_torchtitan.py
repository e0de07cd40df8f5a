"""These need torchtitan, which `make test-trainers` installs."""

from importlib.util import find_spec

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.integrations.training import SEQ_LEN, TEXTS, VOCABULARY, check_epochs, write_corpus
from tests.support.data import ids_of, write_jsonl
from tests.support.torchrun import torchrun

pytestmark = pytest.mark.skipif(not find_spec("torchtitan"), reason="needs make test-trainers")

TASK = f"task: {{name: pretrain, tokenizer: tokenizer.json, seq_len: {SEQ_LEN}, eos_token_id: 0}}\n"
CHATS = [list(range(10 + n, 12 + n + n % 6)) for n in range(20)]
RECIPES = {
    "all": "sources: {a: large.jsonl, b: small.jsonl}",
    "split": "sources: {a: {paths: large.jsonl, validation: 0.3}, "
    "b: {paths: small.jsonl, validation: 0.5}}",
    "small": "sources: {b: small.jsonl}",
    "large": "sources: {a: large.jsonl}",
    "folder": "sources: {a: '*.jsonl'}",
    "phases": "sources: {a: large.jsonl, b: small.jsonl}\n"
    "phases: [{tokens: 384, weights: {a: 4, b: 1}}]",
    "ramp": "sources: {a: large.jsonl}\nphases: [{tokens: 384, global_batch: 2, weights: {a: 1}}]",
    "sft": "sources: {a: {paths: chats/, task: sft}}",
    "padded": "sources: {a: {paths: chats/, task: sft, pack: false}}",
    "weighted": "sources: {a: {paths: large.jsonl, weighted: true}}",
}


def write_recipes(folder):
    words = Tokenizer(models.WordLevel({str(n): n for n in range(VOCABULARY)}, unk_token="1"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.save(str(folder / "tokenizer.json"))
    (folder / "chats").mkdir()
    write_jsonl(folder / "chats" / "a.jsonl", [{"input_ids": ids, "labels": ids} for ids in CHATS])
    for name, text in RECIPES.items():
        (folder / f"{name}.yaml").write_text(TASK + text)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_corpus(tmp_path_factory.mktemp("torchtitan"))
    write_recipes(folder)
    return folder


def results_of(ranks, folder):
    torchrun(ranks, "-m", "tests.integrations.torchtitan_job", folder)
    return torch.load(folder / "results.pt", weights_only=False)


@pytest.fixture(scope="module")
def two(folder):
    return results_of(2, folder)


@pytest.fixture(scope="module")
def one(folder, two):
    return results_of(1, folder)


def tokens_of(pieces):
    return sorted(token for piece in pieces for token in piece)


def test_two_ranks_train_each_token_once_an_epoch_also_in_a_short_last_step(two):
    run = two["all"]
    check_epochs(run.steps, 3)
    assert len(run.steps) == run.notes["loader"] == 6
    assert 0 in run.notes["counts"], "no step was short"


@pytest.mark.parametrize("step", [1, 2])
def test_one_rank_resumes_with_the_losses_and_gradient_norms_of_two(two, one, step):
    whole, resumed = two["all"], one["all", step]
    assert resumed.steps == whole.steps[step:]
    assert resumed.notes["losses"] == pytest.approx(whole.notes["losses"][step:], rel=1e-4)
    # A CPU's norm of a whole tensor differs from that of its shards by 1e-4.
    assert resumed.notes["norms"] == pytest.approx(whole.notes["norms"][step:], rel=1e-3)


def test_validation_reads_the_held_out_rows_once_each_time_on_any_ranks(two, one):
    losses, seen = zip(*two["split"].notes["validations"], strict=True)
    assert seen == (seen[0],) * 3 and len(set(losses)) == 3
    held_out = set(tokens_of(seen[0])) - {0}
    trained = {token for step in two["split"].steps for token in tokens_of(step)} - {0}
    assert held_out and sorted([*held_out, *trained]) == sorted(set(ids_of(TEXTS)) - {0})
    assert [token for token in tokens_of(seen[0]) if token] == sorted(held_out)
    resumed_losses, resumed_seen = zip(*one["split"].notes["validations"], strict=True)
    assert resumed_seen == seen[1:] and resumed_losses == pytest.approx(losses[1:], rel=1e-4)


def test_validation_may_have_a_recipe_of_its_own_but_not_of_trained_rows(one):
    ((_, seen),) = one["other files"].notes["validations"]
    assert tokens_of(seen) == sorted(ids_of(TEXTS[20:]))
    assert "small.jsonl is evaluated on" in one["trained file"]
    assert "holds no rows out of training" in one["same recipe"]


def test_no_microbatch_has_more_than_max_num_documents_and_no_token_is_lost(two, one):
    run, counts = two["limited"], one["limited"].notes["counts"]
    assert max(run.notes["counts"] + counts) <= 3 < max(two["all"].notes["counts"])
    check_epochs(run.steps, 2)
    assert one["limited"].steps == run.steps[2:]


@pytest.mark.parametrize(("name", "steps"), [("sft", 1), ("padded", 2)])
def test_conversations_arrive_whole_whether_packed_or_not(one, name, steps):
    assert sorted(piece for step in one[name].steps[:steps] for piece in step) == CHATS


def test_weights_that_are_set_between_steps_hold_from_the_next_and_after_a_resume(two, one):
    small, steps = set(ids_of(TEXTS[20:])), two["steered"].steps
    assert [set(tokens_of(step)) <= small for step in steps] == [False, True, True]
    assert one["steered"].steps == steps[1:]


def test_what_torchtitan_cannot_follow_is_refused_at_the_start(one):
    for words, refusal in one["refused"].items():
        assert words in refusal
    assert len(one["repeated"].steps) == 4


def test_model_parallel_peers_get_equal_batches_and_the_others_share_the_data(folder):
    for by_process in results_of(4, folder).values():
        by_rank = {own: batches for own, batches, _ in by_process}
        state = by_process[0][2]
        assert by_process == [(own, by_rank[own], state) for own, _, _ in by_process]
        check_epochs([batch for batches in by_rank.values() for batch in batches], 1)
