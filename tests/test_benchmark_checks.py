"""The benchmarks' own checks must pass right batches and catch wrong ones."""

import numpy as np
import pytest

from benchmarks.checks import BATCH_SIZE, SEQ_LEN, Oracle, WrongResult, timed_epoch
from benchmarks.guarantees import SAMPLES, repeated_and_lost
from benchmarks.inputs import EOS
from benchmarks.packing import packed, token_loader
from benchmarks.report import Target


@pytest.fixture
def oracle(tmp_path):
    rng = np.random.default_rng(0)
    ids = rng.integers(1, EOS, 5 * BATCH_SIZE * SEQ_LEN + 3000).astype(np.uint16)
    ids[[*rng.integers(0, len(ids), 100), SEQ_LEN - 1, -1]] = EOS
    ids.tofile(tmp_path / "ids.bin")
    return Oracle(tmp_path / "ids.bin")


def peer_batches(oracle):
    return list(packed(np.array_split(np.fromfile(oracle.path, np.uint16), 7)))


def test_peers_make_the_same_tensors_as_chunkdata(oracle):
    ours = list(token_loader(oracle.path, shuffle=False))
    for theirs, batch in zip(peer_batches(oracle), ours, strict=True):
        assert theirs.keys() == batch.keys()
        real = theirs["segment_ids"] > 0
        assert theirs["num_items_in_batch"] == batch["num_items_in_batch"]
        assert (theirs["position_ids"][real] == batch["position_ids"][real]).all()
        for name in ("input_ids", "labels", "segment_ids"):
            assert theirs[name].dtype == batch[name].dtype
            assert (theirs[name] == batch[name]).all()


def test_a_right_epoch_passes(oracle):
    run = timed_epoch(lambda: peer_batches(oracle), oracle)
    assert run["padding"] == pytest.approx(100 * (1 - oracle.tokens / (6 * BATCH_SIZE * SEQ_LEN)))


@pytest.mark.parametrize("order", [[0, 1, 2, 3, 4], [0, 1, 2, 2, 3, 4, 5], [0, 1, 2, 2, 4, 5]])
def test_a_lost_or_repeated_batch_is_caught(oracle, order):
    batches = peer_batches(oracle)
    with pytest.raises(WrongResult, match="sum of all ids"):
        timed_epoch(lambda: [batches[number] for number in order], oracle)


@pytest.mark.parametrize("name", ["labels", "position_ids", "segment_ids", "num_items_in_batch"])
def test_a_wrong_tensor_is_caught(oracle, name):
    batches = peer_batches(oracle)
    batches[0][name].view(-1)[0] += 1
    with pytest.raises(WrongResult, match=name):
        timed_epoch(lambda: batches, oracle)


def test_tokens_in_another_order_are_caught(oracle):
    backwards = np.fromfile(oracle.path, np.uint16)[::-1]
    with pytest.raises(WrongResult, match="text of the corpus"):
        timed_epoch(lambda: packed([backwards]), oracle)


def test_repeats_and_losses_are_counted_over_ranks():
    assert repeated_and_lost([[[0, 1], [1]], [[1, 2], []]]) == (2, SAMPLES - 3)


def test_a_verdict_follows_the_direction_of_its_target():
    speeds = [Target("", value, "x", 2, 4).verdict for value in (1, 3, 5)]
    waits = [Target("", value, "s", 4, 2, at_most=True).verdict for value in (5, 3, 1)]
    assert speeds == waits == ["**missed**", "reached", "aim met"]
