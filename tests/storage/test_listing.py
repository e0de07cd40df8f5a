"""Paths, folders and globs, on a disk and in a bucket."""

import glob
import os
import random
from math import inf
from pathlib import Path

import pytest

from chunkdata.errors import ChunkDataError, ChunkDataWarning
from chunkdata.storage.listing import list_files
from tests.support.s3 import MINIO
from tests.support.servers import Reply

VISIBLE = [
    "B.txt",
    "_SUCCESS",
    "a b/x 1.txt",
    "a b/x [1].txt",
    "a-b.txt",
    "a.txt",
    "a/deep/er/z.json",
    "a/y.txt",
    "odd/50% #1+é&=.txt",
    "v1/w.txt",
    "v[1]/w.txt",
]
HIDDEN = [".hidden.txt", ".git/x.txt", "a/.cache/y.txt"]
MATCHES = {
    "": VISIBLE,
    "**": VISIBLE,
    "a": ["a/deep/er/z.json", "a/y.txt"],
    "a/": ["a/deep/er/z.json", "a/y.txt"],
    "*.txt": ["B.txt", "a-b.txt", "a.txt"],
    "?.txt": ["B.txt", "a.txt"],
    "[aB].txt": ["B.txt", "a.txt"],
    "**/*.json": ["a/deep/er/z.json"],
    "a/**/*.txt": ["a/y.txt"],
    "**/er": ["a/deep/er/z.json"],
    "*/w.txt": ["v1/w.txt", "v[1]/w.txt"],
    "v[1]": ["v[1]/w.txt"],
    "v[1]/*.txt": ["v[1]/w.txt"],
    "a b/x [1].txt": ["a b/x [1].txt"],
    "a b/* [1].txt": ["a b/x [1].txt"],
    "odd/50% #1+é&=.txt": ["odd/50% #1+é&=.txt"],
    ".hid*": [".hidden.txt"],
    ".git": [".git/x.txt"],
}


def write(folder, names):
    """Each file holds its own name."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(name.encode())
    return folder


def contents(files):
    return [file.read(0, 999).decode() for file in files]


def test_patterns_give_the_same_files_in_the_same_order_on_disk_and_in_a_bucket(tmp_path, bucket):
    folder = write(tmp_path / "my data [2]", VISIBLE + HIDDEN)
    url = bucket.upload(folder, folder.name)
    for root in (folder, url):
        for pattern, expected in MATCHES.items():
            files = list_files(f"{root}/{pattern}", bucket.options)
            assert [file.path for file in files] == [f"{root}/{name}" for name in expected]
            assert [file.name for file in files] == [name.split("/")[-1] for name in expected]
            assert {file.named for file in files} == {[pattern] == expected}
        assert contents(list_files(root, bucket.options)) == VISIBLE
        with pytest.raises(ChunkDataError, match=r"No file is at or matches .*\*\.csv"):
            list_files(f"{root}/*.csv", bucket.options)


def test_globs_agree_with_the_standard_library(tmp_path):
    rng = random.Random(0)
    folders = ["/".join(rng.choices(["a", "b", "ab", ".c"], k=rng.randrange(4))) for _ in range(40)]
    write(tmp_path, {f"{f}/{rng.choice('xy.')}1.{rng.choice('jt')}".lstrip("/") for f in folders})
    matched = 0
    for _ in range(200):
        parts = rng.choices(["*", "**", "a", "?", "[ab]*"], k=rng.randrange(4))
        pattern = os.path.join(tmp_path, *parts, rng.choice(["*.j", "x1.?", "[xy]*.t"]))
        if expected := sorted(set(glob.glob(pattern, recursive=True))):
            matched += 1
            assert [file.path for file in list_files(pattern)] == expected, pattern
        else:
            with pytest.raises(ChunkDataError, match="No file"):
                list_files(pattern)
    assert matched > 50


def test_paths_keep_their_order_and_may_mix_disk_and_bucket(tmp_path, bucket, monkeypatch):
    monkeypatch.chdir(write(tmp_path, ["a.txt", "z.txt"]))
    paths = ["z.txt", Path(bucket.put("m.txt", b"m.txt")), f"file://{tmp_path}/a.txt"]
    files = list_files(iter(paths), bucket.options)
    assert contents(files) == ["z.txt", "m.txt", "a.txt"]
    assert [file.is_local for file in files] == [True, False, True]


def test_over_1000_keys_cost_a_request_per_page_whether_listed_or_named(bucket):
    names = [f"{number:04}.bin" for number in range(1003)]
    urls = bucket.put_many([f"data/{name}" for name in names], b"x")
    for paths, requests in [(f"{bucket.url}/data", 3), (urls, 2)]:
        bucket.requests.clear()
        files = list_files(paths, bucket.options)
        assert [file.name for file in files] == names
        assert all(file.sibling("none.idx") is None for file in files)
        assert len(bucket.requests) == requests


@pytest.mark.parametrize("pattern", ["*.bin", "**/*.bin"])
def test_a_sibling_costs_no_request_after_a_glob(bucket, pattern):
    for name in ("a.bin", "a.idx", "b.bin"):
        bucket.put(name, name.encode())
    first, second = list_files(f"{bucket.url}/{pattern}", bucket.options)
    index, missing = first.sibling("a.idx"), second.sibling("b.idx")
    assert len(bucket.requests) == 1
    assert contents([index]) == ["a.idx"] and missing is None


def test_folder_markers_are_not_files_but_empty_files_are(bucket):
    for key in ("data/", "data/unused/", "data/old_$folder$", "data/empty", "data/sub/"):
        bucket.put(key, b"")
    bucket.put("data/sub/a.txt", b"a")
    for pattern in ("data", "data/*"):
        files = list_files(f"{bucket.url}/{pattern}", bucket.options)
        assert [file.name for file in files] == ["empty", "a.txt"]


def test_named_files_need_no_permission_to_list(bucket):
    urls = [bucket.put(f"data/{number}.bin", b"x") for number in range(9)]
    bucket.inject(403, inf, when=lambda request: request.path not in {url[4:] for url in urls})
    files = list_files(urls, bucket.options)
    assert contents(files) == ["x"] * 9
    with pytest.warns(ChunkDataWarning, match="0.idx.*403"):
        assert files[0].sibling("0.idx") is None


def test_a_folder_needs_no_permission_outside_it_and_a_forbidden_file_is_named(bucket):
    url = bucket.put("data/a.txt", b"a")
    bucket.inject(403, inf, when=lambda request: request.method == "HEAD")
    assert contents(list_files(f"{bucket.url}/data", bucket.options)) == ["a"]
    with pytest.raises(ChunkDataError, match=f"{url} cannot be read.*403.*permissions"):
        list_files(url, bucket.options)


def test_a_mount_is_bypassed_for_its_bucket(tmp_path, bucket):
    bucket.put("corpus/en/a.txt", b"from the bucket")
    write(tmp_path, ["mount/en/a.txt", "mount2/b.txt"])
    mounts = {tmp_path / "mount": f"{bucket.url}/corpus/"}
    files = list_files([tmp_path / "mount/*/*", tmp_path / "mount2"], bucket.options, mounts=mounts)
    assert contents(files) == ["from the bucket", "mount2/b.txt"]


def test_links_are_followed_and_loops_are_not(tmp_path):
    write(tmp_path, ["data/sub/a.txt", "elsewhere/b.txt", "data/lost+found/c.txt"])
    (tmp_path / "data/linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/sub/loop").symlink_to(tmp_path / "data")
    (tmp_path / "elsewhere/up").symlink_to(tmp_path)
    for pattern in ("data", "data/**/*.txt"):
        assert contents(list_files(tmp_path / pattern)) == ["elsewhere/b.txt", "data/sub/a.txt"]


def test_a_file_that_would_be_read_twice_is_refused(tmp_path, bucket):
    write(tmp_path, ["v2/a.txt"])
    (tmp_path / "latest").symlink_to("v2")
    url = bucket.put("a.txt", b"a")
    for paths in ([tmp_path / "v2", tmp_path / "v2/*"], tmp_path, [url, bucket.url]):
        with pytest.raises(ChunkDataError, match=r"a\.txt is listed twice"):
            list_files(paths, bucket.options)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (os.mkfifo, "not a regular file"),
        (lambda path: path.symlink_to("gone"), "No such file"),
        (lambda path: path.symlink_to(path), "levels of symbolic links"),
    ],
)
def test_pipes_and_broken_links_are_refused_unless_the_glob_passes_them_by(tmp_path, make, message):
    make(write(tmp_path, ["a.txt"]) / "odd.jsonl")
    for path in (tmp_path / "odd.jsonl", tmp_path):
        with pytest.raises(ChunkDataError, match=rf"odd\.jsonl .*{message}"):
            list_files(path)
    assert contents(list_files(tmp_path / "**/*.txt")) == ["a.txt"]


@pytest.mark.parametrize(
    ("paths", "message"),
    [([], "empty"), ("", "empty"), ("ftp://x/a", "unknown scheme"), ("hf://datasets/x", "owner")],
)
def test_paths_that_name_nothing_are_refused(paths, message):
    with pytest.raises(ChunkDataError, match=message):
        list_files(paths)


def test_a_local_file_rewritten_while_it_is_open_is_never_read(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"a" * 1_000_000)
    (file,) = list_files(tmp_path)
    with file.open() as stream:
        stream.read(10)
        (tmp_path / "a.txt").write_bytes(b"b" * 1_000_001)
        for read in (lambda: stream.read(500_000), lambda: file.read(0, 1)):
            with pytest.raises(ChunkDataError, match=r"a\.txt has changed"):
                read()


def test_braces_expand_in_their_order_unless_they_are_part_of_a_name(tmp_path, bucket):
    shards = [f"s-{number:03}.tar" for number in range(12)]
    write(tmp_path, [*shards, "test/a.txt", "train/b.txt", "{x,y}/c.txt", "x/c.txt"])
    url = bucket.upload(tmp_path)
    for root in (tmp_path, url):
        for pattern, expected in {
            "s-{000..011}.tar": shards,
            "s-0{10,0{8..9}}.tar": ["s-010.tar", "s-008.tar", "s-009.tar"],
            "{train,test}/*.txt": ["train/b.txt", "test/a.txt"],
            "{x,y}/*.txt": ["{x,y}/c.txt"],
        }.items():
            assert contents(list_files(f"{root}/{pattern}", bucket.options)) == expected
        for pattern, message in {
            "s-{000..012}.tar": r"No file is at or matches .*s-012\.tar",
            "s-{001,001}.tar": "listed twice",
            "s-{0..9999999999}.tar": "more than 1,000,000",
        }.items():
            with pytest.raises(ChunkDataError, match=message):
                list_files(f"{root}/{pattern}", bucket.options)
    bucket.requests.clear()
    list_files(url + "/s-{000..011}.tar", bucket.options)
    assert len(bucket.requests) <= 3


@pytest.mark.skipif(bool(MINIO), reason="MinIO refuses such keys")
def test_keys_with_two_slashes_are_read_and_a_careless_join_is_forgiven(bucket):
    keys = ["data//a.txt", "data//sub//c.txt", "data/a.txt", "data/b.txt", "data/x\ty.txt"]
    for key in [*keys, "plain/d.txt"]:
        bucket.put(key, key.encode())
    bucket.put("data//", b"")
    for pattern, expected in {
        "data": keys,
        "data/**/*.txt": keys,
        "data/*.txt": keys[2:],
        "data//*.txt": keys[:1],
        "data//a.txt": keys[:1],
        "data//sub//{c..c}.txt": keys[1:2],
        "plain//d.txt": ["plain/d.txt"],
        "/plain//*": ["plain/d.txt"],
    }.items():
        assert contents(list_files(f"{bucket.url}/{pattern}", bucket.options)) == expected
    (file,) = list_files(f"{bucket.url}/data//a.txt", bucket.options)
    bucket.put("data//a.txt", b"data//A.txt")
    with pytest.raises(ChunkDataError, match="has changed"):
        file.read(0, 5)


def test_names_and_a_servers_words_reach_no_terminal_as_controls(tmp_path, bucket):
    with pytest.raises(ChunkDataError, match=r"a\\x1b\[2J\\nb"):
        list_files(tmp_path / "a\x1b[2J\nb")
    bucket.inject(Reply(400, b"\x1b[2J"))
    with pytest.raises(ChunkDataError, match=r"\\x1b\[2J"):
        list_files(bucket.url, bucket.options)
