"""gs:// and az://, against imitations of their listing and download calls."""

import gzip
import json
import random
import sys
from math import inf

import pytest
import zstandard

import chunkdata as cd
from chunkdata.errors import ChunkDataError
from chunkdata.storage.listing import list_files
from tests.readers.support import read
from tests.storage.clouds import Cloud
from tests.support.servers import Reply

pytestmark = pytest.mark.usefixtures("loopback")


@pytest.mark.parametrize("scheme", ["gs", "az"])
def test_files_are_listed_and_read_at_one_version(scheme):
    with Cloud(scheme, {"data/b.txt": b"second", "data/a.txt": b"first"}) as cloud:
        for path in ("data", "data/*.txt"):
            files = list_files(f"{scheme}://box/{path}", cloud.options)
            assert [file.read(1, 4) for file in files] == [b"irs", b"eco"]
        (named,) = list_files(f"{scheme}://box/data/a.txt", cloud.options)
        assert (named.path, named.version) == (files[0].path, files[0].version)
        cloud.objects["data/a.txt"] = b"other"
        with pytest.raises(ChunkDataError, match=f"{scheme}://box/data/a.txt has changed"):
            named.read(0, 1)


def keys(cloud, *paths):
    files = list_files([f"{cloud.root}/{path}" for path in paths], cloud.options)
    assert all(file.read(0, 99) == file.path.encode()[len(cloud.root) + 1 :] for file in files)
    return [file.path.removeprefix(f"{cloud.root}/") for file in files]


@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
@pytest.mark.parametrize(("end", "content"), [("", b""), ("/", b""), ("/", b"placeholder")])
def test_a_folders_marker_never_stands_for_the_folder(scheme, end, content):
    files = ["books/a.txt", "web/b.txt", "web/v1.0/c.txt"]
    markers = {folder + end: content for folder in ("books", "web", "web/v1.0", "web/unused")}
    with Cloud(scheme, {key: key.encode() for key in files} | markers) as cloud:
        cloud.headers = {key: {"x-ms-meta-hdi_isfolder": "true"} for key in markers}
        for paths in (["books/", "web/"], ["books", "web"], [""], ["*"], ["**/*.txt"]):
            if scheme != "az" and not end:  # Only Azure's tools tell an empty folder from a file.
                cloud.objects.pop("web/unused", None)
            assert keys(cloud, *paths) == files
        assert keys(cloud, "web/v1.0") == keys(cloud, "*/*/*") == files[2:]
        with pytest.raises(ChunkDataError, match="No file is at"):
            keys(cloud, "books", "web/unused")


@pytest.mark.parametrize("marker", [{}, {"web/": b"placeholder"}])
def test_a_file_does_not_hide_a_folder_of_its_name(marker):
    with Cloud("gs", {"web": b"web", "web/a.txt": b"web/a.txt"} | marker) as cloud:
        assert keys(cloud, "") == keys(cloud, "*") == keys(cloud, "web", "web/")
        assert keys(cloud, "") == ["web", "web/a.txt"]
        assert keys(cloud, "*/a.txt") == ["web/a.txt"]


@pytest.mark.parametrize("content", [b"placeholder", b"x" * 500])
def test_the_marker_of_an_empty_folder_is_known_by_its_likeness_to_the_others(content):
    markers = dict.fromkeys(["web/", "web/v1.0/", "web/_temporary/"], content)
    with Cloud("gs", {"web/a.txt": b"web/a.txt"} | markers) as cloud:
        assert keys(cloud, "") == keys(cloud, "web") == ["web/a.txt"]


def test_every_row_of_folders_that_blobfuse_made_is_loaded():
    rows = {name: [f"{name} {number}" for number in range(10)] for name in ("books", "web")}
    objects = {f"{name}/a.txt": "\n".join(lines).encode() for name, lines in rows.items()}
    with Cloud("az", objects | dict.fromkeys(rows, b"")) as cloud:
        paths = ["az://box/web/", "az://box/books/"]
        loader = cd.load(paths, batch_size=1, storage_options=cloud.options)
        assert sorted(row for batch in loader for row in batch) == rows["books"] + rows["web"]


def test_an_empty_file_needs_no_permission_to_list():
    with Cloud("az", {"empty": b""}) as cloud:
        cloud.inject(403, inf, when=lambda request: "comp" in request.query)
        assert [file.size for file in list_files("az://box/empty", cloud.options)] == [0]


def packed_cloud(scheme, name, data):
    cloud = Cloud(scheme, {name: gzip.compress(data)})
    cloud.headers[name] = {"Content-Encoding": "gzip"}
    return cloud


@pytest.mark.parametrize("way", ["gs://box/a.jsonl", "gs://box", "s3://box/a.jsonl", "web"])
def test_an_object_that_google_would_unpack_is_read_as_it_is_stored(way):
    rng = random.Random(0)
    rows = [{"text": rng.randbytes(200).hex()} for _ in range(4000)]
    data = "\n".join(map(json.dumps, rows)).encode()
    with packed_cloud("s3" if way.startswith("s3") else "gs", "a.jsonl", data) as cloud:
        url, options = (f"{cloud.url}/box/a.jsonl", {}) if way == "web" else (way, cloud.options)
        assert read(url, storage_options=options, chunk_bytes=200_000) == rows
        unpacked = [r for r in cloud.requests if r.range and not r.headers["Accept-Encoding"]]
        assert len(unpacked) <= (0 if way.startswith("gs") else 1)


@pytest.mark.parametrize("path", ["a.jsonl", "*"])
def test_an_object_that_google_always_unpacks_is_explained(path):
    with packed_cloud("gs", "a.jsonl", b"{}") as cloud:
        cloud.unpacks_always = True
        with pytest.raises(ChunkDataError, match=r"a\.jsonl cannot be read.*Content-Encoding"):
            read(f"gs://box/{path}", storage_options=cloud.options)


@pytest.mark.parametrize("scheme", ["gs", "az"])
@pytest.mark.parametrize(
    ("name", "encoding"), [("a.bin", "gzip"), ("index.json", "gzip"), ("a.txt", "br")]
)
def test_encoded_bytes_are_never_taken_for_tokens_or_text(scheme, name, encoding):
    with packed_cloud(scheme, name, bytes(1000)) as cloud:
        cloud.headers[name] = {"Content-Encoding": encoding}
        with pytest.raises(ChunkDataError, match=f"{name} is stored with .*{encoding}.*Upload"):
            list_files(cloud.root, cloud.options)[0].read(0, 9)


@pytest.mark.parametrize(
    ("name", "compress"), [("a.txt.gz", gzip.compress), ("a.txt.zst", zstandard.compress)]
)
def test_a_file_that_is_compressed_twice_is_refused_in_any_text_encoding(name, compress):
    with packed_cloud("gs", name, compress(b"a\nb")) as cloud:
        with pytest.raises(ChunkDataError, match=f"{name} is stored .*own compression.*Upload"):
            read(f"gs://box/{name}", storage_options=cloud.options, encoding="latin-1")
        cloud.objects[name] = gzip.compress(b"a\nb")  # The header only describes the file.
        assert read(f"gs://box/{name}", storage_options=cloud.options) == ["a", "b"]


@pytest.fixture
def google():
    with Cloud("gs", {"a.txt": b"abc"}) as cloud:
        yield cloud


def read_all(cloud, options):
    """Lists, names and reads, and gives the requests of that."""
    cloud.requests.clear()
    for path in ("", "a.txt"):
        assert list_files(f"{cloud.root}/{path}", options)[0].read(0, 3) == b"abc"
    return [request for request in cloud.requests if request.path.startswith("/box")]


def test_google_is_told_which_project_pays(google, monkeypatch):
    with pytest.raises(ChunkDataError, match=r"gs://box .*no project to bill.*my-project"):
        list_files(google.root, google.options | {"requester_pays": True})
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "usual")
    for options, project in [
        ({"requester_pays": "named"}, "named"),
        ({"requester_pays": True, "project": "given"}, "given"),
        ({"requester_pays": True}, "usual"),
        ({"requester_pays": False}, None),
    ]:
        requests = read_all(google, google.options | options)
        assert {request.headers["x-goog-user-project"] for request in requests} == {project}


@pytest.fixture(params=["variable", "gcloud"])
def federated(request, google, monkeypatch, tmp_path):
    """Credentials that trade a file's token for one of Google's."""
    (tmp_path / "identity").write_text("dummy-identity")
    login = {
        "type": "external_account",
        "audience": "dummy",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": f"{google.url}/sts",
        "credential_source": {"file": str(tmp_path / "identity")},
    }
    path = tmp_path / ".config/gcloud/application_default_credentials.json"
    if request.param == "variable":
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(path := tmp_path / "login"))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("CLOUDSDK_CONFIG")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(login))
    token = Reply(200, b'{"access_token": "traded", "expires_in": 3600}')
    google.inject(token, inf, lambda r: r.path == "/sts" and b"dummy-identity" in r.body)


@pytest.mark.filterwarnings("ignore:The load_credentials_from_file")
def test_a_federated_account_gets_its_token_through_google_auth(google, federated):
    pytest.importorskip("google.auth")
    requests = read_all(google, google.address)
    assert {request.headers["Authorization"] for request in requests} == {"Bearer traded"}


def test_without_google_auth_only_a_public_bucket_opens(google, federated, monkeypatch):
    monkeypatch.setitem(sys.modules, "google.auth", None)
    with pytest.raises(ChunkDataError, match=r"gs://box .*external_account.*pip install"):
        list_files(google.root, google.address)
    requests = read_all(google, google.address | {"skip_signature": True})
    assert not any(request.headers["Authorization"] for request in requests)
