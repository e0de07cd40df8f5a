"""Loops, resets and second loaders repeat nothing."""

from itertools import islice

import pytest
import torch

import chunkdata as cd
from tests.support.data import ListReader


def numbers(**options):
    return cd.load(ListReader([20] * 10), batch_size=4, collate_fn=list, **options)


def flat(batches):
    return [number for batch in batches for number in batch]


def resumed(steps):
    first, second = numbers(), numbers()
    seen = flat(islice((batch for _ in range(2) for batch in first), steps))
    second.load_state_dict(first.state_dict())
    return second, seen


def test_slices_of_a_loader_follow_each_other():
    loader = numbers()
    assert flat(batch for _ in range(5) for batch in islice(loader, 2)) == flat(numbers())[:40]


@pytest.mark.parametrize("resets", [False, True])
def test_a_look_at_one_batch_after_a_resume_repeats_nothing(resets):
    loader, seen = resumed(15)
    seen += next(iter(loader))
    if resets:
        loader.dataset.reset(0)
    assert seen + flat(loader) == flat(numbers())


def test_a_reset_with_no_epoch_rewinds_a_resumed_one():
    loader, _ = resumed(15)
    next(iter(loader))
    loader.dataset.reset()
    assert flat(loader) == flat(numbers())


@pytest.mark.parametrize("by_sampler", [False, True])
def test_a_loop_that_counts_from_epoch_0_after_a_resume_in_epoch_1_is_refused(by_sampler):
    loader, seen = resumed(65)
    set_epoch = loader.dataset.chunk_sampler.set_epoch if by_sampler else loader.dataset.reset
    set_epoch(0)
    with pytest.raises(cd.ChunkDataError, match=r"range\(loader\.epoch, n\)"):
        iter(loader)
    set_epoch(1)
    assert sorted(seen + flat(loader)) == sorted(2 * [*range(200)])


def test_going_back_on_purpose_is_possible():
    loader, _ = resumed(65)
    loader.dataset.reset(0)
    loader.dataset.reset()
    assert flat(loader) == flat(numbers())


@pytest.mark.parametrize("mixes", [False, True])
def test_a_second_loader_on_a_dataset_leaves_the_first_where_it_is(mixes):
    loader = numbers()
    batches = iter(loader)
    seen, state = flat(islice(batches, 7)), loader.state_dict()
    second = cd.ChunkLoader(cd.CombinedDataset([loader.dataset]) if mixes else loader.dataset, 5)
    assert len(list(second)) == 40
    second.load_state_dict(second.state_dict())
    assert (loader.state_dict(), loader.epoch, second.epoch) == (state, 0, 1)
    assert seen + flat(batches) == flat(numbers())
    assert len(list(second)) == 40
    assert (loader.epoch, second.epoch) == (1, 2)


def test_a_peek_outside_a_loop_does_not_touch_cuda(monkeypatch):
    touched = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: touched.append("device") or 0)
    monkeypatch.setattr(torch.cuda, "set_device", touched.append)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self: touched.append("pin") or self)
    with cd.load(ListReader([20]), batch_size=4) as loader:
        batch = loader.peek()
        assert not touched
        assert torch.equal(next(iter(loader)), batch)
    assert {"device", "pin"} <= set(touched)
