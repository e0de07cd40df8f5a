"""gs:// and az://, against imitations of their listing and download calls."""

import base64
import hashlib
import json

import pytest

from chunkdata.errors import ChunkDataError
from chunkdata.storage.listing import list_files
from tests.support.servers import MODIFIED, Reply, Server, serve_bytes


def google_listing(files):
    items = "".join(
        f"<Contents><Key>{key}</Key><Size>{len(data)}</Size>"
        f'<ETag>"{hashlib.md5(data).hexdigest()}"</ETag>'
        "<LastModified>2024-01-01T00:00:00.000Z</LastModified></Contents>"
        for key, data in files.items()
    )
    return f"<ListBucketResult>{items}</ListBucketResult>"


def azure_listing(files):
    """Its ETags have no quotes."""
    items = "".join(
        f"<Blob><Name>{key}</Name><Properties><Content-Length>{len(data)}</Content-Length>"
        f"<Etag>{hashlib.md5(data).hexdigest()}</Etag><Last-Modified>{MODIFIED}</Last-Modified>"
        "<Content-Type>text/plain</Content-Type></Properties></Blob>"
        for key, data in files.items()
    )
    return f"<EnumerationResults><Blobs>{items}</Blobs></EnumerationResults>"


def google_options(url):
    account = dict.fromkeys(["private_key", "private_key_id", "client_email"], "dummy")
    key = json.dumps({**account, "disable_oauth": True})
    return {"base_url": url, "service_account_key": key, "skip_signature": True}


def azure_options(url):
    key = base64.b64encode(b"dummy").decode()
    return {"endpoint": url, "account_name": "dummy", "account_key": key}


@pytest.mark.parametrize(
    ("scheme", "listing", "options"),
    [("gs", google_listing, google_options), ("az", azure_listing, azure_options)],
)
def test_files_are_listed_and_read_at_one_version(
    loopback, monkeypatch, tmp_path, scheme, listing, options
):
    monkeypatch.setenv("HOME", str(tmp_path))  # where gcloud keeps credentials
    objects = {"data/b.txt": b"second", "data/a.txt": b"first"}

    def respond(request):
        if "prefix" in request.query:
            return Reply(200, listing(objects).encode())
        return serve_bytes(request, objects.get(request.path.removeprefix("/box/")))

    with Server(respond) as server:
        for path in ("data", "data/*.txt"):
            files = list_files(f"{scheme}://box/{path}", options(server.url))
            assert [file.read(1, 4) for file in files] == [b"irs", b"eco"]
        (named,) = list_files(f"{scheme}://box/data/a.txt", options(server.url))
        assert (named.path, named.version) == (files[0].path, files[0].version)
        objects["data/a.txt"] = b"other"
        with pytest.raises(ChunkDataError, match=f"{scheme}://box/data/a.txt has changed"):
            named.read(0, 1)
