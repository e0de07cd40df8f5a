"""Imitations of the listing and download calls of Google's and Azure's storage."""

import base64
import gzip
import hashlib
import json

from tests.support.servers import MODIFIED, Reply, Server, serve_bytes


class Cloud(Server):
    """The bucket "box". `headers` holds those that an object was stored with, by key."""

    def __init__(self, scheme, objects):
        super().__init__(self._answer)
        self.scheme, self.objects, self.headers = scheme, objects, {}
        self.root = f"{scheme}://box"
        self.unpacks_always = False  # as Google does for types that it finds incompressible

    @property
    def address(self):
        if self.scheme == "az":
            return {"endpoint": self.url, "account_name": "dummy"}
        return {"base_url" if self.scheme == "gs" else "endpoint": self.url}

    @property
    def options(self):
        account = dict.fromkeys(["private_key", "private_key_id", "client_email"], "dummy")
        key = json.dumps({**account, "disable_oauth": True})
        return (
            self.address
            | {
                "s3": {"access_key_id": "dummy", "secret_access_key": "dummy"},
                "gs": {"service_account_key": key, "skip_signature": True},
                "az": {"account_key": base64.b64encode(b"dummy").decode()},
            }[self.scheme]
        )

    def _answer(self, request):
        if request.query.keys() & {"list-type", "comp"}:
            return self._list(request.query.get("prefix", ""), "delimiter" in request.query)
        key = request.path.removeprefix("/box/")
        stored = self.headers.get(key, {})
        if stored.get("Content-Encoding") == "gzip" and self.scheme != "az":
            if self.unpacks_always or "gzip" not in request.headers.get("Accept-Encoding", ""):
                headers = {"Transfer-Encoding": "chunked", "Last-Modified": MODIFIED}
                return Reply(200, gzip.decompress(self.objects[key]), headers)
            if not request.range:
                stored = stored | {"Transfer-Encoding": "chunked"}
        reply = serve_bytes(request, self.objects.get(key))
        reply.headers |= stored
        return reply

    def _list(self, prefix, one_level):
        files, folders = {}, set()
        for key, data in sorted(self.objects.items()):
            name, slash, _ = key.removeprefix(prefix).partition("/")
            if key.startswith(prefix) and slash and one_level:
                folders.add(f"{prefix}{name}/")
            elif key.startswith(prefix):
                files[key] = data
        listing = _azure_listing if self.scheme == "az" else _google_listing
        return Reply(200, listing(files, folders).encode())


def _google_listing(files, folders):
    items = "".join(
        f"<Contents><Key>{key}</Key><Size>{len(data)}</Size>"
        f'<ETag>"{hashlib.md5(data).hexdigest()}"</ETag>'
        "<LastModified>2024-01-01T00:00:00.000Z</LastModified></Contents>"
        for key, data in files.items()
    )
    items += "".join(f"<CommonPrefixes><Prefix>{key}</Prefix></CommonPrefixes>" for key in folders)
    return f"<ListBucketResult>{items}</ListBucketResult>"


def _azure_listing(files, folders):
    """Its ETags have no quotes."""
    items = "".join(
        f"<Blob><Name>{key}</Name><Properties><Content-Length>{len(data)}</Content-Length>"
        f"<Etag>{hashlib.md5(data).hexdigest()}</Etag><Last-Modified>{MODIFIED}</Last-Modified>"
        "<Content-Type>text/plain</Content-Type></Properties></Blob>"
        for key, data in files.items()
    )
    items += "".join(f"<BlobPrefix><Name>{key}</Name></BlobPrefix>" for key in folders)
    return f"<EnumerationResults><Blobs>{items}</Blobs></EnumerationResults>"
