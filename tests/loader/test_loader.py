"""ChunkLoader's epochs, errors and clean-up, with ranks in one process."""

import gzip
import multiprocessing
import os
import random
import signal
import threading
from itertools import islice

import pytest
import torch
import zstandard

import chunkdata as cd
from tests.support.data import ListReader, NumberTokenizer, numbered_documents, write_jsonl
from tests.support.ranks import on_loaders, on_ranks
from tests.support.resume import run_epoch


def numbers(batch_size=4, sizes=(10, 10, 10), **options):
    return cd.load(ListReader(list(sizes)), batch_size=batch_size, collate_fn=list, **options)


def ours_alive():
    threads = [each for each in threading.enumerate() if each.name.startswith("chunkdata")]
    return {*threads, *multiprocessing.active_children()}


def error_of(loader):
    """The number of batches before the error, and the error."""
    steps = 0
    with pytest.raises(cd.ChunkDataError) as caught:
        for _ in loader:
            steps += 1
    return steps, str(caught.value)


def test_a_finished_loader_moves_to_the_next_epoch_and_reset_rewinds():
    loader = numbers()
    first, second = list(loader), list(loader)
    assert (loader.epoch, loader.step, first != second) == (2, 0, True)
    loader.dataset.reset(1)
    assert list(islice(loader, 3)) == second[:3]
    assert (loader.epoch, loader.step) == (1, 3)
    assert list(loader) == second[3:], "a new iter() goes on"


def test_5_rows_on_2_ranks_leave_no_batch_empty():
    batches, _ = run_epoch(lambda size: numbers(size, [5]), 2, 2)
    assert [list(map(len, each)) for each in batches] == [[2, 1], [1, 1]]


def test_an_empty_batch_comes_with_a_warning():
    with pytest.warns(cd.ChunkDataWarning, match=r"gets the batch \[\]"):
        batches, _ = run_epoch(lambda size: numbers(size, [1]), 2, 1)
    assert batches == [[[0]], [[]]]


def test_one_file_serves_8_ranks_and_much_hand_over_is_pointed_out():
    with pytest.warns(cd.ChunkDataWarning, match="read by one rank for another"):
        batches, _ = run_epoch(lambda size: numbers(size, [2000]), 8, 50)
    assert [len(each) for each in batches] == [5] * 8
    assert sorted(n for each in batches for batch in each for n in batch) == list(range(2000))


def test_drop_last_drops_one_tail_whatever_the_workers():
    loader = numbers(16, [25] * 8, drop_last=True, num_workers=2)
    assert [len(batch) for batch in loader] == [16] * 12
    assert loader.stats.left_out == {"drop_last_rows": 8}


def test_accumulation_groups_end_also_with_the_epoch():
    loader = numbers(accumulation_steps=3)
    assert [loader.ends_optimizer_step for _ in loader] == [False, False, True] * 2 + [False, True]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"seed": 1}, "seed is 0 on rank 0 but 1 on rank 1"),
        ({"sizes": [5, 5]}, "chunks is 3 on rank 0 but 2 on rank 1"),
        ({"batch_size": 2}, "batch_size is 4 on rank 0 but 2 on rank 1"),
    ],
)
def test_ranks_with_different_settings_all_fail_at_the_start(other, message):
    for steps, error in on_loaders([numbers(), numbers(**other)], error_of):
        assert (steps, message in error) == (0, True)


def test_ranks_with_different_files_or_states_all_fail_at_the_start(tmp_path):
    paths = [write_jsonl(tmp_path / f"{number}.jsonl", [number] * 9) for number in range(2)]
    errors = on_loaders([cd.load(path, batch_size=1) for path in paths], error_of)
    assert all("data is '1 files" in error for _, error in errors)
    loaders = [numbers(), numbers()]
    loaders[0].load_state_dict(run_epoch(numbers, 2, 4, steps=1)[1][-1])
    assert all("step is 1 on rank 0 but 0" in error for _, error in on_loaders(loaders, error_of))


def test_a_sampler_that_disagrees_with_the_group_is_refused(monkeypatch):
    dataset = cd.ChunkDataset(cd.DistributedChunkSampler(2, 0, 1), ListReader([4]))
    with pytest.raises(cd.ChunkDataError, match="num_replicas=2, but the loader is rank 0 of 1"):
        iter(cd.ChunkLoader(dataset, 1))
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    with pytest.raises(cd.ChunkDataError, match=r"WORLD_SIZE is 2.*distributed=False"):
        iter(numbers())
    assert sum(map(len, numbers(distributed=False))) == 30


class Faulty(ListReader):
    def __init__(self, fault):
        super().__init__([10] * 9)
        self.fault = fault

    def __call__(self, index):
        if index == 7 and self.fault == "raise":
            raise OSError("disk on fire")
        if index == 7 and self.fault == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        return super().__call__(index)


@pytest.mark.parametrize(
    ("fault", "workers", "message"),
    [
        ("raise", 0, "Faulty, chunk 7: reading failed with OSError: disk on fire"),
        ("raise", 1, "disk on fire"),
        ("die", 1, "died with exit code -9"),
    ],
)
def test_one_ranks_failure_stops_all_at_the_same_step_with_the_cause(fault, workers, message):
    before = ours_alive()
    options = {"batch_size": 2, "shuffle": False, "cache_samples": 10, "num_workers": workers}
    results = on_ranks(2, lambda: cd.load(Faulty(fault), **options), error_of)
    assert results[0][0] == results[1][0]
    assert all(message in error for _, error in results)
    assert "Rank 1 failed" in results[0][1]
    assert ours_alive() <= before


def test_a_failing_collate_on_one_rank_stops_all():
    def collate(samples):
        return 1 / (13 not in samples)

    def work(loader):
        with pytest.raises(Exception, match="division by zero"):
            list(loader)
        return loader.step

    steps = on_ranks(
        3, lambda: cd.load(ListReader([9] * 6), batch_size=2, collate_fn=collate), work
    )
    assert len(set(steps)) == 1


def test_a_rank_that_leaves_early_does_not_hang_the_others():
    def work(loader):
        return error_of(loader)[1] if loader is loaders[0] else next(iter(loader))

    loaders = [numbers(1, [500, 500]) for _ in range(2)]
    assert "Rank 1 left its loop early" in on_loaders(loaders, work)[0]


def test_a_stuck_reader_ends_in_a_timeout():
    release = threading.Event()
    threading.Timer(2, release.set).start()
    loader = cd.load(lambda index: [release.wait()], batch_size=1, num_chunks=1, timeout=0.1)
    assert "No data came for 0.1 s" in error_of(loader)[1]


def test_a_transform_that_cannot_reach_workers_is_explained():
    with pytest.raises(cd.ChunkDataError, match="must pickle"):
        iter(numbers(transform=lambda sample: sample, num_workers=1))


@pytest.mark.parametrize("workers", [0, 1])
def test_break_and_close_leave_no_thread_or_process(workers):
    before, loader = ours_alive(), numbers(sizes=[100] * 30, num_workers=workers)
    for _ in loader:
        assert ours_alive() - before
        break
    assert ours_alive() <= before
    batches = iter(loader)
    loader.close()
    assert ours_alive() <= before
    with pytest.raises(cd.ChunkDataError, match=r"ended by .*close\(\)"):
        next(batches)


def test_samples_are_collated_by_torch_by_default():
    reader = cd.SequenceReader([{"x": torch.full((2,), number)} for number in range(3)])
    (batch,) = cd.load(reader, batch_size=3, shuffle=False)
    assert batch["x"].tolist() == [[0, 0], [1, 1], [2, 2]]
    with pytest.raises(cd.ChunkDataError, match="collate_fn=list"):
        list(cd.load(cd.SequenceReader([{"x": None}]), batch_size=1))


@pytest.mark.parametrize(
    "options",
    [{"batch_size": 0}, {"num_workers": -1}, {"timeout": 0}, {"start_method": "fork"}],
    ids=str,
)
def test_impossible_arguments_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        numbers(**options)


def test_a_misspelt_option_is_pointed_out():
    with pytest.raises(TypeError, match="Did you mean 'num_workers'"):
        cd.load("data", batch_size=1, num_worker=2)


def test_progress_rises_evenly_to_one(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": text} for text in ["1 2 3"] * 400])
    loader = cd.load(path, cd.Pretrain(NumberTokenizer(), 8), batch_size=4, chunk_bytes=500)
    assert loader.progress == 0
    progress = [loader.progress for _ in loader]
    assert progress == pytest.approx([step / 50 for step in range(1, 51)], abs=0.01)


def test_estimated_steps_are_within_2_percent_from_a_part_of_the_chunks():
    rng, read = random.Random(0), set()
    sizes = [rng.randint(80, 120) + index // 20 for index in range(1000)]

    def reader(index):
        read.add(index)
        return [0] * sizes[index]

    loader = cd.load(reader, batch_size=10, num_chunks=1000)
    assert loader.estimate_steps() == pytest.approx(sum(sizes) / 10, rel=0.02)
    assert len(read) < 200
    assert not hasattr(loader, "__len__")


def test_estimated_steps_weigh_files_by_their_bytes(tmp_path):
    # Rows of one length in plain files, and of another in a stream that is a single chunk.
    rng = random.Random(0)
    line = b'"' + b"a" * 4000 + b'"\n'
    (tmp_path / "a.jsonl").write_bytes(line * 12_000)
    lines = [b'"%s"\n' % rng.randbytes(500).hex().encode() for _ in range(20_000)]
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress(b"".join(lines), 1))
    assert cd.load(tmp_path, batch_size=1).estimate_steps() == pytest.approx(32_000, rel=0.02)


def test_estimated_steps_allow_for_a_decoders_read_ahead(tmp_path):
    rng = random.Random(0)
    lines = [b'"%s"\n' % rng.randbytes(500).hex().encode() for _ in range(3000)]
    (tmp_path / "0.jsonl.zst").write_bytes(zstandard.compress(b"".join(lines)))
    for number in range(1, 200):
        os.link(tmp_path / "0.jsonl.zst", tmp_path / f"{number}.jsonl.zst")
    assert cd.load(tmp_path, batch_size=100).estimate_steps() == pytest.approx(6000, rel=0.02)


def test_the_exact_count_equals_the_steps_of_packed_data():
    reader = cd.SequenceReader(numbered_documents([3, 20, 6] * 30), chunk_size=4)
    task = cd.Pretrain(NumberTokenizer(), 9, packing="best_fit")

    def work(loader):
        return loader.estimate_steps(exact=True), loader.estimate_steps(), len(list(loader))

    results = on_ranks(3, lambda: cd.load(reader, task, batch_size=2, cache_samples=8), work)
    assert len({count for counts in results for count in counts}) == 1


@pytest.mark.parametrize("most_read", [1 << 40, 1 << 20])
def test_an_estimate_builds_little_of_a_small_file_that_expands(tmp_path, monkeypatch, most_read):
    limits = {"_MOST_BUILT": 1 << 20, "_MOST_READ": most_read}
    for name, value in limits.items():
        monkeypatch.setattr(f"chunkdata.stream.estimating.{name}", value)
    rng, built = random.Random(0), []
    lines = (f'{{"text": "{rng.randbytes(100).hex()}{"a" * 1000}"}}\n' for _ in range(20_000))
    (path := tmp_path / "a.jsonl.gz").write_bytes(gzip.compress("".join(lines).encode(), 1))
    loader = cd.load(path, batch_size=10, transform=lambda row: built.append(1) or row)
    assert loader.estimate_steps() == pytest.approx(2000, rel=0.1)
    assert len(built) < 2000
