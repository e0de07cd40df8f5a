"""Ways in which a loader once leaked, hung, or repeated or lost data without a word."""

import gc
import gzip
import itertools
import os
import subprocess
import sys
import threading
import time
import warnings
import weakref
import zlib
from collections import Counter
from contextlib import contextmanager, suppress
from itertools import islice

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.utils.data import DataLoader

import chunkdata as cd
from chunkdata.readers.formats import parquet
from tests.support.data import ListReader, NumberTokenizer, real_tokens, write_jsonl
from tests.support.ranks import on_ranks
from tests.support.resume import plain
from tests.support.torchrun import ROOT

any_streams = pytest.mark.parametrize("options", [{}, {"streams": 3}], ids=["default", "streams"])


def soon(condition, seconds=5):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.005)
    return condition()


@contextmanager
def no_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error", cd.ChunkDataWarning)
        yield


def numbers(**options):
    return cd.load(ListReader([10] * 12), batch_size=4, collate_fn=list, **options)


# Stopping early


class Sample:
    def __init__(self, number):
        self.number = number


class Watched(cd.ChunkDataReader):
    """Knows which of its samples are still in memory."""

    def __init__(self, failing_at=None):
        self.alive, self.calls, self.failing_at = weakref.WeakSet(), 0, failing_at

    def __len__(self):
        return 100_000

    def __call__(self, index):
        self.calls += 1
        if self.calls == self.failing_at:
            raise OSError("the disk is gone")
        samples = [Sample(index * 50 + number) for number in range(50)]
        self.alive.update(samples)
        return samples


@pytest.fixture
def no_cycle_collector():
    gc.disable()
    yield
    gc.enable()


def watched_loader(reader, **options):
    options = {"transform": lambda sample: sample.number, "collate_fn": list} | options
    return cd.load(reader, batch_size=8, cache_samples=600, **options)


@any_streams
@pytest.mark.parametrize("stop", ["break", "close", "load_state_dict"])
def test_stopping_early_frees_the_cache(stop, options, no_cycle_collector):
    reader = Watched()
    loader = watched_loader(reader, **options)
    for _ in range(3):
        loader.dataset.reset(0)
        batches = iter(loader)
        assert len(list(islice(batches, 5))) == 5
        if stop == "break":
            del batches
        elif stop == "close":
            loader.close()
        else:
            loader.load_state_dict(loader.state_dict())
        assert reader.calls
        assert soon(lambda: not reader.alive), f"{len(reader.alive)} samples are left"


@any_streams
@pytest.mark.parametrize("culprit", ["reader", "transform", "collate_fn"])
def test_an_error_frees_the_cache(culprit, options, no_cycle_collector):
    calls = itertools.count()

    def failing(value):
        if next(calls) == 100:
            raise OSError("the disk is gone")
        return getattr(value, "number", value)

    reader = Watched(failing_at=40 if culprit == "reader" else None)
    loader = watched_loader(reader, **options, **{} if culprit == "reader" else {culprit: failing})
    try:
        list(islice(loader, 5000))
    except (cd.ChunkDataError, OSError) as error:
        assert "the disk is gone" in str(error)
    else:
        pytest.fail("no error")
    assert soon(lambda: not reader.alive), f"{len(reader.alive)} samples are left"


@any_streams
def test_stopping_early_frees_open_decoders(options, tmp_path, monkeypatch, no_cycle_collector):
    alive, make_decoder = weakref.WeakSet(), zlib.decompressobj

    class Decoder:
        def __init__(self, *arguments):
            self.decoder = make_decoder(*arguments)
            alive.add(self)

        def __getattr__(self, name):
            return getattr(self.decoder, name)

    path = tmp_path / "a.txt.gz"
    path.write_bytes(gzip.compress((b"word " * 200 + b"\n") * 1000) * 500)
    loader = cd.load(path, batch_size=2, cache_bytes="200kB", **options)
    monkeypatch.setattr(zlib, "decompressobj", Decoder)
    for _ in loader:
        assert soon(lambda: alive)
        break
    assert soon(lambda: not alive)


def test_stopping_early_frees_open_tables(tmp_path, monkeypatch, no_cycle_collector):
    alive = weakref.WeakSet()

    class Source(parquet.RangeFile):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            alive.add(self)

    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"text": [f"{n} " * 200 for n in range(20_000)]}), path)
    loader = cd.load(path, batch_size=2, cache_bytes="200kB")
    monkeypatch.setattr(parquet, "RangeFile", Source)
    for _ in loader:
        assert soon(lambda: alive)
        break
    assert soon(lambda: not alive)


@any_streams
@pytest.mark.filterwarnings("ignore::chunkdata.ChunkDataWarning")
def test_ranks_that_stop_at_different_moments_leave_no_hand_over_half_done(options):
    def slowly(sample):
        time.sleep(0.002)
        return sample

    def make_loader():  # One chunk, so that every step hands rows over.
        dataset = cd.open_dataset(ListReader([90], lazy=True), cache_samples=8, transform=slowly)
        return cd.ChunkLoader(dataset, 2, collate_fn=list, rewind=False, **options)

    def in_portions(loader):
        batches = []
        while not loader.epoch:
            iterator = iter(loader)
            batches += islice(iterator, 2)
            # The others stop while they wait for the rows of rank 0.
            time.sleep(0.005 if loader.dataset.chunk_sampler.rank else 0.04)
            del iterator
        return batches

    assert on_ranks(3, make_loader, in_portions) == on_ranks(3, make_loader, list)


def test_with_streams_many_sources_share_one_budget():
    readers = [Watched() for _ in range(100)]
    sources = [cd.open_dataset(reader, cache_samples=10_000) for reader in readers]
    mixture = cd.CombinedDataset(sources, [1] * len(sources), cycle=True)
    with cd.ChunkLoader(mixture, 100, collate_fn=len, streams=16) as loader:
        held = [sum(len(reader.alive) for reader in readers) for _ in islice(loader, 20)]
    # The cache, its next fill and the rows that are ready, with room for whole chunks.
    assert 0 < max(held) < 5 * 10_000


# A second iter()


@any_streams
def test_with_rewind_a_second_iter_in_mid_epoch_starts_over_with_a_warning(options):
    loader = numbers(rewind=True, **options)
    with no_warning():
        first = list(islice(loader, 5))
    with pytest.warns(cd.ChunkDataWarning, match="rewind=False") as caught:
        assert list(islice(loader, 5)) == first
    assert "peek()" in str(caught[0].message)


def test_a_second_iter_of_an_endless_mixture_warns():
    sources = [cd.open_dataset(ListReader([size] * 9)) for size in (5, 7)]
    loader = cd.ChunkLoader(cd.CombinedDataset(sources, [1, 1], cycle=True), 4, rewind=True)
    list(islice(loader, 40))
    with pytest.warns(cd.ChunkDataWarning, match="rewind=False"):
        next(iter(loader))


def test_throwing_a_restored_position_away_warns():
    loader, restored = numbers(), numbers(rewind=True)
    list(islice(loader, 5))
    restored.load_state_dict(loader.state_dict())
    with no_warning():
        next(iter(restored))
    with pytest.warns(cd.ChunkDataWarning, match=r"peek\(\)"):
        assert list(restored) == list(numbers())


def test_a_reset_a_restore_and_a_new_epoch_need_no_warning():
    loader = numbers()
    with no_warning():
        first = list(islice(loader, 5))
        loader.dataset.reset()
        assert list(islice(loader, 5)) == first
        loader.load_state_dict(loader.state_dict())
        assert len(list(loader)) == 25
        assert len(list(loader)) == 30
        iter(loader)  # It hands nothing out, so nothing is thrown away.
        assert len(list(loader)) == 30


@any_streams
@pytest.mark.parametrize("ranks", [1, 3])
def test_without_rewind_iter_goes_on_from_the_last_batch(ranks, options):
    def two_epochs(loader):
        return [*loader, *loader], loader.stats

    def in_portions(loader):
        batches = []
        while loader.epoch < 2:
            batches += islice(loader, 1 + len(batches) % 5)
        return batches, loader.stats

    with no_warning():
        found = on_ranks(ranks, lambda: numbers(rewind=False, **options), in_portions)
    assert found == on_ranks(ranks, lambda: numbers(**options), two_epochs)


def test_without_rewind_a_reset_still_rewinds_and_close_keeps_the_place():
    loader, expected = numbers(rewind=False), list(numbers())
    assert list(islice(loader, 3)) == expected[:3]
    loader.close()
    assert list(islice(loader, 3)) == expected[3:6]
    loader.dataset.reset()
    assert list(loader) == expected


@any_streams
@pytest.mark.parametrize("rewind", [True, False])
@pytest.mark.parametrize("ranks", [1, 2])
def test_peek_gives_the_next_batch_and_changes_nothing(ranks, rewind, options):
    def look(loader):
        before = loader.step, loader.epoch, loader.stats, loader.state_dict()
        batch = loader.peek()
        assert loader.peek() == batch
        assert (loader.step, loader.epoch, loader.stats, loader.state_dict()) == before
        return batch

    def work(loader):
        peeked, batches = [look(loader)], []
        for batch in islice(loader, 6):
            batches.append(batch)
            peeked.append(look(loader))
        loader.load_state_dict(loader.state_dict())
        assert look(loader) == peeked[-1]
        batches += loader
        assert peeked == batches[:7]
        return batches

    with no_warning():
        found = on_ranks(ranks, lambda: numbers(rewind=rewind, **options), work)
    assert found == on_ranks(ranks, lambda: numbers(**options), list)


@any_streams
@pytest.mark.parametrize("epoch", [None, 3])
def test_looking_at_a_loader_after_a_reset_in_mid_loop_changes_nothing(epoch, options):
    def outcome(look):
        loader, found = numbers(**options), []
        try:
            for batch in loader:
                found.append(batch)
                if len(found) == 3:
                    loader.dataset.reset(epoch)
                    look(loader)
        except cd.ChunkDataError as error:
            found.append(str(error))
        return found, loader.epoch, loader.step, list(loader)

    expected = outcome(lambda loader: None)
    assert outcome(lambda loader: loader.step) == expected
    assert outcome(lambda loader: (loader.stats, loader.progress, loader.state_dict())) == expected


# Forced resumes


@pytest.fixture(scope="module")
def two_columns(tmp_path_factory):
    """Each row's number stands once in either column."""
    path = tmp_path_factory.mktemp("columns") / "rows.parquet"
    short = [str(number) for number in range(10, 3010)]
    table = pa.table({"long": [text.ljust(1500) for text in short], "short": short})
    pq.write_table(table, path, row_group_size=200)
    return path


@any_streams
@pytest.mark.filterwarnings("ignore::chunkdata.ChunkDataWarning")
@pytest.mark.parametrize(
    ("saved", "forced"),
    [
        ({"text_field": "long"}, {"text_field": "short"}),
        ({"text_field": "short"}, {"text_field": "long"}),
        # A transform may read any column, so all of them now count towards the cache.
        ({"text_field": "short"}, {"text_field": "short", "transform": dict}),
        ({"text_field": "short", "transform": dict}, {"text_field": "short"}),
    ],
    ids=["shorter", "longer", "with a transform", "without the transform"],
)
def test_a_forced_resume_with_other_columns_loses_no_row(saved, forced, options, two_columns):
    def make_loader(text_field, **more):
        task = cd.Pretrain(NumberTokenizer(), 16, text_field=text_field)
        return cd.load(two_columns, task, batch_size=16, cache_bytes="100kB", **options, **more)

    loader, seen = make_loader(**saved), set()
    for batch in loader:
        seen.update(real_tokens(batch))
        if loader.step % 7 == 3:
            resumed = make_loader(**forced)
            resumed.load_state_dict(loader.state_dict(), force_override_state_dict=True)
            rest = {token for each in resumed for token in real_tokens(each)}
            assert len(set(range(10, 3010)) - seen - rest) == 0, f"at step {loader.step}"


@any_streams
@pytest.mark.filterwarnings("ignore::chunkdata.ChunkDataWarning")
def test_a_forced_resume_goes_on_when_its_block_is_gone(options):
    loader = cd.load(ListReader([3000]), batch_size=100, **options)
    seen = set(torch.cat(list(islice(loader, 25))).tolist())
    shrunk = cd.load(ListReader([600]), batch_size=100, **options)
    shrunk.load_state_dict(loader.state_dict(), force_override_state_dict=True)
    assert seen | {number for batch in shrunk for number in batch.tolist()} >= set(range(600))


# A sampler with no rank


@pytest.fixture(params=[0, 1])
def launched_rank(request, monkeypatch):
    monkeypatch.setenv("RANK", str(request.param))
    monkeypatch.setenv("WORLD_SIZE", "2")
    return request.param


def stock_samples(sampler):
    loader = DataLoader(cd.ChunkDataset(sampler, ListReader([1] * 6)), batch_size=None)
    return sorted(loader)


@pytest.mark.filterwarnings("ignore::chunkdata.ChunkDataWarning")
def test_under_torchrun_a_sampler_that_was_given_no_rank_is_refused(launched_rank):
    sampler = cd.DistributedChunkSampler(2, num_chunks=6)
    with pytest.raises(cd.ChunkDataError, match="rank"):
        stock_samples(sampler)
    sampler.set_rank(launched_rank)
    assert stock_samples(sampler) == list(range(launched_rank, 6, 2))


@pytest.mark.filterwarnings("ignore::chunkdata.ChunkDataWarning")
def test_under_torchrun_a_rank_of_0_and_a_single_replica_are_fine(launched_rank):
    # As for the peers of a tensor-parallel group, and for evaluation on one rank.
    assert stock_samples(cd.DistributedChunkSampler(2, 0, 6)) == [0, 2, 4]
    assert stock_samples(cd.DistributedChunkSampler(1, num_chunks=6)) == list(range(6))


# Mixtures


@any_streams
@pytest.mark.parametrize("partner", ["custom", "file"])
def test_custom_readers_in_a_default_mixture_end_together(partner, options, tmp_path):
    few_long_chunks = cd.open_dataset(ListReader([300] * 10, lazy=True))
    if partner == "file":
        path = write_jsonl(tmp_path / "a.jsonl", [{"n": number} for number in range(1000)])
        many_short_chunks = cd.open_dataset(path, chunk_bytes=100)
    else:
        many_short_chunks = cd.open_dataset(ListReader([5] * 200))
    mixture = cd.CombinedDataset([few_long_chunks, many_short_chunks])
    loader = cd.ChunkLoader(mixture, 500, collate_fn=list, **options)
    shares = [Counter(loader.source_ids)[1] / 500 for _ in loader]
    assert shares == pytest.approx([0.25] * 8, abs=0.05)


@pytest.mark.parametrize("cycle", [4, {"0": 2, "1": 1}, [True, False], "no"])
def test_a_cycle_that_is_neither_true_nor_false_is_refused(cycle):
    sources = [cd.open_dataset(ListReader([size])) for size in (5, 7)]
    with pytest.raises((TypeError, ValueError), match="cycle"):
        cd.CombinedDataset(sources, [1, 1], cycle=cycle)


# Threads and processes


@any_streams
def test_the_timeout_covers_collate_fn(options):
    freed = threading.Event()
    loader = cd.load(
        ListReader([10]), batch_size=10, collate_fn=lambda _: freed.wait(8), timeout=0.3, **options
    )
    try:
        with pytest.raises(cd.ChunkDataError, match="timeout"):
            next(iter(loader))
    finally:
        freed.set()


def test_a_slow_collate_fn_has_the_timeout_for_each_batch():
    def slow(samples):
        time.sleep(0.05)
        return samples

    loader = cd.load(ListReader([40]), batch_size=1, collate_fn=slow, timeout=1)
    assert len(list(loader)) == 40


@any_streams
def test_a_thread_safe_reader_does_not_make_the_transform_run_concurrently(options):
    inside, overlaps = threading.Lock(), []

    def transform(sample):
        if inside.acquire(blocking=False):
            time.sleep(0.001 * (sample % 20 == 0))
            inside.release()
        else:
            overlaps.append(sample)
        return sample

    reader = ListReader([100] * 30)
    reader.thread_safe = True
    assert sum(map(len, cd.load(reader, batch_size=100, transform=transform, **options))) == 3000
    assert not overlaps


class SlowReader(ListReader):
    def __call__(self, index):
        time.sleep(0.002)
        return super().__call__(index)


@any_streams
def test_an_iterator_may_be_finalized_while_a_background_thread_holds_any_lock(options):
    """The cycle collector runs in any thread at any time. Here it strikes at each lock in turn."""
    locks = type(threading.Lock()), type(threading.RLock())
    places, owner, struck, survived = set(), [], threading.Event(), threading.Event()

    def before_each_call(frame, event, function):
        if owner and event == "c_call" and isinstance(getattr(function, "__self__", None), locks):
            callers = [frame, frame.f_back, frame.f_back and frame.f_back.f_back]
            place = tuple((each.f_code, each.f_lineno) for each in callers if each)
            if function.__name__ in ("release", "__exit__") and place not in places:
                with suppress(IndexError):
                    iterator = owner.pop()
                    places.add(place)
                    struck.set()
                    del iterator
                    survived.set()

    threading.setprofile(before_each_call)
    try:
        for _ in range(60):
            struck.clear()
            survived.clear()
            reader = SlowReader([20] * 400)
            batches = [iter(cd.load(reader, batch_size=10, cache_samples=120, **options))]
            next(batches[0])
            owner.append(batches.pop())
            if not struck.wait(0.5):
                break
            assert survived.wait(5), "the finalizer is stuck"
    finally:
        threading.setprofile(None)
        owner.clear()
    assert places


def process_id(sample):
    return os.getpid()


def test_workers_outlive_the_epoch_but_not_close():
    def is_running(process):
        with suppress(ProcessLookupError):
            return os.kill(process, 0) is None

    with cd.load(ListReader([4] * 3), batch_size=4, transform=process_id, num_workers=1) as loader:
        epochs = [plain(list(loader)) for _ in range(2)]
    worker = epochs[0][0][0]
    assert worker != os.getpid() and epochs == [[[worker] * 4] * 3] * 2
    assert soon(lambda: not is_running(worker))


def test_ctrl_c_does_not_wait_for_a_transform_and_exit_is_quiet(tmp_path):
    pq.write_table(pa.table({"n": range(200_000)}), tmp_path / "a.parquet")
    command = [sys.executable, "-m", "tests.jobs.interrupted", tmp_path / "a.parquet"]
    job = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=200, check=True)
    assert "Traceback" not in job.stderr and "pyarrow" not in job.stderr, job.stderr
    assert float(job.stdout) < 5  # The transform never returns.


def test_building_a_loader_does_not_touch_cuda(monkeypatch):
    """Asking whether it is available starts the driver, which forked processes then cannot use."""
    touched = []
    for name in "is_available", "current_device", "set_device", "init":
        monkeypatch.setattr(torch.cuda, name, lambda *_, name=name: touched.append(name))
    for pin_memory in None, True, False:
        loader = numbers(pin_memory=pin_memory)
        loader.load_state_dict(loader.state_dict())
    assert not touched


@any_streams
def test_a_stop_iteration_in_the_users_code_is_not_the_end_of_the_data(options):
    class Stopping(NumberTokenizer):
        def encode(self, text):
            return super().encode(next(word for word in [text] if word != "77"))

    texts = [str(number) for number in range(10, 200)]
    loader = cd.load(cd.SequenceReader(texts), cd.Pretrain(Stopping(), 8), batch_size=2, **options)
    with pytest.raises((RuntimeError, cd.ChunkDataError), match="StopIteration"):
        list(loader)


def test_a_reader_that_exits_ends_the_job_at_once():
    class Exiting(ListReader):
        def __call__(self, index):
            sys.exit(3)

    with pytest.raises(SystemExit):
        list(cd.load(Exiting([5]), batch_size=2, timeout=3))
