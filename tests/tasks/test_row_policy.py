"""A few doubtful rows are left out and counted. A source of mostly such rows is refused."""

import warnings

import pytest

import chunkdata as cd
from tests.support.conversations import tokenizer
from tests.support.data import write_jsonl
from tests.support.ranks import on_ranks


def rows(marks):
    return [
        {"prompt": f"Q{n}", "completion": f"A{n}", "label": bool(mark)}
        for n, mark in enumerate(marks)
    ]


def task(**options):
    return cd.SFT(tokenizer(), 64, pack=False, **options)


def run(data, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loader = cd.load(data, task(), batch_size=64, **options)
        list(loader)
    return loader.stats, [str(w.message) for w in caught if w.category is cd.ChunkDataWarning]


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("marks", [[0, 1] * 5, [0] * 500 + [1] * 500 + [0] * 900])
def test_up_to_half_of_the_first_are_left_out_with_one_warning(tmp_path, marks, shuffle):
    write_jsonl(path := tmp_path / "a.jsonl", rows(marks))
    stats, said = run(path, shuffle=shuffle)
    assert (stats.samples, stats.left_out) == (sum(marks), {"undesirable": marks.count(0)})
    assert len(said) == 1
    assert "a.jsonl" in said[0] and "label is false" in said[0]


@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize("marks", [[0], [0, 1, 0], [1] * 499 + [0] * 501 + [1] * 900])
def test_over_half_are_refused_before_any_batch(tmp_path, marks, on_error):
    write_jsonl(path := tmp_path / "a.jsonl", rows(marks))
    with pytest.raises(cd.ChunkDataError, match=r'a\.jsonl.*columns=\{"label": None\}'):
        next(iter(cd.load(path, task(), batch_size=2, on_error=on_error)))
    with pytest.raises(cd.ChunkDataError, match=f"{marks.count(0)} of this source's first"):
        next(cd.open_dataset(path, task(), on_error=on_error))
    assert len(list(cd.open_dataset(path, task(columns={"label": None})))) == len(marks)


def test_every_rank_refuses(tmp_path):
    write_jsonl(path := tmp_path / "a.jsonl", rows([0, 1, 0] * 9))
    shared = task()

    def first(loader):
        with pytest.raises(cd.ChunkDataError) as caught:
            next(iter(loader))
        return "18 of this source's first 27" in str(caught.value)

    assert on_ranks(2, lambda: cd.load(path, shared, batch_size=2), first) == [True, True]


def test_a_source_of_a_later_phase_is_refused_at_the_start():
    good, bad = (cd.open_dataset(cd.SequenceReader(rows([n] * 9)), task()) for n in (1, 0))
    phases = [{"tokens": 10**6, "weights": {name: 1}} for name in ("good", "bad")]
    mixture = cd.CombinedDataset({"good": good, "bad": bad}, phases=phases)
    with pytest.raises(cd.ChunkDataError, match="9 of this source's first 9"):
        next(iter(cd.ChunkLoader(mixture, 2)))


def test_an_iterator_is_judged_without_being_read_twice():
    with pytest.raises(cd.ChunkDataError, match="2 of this source's first 3"):
        run(cd.IterableReader(iter(rows([0, 1, 0]))))
    assert run(cd.IterableReader(iter(rows([0, 1, 1]))))[0].samples == 2


def test_a_dataset_alone_warns_once():
    with pytest.warns(cd.ChunkDataWarning, match="label is false") as caught:
        items = list(cd.open_dataset(cd.SequenceReader(rows([0, 1, 1] * 3)), task()))
    assert (len(items), len(caught)) == (6, 1)


def test_an_empty_epoch_is_an_error():
    reader = cd.SequenceReader(rows([1] * 3))
    with pytest.raises(cd.ChunkDataError, match="transform returns its sample"):
        run(reader, transform=lambda row: None)
    with pytest.raises(cd.ChunkDataError, match="transform returns its sample"):
        list(cd.open_dataset(reader, task(), transform=lambda row: None))
    with pytest.raises(cd.ChunkDataError, match="drop_last=False"):
        run(reader, drop_last=True)
