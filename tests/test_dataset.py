"""ChunkDataset on its own and in stock loaders."""

import os
import sqlite3
import threading
import time
from itertools import islice

import pyarrow
import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import chunkdata as cd
from tests.support.data import (
    ListReader,
    NumberTokenizer,
    ids_of,
    numbered_documents,
    real_tokens,
    write_jsonl,
)
from tests.support.resume import plain

pytestmark = pytest.mark.filterwarnings("ignore:Outside a ChunkLoader", "ignore:This DataLoader")


class OnlyCall(cd.ChunkDataReader):
    def __init__(self):  # no super().__init__(), no __len__
        self.size = 10

    def __call__(self, index):
        return list(range(index * self.size, (index + 1) * self.size))


def dataset_of(rank=0, ranks=1, shuffle=True, **options):
    sampler = cd.DistributedChunkSampler(ranks, rank, 7, shuffle)
    return cd.ChunkDataset(sampler, OnlyCall(), shuffle, **options)


@pytest.mark.parametrize(("ranks", "workers"), [(1, 0), (3, 0), (2, 2), (3, 3)])
def test_a_stock_dataloader_gives_each_sample_once_over_ranks_and_workers(ranks, workers):
    loaders = [DataLoader(dataset_of(r, ranks), 4, num_workers=workers) for r in range(ranks)]
    samples = torch.cat([batch for loader in loaders for batch in loader])
    assert sorted(samples.tolist()) == list(range(70))


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_persistent_workers_see_reset(start_method):
    def epochs(**options):
        dataset = dataset_of()
        loader = DataLoader(dataset, None, num_workers=2, **options)
        return [dataset.reset(epoch) or list(loader) for epoch in (0, 1, 0)]

    first, second, again = epochs(persistent_workers=True, multiprocessing_context=start_method)
    assert first == again != second
    assert [first, second, again] == epochs()


def in_a_rank(dataset, results):
    loader = DataLoader(
        dataset, None, num_workers=1, persistent_workers=True, multiprocessing_context="fork"
    )
    list(loader)
    dataset.reset(5)
    results.put(list(loader))


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_a_rank_that_inherits_a_dataset_has_an_epoch_of_its_own(start_method):
    dataset, context = dataset_of(), torch.multiprocessing.get_context(start_method)
    results = context.Queue()
    rank = context.Process(target=in_a_rank, args=(dataset, results))
    rank.start()
    seen = results.get(timeout=120)
    rank.join()
    assert dataset.epoch == 0
    dataset.reset(5)
    assert seen == list(dataset)


def test_the_cache_mixes_across_chunks_and_no_shuffle_gives_file_order():
    assert len({sample // 10 for sample in islice(dataset_of(), 20)}) >= 5
    assert list(dataset_of(shuffle=False)) == list(range(70))
    reader = ListReader([300, 5, 700], lazy=True)
    assert list(cd.open_dataset(reader, shuffle=False, cache_samples=50)) == list(range(1005))


def test_long_chunks_stream_through_the_cache_together():
    made = []

    class Long(cd.ChunkDataReader):
        def __call__(self, index):
            for number in range(100_000):
                made.append(number)
                yield index

    first = list(islice(cd.open_dataset(Long(), num_chunks=4, cache_samples=1000), 100))
    assert set(first) == {0, 1, 2, 3}
    assert len(made) < 1200


def test_chunks_too_large_to_mix_are_pointed_out():
    with pytest.warns(cd.ChunkDataWarning, match="do not mix. Raise cache_samples"):
        next(cd.open_dataset(ListReader([20_000] * 3)))


def test_next_and_reset():
    dataset = dataset_of()
    first = [next(dataset) for _ in range(5)]
    dataset.reset()
    assert [next(dataset) for _ in range(5)] == first == list(dataset)[:5]
    with pytest.raises(StopIteration):
        next(dataset)
    dataset.chunk_sampler.set_epoch(1)
    assert list(dataset)[:5] != first


def test_a_transform_maps_drops_and_can_ask_for_generators():
    dataset = dataset_of(transform=lambda sample: -sample if sample % 2 else None)
    assert sorted(dataset, reverse=True) == [-number for number in range(1, 70, 2)]
    noisy = dataset_of(transform=lambda sample, rngs: rngs.numpy.random())
    first = list(noisy)
    assert first == list(noisy)
    noisy.reset(1)
    assert len({*first, *noisy}) == 140


def test_a_failing_transform_names_the_sample(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [1, 2, 0, 4])
    with pytest.raises(cd.ChunkDataError, match=r"a\.jsonl, line 3 .*ZeroDivisionError"):
        list(cd.open_dataset(path, transform=lambda number: 1 / number))


def test_user_code_runs_in_one_thread_at_a_time():
    busy = threading.Lock()

    def alone(value):
        assert busy.acquire(blocking=False)
        time.sleep(0.0002)
        busy.release()
        return value

    class Database(cd.ChunkDataReader):
        connection = None

        def __call__(self, index):
            # sqlite3 refuses any thread but the one that connected.
            self.connection = self.connection or sqlite3.connect(":memory:")
            return [alone(self.connection.execute("select ?", [index]).fetchone()[0])] * 5

    loader = cd.load(Database(), batch_size=7, num_chunks=60, transform=alone, cache_samples=20)
    assert len(torch.cat(list(loader))) == 300


def test_it_warns_once_that_ranks_may_hang():
    dataset = dataset_of(ranks=2)
    with pytest.warns(cd.ChunkDataWarning, match="ChunkLoader, or torch's Join") as caught:
        list(dataset), list(dataset)
    assert len(caught) == 1


def test_a_wrong_number_of_chunks_is_refused():
    with pytest.raises(ValueError, match=r"num_chunks=2 but the reader has 3"):
        cd.ChunkDataset(cd.DistributedChunkSampler(1, 0, 2), ListReader([1, 1, 1]))
    with pytest.raises(ValueError, match="num_chunks=0"):
        cd.ChunkDataset(cd.DistributedChunkSampler(1), OnlyCall())


def test_a_reader_that_returns_one_sample_is_refused():
    with pytest.raises(cd.ChunkDataError, match=r"chunk 0: .*returned dict"):
        list(cd.open_dataset(lambda index: {"text": "a"}, num_chunks=1))


def test_a_reader_that_returns_a_table_is_refused():
    with pytest.raises(cd.ChunkDataError, match="iterates over its columns"):
        list(cd.open_dataset(lambda index: pyarrow.table({"text": ["a"]}), num_chunks=1))


def test_a_transform_that_edits_in_place_leaves_the_data_alone():
    rows = [{"n": 1}]
    dataset = cd.open_dataset(cd.SequenceReader(rows), transform=lambda r: r.update(n=2) or r)
    assert (list(dataset), rows) == ([{"n": 2}], [{"n": 1}])


def test_a_forked_worker_does_not_inherit_a_transforms_lock():
    inside, release, parent = threading.Event(), threading.Event(), os.getpid()

    def transform(sample):
        if os.getpid() == parent:
            inside.set()
            release.wait()
        return sample

    batches = iter(cd.ChunkLoader(dataset_of(transform=transform), 70))
    inside.wait()
    try:
        assert (
            len(list(DataLoader(dataset_of(transform=transform), num_workers=1, timeout=60))) == 70
        )
    finally:
        release.set()
    assert len(next(batches)) == 70


def test_persistent_workers_follow_an_order_that_set_epoch_computes():
    class Rotating(cd.DistributedChunkSampler):
        first = 0

        def set_epoch(self, epoch):
            self.first = epoch

        def __iter__(self):
            return iter([*range(self.first, 3), *range(self.first)])

    dataset = cd.ChunkDataset(Rotating(1, 0, 3), ListReader([1, 1, 1]), False)
    loader = DataLoader(dataset, None, num_workers=1, persistent_workers=True)
    assert [dataset.reset(epoch) or list(loader) for epoch in (0, 1)] == [[0, 1, 2], [1, 2, 0]]


def test_packed_rows_work_in_a_stock_dataloader():
    texts, task = numbered_documents([5, 9, 2, 30]), cd.Pretrain(NumberTokenizer(), 8)
    dataset = cd.open_dataset(cd.SequenceReader(texts), task)
    for collate_fn in (None, task.collate):
        batches = DataLoader(dataset, 3, collate_fn=collate_fn)
        assert sorted(n for batch in batches for n in real_tokens(batch)) == sorted(ids_of(texts))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("packed", [False, True])
def test_a_stateful_dataloader_resumes_exactly(workers, packed):
    def make_loader(seed=0):
        reader = cd.SequenceReader(numbered_documents([3, 11, 6] * 9), chunk_size=4)
        task = cd.Pretrain(NumberTokenizer(), 8) if packed else None
        dataset = cd.open_dataset(reader, task, cache_samples=8, seed=seed)
        return StatefulDataLoader(dataset, 4, num_workers=workers)

    loader = make_loader()
    loader.dataset.reset(2)
    batches, states = zip(*((plain(batch), loader.state_dict()) for batch in loader), strict=True)
    for step, state in enumerate(states):
        resumed = make_loader()
        resumed.load_state_dict(state)
        assert plain(list(resumed)) == list(batches[step + 1 :])
    if not workers:
        other = make_loader(seed=1)
        other.load_state_dict(states[0])
        with pytest.raises(cd.ChunkDataError, match="seed is 0 in the state but 1 here"):
            list(other)
