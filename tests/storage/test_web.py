"""http(s)://, against a server on loopback."""

import random
from math import inf
from urllib.parse import quote

import pytest

from chunkdata.errors import ChunkDataError
from chunkdata.storage.listing import list_files
from tests.readers.support import parquet_bytes, read
from tests.support.s3 import QUICK_RETRIES
from tests.support.servers import Reply, Server, own_tls, serve_bytes

DATA = random.Random(0).randbytes(700_000)
QUICK = {"retry_config": QUICK_RETRIES}


@pytest.fixture
def site(loopback):
    with Server(lambda r: serve_bytes(r, server.files.get(r.path), server.etag)) as server:
        server.files, server.etag = {"/a b/é.bin": DATA, "/a b/empty.txt": b""}, '"{}"'
        server.file_url = server.url + quote("/a b/é.bin")
        yield server


@pytest.mark.parametrize("etag", ['"{}"', 'W/"{}"', None])
def test_a_web_file_is_read_by_range_and_never_after_a_change(site, etag):
    site.etag = etag
    (file,) = list_files(site.file_url, QUICK)
    assert (file.name, file.size) == ("é.bin", len(DATA))
    assert file.read(9, 99) == DATA[9:99] and file.open().read() == DATA
    assert file.sibling("empty.txt").size == 0 and file.sibling("none") is None
    site.files["/a b/é.bin"] = DATA[::-1] if etag else DATA + b"."
    with pytest.raises(ChunkDataError, match="has changed"):
        file.read(0, 9)


def test_a_web_read_survives_redirects_and_faults(site):
    (file,) = list_files(site.file_url, QUICK)
    site.files["/moved"] = site.files.pop("/a b/é.bin")
    site.inject(Reply(302, headers={"Location": "/moved"}), inf, lambda r: r.path != "/moved")
    site.inject(503)
    site.inject("cut")
    assert file.read(0, 100_000) == DATA[:100_000]
    assert site.requests[-1].range == (50_000, 100_000)


def test_a_signed_url_keeps_its_query_for_the_server_and_out_of_errors(site):
    site.inject(403, inf, when=lambda r: r.method != "GET" or r.query != {"sig": "se/cret"})
    url = site.file_url.replace("://", "://me:secret@")
    (file,) = list_files(f"{url}?sig=se%2Fcret", QUICK)
    assert file.name == "é.bin" and file.read(0, 9) == DATA[:9]
    site.inject(403, inf)
    with pytest.raises(ChunkDataError, match=r"é\.bin cannot be read.*403") as caught:
        file.read(0, 9)
    assert "cret" not in str(caught.value) + repr(file)


def test_headers_are_sent(site):
    site.inject(401, inf, when=lambda request: request.headers["Authorization"] != "Bearer dummy")
    (file,) = list_files(site.file_url, {"headers": {"Authorization": "Bearer dummy"}})
    assert file.read(0, 9) == DATA[:9]


def test_what_a_web_server_cannot_do_is_explained(site):
    for path in ("/missing.jsonl", "/*.jsonl", "/a%20b/"):
        with pytest.raises(ChunkDataError, match=r"No file is at .*URL of each file"):
            list_files(site.url + path, QUICK)
    site.inject(Reply(200, DATA), inf)
    with pytest.raises(ChunkDataError, match="must answer range requests"):
        list_files(site.file_url, QUICK)


def test_https_verifies_the_certificate(tmp_path, loopback):
    tls = own_tls(tmp_path)
    trust = {"client_options": {"root_certificate": (tmp_path / "certificate").read_text()}}
    with Server(lambda request: serve_bytes(request, DATA), tls) as server:
        assert list_files(f"{server.url}/a.bin", trust)[0].open().read() == DATA
        with pytest.raises(ChunkDataError, match=r"(?i)a\.bin cannot be read.*certificate"):
            list_files(f"{server.url}/a.bin", QUICK)


def test_urls_that_differ_only_in_their_query_are_all_read(loopback):
    rows = {key: [{"text": key}] for key in "ab"}
    files = {key: parquet_bytes(rows[key]) for key in "ab"} | {"c": b'{"text": "c"}'}
    files["c"] = files["c"].ljust(len(files["a"]))  # nor does the size tell them apart
    with Server(lambda request: serve_bytes(request, files[request.query["id"]], None)) as server:
        urls = [f"{server.url}/download?id={key}" for key in files]
        assert read(urls, storage_options=QUICK) == [{"text": key} for key in "abc"]


def test_braces_name_the_shards_of_a_site_that_cannot_be_listed(site):
    site.files |= {f"/shard-{number:03}.tar": b"%d" % number for number in range(12)}
    files = list_files(site.url + "/shard-{008..011}.tar", QUICK)
    assert [file.read(0, 9) for file in files] == [b"8", b"9", b"10", b"11"]
    with pytest.raises(ChunkDataError, match=r"No file is at .*shard-012\.tar"):
        list_files(site.url + "/shard-{008..012}.tar", QUICK)


@pytest.mark.parametrize(
    "stem", ["c%2B%2B", "c++", "c%2b", "x%3Dy/a", "x=y/a%26b", "a%20b", "100%25", "%FF/a", "%7Ea"]
)
def test_a_path_is_sent_as_it_was_written(loopback, stem):
    files = {f"/{stem}.bin": b"data", f"/{stem}.idx": b"index"}
    with Server(lambda request: serve_bytes(request, files.get(request.target))) as server:
        (file,) = list_files(f"{server.url}/{stem}.bin", QUICK)
        assert file.read(0, 9) == b"data"
        if stem not in ("c%2b", "%7Ea"):  # A sibling's name has the usual escapes.
            assert file.sibling(file.name.replace(".bin", ".idx")).read(0, 9) == b"index"


def test_a_plus_and_its_escape_are_two_files(loopback):
    files = {"/a+b": b"space", "/a%2Bb": b"plus"}
    with Server(lambda request: serve_bytes(request, files.get(request.target))) as server:
        listed = list_files([server.url + path for path in files], QUICK)
        assert [file.read(0, 9) for file in listed] == list(files.values())


def test_a_percent_sign_that_starts_no_escape_is_escaped(loopback):
    files = {"/10%25/c%2B%2B%25.bin": b"data"}
    with Server(lambda request: serve_bytes(request, files.get(request.target))) as server:
        assert list_files(f"{server.url}/10%/c%2B%2B%.bin", QUICK)[0].read(0, 9) == b"data"
