"""Credentials go only where they were meant to, and are never a mixture."""

import base64
import os
import subprocess
from unittest import mock

import pytest

from chunkdata.errors import ChunkDataError
from chunkdata.storage.listing import list_files
from tests.storage.clouds import Cloud
from tests.support.s3 import KEYS

pytestmark = pytest.mark.usefixtures("loopback")
AZURE_KEY = base64.b64encode(b"ambient").decode()


def sent(cloud, options):
    """All that the server is told during a listing and a read."""
    assert list_files(cloud.root, cloud.address | options)[0].read(0, 3) == b"abc"
    return "\n".join(f"{each.target} {each.headers} {each.body}" for each in cloud.requests)


@pytest.mark.parametrize("variable", ["AWS_SESSION_TOKEN", "AWS_TOKEN"])
@pytest.mark.parametrize("token", [None, "own-token"])
def test_given_keys_never_go_out_with_the_environments_token(monkeypatch, variable, token):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", variable):
        monkeypatch.setenv(name, "ambient")
    with Cloud("s3", {"a.txt": b"abc"}) as cloud:
        assert "ambient" not in sent(cloud, KEYS | {"token": token})
        assert {request.headers["X-Amz-Security-Token"] for request in cloud.requests} == {token}
        sent(cloud, {})
        assert cloud.requests[-1].headers["X-Amz-Security-Token"] == "ambient"
    assert os.environ[variable] == subprocess.getoutput(f"echo ${variable}") == "ambient"


@pytest.mark.parametrize("part", ["key", "secret", "token"])
def test_a_part_of_the_keys_is_not_completed_from_the_environment(monkeypatch, part):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "ambient")
    with Cloud("s3", {"a.txt": b"abc"}) as cloud:
        with pytest.raises(ChunkDataError, match=r"s3://box .*only a part.*Give both"):
            sent(cloud, {part: "own"})
        assert not cloud.requests


def test_given_keys_beat_those_of_a_named_profile(monkeypatch, tmp_path):
    keys = "aws_access_key_id=ambient\naws_secret_access_key=ambient\naws_session_token=ambient"
    (tmp_path / "config").write_text(f"[profile work]\nregion=eu-west-3\n{keys}")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    with Cloud("s3", {"a.txt": b"abc"}) as cloud:
        told = sent(cloud, KEYS | {"profile": "work"})
        assert "ambient" not in told and "/eu-west-3/s3/" in told


@pytest.mark.parametrize(
    ("variable", "value", "options", "proof"),
    [
        ("AZURE_STORAGE_TOKEN", "ambient", {"account_key": AZURE_KEY}, "SharedKey"),
        ("AZURE_STORAGE_TOKEN", "ambient", {"sas_token": "sig=own"}, "sig=own"),
        ("AZURE_STORAGE_ACCOUNT_KEY", AZURE_KEY, {"azure_storage_sas_key": "sig=own"}, "sig=own"),
    ],
)
def test_given_azure_credentials_beat_the_environments(
    monkeypatch, variable, value, options, proof
):
    monkeypatch.setenv(variable, value)
    with Cloud("az", {"a.txt": b"abc"}) as cloud:
        told = sent(cloud, options)
        assert proof in told and "ambient" not in told
        assert proof not in sent(cloud, {})[len(told) :]


@pytest.mark.parametrize("variable", ["GOOGLE_BEARER_TOKEN", "GOOGLE_SERVICE_ACCOUNT_KEY"])
def test_given_google_credentials_beat_the_environments(monkeypatch, tmp_path, variable):
    with Cloud("gs", {"a.txt": b"abc"}) as cloud:
        key = cloud.options["service_account_key"]
        monkeypatch.setenv(variable, key if variable.endswith("KEY") else "ambient")
        (tmp_path / "account").write_text(key)
        assert "ambient" not in sent(cloud, {"service_account": str(tmp_path / "account")})


def test_a_public_bucket_opens_whatever_service_account_names(monkeypatch):
    monkeypatch.setenv("SERVICE_ACCOUNT", "ambient@example.com")  # obstore takes it for a path
    monkeypatch.setattr(os, "unsetenv", unset := mock.Mock(wraps=os.unsetenv))
    with Cloud("gs", {"a.txt": b"abc"}) as cloud:
        assert "ambient" not in sent(cloud, {"skip_signature": True})
    assert not unset.called  # Other threads may be reading the environment.


def test_one_token_is_not_sent_to_two_services():
    with Cloud("az", {"a.txt": b"abc"}) as cloud:
        options = {"token": "dummy", "az": cloud.address, "hf": {"endpoint": cloud.url}}
        with pytest.raises(ChunkDataError, match=r"token .*each of az, hf.*under its name"):
            list_files([cloud.root, "hf://datasets/me/set"], options)
        assert not cloud.requests
