"""A file that turns out bad while a run is under way."""

import random
from collections import Counter
from functools import cache, partial
from itertools import islice

import pyarrow as pa
import pytest

import chunkdata as cd
from chunkdata.readers.detection import FEW_FILES
from chunkdata.storage.files import StorageError
from tests.readers.support import CODECS, WRITERS, jsonl_bytes, parquet_bytes, tar_bytes, write
from tests.support.changes import numbered_shards, pretrain, run
from tests.support.ranks import on_ranks
from tests.support.servers import Server, only_loopback, serve_bytes

pytestmark = pytest.mark.filterwarnings("ignore::chunkdata.ChunkDataWarning")

FORMATS = {
    **{f"jsonl{end}": lambda rows, to=to: to(jsonl_bytes(rows)) for end, to in CODECS.items()},
    "parquet": partial(parquet_bytes, row_group_size=40, write_page_checksum=True),
    "feather": WRITERS["rows.feather"],
    "arrow": WRITERS["rows.arrow"],
    "json": WRITERS["array.json"],
    "csv.gz": lambda rows: CODECS[".gz"](WRITERS["rows.csv"](rows)),
    "tar": lambda rows: tar_bytes((f"{row['id']}.txt", row["text"].encode()) for row in rows),
}
DAMAGES = {
    "cut": lambda data: data[: len(data) * 3 // 4],
    "zeroed": lambda data: (
        data[: len(data) * 3 // 5] + bytes(5000) + data[len(data) * 3 // 5 :][5000:]
    ),
}


def rows_of(name, count):
    rng = random.Random(name)
    return [{"id": f"{name}-{n}", "text": rng.randbytes(300).hex()} for n in range(count)]


def name_of(sample):
    return sample.get("id") or sample["__key__"]


def read_on(make_loader, ranks, state=None, steps=None):
    """The samples' names, the last state, the account, what was left out, and the error."""

    def work(loader):
        changes, names, error = state and loader.load_state_dict(state, adapt=True), [], None
        try:
            for batch in islice(loader, steps):
                names += batch
        except cd.ChunkDataError as failure:
            error = str(failure)
        return names, loader.state_dict(), changes, loader.stats.left_out, error

    names, states, changes, left_out, errors = zip(*on_ranks(ranks, make_loader, work), strict=True)
    assert all(each == states[0] for each in states)
    return [name for own in names for name in own], states[0], changes[0], left_out[0], errors


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("suffix", FORMATS)
def test_a_corrupt_file_is_named_and_can_be_removed_or_skipped(tmp_path, suffix, damage):
    rng, good = random.Random(suffix + damage), []
    # So many that the bad one is not looked at before its turn.
    for number in range(FEW_FILES + 1):
        rows = rows_of(f"good{number}", 2)
        write(tmp_path, f"{number}.{suffix}", FORMATS[suffix](rows))
        good += [row["id"] for row in rows]
    data = DAMAGES[damage](FORMATS[suffix](rows_of("bad", 250)))
    bad = write(tmp_path, f"5_bad.{suffix}", data)
    options = {"batch_size": 4, "collate_fn": list, "transform": name_of, "cache_bytes": 20_000}
    make = partial(cd.load, tmp_path, streams=rng.choice([None, 3]), **options)
    ranks = rng.randint(1, 2)

    lenient = partial(make, on_error="skip")
    whole, _, _, left_out, errors = read_on(lenient, ranks)
    assert errors == (None,) * ranks
    assert sorted(name for name in whole if name.startswith("good")) == sorted(good)
    # Damage within a record of plain text costs only that.
    is_local = (suffix, damage) == ("json", "zeroed")
    assert 0 < left_out["bad_record" if is_local else "unreadable_bytes"] <= len(data)
    first, state, *_ = read_on(lenient, ranks, steps=rng.randrange(len(whole) // (4 * ranks)))
    rest, _, _, resumed, _ = read_on(lenient, 3, state)
    assert (Counter(first + rest), resumed) == (Counter(whole), left_out)

    first, state, _, _, errors = read_on(make, ranks)
    assert all(str(bad) in error for error in errors)
    bad.unlink()
    rest, _, changes, _, errors = read_on(make, 3 - ranks, state)
    seen = Counter(name for name in first + rest if name.startswith("good"))
    assert (set(seen), changes.removed, errors[0]) == (set(good), [bad.name], None)
    assert seen.total() - len(good) <= changes.repeated_rows


@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize("fate", ["deleted", "overwritten"])
@pytest.mark.parametrize("suffix", [".jsonl", ".jsonl.zst", ".parquet", ".npy"])
def test_a_file_that_changes_under_the_job_is_named_and_the_state_goes_on(
    tmp_path, suffix, fate, on_error
):
    shards, name, seen = numbered_shards(tmp_path, 4, suffix, 120), f"3{suffix}", []
    options = {"batch_size": 4, "shuffle": False, "cache_bytes": 900, "on_error": on_error}
    make = partial(cd.load, tmp_path, pretrain(), **options)

    @cache
    def strike():
        shards.remove(name) if fate == "deleted" else shards.write(name, [3] * 9)

    # From a transform, since the loader reads far ahead of the loop.
    loader = make(transform=lambda sample: strike() or sample)
    with pytest.raises(StorageError, match=f"{name} (cannot be read|has changed)"):
        for batch in loader:
            seen += batch["input_ids"].flatten().tolist()
    rest = run(make, loader.state_dict(), adapt=True)
    assert sorted([*filter(None, seen), *rest.ids()]) == sorted(shards.ids())


def test_each_corrupt_file_gets_a_warning_and_steps_can_still_be_estimated(tmp_path, monkeypatch):
    folder = tmp_path / "web, as it is now"  # whose name reads like the rest of a message
    shards = numbered_shards(folder, FEW_FILES + 1, ".jsonl.gz", 2)
    for name in ("5.jsonl.gz", "6.jsonl.gz"):
        write(folder, name, (folder / name).read_bytes()[:-9])
    loader = cd.load(shards.folder, pretrain(), batch_size=1, on_error="skip")
    with pytest.warns(cd.ChunkDataWarning) as warnings:
        steps = len(list(loader))
    assert sorted(str(each.message).split(".jsonl.gz")[0][-2:] for each in warnings) == ["/5", "/6"]
    monkeypatch.setattr("chunkdata.stream.estimating._PROBE_BYTES", 1)
    assert loader.estimate_steps() == pytest.approx(steps, rel=0.2)


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_failing_server_is_never_taken_for_corruption(suffix, monkeypatch):
    # Or the whole file would come in the first request.
    monkeypatch.setattr("chunkdata.readers.detection._SMALL_FILE_BYTES", 0)
    monkeypatch.setattr("chunkdata.readers.formats.parquet._FETCH_BYTES", 0)
    data = FORMATS[suffix](rows_of("good", 300))
    with only_loopback(), Server(lambda request: serve_bytes(request, data)) as server:
        retries = {"retry_config": {"max_retries": 0}}
        reader = cd.open_reader(
            f"{server.url}/a.{suffix}", on_error="skip", storage_options=retries
        )
        loader = cd.load(reader, batch_size=4, collate_fn=list)
        loader.state_dict()
        server.inject(
            503, 999, lambda request: request.range and request.range[0] < 70_000 < request.range[1]
        )
        with pytest.raises(StorageError, match="503"):
            list(loader)
        assert not loader.stats.left_out


def test_a_lack_of_memory_is_not_taken_for_corruption(tmp_path, monkeypatch):
    path = write(tmp_path, "a.parquet", parquet_bytes(rows_of("good", 9)))
    loader = cd.load(path, batch_size=4, on_error="skip")

    def fail(*_, **__):
        raise pa.ArrowMemoryError("malloc failed")

    monkeypatch.setattr("pyarrow.parquet.ParquetFile.iter_batches", fail)
    with pytest.raises(MemoryError):
        list(loader)
