"""An HTTP server on loopback that records requests and injects faults into its replies."""

import hashlib
import os
import re
import shutil
import ssl
import subprocess
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

import pytest

MODIFIED = "Mon, 01 Jan 2024 00:00:00 GMT"


@dataclass
class Request:
    method: str
    target: str
    headers: object
    body: bytes
    sent: int = 0  # bytes of the reply's body

    @property
    def path(self):
        return unquote(urlsplit(self.target).path)

    @property
    def query(self):
        return dict(parse_qsl(urlsplit(self.target).query))

    @property
    def range(self):
        """(start, stop), or None."""
        match = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        return match and (int(match[1]), int(match[2]) + 1)


@dataclass
class Reply:
    status: int
    body: bytes = b""
    headers: dict = field(default_factory=dict)


def serve_bytes(request, data, etag='"{}"'):
    """What a static file server answers. `etag` is a format for the hash, or None."""
    if data is None:
        return Reply(404)
    headers = {"Last-Modified": MODIFIED}
    if etag:
        headers["ETag"] = etag.format(hashlib.md5(data).hexdigest())
    wanted = request.headers.get("If-Match")
    if wanted and (wanted != headers.get("ETag") or wanted.startswith("W/")):
        return Reply(412)
    if not request.range:
        return Reply(200, data, headers)
    start, stop = request.range[0], min(request.range[1], len(data))
    if start >= stop:
        return Reply(416)
    headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(data)}"
    return Reply(206, data[start:stop], headers)


class Server(ThreadingHTTPServer):
    """Answers with `respond(request)`, a Reply, unless a fault is due."""

    request_queue_size = 256
    block_on_close = False

    def __init__(self, respond, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.respond = respond
        self.requests = []
        self.released = threading.Event()  # ends all stalls
        self.bytes_per_second = None  # at which it takes a request's body
        self._faults = []
        self._lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.released.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Clients hang up on purpose."""

    def inject(self, fault, times=1, when=lambda request: True):
        """For the next matching requests: a status, a Reply, "cut" or "stall" (both in mid-body),
        "silence" (before the headers), or a function to call with the request before answering.
        """
        self._faults.append([fault, times, when])

    def record(self, request):
        """Returns the fault that is due, if any."""
        with self._lock:
            self.requests.append(request)
            for entry in self._faults:
                fault, times, when = entry
                if times and when(request):
                    entry[1] -= 1
                    return fault
        return None


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        request = Request(self.command, self.path, self.headers, self._take_body())
        fault = self.server.record(request)
        if callable(fault):
            fault = fault(request)
        if isinstance(fault, int):
            fault = Reply(fault)
        reply = fault if isinstance(fault, Reply) else self.server.respond(request)
        broken = fault in ("cut", "stall", "silence")
        if fault != "silence":
            self.send_response_only(reply.status)
            headers = {name.title(): value for name, value in reply.headers.items()}
            body = reply.body
            if headers.get("Transfer-Encoding") == "chunked":
                body = b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body)
            else:
                headers.setdefault("Content-Length", len(body))
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            if self.command != "HEAD":
                request.sent = len(body) // 2 if broken else len(body)
                self.wfile.write(body[: request.sent])
        if fault in ("stall", "silence"):
            self.server.released.wait()
        self.close_connection |= broken

    def _take_body(self):
        size = int(self.headers.get("Content-Length", 0))
        if not (rate := self.server.bytes_per_second):
            return self.rfile.read(size)
        parts = []
        for start in range(0, size, rate // 10):
            time.sleep(0.1)
            parts.append(self.rfile.read(min(rate // 10, size - start)))
        return b"".join(parts)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = do_CONNECT = answer

    def log_message(self, *_):
        pass


def own_tls(folder):
    """A context for `Server`, which clients trust only if they are given folder/certificate."""
    if not shutil.which("openssl"):
        pytest.skip("needs openssl to make a certificate")
    command = (
        "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out certificate -subj /CN=test "
        "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE"
    )
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(folder / "certificate", folder / "key")
    return tls


@contextmanager
def only_loopback():
    """Hides real credentials, and ends a request to any host but 127.0.0.1 at a refusing proxy."""
    with pytest.MonkeyPatch.context() as patch, Server(lambda request: Reply(403)) as refuser:
        for name in list(os.environ):
            if re.fullmatch(r"(?i)(AWS|AZURE|GOOGLE|GCE)_.*|.*_PROXY|HF_TOKEN|HUGGING_.*", name):
                patch.delenv(name)
        variables = {
            **dict.fromkeys(["HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"], refuser.url),
            "NO_PROXY": "127.0.0.1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_METADATA_ENDPOINT": refuser.url,
            **dict.fromkeys(
                ["GCE_METADATA_HOST", "GCE_METADATA_IP"], refuser.url[len("http://") :]
            ),
            "AZURE_MSI_ENDPOINT": refuser.url,
            "CLOUDSDK_CONFIG": os.devnull,
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        for name, value in variables.items():
            patch.setenv(name, value)
        # urlopen keeps the proxies of its first call, which would outlive this one.
        patch.setattr("urllib.request._opener", None)
        yield refuser
        assert not refuser.requests, "a client tried to reach a server that is not the test's"
