"""An S3 server on loopback, behind a proxy that records requests and injects faults.

The server is moto's, or MinIO if CHUNKDATA_TEST_MINIO holds the path of its program. To get a
bucket, import the fixtures: `from tests.support.s3 import bucket, s3_server  # noqa: F401`.
"""

import http.client
import logging
import os
import socket
import subprocess
import time
import uuid
from contextlib import closing, contextmanager, suppress
from datetime import timedelta
from pathlib import Path

import pytest

from tests.support.servers import Reply, Server, only_loopback

MINIO = os.environ.get("CHUNKDATA_TEST_MINIO")
KEYS = {"access_key_id": "dummy-key", "secret_access_key": "dummy-secret"}
RETRIES = 3
QUICK_RETRIES = {
    "max_retries": RETRIES,
    "retry_timeout": timedelta(minutes=1),
    "backoff": {
        "init_backoff": timedelta(milliseconds=1),
        "max_backoff": timedelta(milliseconds=5),
        "base": 2,
    },
}


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    """Its port."""
    pytest.importorskip("obstore")
    with _minio(MINIO, tmp_path_factory.mktemp("minio")) if MINIO else _moto() as port:
        yield port


@pytest.fixture
def bucket(s3_server):
    """A new, empty bucket. While it exists, clients can reach no host but 127.0.0.1."""
    with only_loopback(), Bucket(s3_server) as new:
        yield new


class Bucket:
    """`options` lead through the proxy. The methods here go round it, and use another client."""

    def __init__(self, port):
        import boto3

        self.name = f"test-{uuid.uuid4().hex[:12]}"
        self.url = f"s3://{self.name}"
        self._port = port
        self.proxy = Server(self._forward)
        self.requests, self.inject = self.proxy.requests, self.proxy.inject
        self.options = {**KEYS, "endpoint": self.proxy.url, "retry_config": QUICK_RETRIES}
        keys = {f"aws_{name}": value for name, value in KEYS.items()}
        self.client = boto3.client(
            "s3", "us-east-1", endpoint_url=f"http://127.0.0.1:{port}", **keys
        )
        self.client.create_bucket(Bucket=self.name)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.proxy.__exit__(*error)
        self.client.close()

    def put(self, key, data):
        self.client.put_object(Bucket=self.name, Key=key, Body=data)
        return f"{self.url}/{key}"

    def put_many(self, keys, data):
        if MINIO:
            return [self.put(key, data) for key in keys]
        # Straight into moto's memory: a thousand requests would take it many seconds.
        from moto.core import DEFAULT_ACCOUNT_ID
        from moto.s3.models import s3_backends

        for key in keys:
            s3_backends[DEFAULT_ACCOUNT_ID]["aws"].put_object(self.name, key, data)
        return [f"{self.url}/{key}" for key in keys]

    def get(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def upload(self, folder, prefix="data"):
        for path in Path(folder).rglob("*"):
            if path.is_file():
                self.put(f"{prefix}/{path.relative_to(folder).as_posix()}", path.read_bytes())
        return f"{self.url}/{prefix}"

    def _forward(self, request):
        with closing(http.client.HTTPConnection("127.0.0.1", self._port)) as connection:
            connection.request(request.method, request.target, request.body, dict(request.headers))
            reply = connection.getresponse()
            per_hop = ("connection", "transfer-encoding")
            headers = {k: v for k, v in reply.getheaders() if k.lower() not in per_hop}
            return Reply(reply.status, reply.read(), headers)


@contextmanager
def _moto():
    moto = pytest.importorskip("moto.server")
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = moto.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        yield server.get_host_and_port()[1]
    finally:
        server.stop()


@contextmanager
def _minio(program, folder):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = {
        "HOME": str(folder),
        "MINIO_ROOT_USER": KEYS["access_key_id"],
        "MINIO_ROOT_PASSWORD": KEYS["secret_access_key"],
        **dict.fromkeys(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"], "off"),
    }
    command = [program, "server", "--quiet", "--address", f"127.0.0.1:{port}", folder / "data"]
    with subprocess.Popen(command, env=environment) as process:
        try:
            while not _is_ready(port):
                assert process.poll() is None, "MinIO did not start"
                time.sleep(0.1)
            yield port
        finally:
            process.kill()


def _is_ready(port):
    with suppress(OSError), closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/minio/health/cluster")
        return connection.getresponse().status == 200
    return False
