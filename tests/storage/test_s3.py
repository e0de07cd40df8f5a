"""Reading from S3, and what happens when it fails."""

import io
import json
import pickle
import random
import re
import threading
import time
from datetime import datetime, timedelta, timezone
from math import inf
from urllib.parse import urlsplit

import boto3
import botocore.loaders
import pytest

from chunkdata.errors import ChunkDataError
from chunkdata.storage.listing import list_files
from tests.support.s3 import KEYS, RETRIES
from tests.support.servers import Reply, Server, own_tls, serve_bytes

DATA = random.Random(0).randbytes(3_000_000)
EXPIRED = Reply(400, b"<Error><Code>ExpiredToken</Code></Error>")


def listed(bucket, data=DATA, **options):
    (file,) = list_files(bucket.put("data/a.bin", data), {**bucket.options, **options})
    bucket.requests.clear()
    return file


def test_a_read_is_one_request_for_exactly_its_range(bucket):
    file = listed(bucket)
    assert (file.name, file.size, file.is_local, file.named) == ("a.bin", len(DATA), False, True)
    assert file.read(5, 1000) == DATA[5:1000]
    assert file.read(file.size - 3, file.size + 9) == DATA[-3:]
    assert file.read(7, 7) == file.read(file.size, file.size + 1) == b""
    assert [r.range for r in bucket.requests] == [(5, 1000), (file.size - 3, file.size)]


def test_an_empty_object_is_an_empty_file(bucket):
    file = listed(bucket, b"")
    assert file.read(0, 9) == file.open().read() == b""


def test_a_stream_seeks_and_reads_as_a_file_in_memory_does(bucket):
    rng, expected = random.Random(1), io.BytesIO(DATA)
    with listed(bucket).open() as stream:
        for _ in range(80):
            if rng.random() < 0.3:
                move = rng.choice([(rng.randrange(len(DATA)), 0), (70_000, 1), (-100, 2)])
                assert stream.seek(*move) == expected.seek(*move)
            size = rng.choice([1, 100, 9000, 65_536, 700_000])
            assert stream.read(size) == expected.read(size)
            assert stream.tell() == expected.tell()


def test_a_stream_fetches_each_byte_once_and_a_header_in_one_request(bucket):
    with listed(bucket).open() as stream:
        assert stream.read(100) == DATA[:100]
        assert len(bucket.requests) == 1
        assert stream.read() == DATA[100:]
    assert sum(request.sent for request in bucket.requests) == len(DATA)


def test_a_stream_reads_ahead_but_not_far(bucket):
    with listed(bucket).open() as stream:
        stream.read(100_000)
        for thread in threading.enumerate():
            if thread.name == "chunkdata-ahead":
                thread.join()
    assert 1_000_000 < sum(request.sent for request in bucket.requests) < 1_700_000


@pytest.mark.parametrize("fault", [503, 500, 429, "cut", "stall", "silence"])
def test_a_passing_fault_is_retried_from_the_offset(bucket, fault):
    timeouts = {"read_timeout": "1s"} if fault in ("stall", "silence") else {}
    file = listed(bucket, client_options=timeouts)
    bucket.inject(fault)
    assert file.read(1000, 201_000) == DATA[1000:201_000]
    resumed_at = 101_000 if fault in ("cut", "stall") else 1000
    assert [r.range for r in bucket.requests[:2]] == [(1000, 201_000), (resumed_at, 201_000)]


@pytest.mark.parametrize("fault", [503, "cut", "silence"])
def test_a_lasting_fault_ends_in_an_error_that_names_the_object(bucket, fault):
    file = listed(bucket, client_options={"read_timeout": "200ms"} if fault == "silence" else {})
    bucket.inject(fault, inf)
    with pytest.raises(ChunkDataError, match=f"{file.path} cannot be read.*Check the network"):
        file.read(0, 100_000)
    assert 1 < len(bucket.requests) <= 1 + RETRIES


def test_a_stream_goes_on_from_its_offset_after_a_failure(bucket):
    with listed(bucket).open() as stream:
        bucket.inject(503, 1 + RETRIES, when=lambda r: r.range[0] <= 1_000_000 < r.range[1])
        parts = []
        with pytest.raises(ChunkDataError, match="503"):
            while part := stream.read1():
                parts.append(part)
        assert b"".join(parts) + stream.read() == DATA
    assert [request.range[0] for request in bucket.requests].count(0) == 1


@pytest.mark.parametrize(
    ("reply", "message"),
    [(EXPIRED, "ExpiredToken.*Renew the credentials"), (403, "403.*Check the credentials")],
)
def test_refused_credentials_are_named_and_not_retried(bucket, reply, message):
    file = listed(bucket)
    bucket.inject(reply, inf)
    with pytest.raises(ChunkDataError, match=f"{file.path} cannot be read.*{message}"):
        file.read(0, 10)
    assert len(bucket.requests) == 1
    with pytest.raises(ChunkDataError, match=f"{bucket.url}/data cannot be listed.*{message}"):
        list_files(f"{bucket.url}/data/*", bucket.options)


def test_a_credential_provider_renews_credentials_that_expire(bucket):
    issued = []

    def provider():
        issued.append(datetime.now(timezone.utc) - timedelta(seconds=1))
        return {**KEYS, "token": None, "expires_at": issued[-1]}

    options = {"endpoint": bucket.proxy.url, "credential_provider": provider}
    (file,) = list_files(bucket.put("a.txt", b"abc"), options)
    before = len(issued)
    assert file.read(0, 3) == b"abc"
    assert len(issued) > before


@pytest.mark.parametrize("new", [DATA[::-1], b"short"], ids=["same size", "shorter"])
def test_an_object_overwritten_in_mid_run_is_never_read(bucket, new):
    file = listed(bucket)
    with file.open() as stream:
        stream.read(10)
        bucket.put("data/a.bin", new)
        for read in (stream.read, lambda: file.read(100, 200)):
            with pytest.raises(ChunkDataError, match=f"{file.path} has changed"):
                read()


def test_an_overwrite_is_found_even_if_the_server_ignores_conditions(bucket):
    file = listed(bucket)

    def ignore_the_condition(request):
        del request.headers["If-Match"]
        return serve_bytes(request, DATA[::-1])

    bucket.inject(ignore_the_condition)
    with pytest.raises(ChunkDataError, match="has changed"):
        file.read(0, 10)


def test_an_overwrite_between_a_cut_and_its_retry_gives_no_mixed_read(bucket):
    file = listed(bucket)
    bucket.inject("cut")
    bucket.inject(lambda request: bucket.put("data/a.bin", DATA[::-1]))
    with pytest.raises(ChunkDataError, match=file.path):
        file.read(0, 100_000)


def test_a_deleted_object_and_a_missing_bucket_are_named(bucket):
    file = listed(bucket)
    bucket.client.delete_object(Bucket=bucket.name, Key="data/a.bin")
    with pytest.raises(ChunkDataError, match=f"{file.path} cannot be read.*that it exists"):
        file.read(0, 10)
    with pytest.raises(ChunkDataError, match=r"s3://no-such-bucket/data .*NoSuchBucket.*exists"):
        list_files("s3://no-such-bucket/data", bucket.options)


def test_a_file_pickles_without_its_listing(bucket):
    for number in range(20):
        bucket.put(f"data/shard-{number:02}.txt", b"%d" % number)
    files = list_files(f"{bucket.url}/data", bucket.options)
    payload = pickle.dumps(files[7])
    assert b"shard-08" not in payload
    copy = pickle.loads(payload)
    assert copy == files[7] and copy.read(0, 9) == b"7"
    assert copy.sibling("shard-08.txt").read(0, 9) == b"8"


def test_the_option_names_of_s3fs_work_and_options_can_be_given_by_scheme(bucket):
    key, secret = KEYS.values()
    s3fs = {"key": key, "secret": secret, "client_kwargs": {"endpoint_url": bucket.proxy.url}}
    url = bucket.put("a.txt", b"abc")
    for options in (s3fs, {"s3": bucket.options, "hf": {"token": "dummy"}}):
        assert list_files(url, options)[0].read(0, 3) == b"abc"
    bucket.inject(lambda request: serve_bytes(request, b"abc"), 2)
    list_files(url, {**s3fs, "token": "dummy-token"})
    list_files(url, {"endpoint_url": bucket.proxy.url, "anon": True})
    with_token, anonymous = (request.headers for request in bucket.requests[-2:])
    assert with_token["X-Amz-Security-Token"] == "dummy-token" and not anonymous["Authorization"]
    with pytest.raises(ChunkDataError, match=r"colour.*storage_options"):
        list_files(url, {**bucket.options, "colour": "red"})
    with pytest.raises(ChunkDataError, match=r"cannot be opened.*storage_options"):
        list_files(url, {**bucket.options, "client_kwargs": 1})


@pytest.mark.parametrize("source", ["environment", "default profile", "named profile"])
def test_credentials_come_from_the_usual_places(bucket, monkeypatch, tmp_path, source):
    monkeypatch.setenv("AWS_ENDPOINT_URL", bucket.proxy.url)
    options = {"profile": "work"} if source == "named profile" else {}
    if source == "environment":
        for name, value in KEYS.items():
            monkeypatch.setenv(f"AWS_{name.upper()}", value)
    else:
        lines = [f"[{options.get('profile', 'default')}]"]
        lines += [f"aws_{name} = {value}" for name, value in KEYS.items()]
        (tmp_path / "credentials").write_text("\n".join(lines))
        monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    assert list_files(bucket.put("a.txt", b"abc"), options)[0].read(0, 3) == b"abc"
    assert f"Credential={KEYS['access_key_id']}/" in bucket.requests[-1].headers["Authorization"]


def test_the_tests_clients_reach_only_the_loopback_address(loopback):
    with Server(lambda request: Reply(404)) as other:
        options = {**KEYS, "endpoint": other.url.replace("127.0.0.1", "localhost")}
        with pytest.raises(ChunkDataError, match="403"):
            list_files("s3://bucket/a.txt", options)
    assert loopback.requests and not other.requests
    loopback.requests.clear()


def signer(request):
    return re.search("Credential=([^/]*)/", request.headers["Authorization"])[1]


DESCRIPTIONS = botocore.loaders.create_loader()


@pytest.fixture
def aws_config(monkeypatch, tmp_path):
    # Else each session would parse S3's description again, which is most of these tests' time.
    monkeypatch.setattr("botocore.session.create_loader", lambda path: DESCRIPTIONS)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    return (tmp_path / "config").write_text


@pytest.mark.parametrize("source", ["process", "file"])
def test_a_profiles_keys_are_renewed(loopback, aws_config, tmp_path, source):
    def issue(key):
        soon = (datetime.now(timezone.utc) + timedelta(minutes=2)).isoformat()
        keys = {"Version": 1, "AccessKeyId": key, "SecretAccessKey": "dummy", "Expiration": soon}
        (tmp_path / "keys").write_text(json.dumps(keys))
        if source == "file":
            aws_config(f"[default]\naws_access_key_id={key}\naws_secret_access_key=dummy")

    aws_config(f"[default]\ncredential_process=cat {tmp_path / 'keys'}")
    with Server(lambda r: serve_bytes(r, b"abc") if signer(r) == valid else EXPIRED) as server:
        issue(valid := "first")
        (file,) = list_files("s3://bucket/a", {"endpoint": server.url})
        issue(valid := "second")
        time.sleep(0.2)  # obstore asks at most ten times a second
        assert file.read(0, 3) == b"abc"


@pytest.mark.parametrize("keys", ["profile", "environment"])
def test_the_endpoint_is_the_one_that_boto3_chooses(loopback, aws_config, monkeypatch, keys):
    places = ["option", "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "services", "profile"]
    if keys == "environment":
        for name, value in KEYS.items():
            monkeypatch.setenv(f"AWS_{name.upper()}", value)
    with Server(lambda request: serve_bytes(request, b"abc")) as server:
        urls = {}
        for place in reversed(places):  # each beats those before it
            urls[place] = f"{server.url}/{place}"
            lines = ["[default]", "region=eu-west-3", f"endpoint_url={urls['profile']}"]
            lines += [f"aws_{name}={value}" for name, value in KEYS.items()]
            if "services" in urls:
                lines += [
                    "services=s",
                    "[services s]",
                    "s3 =",
                    f"  endpoint_url={urls['services']}",
                ]
            aws_config("\n".join(lines))
            if place.startswith("AWS"):
                monkeypatch.setenv(place, urls[place])
            options = {"endpoint_url": urls.get("option")}
            list_files("s3://bucket/a", options)
            boto3.Session().client("s3", **options).head_object(Bucket="bucket", Key="a")
            assert [request.path for request in server.requests[-2:]] == [f"/{place}/bucket/a"] * 2
        assert "/eu-west-3/s3/" in server.requests[0].headers["Authorization"]


def test_an_empty_variable_is_no_endpoint(bucket, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", "")
    monkeypatch.setenv("AWS_ENDPOINT_URL", bucket.proxy.url)
    assert list_files(bucket.put("a.txt", b"abc"), KEYS)[0].read(0, 3) == b"abc"


def test_a_requester_pays_for_every_request(bucket):
    for key in ("data/a", "data//b"):
        bucket.put(key, b"x")
    bucket.inject(403, inf, lambda request: request.headers["X-Amz-Request-Payer"] != "requester")
    files = list_files(f"{bucket.url}/data", {**bucket.options, "requester_pays": True})
    assert [file.read(0, 1) for file in files] == [b"x", b"x"]
    with pytest.raises(ChunkDataError, match="403"):
        list_files(f"{bucket.url}/data", {**bucket.options, "requester_pays": False})


@pytest.mark.parametrize("key", ["a", "odd//a"])
@pytest.mark.parametrize("source", ["profile", "option", "variable", "endpoint"])
def test_a_virtual_host_is_the_one_that_boto3_asks(loopback, aws_config, monkeypatch, source, key):
    with Server(lambda request: serve_bytes(request, b"abc")) as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url)  # so that no name is looked up
        for endpoint in ("http://localhost:9", proxy.url):
            proxy.requests.clear()
            aws_config("[default]\ns3 =\n  addressing_style = virtual")
            keys = {f"aws_{name}": value for name, value in KEYS.items()}
            client = boto3.Session(**keys).client("s3", endpoint_url=endpoint)
            client.head_object(Bucket="box", Key=key)
            options = {**KEYS, "endpoint": endpoint.replace("//l", "//box.l", source == "endpoint")}
            if source != "profile":
                aws_config("")
            if source == "variable":
                monkeypatch.setenv("AWS_VIRTUAL_HOSTED_STYLE_REQUEST", "true")
            elif source != "profile":
                options["virtual_hosted_style_request"] = True
            assert list_files(f"s3://box/{key}", options)[0].read(0, 3) == b"abc"
            asked = {(r.headers["Host"], urlsplit(r.target).path) for r in proxy.requests}
            by_name = ("box.localhost:9", f"/{key}")
            by_path = (urlsplit(proxy.url).netloc, f"/box/{key}")
            assert asked == {by_path if endpoint == proxy.url else by_name}


@pytest.mark.parametrize("source", ["variable", "profile", "option"])
def test_a_private_authority_is_trusted_as_in_boto3(
    loopback, aws_config, monkeypatch, tmp_path, source
):
    bundle = tmp_path / "certificate"
    monkeypatch.delenv("REQUESTS_CA_BUNDLE", raising=False)
    with Server(lambda request: serve_bytes(request, b"abc"), own_tls(tmp_path)) as server:
        options = {**KEYS, "endpoint": server.url, "retry_config": {"max_retries": 0}}
        with pytest.raises(ChunkDataError, match="InvalidCertificate"):
            list_files("s3://box/a", options)
        if source == "variable":
            monkeypatch.setenv("AWS_CA_BUNDLE", str(bundle))
        elif source == "profile":
            aws_config(f"[default]\nca_bundle={bundle}")
        else:
            options["client_kwargs"] = {"verify": str(bundle)}
        for key in ("a", "odd//a"):
            assert list_files(f"s3://box/{key}", options)[0].read(0, 3) == b"abc"
        for spoil in (lambda: bundle.write_text("junk"), bundle.unlink):
            spoil()
            with pytest.raises(ChunkDataError, match=f"{bundle} cannot be read.*AWS_CA_BUNDLE"):
                list_files("s3://box/a", options)


@pytest.mark.parametrize(
    "more",
    [{}, {"retry_timeout": 60}, {"retry_timeout": timedelta(minutes=1)}, {"backoff": {"base": 1}}],
)
def test_a_number_of_retries_goes_with_any_other_setting(bucket, more):
    file = listed(bucket, b"abc", retry_config={"max_retries": 2, **more})
    bucket.inject(503, inf)
    with pytest.raises(ChunkDataError, match="503"):
        file.read(0, 3)
    assert len(bucket.requests) == 3
