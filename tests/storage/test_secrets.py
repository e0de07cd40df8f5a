"""Credentials go only where they were meant to, and are never a mixture."""

import base64
import os
import subprocess
from math import inf
from unittest import mock

import pytest

from chunkdata.errors import ChunkDataError
from chunkdata.storage.listing import list_files
from tests.storage.clouds import Cloud
from tests.support.s3 import KEYS
from tests.support.servers import Reply, Server, own_tls, serve_bytes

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


def test_a_given_web_identity_beats_the_environments_keys(monkeypatch, tmp_path):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"):
        monkeypatch.setenv(name, "ambient")
    (tmp_path / "identity").write_text("own-identity")
    keys = b"""<Response><AssumeRoleWithWebIdentityResult><Credentials>
        <AccessKeyId>traded</AccessKeyId><SecretAccessKey>dummy</SecretAccessKey>
        <SessionToken>dummy</SessionToken><Expiration>2999-01-01T00:00:00Z</Expiration>
        </Credentials></AssumeRoleWithWebIdentityResult></Response>"""
    sts = Server(lambda request: Reply(200, keys), own_tls(tmp_path))
    with sts, Cloud("s3", {"a.txt": b"abc"}) as cloud:
        options = {"web_identity_token_file": str(tmp_path / "identity"), "role_arn": "dummy"}
        options |= {"endpoint_url_sts": sts.url, "verify": str(tmp_path / "certificate")}
        told = sent(cloud, options)
        assert "Credential=traded/" in told and "ambient" not in told and "own-" not in told
        assert "own-identity" in sts.requests[0].target
        cloud.objects["odd//a.txt"] = b"abc"
        with pytest.raises(ChunkDataError, match="other credentials than web_identity_token_file"):
            sent(cloud, options)


def test_a_provider_that_cannot_reach_the_helper_names_the_variable_to_unset(monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", "")
    with Cloud("s3", {}) as cloud:
        monkeypatch.setenv("AWS_ENDPOINT_URL", cloud.url)
        with pytest.raises(ChunkDataError, match=r"must pickle.*unset AWS_ENDPOINT_URL_S3"):
            list_files(cloud.root, {"credential_provider": lambda: KEYS})


@pytest.mark.parametrize(
    ("variable", "value", "options", "proof"),
    [
        ("AZURE_STORAGE_TOKEN", "ambient", {"account_key": AZURE_KEY}, "SharedKey"),
        ("AZURE_STORAGE_TOKEN", "ambient", {"sas_token": "sig=own"}, "sig=own"),
        ("AZURE_STORAGE_ACCOUNT_KEY", AZURE_KEY, {"azure_storage_sas_key": "sig=own"}, "sig=own"),
        (
            "AZURE_STORAGE_TOKEN",
            "ambient",
            {"sas_key": "sig=own", "credential_type": "auto"},
            "own",
        ),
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


@pytest.mark.parametrize("kind", ["client_secret", "federated_token_file", "credential_provider"])
def test_a_given_azure_identity_beats_all_of_the_environments(monkeypatch, tmp_path, kind):
    for name in ("own", "ambient"):
        (tmp_path / name).write_text(f"{name}-secret")
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", AZURE_KEY)
    monkeypatch.setenv("AZURE_CREDENTIAL_TYPE", "access_key")
    monkeypatch.setenv("AZURE_CLIENT_SECRET", "ambient-secret")
    monkeypatch.setenv("AZURE_FEDERATED_TOKEN_FILE", str(tmp_path / "ambient"))
    own = {
        "client_secret": "own-secret",
        "federated_token_file": str(tmp_path / "own"),
        "credential_provider": lambda: {"token": "traded", "expires_at": None},
    }
    with Cloud("az", {"a.txt": b"abc"}) as cloud:
        token = Reply(200, b'{"access_token": "traded", "expires_in": 3600}')
        cloud.inject(token, inf, lambda r: r.path.endswith("/token") and b"own-secret" in r.body)
        login = {"client_id": "dummy", "tenant_id": "dummy", "authority_host": cloud.url}
        told = sent(cloud, login | {kind: own[kind]})
        assert "Bearer traded" in told and "ambient" not in told and "SharedKey" not in told


@pytest.mark.parametrize("place", ["option", "variable"])
def test_a_sas_token_for_azures_emulator_beats_the_environments_key(monkeypatch, place):
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", AZURE_KEY)
    options = {"sas_token": "sig=own"}
    if place == "option":
        options["use_emulator"] = True
    else:
        monkeypatch.setenv("AZURE_STORAGE_USE_EMULATOR", "true")
    with Server(lambda request: serve_bytes(request, b"abc")) as emulator:
        monkeypatch.setenv("AZURITE_BLOB_STORAGE_URL", emulator.url)
        assert list_files("az://box/a.txt", options)[0].read(0, 3) == b"abc"
        assert all(r.query["sig"] and not r.headers["Authorization"] for r in emulator.requests)


@pytest.mark.parametrize("variable", ["GOOGLE_BEARER_TOKEN", "GOOGLE_SERVICE_ACCOUNT_KEY"])
def test_given_google_credentials_beat_the_environments(monkeypatch, tmp_path, variable):
    with Cloud("gs", {"a.txt": b"abc"}) as cloud:
        key = cloud.options["service_account_key"]
        monkeypatch.setenv(variable, key if variable.endswith("KEY") else "ambient")
        (tmp_path / "account").write_text(key)
        assert "ambient" not in sent(cloud, {"service_account": str(tmp_path / "account")})


@pytest.mark.parametrize(
    "variable",
    [
        "SERVICE_ACCOUNT",
        "GOOGLE_SERVICE_ACCOUNT_KEY",
        "GOOGLE_APPLICATION_CREDENTIALS",
        "GOOGLE_BEARER_TOKEN",
    ],
)
def test_a_google_provider_needs_nothing_of_the_environments_account(monkeypatch, variable):
    monkeypatch.setenv(variable, "ambient@example.com")
    with Cloud("gs", {"a.txt": b"abc"}) as cloud:
        told = sent(cloud, {"credential_provider": lambda: {"token": "own", "expires_at": None}})
        assert "Bearer own" in told and "ambient" not in told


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
