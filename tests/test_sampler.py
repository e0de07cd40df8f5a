import random

import pytest
from torch.utils.data import Sampler

import chunkdata as cd
from tests.support.data import ListReader
from tests.support.resume import check_resize_chain, run_epoch


def shares(ranks, chunks, epoch=0, **options):
    samplers = [cd.DistributedChunkSampler(ranks, r, chunks, **options) for r in range(ranks)]
    for sampler in samplers:
        sampler.set_epoch(epoch)
        assert isinstance(sampler, Sampler)
        assert len(sampler) == len(list(sampler))
    return [list(sampler) for sampler in samplers]


@pytest.mark.parametrize("chunks", [0, 1, 2, 63, 64, 65, 129, 1000, 4097, 70_001])
@pytest.mark.parametrize("ranks", [1, 3, 8])
def test_each_chunk_is_dealt_once_with_no_padding(ranks, chunks):
    dealt = shares(ranks, chunks, shuffle=True)
    assert sorted(chunk for share in dealt for chunk in share) == list(range(chunks))
    assert max(map(len, dealt)) - min(map(len, dealt)) <= 1


def test_the_order_follows_seed_and_epoch_but_not_their_sum():
    pairs = [(0, 0), (0, 1), (1, 0), (0, 0)]
    orders = [tuple(shares(1, 20, epoch, shuffle=True, seed=seed)[0]) for seed, epoch in pairs]
    assert orders[0] == orders[3]
    assert len(set(orders)) == 3
    assert shares(2, 5, epoch=4) == [[0, 2, 4], [1, 3]]


def test_every_round_of_the_order_covers_the_corpus_evenly():
    order = shares(1, 6400, shuffle=True)[0]
    for start in range(0, 6400, 64):
        assert sorted(chunk // 100 for chunk in order[start : start + 64]) == list(range(64))


def test_set_rank_gives_another_share():
    sampler = cd.DistributedChunkSampler(3, 0, 7)
    sampler.set_rank(2)
    assert list(sampler) == [2, 5]


@pytest.mark.parametrize(
    ("arguments", "name"), [((0,), "num_replicas"), ((2, 2), "rank"), ((2, 0, 1.5), "num_chunks")]
)
def test_impossible_arguments_are_named(arguments, name):
    with pytest.raises(ValueError, match=name):
        cd.DistributedChunkSampler(*arguments)


class Backwards(cd.DistributedChunkSampler):
    """Rank 0 takes three times the share of the others."""

    def __iter__(self):
        turns = self.num_replicas + 2
        chunks = reversed(range(self.num_chunks))
        return (chunk for chunk in chunks if max(0, chunk % turns - 2) == self.rank)


def loader_with(sampler_class, batch_size, chunks=12):
    sampler = sampler_class(None, num_chunks=chunks)
    dataset = cd.ChunkDataset(sampler, ListReader([2] * chunks), False, cache_samples=3)
    return cd.ChunkLoader(dataset, batch_size, collate_fn=list)


@pytest.mark.filterwarnings("ignore:There are too few samples")
def test_a_subclass_order_is_honoured_also_through_resizes():
    loader = loader_with(Backwards, 6, chunks=3)
    assert list(loader.dataset) == next(iter(loader)) == [4, 5, 2, 3, 0, 1]
    for seed in range(5):
        rng = random.Random(seed)
        check_resize_chain(lambda size: loader_with(Backwards, size), list, range(24), rng)


def test_a_state_from_another_order_is_refused():
    _, states = run_epoch(lambda size: loader_with(Backwards, size), 1, 2, steps=2)
    loader = loader_with(cd.DistributedChunkSampler, 2)
    loader.load_state_dict(states[-1])
    with pytest.raises(cd.ChunkDataError, match="sampler's order"):
        iter(loader)


def test_orders_that_cannot_be_honoured_are_refused():
    class Padding(cd.DistributedChunkSampler):
        def __iter__(self):
            return iter([*range(self.num_chunks), 0])

    class Unseeded(cd.DistributedChunkSampler):
        def __iter__(self):
            return iter(random.sample(range(self.num_chunks), self.num_chunks))

    with pytest.raises(cd.ChunkDataError, match="Padding deals 13 chunks"):
        iter(loader_with(Padding, 1))
    with pytest.raises(cd.ChunkDataError, match="another order each time"):
        iter(loader_with(Unseeded, 1))
