"""Whole loaders on data in a bucket."""

import gzip
import json
import random
from collections import Counter
from math import inf

import pytest
from torch.utils.data import DataLoader

import chunkdata as cd
from tests.support.data import write_jsonl
from tests.support.docs import snippets_of
from tests.support.ranks import on_loaders
from tests.support.resume import check_resize_chain, check_restore_at_every_step, plain, run_epoch
from tests.support.s3 import KEYS


def write_rows(folder, files, rows, width=10):
    """Files that together hold the ids 0, 1, 2, ..."""
    for number, name in enumerate(files):
        (folder / name).parent.mkdir(exist_ok=True)
        content = [{"id": number * rows + row, "text": "x" * width} for row in range(rows)]
        write_jsonl(folder / name, content, gzip.open if name.endswith(".gz") else open)
    return range(len(files) * rows)


def loaders(path, bucket, **options):
    options = {"storage_options": bucket.options, "collate_fn": ids_of, **options}
    return lambda batch_size: cd.load(path, batch_size=batch_size, **options)


def ids_of(samples):
    return [sample["id"] for sample in samples]


def test_a_state_saved_on_disk_continues_identically_in_a_bucket_despite_faults(bucket, tmp_path):
    write_rows(tmp_path, ["a.jsonl", "a/b.jsonl.gz", "a b/c.jsonl"], 20)
    expected, states = run_epoch(loaders(tmp_path, bucket, chunk_bytes=200), 2, 2)
    remote = loaders(bucket.upload(tmp_path), bucket, chunk_bytes=200)
    for fault in (503, "cut"):
        bucket.inject(fault, when=lambda request: request.range)
    found, later = run_epoch(remote, 2, 2, states[4])
    assert plain(found) == plain([batches[4:] for batches in expected])
    assert list(map(without_files, later)) == list(map(without_files, states[4:]))


def without_files(state):
    """Those of a bucket are listed by their ETags."""
    position = json.loads(state["position"])
    del position["files"], position["sources"][0]["parts"][0]["has_files"]
    return position


def test_a_bucket_resumes_at_any_step_and_on_any_ranks(bucket, tmp_path):
    ids = write_rows(tmp_path, ["a.jsonl", "b.jsonl.gz"], 8)
    remote = loaders(bucket.upload(tmp_path), bucket, chunk_bytes=150)
    check_restore_at_every_step(remote)
    check_resize_chain(remote, list, ids, random.Random(0))


def test_a_state_is_refused_after_the_object_was_overwritten(bucket, tmp_path):
    write_rows(tmp_path, ["a.jsonl"], 20)
    remote = loaders(bucket.upload(tmp_path), bucket)
    _, states = run_epoch(remote, 1, 2, steps=2)
    bucket.put("data/a.jsonl", (tmp_path / "a.jsonl").read_bytes().replace(b"xx", b"yy"))
    with pytest.raises(cd.ChunkDataError, match="hash"):
        run_epoch(remote, 1, 2, states[-1])


def test_each_rank_downloads_little_more_than_its_share(bucket, tmp_path):
    ids = write_rows(tmp_path, ["a.jsonl", "b.jsonl"], 3000, width=1000)
    url, ranks = bucket.upload(tmp_path), []
    for rank in range(3):
        options = {**bucket.options, "client_options": {"user_agent": str(rank)}}
        ranks.append(loaders(url, bucket, storage_options=options, chunk_bytes="260KB")(100))
    batches = on_loaders(ranks, list)
    assert sorted(id for each in batches for batch in each for id in batch) == list(ids)
    sent = Counter()
    for request in bucket.requests:
        sent[request.headers["User-Agent"]] += request.sent
    share = sum(path.stat().st_size for path in tmp_path.iterdir()) / 3
    _, more, most = sorted(sent.values())
    probes = 3 * 135_000  # One rank reads the start of three chunks, to choose the streams.
    assert more <= 1.1 * share and most <= 1.1 * share + probes


def test_opening_many_files_costs_few_requests(bucket):
    bucket.put_many([f"data/{number}.jsonl" for number in range(200)], b'{"id": 0}\n')
    assert len(cd.open_reader(f"{bucket.url}/data", storage_options=bucket.options)) == 200
    assert len(bucket.requests) <= 4


def test_a_second_epoch_comes_from_the_disk_cache(bucket, tmp_path, tmp_path_factory):
    ids = write_rows(tmp_path, ["a.jsonl", "b.jsonl.gz"], 50)
    options = {"chunk_bytes": 500, "disk_cache": tmp_path_factory.mktemp("cache")}
    with loaders(bucket.upload(tmp_path), bucket, **options)(100) as loader:
        (first,) = loader
        bucket.requests.clear()
        (second,) = loader
    assert first != second and sorted(second) == list(ids) and not bucket.requests


def test_a_lasting_fault_stops_every_rank_with_the_objects_name(bucket, tmp_path):
    write_rows(tmp_path, ["a.jsonl"], 1000)
    remote = loaders(bucket.upload(tmp_path), bucket, chunk_bytes=8000)
    bucket.inject(503, inf, when=lambda r: r.range and r.range[0] <= 18_000 < r.range[1])

    def work(loader):
        with pytest.raises(cd.ChunkDataError, match=r"data/a\.jsonl cannot be read.*503"):
            list(loader)

    on_loaders([remote(4), remote(4)], work)


def test_a_stock_dataloader_forks_after_the_listing(bucket, tmp_path):
    ids = write_rows(tmp_path, ["a.jsonl", "b.jsonl.gz"], 50)
    paths = [tmp_path / "a.jsonl", bucket.upload(tmp_path) + "/*.gz"]
    dataset = cd.open_dataset(paths, storage_options=bucket.options, chunk_bytes=500)
    workers = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 120}
    batches = DataLoader(dataset, 7, collate_fn=ids_of, **workers)
    assert sorted(id for batch in batches for id in batch) == list(ids)


def test_the_example_in_the_manual_runs(bucket, tmp_path, monkeypatch):
    ids = write_rows(tmp_path, ["en/a.jsonl"], 20)
    bucket.upload(tmp_path, "corpus")
    for name, value in {**KEYS, "endpoint_url": bucket.proxy.url}.items():
        monkeypatch.setenv(f"AWS_{name.upper()}", value)
    example, names = snippets_of("docs/storage.md")[0], {}
    exec(example.replace("my-bucket", bucket.name), names)
    assert sorted(id for batch in names["loader"] for id in batch["id"].tolist()) == list(ids)
