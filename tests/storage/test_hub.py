"""hf:// and tokenizers' files, against an imitation of the Hub on loopback."""

import hashlib
import json
import multiprocessing
import os
import pathlib
import pickle
import random
import re
import shutil
import time
from email.utils import formatdate
from math import inf
from types import SimpleNamespace
from urllib.parse import parse_qs, quote, urlencode

import pytest
import tokenizers
from huggingface_hub import HfApi, constants, file_download, hf_hub_download, hf_hub_url, utils

import chunkdata as cd
from chunkdata.errors import ChunkDataError, ChunkDataWarning
from chunkdata.storage.concurrency import overlapped
from chunkdata.storage.hub_answers import forget_old
from chunkdata.storage.listing import list_files
from chunkdata.tokenizing.tokenizer import Tokenizer
from tests.support.servers import Reply, Server, own_tls, serve_bytes

DATA = random.Random(0).randbytes(700_000)
SET = "hf://datasets/me/set"


class Hub:
    """The data set and the model "me/set".

    As on the Hub, listings come in pages, and downloads are sent on to a signed URL elsewhere,
    which is bound to the range that it was asked for with, if any.
    """

    def __init__(self):
        self.commits, self.branches, self.signature, self.page = {}, {}, "1", 1000
        self.api, self.downloads = Server(self._answer), Server(self._download)

    def commit(self, files, branch="main"):
        self.branches[branch] = f"{len(self.commits):040}"
        self.commits[self.branches[branch]] = files

    def _download(self, request):
        asked = request.headers["Range"]
        if (
            request.query["signature"] != self.signature
            or request.query.get("range", asked) != asked
        ):
            return Reply(403)
        _, commit, path = request.path.split("/", 2)
        return serve_bytes(request, self.commits[commit][path])

    def _resolve(self, request, commit, path):
        headers = {"X-Repo-Commit": commit}
        if (data := self.commits[commit].get(path)) is None:
            return Reply(404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        query = urlencode({"signature": self.signature, "range": request.headers["Range"] or ""})
        headers["Location"] = f"{self.downloads.url}/{commit}/{quote(path)}?{query}"
        headers["X-Linked-Etag"] = f'"{hashlib.sha256(data).hexdigest()}"'
        return Reply(302, headers=headers | {"X-Linked-Size": len(data)})

    def _answer(self, request):
        if match := re.fullmatch("(?:/datasets)?/me/set/resolve/([^/]+)/(.*)", request.path):
            return self._resolve(request, self.branches.get(match[1], match[1]), match[2])
        match = re.fullmatch("/api/datasets/me/set/([^/]+)/(.*)", request.path)
        if not match:
            return Reply(401, headers={"X-Error-Code": "RepoNotFound"})
        if match[1] == "revision":
            return as_json({"id": "me/set", "sha": self.branches[match[2]]})
        commit, _, folder = match[2].partition("/")
        items = self._items(self.commits[commit])
        if match[1] == "paths-info":
            paths = parse_qs(request.body.decode())["paths"]
            return as_json([item for item in items if item["path"] in paths])
        rest = ".+" if request.query["recursive"].lower() == "true" else "[^/]+"
        found = [i for i in items if re.fullmatch(f"{folder}/{rest}".lstrip("/"), i["path"])]
        if not found:
            return Reply(404, headers={"X-Error-Code": "EntryNotFound"})
        end = int(request.query.get("cursor", 0)) + self.page
        reply = as_json(found[end - self.page : end])
        if end < len(found):
            query = urlencode(request.query | {"cursor": end})
            reply.headers["Link"] = f'<{self.api.url}{quote(request.path)}?{query}>; rel="next"'
        return reply

    def _items(self, files):
        folders = {path[: slash.start()] for path in files for slash in re.finditer("/", path)}
        return [{"type": "directory", "path": path, "oid": "0"} for path in sorted(folders)] + [
            {"type": "file", "path": path, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for path, data in files.items()
        ]


def as_json(value):
    return Reply(200, json.dumps(value).encode(), {"Content-Type": "application/json"})


@pytest.fixture
def hub(loopback, monkeypatch, tmp_path):
    hub = Hub()
    hub.commit({"data/a.bin": DATA, "data/b c.bin": b"b", "README.md": b"", ".gitattributes": b""})
    # The library reads HF_ENDPOINT into these two constants when it is imported.
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.api.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", hub.api.url)
    # Its older releases copy one of them.
    monkeypatch.setattr(file_download, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setenv("HF_TOKEN", "dummy")
    assert hf_hub_url("me/set", "a").startswith(hub.api.url) and HfApi().endpoint == hub.api.url
    close_session = getattr(utils, "close_session", None) or utils.reset_sessions  # before 1.0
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
def test_a_hub_download_is_retried(hub, clock, fault):
    (file,) = list_files("hf://datasets/me/set/data/a.bin")
    hub.downloads.inject(fault)
    with pytest.warns(ChunkDataWarning, match=r"a.bin cannot be read.*Trying again"):
        assert file.read(0, 100_000) == DATA[:100_000]


def test_one_link_serves_every_range_of_every_thread(hub):
    (file,) = list_files(f"{SET}/data/a.bin")
    hub.api.requests.clear()
    parts = overlapped(lambda start: file.read(start, start + 20_000), range(0, len(DATA), 20_000))
    assert b"".join(parts) == DATA
    assert (len(hub.api.requests), len(hub.downloads.requests)) == (1, len(parts))


def test_a_file_that_the_hub_serves_itself_is_asked_for_with_the_token(hub):
    def serve(request):
        if "/resolve/" in request.path:
            return Reply(307, headers={"Location": "/api/resolve-cache/a.bin"})
        allowed = request.headers["Authorization"] == "Bearer dummy"
        return serve_bytes(request, DATA) if allowed else Reply(401)

    (file,) = list_files(f"{SET}/data/a.bin")
    hub.api.inject(serve, inf)
    assert file.read(5, 50) + file.read(50, 99) == DATA[5:99]


def test_many_folders_cost_a_few_calls_however_they_are_named(hub):
    names = [f"data/{number:02}/{name}" for number in range(100) for name in ("a.bin", "a.idx")]
    hub.commit(dict.fromkeys(names, b"x"))
    for paths in (
        f"{SET}/data/*/*.bin",
        f"{SET}/data/{{00..99}}/a.bin",
        [f"{SET}/{name}" for name in names[::2]],
        [f"{SET}/data/{number:02}/*.bin" for number in range(100)],
    ):
        hub.api.requests.clear()
        files = list_files(paths)
        assert [file.path for file in files] == [f"{SET}/{name}" for name in names[::2]]
        assert all(file.sibling("a.idx") and not file.sibling("index.json") for file in files)
        assert len(hub.api.requests) <= 4


def test_a_few_files_of_a_huge_repository_do_not_list_all_of_it(hub):
    hub.commit({f"{folder}/{name}.bin": b"x" for folder in range(8) for name in range(50)})
    hub.page = 4
    assert len(list_files([f"{SET}/{folder}/49.bin" for folder in range(8)])) == 8
    assert len(hub.api.requests) <= 1 + 2 * 8
    assert len(list_files(f"{SET}/3")) == 50
    shutil.rmtree(constants.HF_ASSETS_CACHE)
    hub.api.inject(Reply(404), when=lambda request: "cursor" in request.query)
    with pytest.raises(ChunkDataError, match="404"):
        list_files(f"{SET}/3")


@pytest.mark.parametrize("fault", [503, "silence"])
@pytest.mark.parametrize("call", ["revision", "paths-info", "tree", "cursor", "resolve"])
def test_every_call_is_retried_and_has_a_timeout(hub, clock, monkeypatch, call, fault):
    monkeypatch.setattr("chunkdata.storage.hub._STALL_SECONDS", 0.3 if fault == "silence" else 30)
    hub.page = 1
    hub.api.inject(fault, when=lambda request: call in request.target)
    with pytest.warns(ChunkDataWarning, match="Trying again"):
        assert [file.read(0, 1) for file in list_files(f"{SET}/data")] == [DATA[:1], b"b"]


@pytest.mark.filterwarnings("ignore::chunkdata.ChunkDataWarning")
def test_a_hub_that_is_untrusted_or_was_never_reached_is_not_waited_for(hub, clock, tmp_path):
    with Server(lambda request: Reply(404), own_tls(tmp_path)) as server:
        with pytest.raises(ChunkDataError, match=r"(?i)me/set.* cannot be read.*certificate"):
            list_files(SET, {"endpoint": server.url})
        assert clock.now == 0
    with pytest.raises(ChunkDataError, match="Gave up after"):
        list_files(SET, {"endpoint": server.url})
    assert 15 <= clock.now <= 30


@pytest.mark.parametrize("headers", [{"RateLimit": '"api";r=0;t=240'}, {"Retry-After": "240"}])
def test_a_rate_limit_is_waited_out_without_asking_again(hub, clock, headers):
    hub.api.inject(Reply(429, headers=headers), inf, lambda request: clock.now < 240)
    with pytest.warns(ChunkDataWarning, match="429"):
        assert len(list_files(SET)) == 3
    assert len(hub.api.requests) == 3


def limited(seconds):
    return Reply(429, headers={"RateLimit": f'"api";r=0;t={seconds}'})


@pytest.mark.filterwarnings("ignore::chunkdata.ChunkDataWarning")
@pytest.mark.parametrize("call", ["revision", "tree", "resolve"])
def test_a_ration_that_others_use_up_again_is_still_waited_for(hub, clock, call):
    hub.api.inject(limited(290), 4, lambda request: call in request.path)
    assert list_files(f"{SET}/data/a.bin")[0].read(0, 9) == DATA[:9]
    assert 4 * 290 < clock.now < 4 * 300


def test_a_wait_may_be_given_as_a_date(hub, clock):
    hub.api.inject(Reply(429, headers={"Retry-After": formatdate(time.time() + 200, usegmt=True)}))
    with pytest.warns(ChunkDataWarning, match="429"):
        list_files(SET)
    assert 190 < clock.now < 210


@pytest.mark.filterwarnings("ignore::chunkdata.ChunkDataWarning")
@pytest.mark.parametrize(("config", "seconds"), [({}, 1800), ({"retry_timeout": 100}, 0)])
def test_a_rate_limit_that_lasts_is_explained(hub, clock, config, seconds):
    hub.api.inject(limited(300), inf)
    with pytest.raises(ChunkDataError, match=r"me/set.*rate limit.*HF_TOKEN"):
        list_files(SET, {"retry_config": config})
    assert seconds <= clock.now <= seconds + 30


def calls(hub):
    return sorted(
        re.search("revision|tree|paths-info|resolve", r.path)[0] for r in hub.api.requests
    )


def test_one_call_answers_all_about_a_small_repository(hub):
    files = list_files([f"{SET}@{hub.branches['main']}/{path}" for path in ("README.md", "data")])
    assert len(files) == 3 and not any(file.sibling("index.json") for file in files)
    assert calls(hub) == ["tree"]


def test_named_files_of_a_large_repository_are_asked_for_together(hub):
    hub.page = 1
    assert len(list_files([f"{SET}/README.md", f"{SET}/data/a.bin", f"{SET}/data/b c.bin"])) == 3
    assert calls(hub) == ["paths-info", "revision", "tree"]


def be_a_rank():
    assert [file.read(0, 1) for file in list_files(f"{SET}/data")] == [DATA[:1], b"b"]


def test_eight_ranks_ask_as_often_as_one(hub, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "8")
    hub.api.inject(lambda request: time.sleep(0.2), inf)  # so that they all ask at once
    ranks = [multiprocessing.get_context("fork").Process(target=be_a_rank) for _ in range(8)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    assert [rank.exitcode for rank in ranks] == [0] * 8
    assert calls(hub) == ["resolve", "resolve", "revision", "tree"]


def test_a_later_job_sees_a_new_commit_and_clears_old_answers(hub, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "8")
    be_a_rank()
    folder = pathlib.Path(constants.HF_ASSETS_CACHE, "chunkdata")
    assert {path.stat().st_mode & 0o077 for path in [folder, *folder.glob("*.json")]} == {0}
    hub.commit({"new.bin": b"x"})
    later = time.time() + 61
    monkeypatch.setattr("chunkdata.storage.hub_answers.time", SimpleNamespace(time=lambda: later))
    assert [file.name for file in list_files(SET)] == ["new.bin"]
    (folder / "other").touch()
    later += 3600
    forget_old()
    assert os.listdir(folder) == ["other"]


def test_a_shared_link_that_has_expired_is_replaced(hub):
    first, second = (list_files(f"{SET}/data/a.bin")[0] for _ in range(2))
    for file, hub.signature in [(first, "1"), (second, "2"), (first, "3"), (second, "4")]:
        assert file.read(0, 9) == DATA[:9]


def test_answers_are_not_shared_with_another_token(hub):
    url = f"{SET}@{hub.branches['main']}"
    hub.api.inject(401, inf, lambda request: request.headers["Authorization"] != "Bearer dummy")
    list_files(url)
    with pytest.raises(ChunkDataError, match="401"):
        list_files(url, {"token": "other"})


def test_a_folder_of_answers_that_is_damaged_or_unusable_does_no_harm(hub):
    be_a_rank()
    folder = pathlib.Path(constants.HF_ASSETS_CACHE)
    for path in folder.rglob("*.json"):
        path.write_bytes(path.read_bytes()[:20])
    be_a_rank()
    shutil.rmtree(folder)
    folder.touch()
    be_a_rank()


@pytest.fixture
def model(hub, clock, monkeypatch, tmp_path):
    """Its EOS is 2, which only tokenizer_config.json tells."""
    words = {"a": 0, "<|endoftext|>": 1, "<end>": 2}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(words, []))
    tokenizer.add_special_tokens(list(words)[1:])
    settings = b'{"eos_token": "<end>"}'
    hub.commit({"tokenizer.json": tokenizer.to_str().encode(), "tokenizer_config.json": settings})
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    # The library's own retries pass on the test's clock too.
    quick = SimpleNamespace(**vars(time) | {"sleep": clock.pause})
    monkeypatch.setattr("huggingface_hub.utils._http.time", quick)
    return "me/set"


@pytest.mark.filterwarnings("ignore::chunkdata.ChunkDataWarning")
def test_a_fault_never_passes_for_a_missing_file_of_a_tokenizer(hub, clock, model):
    hub.api.inject(503, inf, lambda request: "_config" in request.path and clock.now < outage)
    outage = inf
    with pytest.raises(ChunkDataError, match=r"tokenizer_config\.json cannot be read.*503"):
        cd.Pretrain(model, 8)
    outage = clock.now + 60
    assert Tokenizer(model).eos_id == 2
    hub.api.inject(503, inf)
    assert Tokenizer(model).eos_id == 2  # The cache now knows which files there are.


@pytest.mark.filterwarnings("ignore:Not using the fast")
def test_offline_a_config_that_the_cache_knows_nothing_of_is_refused(model, monkeypatch):
    hf_hub_download(model, "tokenizer.json")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(cd.ChunkDataError, match=r"tokenizer_config\.json is not in the cache"):
        Tokenizer(model)


@pytest.mark.filterwarnings("ignore:Not using the fast")
def test_one_rank_asks_for_a_tokenizers_files(hub, model, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "8")
    assert Tokenizer(model).eos_id == 2
    hub.api.requests.clear()
    assert Tokenizer(model).eos_id == 2
    assert not hub.api.requests


@pytest.mark.filterwarnings("ignore::chunkdata.ChunkDataWarning")
def test_a_tokenizer_waits_out_a_rate_limit(hub, clock, model):
    hub.api.inject(limited(280), inf, lambda request: clock.now < 1600)
    assert Tokenizer(model).eos_id == 2
