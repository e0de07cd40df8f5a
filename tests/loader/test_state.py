import gzip
import json
import shutil
from collections import Counter
from itertools import islice

import pytest
import torch
import torch.distributed.checkpoint as dcp

import chunkdata as cd
from chunkdata.storage.files import File
from tests.support.data import (
    NumberTokenizer,
    ids_of,
    numbered_documents,
    real_tokens,
    write_jsonl,
)
from tests.support.resume import count_units, plain, run_epoch

TEXTS = numbered_documents([3, 21, 6, 1, 9] * 8)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "data").mkdir()
    write_jsonl(tmp_path / "data" / "a.jsonl", [{"text": text} for text in TEXTS])
    return tmp_path / "data"


def packed(folder, batch_size=2, seq_len=8, tokenizer=None, **options):
    task = cd.Pretrain(tokenizer or NumberTokenizer(), seq_len)
    options = {"chunk_bytes": 100, "cache_bytes": 1000} | options
    return cd.load(folder, task, batch_size=batch_size, **options)


def state_after(loader, steps):
    list(islice(loader, steps))
    return loader.state_dict()


def resumed(loader, state, **options):
    loader.load_state_dict(state, **options)
    return loader


def train(loader, epochs=3):
    """The documented loop. Each batch with the state after it, and the states between epochs."""
    for epoch in range(loader.epoch, epochs):
        loader.dataset.reset(epoch)
        for batch in loader:
            yield plain(batch), loader.state_dict()
        yield "end of epoch", loader.state_dict()


def test_the_documented_loop_resumes_from_anywhere_in_three_epochs(folder):
    whole = list(train(packed(folder, 16)))
    for position, (_, state) in enumerate(whole):
        loader = resumed(resumed(packed(folder, 16), state), state)
        assert list(train(loader)) == whole[position + 1 :]


def test_the_last_step_leaves_nothing_and_the_end_of_the_loop_is_the_next_epoch(folder):
    *_, (_, at_last_step), (_, after_loop) = train(packed(folder), epochs=1)
    loader = resumed(packed(folder, 3), at_last_step)
    assert (loader.epoch, list(loader), loader.epoch) == (0, [], 1)
    loader = resumed(packed(folder), after_loop)
    assert (loader.epoch, loader.step) == (1, 0)


def test_the_restored_position_applies_once(folder):
    whole = plain(list(packed(folder)))
    loader = resumed(packed(folder), state_after(packed(folder), 5))
    assert (loader.step, plain(next(iter(loader)))) == (5, whole[5])
    assert plain(list(loader)) == whole[6:]


def test_resetting_to_another_epoch_forgets_the_restored_position(folder):
    loader = resumed(packed(folder), state_after(packed(folder), 5))
    loader.dataset.reset(1)
    assert count_units([loader], real_tokens) == Counter(ids_of(TEXTS))


def test_stats_survive_a_resize(folder):
    with (folder / "a.jsonl").open("a") as stream:
        stream.write("not json\n")

    def make_loader(batch_size):
        return packed(folder, batch_size, on_error="skip")

    with pytest.warns(cd.ChunkDataWarning, match="not valid JSON"):
        loader = resumed(make_loader(3), run_epoch(make_loader, 3, 1, steps=7)[1][-1])
        assert loader.stats.rows == 21
        list(loader)
    assert (loader.stats.samples, loader.stats.tokens) == (len(TEXTS), len(ids_of(TEXTS)))
    assert loader.stats.left_out == {"bad_record": 1}


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_the_state_goes_through_torch_load_and_distributed_checkpoint(folder, tmp_path):
    loader = packed(folder)
    state = state_after(loader, 3)
    torch.save(state, tmp_path / "state.pt")
    assert torch.load(tmp_path / "state.pt") == json.loads(json.dumps(state)) == state
    dcp.save({"loader": loader}, checkpoint_id=tmp_path / "dcp")
    fresh = packed(folder)
    dcp.load({"loader": fresh}, checkpoint_id=tmp_path / "dcp")
    assert plain(list(fresh)) == plain(list(packed(folder)))[3:]


def test_moved_data_resumes(folder, tmp_path):
    whole, state = plain(list(packed(folder))), state_after(packed(folder), 3)
    moved = shutil.move(folder, tmp_path / "elsewhere")
    assert plain(list(resumed(packed(moved), state))) == whole[3:]


class OtherTokenizer(NumberTokenizer):
    def encode(self, text):
        return super().encode(text)[::-1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seq_len": 9}, "seq_len is 8 in the state but 9 here"),
        ({"seed": 4}, "seed is 0 in the state but 4 here"),
        ({"tokenizer": OtherTokenizer()}, "tokenizer is '.*' in the state but '.*' here"),
        ({"chunk_bytes": 99}, "chunks of 100.* in the state but .*chunks of 99"),
        ({"cache_bytes": 999}, "cache is 1000 in the state but 999 here"),
    ],
)
def test_other_settings_are_refused_and_the_loader_stays_as_it_was(folder, options, message):
    loader = packed(folder, **options)
    batches = iter(loader)
    first, before = next(batches), loader.state_dict()
    with pytest.raises(cd.ChunkDataError, match=message):
        loader.load_state_dict(state_after(packed(folder), 3))
    assert loader.state_dict() == before
    assert plain([first, *batches]) == plain(list(packed(folder, **options)))


def test_changed_data_of_the_same_size_is_refused(folder):
    state, path = state_after(packed(folder), 3), folder / "a.jsonl"
    path.write_text(path.read_text().replace("150", "151"))
    with pytest.raises(cd.ChunkDataError, match=r"data is .* in the state but .* here"):
        packed(folder).load_state_dict(state)


def test_other_tensors_in_memory_are_refused():
    first, second = (
        cd.load(cd.SequenceReader(torch.full((9, 2), n)), batch_size=2) for n in (0, 1)
    )
    with pytest.raises(cd.ChunkDataError, match="data is '9 samples"):
        second.load_state_dict(first.state_dict())


def test_a_custom_reader_that_changed_is_caught_by_its_fingerprint_or_its_open_block():
    def loader_of(first, fingerprint=None):
        def reader(index):
            return list(range(first, first + 20))

        reader.fingerprint = fingerprint
        return cd.load(reader, batch_size=2, num_chunks=1)

    with pytest.raises(cd.ChunkDataError, match="data is 'a' in the state but 'b' here"):
        loader_of(0, lambda: "b").load_state_dict(state_after(loader_of(0, lambda: "a"), 2))
    state = state_after(loader_of(0), 2)
    with pytest.raises(cd.ChunkDataError, match=r"not the same now .* now check value .*, saved"):
        list(resumed(loader_of(100), state))
    with pytest.warns(cd.ChunkDataWarning, match="starts over"):
        assert len(list(resumed(loader_of(100), state, force_override_state_dict=True))) == 10


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state | {"format_version": 99}, "version 99, .* up to 3"),
        (lambda state: state | {"step": 4}, "damaged: its checksum is .* but should be"),
        (lambda state: state | {"position": state["position"][:-9]}, "damaged"),
        (lambda state: {"loader": state}, r"expected the keys .* found \['loader'\]"),
        (lambda state: None, "found NoneType"),
    ],
)
def test_a_damaged_or_newer_state_is_refused_even_by_force(folder, change, message):
    state = change(state_after(packed(folder), 3))
    with pytest.raises(cd.ChunkDataError, match=message):
        packed(folder).load_state_dict(state, force_override_state_dict=True)


def test_overriding_the_task_loses_nothing_and_overriding_the_seed_starts_over(folder):
    loader = packed(folder, streams=1)
    seen = count_units([islice(loader, 14)], real_tokens)
    with pytest.warns(cd.ChunkDataWarning, match="open block starts over"):
        longer = resumed(
            packed(folder, seq_len=12), loader.state_dict(), force_override_state_dict=True
        )
        rest = count_units([longer], real_tokens)
    assert set(seen + rest) == set(ids_of(TEXTS))
    assert rest.total() < len(ids_of(TEXTS)) - 100
    with pytest.warns(cd.ChunkDataWarning, match="epoch starts over"):
        other = resumed(packed(folder, seed=1), loader.state_dict(), force_override_state_dict=True)
    assert plain(list(other)) == plain(list(packed(folder, seed=1, streams=1)))


def test_a_state_inside_an_accumulation_group_needs_the_same_shape(folder):
    inside, between = (state_after(packed(folder, accumulation_steps=2), n) for n in (3, 4))
    with pytest.raises(cd.ChunkDataError, match="batch_size is 2 in the state but 3 here"):
        packed(folder, 3, accumulation_steps=2).load_state_dict(inside)
    with pytest.raises(cd.ChunkDataError, match="ranks is 1 in the state but 2 here"):
        run_epoch(lambda size: packed(folder, size, accumulation_steps=2), 2, 2, inside)
    loader = resumed(packed(folder, 3, accumulation_steps=3), between)
    assert [loader.ends_optimizer_step for _ in islice(loader, 3)] == [False, False, True]


def test_a_resume_at_90_percent_reads_only_what_is_open_or_unread(tmp_path, monkeypatch):
    path = write_jsonl(tmp_path / "a.jsonl", [f"{number:0200}" for number in range(10_000)])

    def make_loader():
        return cd.load(path, batch_size=100, chunk_bytes=20_000, cache_bytes=100_000)

    loader, sizes, read = resumed(make_loader(), state_after(make_loader(), 90)), [], File.read

    def counting(file, start, stop):
        sizes.append(stop - start)
        return read(file, start, stop)

    monkeypatch.setattr(File, "read", counting)
    assert len(list(loader)) == 10
    assert 0.1 < sum(sizes) / path.stat().st_size < 0.17


def test_a_resume_in_a_compressed_stream_tokenizes_only_from_the_open_block(tmp_path):
    class Counting(NumberTokenizer):
        calls = 0

        def encode(self, text):
            self.calls += 1
            return super().encode(text)

    rows = [{"text": text} for text in numbered_documents([7] * 2000)]
    path, tokenizer = write_jsonl(tmp_path / "a.jsonl.gz", rows, gzip.open), Counting()
    state = state_after(packed(path, 100, cache_bytes=5000), 18)
    loader = resumed(packed(path, 100, tokenizer=tokenizer, cache_bytes=5000), state)
    assert len(list(loader)) == 2
    assert 200 <= tokenizer.calls < 300
