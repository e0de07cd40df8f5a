"""http(s):// and hf://, against servers on loopback."""

import hashlib
import json
import pickle
import random
import re
import ssl
import subprocess
from math import inf
from shutil import which
from urllib.parse import quote

import pytest
from huggingface_hub import HfApi, close_session, constants, hf_hub_url

from chunkdata.errors import ChunkDataError
from chunkdata.storage.listing import list_files
from tests.readers.support import parquet_bytes, read
from tests.support.s3 import QUICK_RETRIES
from tests.support.servers import Reply, Server, serve_bytes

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


@pytest.mark.skipif(not which("openssl"), reason="needs openssl to make a certificate")
def test_https_verifies_the_certificate(tmp_path, loopback):
    command = (
        "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out certificate -subj /CN=test "
        "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE"
    )
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "certificate", tmp_path / "key")
    trust = {"client_options": {"root_certificate": (tmp_path / "certificate").read_text()}}
    with Server(lambda request: serve_bytes(request, DATA), tls) as server:
        assert list_files(f"{server.url}/a.bin", trust)[0].open().read() == DATA
        with pytest.raises(ChunkDataError, match=r"(?i)a\.bin cannot be read.*certificate"):
            list_files(f"{server.url}/a.bin", QUICK)


class Hub:
    """The data set "me/set". As on the Hub, downloads are sent on to a signed URL elsewhere."""

    def __init__(self):
        self.commits, self.branches, self.signature = {}, {}, "1"
        self.api, self.downloads = Server(self._answer), Server(self._download)

    def commit(self, files, branch="main"):
        self.branches[branch] = f"{len(self.commits):040}"
        self.commits[self.branches[branch]] = files

    def _download(self, request):
        if request.query["signature"] != self.signature:
            return Reply(403)
        _, commit, path = request.path.split("/", 2)
        return serve_bytes(request, self.commits[commit][path])

    def _answer(self, request):
        if match := re.fullmatch("/datasets/me/set/resolve(/.*)", request.path):
            location = f"{self.downloads.url}{quote(match[1])}?signature={self.signature}"
            return Reply(302, headers={"Location": location})
        match = re.fullmatch("/api/datasets/me/set/([^/]+)/(.*)", request.path)
        if not match:
            return Reply(401, headers={"X-Error-Code": "RepoNotFound"})
        if match[1] == "revision":
            return as_json({"id": "me/set", "sha": self.branches[match[2]]})
        commit, _, folder = match[2].partition("/")
        items = self._items(self.commits[commit])
        if match[1] == "paths-info":
            path = re.search("paths=([^&]*)", request.body.decode())[1]
            return as_json([item for item in items if quote(item["path"], safe="") == path])
        rest = ".+" if request.query["recursive"].lower() == "true" else "[^/]+"
        found = [i for i in items if re.fullmatch(f"{folder}/{rest}".lstrip("/"), i["path"])]
        return as_json(found) if found else Reply(404, headers={"X-Error-Code": "EntryNotFound"})

    def _items(self, files):
        folders = {path.rpartition("/")[0] for path in files} - {""}
        return [{"type": "directory", "path": path, "oid": "0"} for path in folders] + [
            {"type": "file", "path": path, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for path, data in files.items()
        ]


def as_json(value):
    return Reply(200, json.dumps(value).encode(), {"Content-Type": "application/json"})


@pytest.fixture
def hub(loopback, monkeypatch):
    hub = Hub()
    hub.commit({"data/a.bin": DATA, "data/b c.bin": b"b", "README.md": b"", ".gitattributes": b""})
    # The library reads HF_ENDPOINT into these two constants when it is imported.
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.api.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", hub.api.url)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("HF_TOKEN", "dummy")
    assert hf_hub_url("me/set", "a").startswith(hub.api.url) and HfApi().endpoint == hub.api.url
    close_session()  # Its client reads the proxy variables when it is made.
    with hub.api, hub.downloads:
        yield hub
    close_session()


def test_a_hub_repository_lists_like_a_folder(hub):
    hub.commit({"x/0.parquet": b"0"}, "refs/convert/parquet")
    for path, names in {
        "": ["README.md", "a.bin", "b c.bin"],
        "/data": ["a.bin", "b c.bin"],
        "/*/a.*": ["a.bin"],
        "@main/**/b*.bin": ["b c.bin"],
        "/data/a.bin": ["a.bin"],
        "@refs/convert/parquet/x": ["0.parquet"],
    }.items():
        assert [file.name for file in list_files(f"hf://datasets/me/set{path}")] == names
    with pytest.raises(ChunkDataError, match="No file is at"):
        list_files("hf://datasets/me/set/none")
    with pytest.raises(ChunkDataError, match=r"me/private.*HF_TOKEN"):
        list_files("hf://datasets/me/private")


def test_hub_files_stay_at_the_commit_that_was_listed(hub):
    files = pickle.loads(pickle.dumps(list_files("hf://datasets/me/set/data")))
    hub.commit({"data/a.bin": DATA[::-1]})
    assert [file.open().read() for file in files] == [DATA, b"b"]
    assert list_files("hf://datasets/me/set/data")[0].read(0, 9) == DATA[::-1][:9]


def test_the_hub_is_asked_once_per_file_until_its_redirect_expires(hub):
    (file,) = list_files("hf://datasets/me/set/data/a.bin", {"token": "other"})
    hub.api.requests.clear()
    for signature in "1112":
        hub.signature = signature
        assert file.read(5, 50) == DATA[5:50]
    assert [request.headers["Authorization"] for request in hub.api.requests] == [
        "Bearer other"
    ] * 2
    assert not any(request.headers["Authorization"] for request in hub.downloads.requests)


@pytest.mark.parametrize("fault", [503, "cut"])
def test_a_hub_download_is_retried(hub, fault):
    (file,) = list_files("hf://datasets/me/set/data/a.bin")
    hub.downloads.inject(fault)
    assert file.read(0, 100_000) == DATA[:100_000]


def test_urls_that_differ_only_in_their_query_are_all_read(loopback):
    rows = {key: [{"text": key}] for key in "ab"}
    files = {key: parquet_bytes(rows[key]) for key in "ab"} | {"c": b'{"text": "c"}'}
    files["c"] = files["c"].ljust(len(files["a"]))  # nor does the size tell them apart
    with Server(lambda request: serve_bytes(request, files[request.query["id"]], None)) as server:
        urls = [f"{server.url}/download?id={key}" for key in files]
        assert read(urls, storage_options=QUICK) == [{"text": key} for key in "abc"]
