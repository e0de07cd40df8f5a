"""Users' own tasks. What they must deliver is worked out from the samples, without the package."""

import random
import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import chunkdata as cd
from tests.support.data import NumberTokenizer, real_tokens, write_jsonl
from tests.support.docs import snippets_of
from tests.support.models import tiny_llama
from tests.support.resume import (
    check_resize_chain,
    check_restore_at_every_step,
    count_units,
    plain,
    run_epoch,
)

pytestmark = pytest.mark.filterwarnings("ignore::chunkdata.ChunkDataWarning")

# Sample n makes n % 3 sequences, and no id occurs twice.
SEQUENCES = {
    n: [list(range(20 * n + 10 * part, 20 * n + 10 * part + 2 + n % 5)) for part in range(n % 3)]
    for n in range(1, 42)
}
ALL = [ids for sequences in SEQUENCES.values() for ids in sequences]
IDS = [number for ids in ALL for number in ids]


@dataclass
class Tokens(cd.TokenTask):
    """Trains the odd ids."""

    seq_len: int = 8
    pack: bool = True
    overflow: str = "truncate"

    def encode(self, sample):
        for ids in sample["sequences"]:
            yield {"input_ids": ids, "loss_mask": [number % 2 for number in ids]}


class Arrays(cd.ArrayTask):
    def __init__(self, width=8):
        # The loader has columns of its own called "ids" and "place".
        self.filler = {"input_ids": [0] * width, "labels": -100, "ids": 0.0, "place": np.eye(2)}

    def encode(self, sample):
        for ids in sample["sequences"]:
            padded = ids + [0] * (len(self.filler["input_ids"]) - len(ids))
            place = torch.full((2, 2), ids[0])
            yield {"input_ids": padded, "labels": len(ids), "ids": ids[0] / 2, "place": place}


TASKS = {"packed": Tokens, "padded": lambda: Tokens(pack=False), "arrays": Arrays}
each_task = pytest.mark.parametrize("make", TASKS.values(), ids=TASKS)


@pytest.fixture
def path(tmp_path):
    return write_jsonl(tmp_path / "a.jsonl", [{"sequences": each} for each in SEQUENCES.values()])


def loaders(path, make, **options):
    return lambda size: cd.load(path, make(), batch_size=size, chunk_bytes=200, **options)


def ids_in(batch):
    return batch["input_ids"][batch["input_ids"] > 0].tolist()


def yielding(base, row, **attributes):
    return type("Mine", (base,), {"encode": lambda self, sample: [row], **attributes})()


@each_task
@pytest.mark.parametrize("ranks", [1, 3, 50])
def test_each_id_arrives_once_in_equal_steps_with_the_count_of_all_ranks(path, make, ranks):
    by_rank, _ = run_epoch(loaders(path, make), ranks, 2)
    assert count_units(by_rank, ids_in) == Counter(IDS)
    for step in zip(*by_rank, strict=True):
        targets = sum(int((batch["labels"] != -100).sum()) for batch in step)
        for batch in step:
            assert len(batch["input_ids"]) == 2
            assert batch["num_items_in_batch"] == pytest.approx(targets / ranks)


@each_task
@pytest.mark.parametrize("streams", [None, 3])
def test_it_resumes_at_every_step_and_on_other_ranks(path, make, streams):
    make_loader = loaders(path, make, streams=streams)
    check_restore_at_every_step(make_loader, batch_size=3)
    check_resize_chain(make_loader, ids_in, IDS, random.Random(0), most_steps=2)


@each_task
def test_with_streams_the_steps_are_the_same_on_any_ranks(path, make):
    def steps(ranks):
        by_rank, _ = run_epoch(loaders(path, make, streams=4), ranks, 6 // ranks)
        return [count_units([step], ids_in) for step in zip(*by_rank, strict=True)]

    assert steps(1) == steps(2) == steps(3)


@pytest.mark.parametrize("make", [Tokens, Arrays])
def test_workers_give_the_same_batches(path, make):
    with loaders(path, make, num_workers=1)(4) as loader:
        assert plain(list(loader)) == plain(list(loaders(path, make)(4)))


@each_task
def test_origins_counts_and_trace_follow_the_samples(path, make):
    starts = np.cumsum([0, *map(len, path.read_bytes().splitlines(keepends=True))]).tolist()
    loader = loaders(path, make, track_origins=True, streams=2)(4)
    batches = list(loader)
    for batch in batches:
        for row, origins in zip(batch["input_ids"].tolist(), batch.origins, strict=True):
            expected = {starts[number // 20 - 1] for number in row if number}
            assert {origin.position for origin in origins} == expected
    empty = sum(not each for each in SEQUENCES.values())
    assert loader.stats.left_out == {"no_rows": empty}
    assert loader.stats.samples == len(SEQUENCES) - empty
    traced = cd.trace(loaders(path, make, streams=2)(4), 1, global_batch=4)
    lines = {origin["line"] for row in traced.rows for origin in row["origins"]}
    assert lines == {number // 20 for number in ids_in(batches[1])}


@each_task
def test_a_stock_data_loader_gets_the_same_rows(path, make):
    dataset = cd.open_dataset(path, make())
    batches = list(DataLoader(dataset, batch_size=4, collate_fn=dataset.task.collate))
    assert count_units([batches], ids_in) == Counter(IDS)
    assert all(each["num_items_in_batch"] == (each["labels"] != -100).sum() for each in batches)


@pytest.mark.parametrize("pack", [True, False])
def test_the_loss_is_that_of_each_sequence_alone(path, pack):
    model = tiny_llama(vocabulary=1000)
    (batch,) = cd.load(path, Tokens(16, pack), batch_size=len(ALL) + 1)
    losses = []
    for ids in map(torch.tensor, ALL):
        logits = model(input_ids=ids[None]).logits[0, :-1]
        each = torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none")
        losses += each[ids[1:] % 2 == 1].tolist()
    assert model(**batch.for_model(model)).loss.item() == pytest.approx(np.mean(losses), rel=1e-5)


def test_arrays_keep_their_values_and_take_the_fillers_types(path):
    (batch,) = cd.load(path, Arrays(), batch_size=len(ALL) + 1, shuffle=False)
    assert batch["labels"].tolist() == [*map(len, ALL), -100]
    assert batch["ids"].tolist() == [*(ids[0] / 2 for ids in ALL), 0]
    assert batch["place"][:, 0].tolist() == [*([ids[0]] * 2 for ids in ALL), [1, 0]]
    assert (batch["ids"].dtype, batch["place"].dtype) == (torch.float32, torch.float64)


def test_large_rows_from_short_records_come_in_small_blocks(tmp_path):
    class Images(cd.ArrayTask):
        filler = {"input_ids": [0], "pixels": np.zeros(256 << 10, np.uint8)}  # noqa: RUF012

        def encode(self, sample):
            made.append(sample)
            yield self.filler

    made = []
    (tmp_path / "names.txt").write_text("name.jpg\n" * 2000)
    next(iter(cd.open_dataset(tmp_path, Images())))
    assert 0 < len(made) <= 512


def test_long_sequences_are_cut_dropped_or_refused(path):
    cut = cd.load(path, Tokens(4), batch_size=4)
    assert count_units([cut], real_tokens) == Counter(n for ids in ALL for n in ids[:4])
    assert cut.stats.changed["truncated_tokens"] == sum(len(ids[4:]) for ids in ALL)
    dropped = cd.load(path, Tokens(4, overflow="drop"), batch_size=4)
    assert count_units([dropped], ids_in) == Counter(n for ids in ALL if len(ids) < 5 for n in ids)
    assert dropped.stats.left_out["too_long"] == sum(len(ids) > 4 for ids in ALL)
    with pytest.raises(cd.ChunkDataError, match=r"a\.jsonl, line \d+.* seq_len is 4"):
        list(cd.load(path, Tokens(4, overflow="error"), batch_size=4))


class Whole(cd.TokenTask):
    """Leaves `overflow` unset."""

    seq_len = 4

    def encode(self, sample):
        yield sample


def test_by_default_no_run_of_targets_is_cut():
    short, long = {"input_ids": [1, 2, 3]}, {"input_ids": [4, 5, 6, 7, 8]}
    turns = {"input_ids": [9, 10, 11, 12, 13], "loss_mask": [0, 1, 0, 1, 1]}
    loader = cd.load(cd.SequenceReader([short, long, turns]), Whole(), batch_size=4)
    assert count_units([loader], real_tokens) == Counter([1, 2, 3, 9, 10])
    assert (loader.stats.left_out["too_long"], loader.stats.changed["truncated"]) == (1, 1)
    with pytest.raises(cd.ChunkDataError, match=r"doubtful.*seq_len.*overflow="):
        list(cd.load(cd.SequenceReader([long, long, short]), Whole(), batch_size=4))


def test_a_state_that_truncated_goes_on_doing_so_until_its_epoch_ends():
    sequences = [[*range(10 * n, 10 * n + 4 + (n % 3 == 0))] for n in range(1, 31)]
    reader, old = cd.SequenceReader([{"input_ids": ids} for ids in sequences]), Whole()
    old.overflow = "truncate"
    seen = next(iter(first := cd.load(reader, old, batch_size=4)))
    (loader := cd.load(reader, Whole(), batch_size=4)).load_state_dict(first.state_dict())
    cut = Counter(n for ids in sequences for n in ids[:4])
    assert count_units([[seen], loader], real_tokens) == cut
    whole = Counter(n for ids in sequences if len(ids) == 4 for n in ids)
    assert count_units([loader], real_tokens) == whole


def test_it_mixes_with_built_in_rows(path, tmp_path):
    own = Tokens()
    own.tokenizer = NumberTokenizer()
    text = write_jsonl(tmp_path / "b.jsonl", [{"text": "5000 5001 5002"}])
    datasets = {
        "own": cd.open_dataset(path, own),
        "text": cd.open_dataset(text, cd.SFT(NumberTokenizer(), 8)),
    }
    loader = cd.ChunkLoader(cd.CombinedDataset(datasets), 4)
    assert count_units([loader], ids_in) == Counter([*IDS, 5000, 5001, 5002])


@pytest.mark.parametrize("base", [Tokens, Arrays])
def test_a_bad_sample_is_named_or_left_out_whole(path, base):
    class Picky(base):
        def encode(self, sample):
            yield from super().encode(sample)
            if sample["sequences"] == SEQUENCES[5]:
                raise cd.BadSample("I do not like it.", "disliked")

    with pytest.raises(cd.ChunkDataError, match=r"a\.jsonl, line 5\b.*not like"):
        list(cd.load(path, Picky(), batch_size=4))
    loader = cd.load(path, Picky(), batch_size=4, on_error="skip")
    with pytest.warns(cd.ChunkDataWarning):
        assert count_units([loader], ids_in) == Counter(n for n in IDS if n // 20 != 5)
    assert loader.stats.left_out["disliked"] == 1


@pytest.mark.parametrize(
    ("base", "row", "message"),
    [
        (Tokens, [1, 2], "a row is a list"),
        (Tokens, {"input_ids": [1, 2], "labels": [1, 2]}, r"may have \['loss_mask'\].*makes"),
        (Tokens, {"input_ids": [[1, 2]]}, "one sequence"),
        (Tokens, {"input_ids": [1, -100]}, "from 0 up"),
        (Tokens, {"input_ids": [1, 2**40]}, "int32 cannot"),
        (Tokens, {"input_ids": "text"}, "int32 cannot"),
        (Tokens, {"input_ids": [1, 2], "loss_mask": [1]}, r"shape \(1,\), and input_ids \(2,\)"),
        (Tokens, {"input_ids": [1, 2], "loss_mask": [0, 0.5]}, "bool cannot"),
        (Arrays, {"input_ids": [1] * 8}, "It needs .*'labels'"),
        (Arrays, Arrays(7).filler, r"shape \(7,\), and the filler's has \(8,\)"),
        (
            Arrays,
            Arrays().filler | {"labels": 0.5},
            "labels holds values that int64 cannot.*dtype",
        ),
    ],
)
def test_a_wrong_row_is_an_error_even_when_skipping(path, base, row, message):
    with pytest.raises(cd.ChunkDataError, match=rf"a\.jsonl, line \d+.*Mine\.encode.*{message}"):
        list(cd.load(path, yielding(base, row), batch_size=2, on_error="skip"))


@pytest.mark.parametrize(
    ("encode", "message"),
    [(lambda _, sample: sample["typo"], "KeyError: 'typo'"), (lambda _, sample: sample, "Yield")],
)
def test_a_mistake_in_encode_names_the_sample(path, encode, message):
    with pytest.raises(cd.ChunkDataError, match=rf"a\.jsonl, line \d+.*{message}"):
        list(cd.load(path, yielding(Tokens, {}, encode=encode), batch_size=2))


def test_a_sequence_with_no_target_is_counted(path):
    rows = [{"input_ids": []}, {"input_ids": [7]}, {"input_ids": [8, 9]}]
    loader = cd.load(path, yielding(Tokens, {}, encode=lambda *_: rows), batch_size=2)
    assert count_units([loader], ids_in) == {8: len(SEQUENCES), 9: len(SEQUENCES)}
    assert loader.stats.left_out == {"no_target": 2 * len(SEQUENCES)}


@pytest.mark.parametrize(
    ("base", "attributes", "message"),
    [
        (cd.TokenTask, {}, "Mine has no seq_len"),
        (cd.TokenTask, {"seq_len": 8, "overflow": "drop_oldest"}, "overflow must be one of"),
        (cd.TokenTask, {"seq_len": 8, "helper": object()}, r"Mine\.helper cannot .* _helper"),
        (cd.ArrayTask, {}, "Mine has no filler"),
        (cd.ArrayTask, {"filler": {"x": [0]}}, "one of them input_ids"),
        (cd.ArrayTask, {"filler": {"input_ids": [0], "name": "a"}}, r"\['name'\] must be numbers"),
        (cd.ArrayTask, {"filler": {"input_ids": [0], "labels": 0}}, "must all be -100"),
        (cd.ArrayTask, {"filler": {"input_ids": [0], "source_ids": 0}}, "the loader adds"),
    ],
)
def test_a_wrong_class_is_refused_at_once(path, base, attributes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        cd.open_dataset(path, yielding(base, {}, **attributes))


@pytest.mark.parametrize(
    ("task", "message"),
    [(Tokens, r"an instance: Tokens\("), (object(), "must derive from TokenTask or ArrayTask")],
)
def test_what_is_no_task_is_told_how_to_become_one(path, task, message):
    with pytest.raises(ValueError, match=message):
        cd.open_dataset(path, task)


def test_with_workers_it_must_pickle(path):
    with pytest.raises(cd.ChunkDataError, match=r"task must pickle.*top level"):
        list(cd.load(path, yielding(Tokens, {}), batch_size=2, num_workers=1))


def state_after_a_step(path, task):
    with cd.load(path, task, batch_size=2) as loader:
        next(iter(loader))
        return loader.state_dict()


class OtherTokenizer(NumberTokenizer):
    def encode(self, text):
        return [2, *super().encode(text)]


@pytest.mark.parametrize(
    ("make", "name", "before", "after"),
    [
        (Tokens, "seq_len", 8, 16),
        (Tokens, "pad_token_id", 0, 1),
        (Tokens, "rate", float("nan"), 0.5),
        (Tokens, "words", {"a", "b"}, {"a", "c"}),
        (Tokens, "tokenizer", NumberTokenizer(), OtherTokenizer()),
        (Arrays, "classes", ("a", "b"), ("b", "a")),
        (Arrays, "filler", Arrays(8).filler, Arrays(9).filler),
    ],
)
def test_a_resume_with_another_setting_is_refused(path, make, name, before, after):
    task = make()
    setattr(task, name, before)
    state = state_after_a_step(path, task)
    cd.load(path, task, batch_size=2).load_state_dict(state)
    setattr(task, name, after)
    with pytest.raises(cd.ChunkDataError, match=rf"task\.{name} is .* in the state"):
        cd.load(path, task, batch_size=2).load_state_dict(state, adapt=True)


def test_private_and_cached_attributes_are_no_settings(path):
    class Cached(Tokens):
        @cached_property
        def pattern(self):
            return re.compile("a")

    task = Cached()
    state = state_after_a_step(path, task)
    task._last = task.pattern
    loader = cd.load(path, task, batch_size=2)
    loader.load_state_dict(state)
    assert loader.step == 1


@pytest.mark.parametrize("base", [Tokens, Arrays])
def test_a_resume_notices_a_task_that_is_random(path, base):
    class Noisy(base):
        def encode(self, sample):
            return super().encode({"sequences": [[random.randrange(10**9), 1]]})

    loader = cd.load(path, Noisy(), batch_size=2)
    loader.load_state_dict(state_after_a_step(path, Noisy()))
    with pytest.raises(cd.ChunkDataError, match="or is random"):
        list(loader)


def test_the_manuals_examples_are_short_and_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    rows = [{"text": f"This is document {number}. " * 5} for number in range(50)]
    write_jsonl(tmp_path / "data" / "web.jsonl", rows)
    for snippet in snippets_of("docs/extending.md"):
        assert snippet.count("\n") < 40
        exec(snippet, {"__name__": "snippet"})
