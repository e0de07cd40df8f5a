"""A state of a release loads with no flag where a rule or a default has changed since."""

import gzip
import json
from collections import Counter
from itertools import islice

import pytest

import chunkdata as cd
from chunkdata.readers.files import FileReader
from chunkdata.readers.formats.json import JsonlFormat
from chunkdata.storage.listing import list_files
from tests.release import mended
from tests.release.mended import EOS, ids_of

RECORDS = json.loads(gzip.decompress(mended.FIXTURE.read_bytes()))
HOLDERS = pytest.mark.parametrize("holder", ["iterator", "streams=None", "streams=4"])


def resumed(dataset, holder, state):
    loader = iter(dataset) if holder == "iterator" else cd.ChunkLoader(dataset, 4)
    loader.load_state_dict(state)
    return loader


@HOLDERS
def test_a_window_whose_records_are_cut_otherwise_starts_over(tmp_path, holder):
    (dataset, everything), record = mended.datatrove(tmp_path), RECORDS[f"datatrove, {holder}"]
    loader = resumed(dataset, holder, record["state"])
    with pytest.warns(cd.ChunkDataWarning, match="earlier release.*maybe_repeated_records"):
        rest = ids_of(loader)
    assert set(rest) | set(record["seen"]) == everything
    assert len(set(rest)) == len(rest)
    if holder != "streams=4":  # whose four windows are all of the data
        assert len(rest) < len(everything)
    if holder != "iterator":
        documents = {(each - mended.FIRST) // 20 for each in set(rest) & set(record["seen"])}
        assert 0 < len(documents) <= loader.stats.changed["maybe_repeated_records"]


def test_a_file_that_has_another_format_now_loses_no_row(tmp_path):
    loader, record = mended.excel(tmp_path), RECORDS["excel"]
    loader.load_state_dict(record["state"])
    with pytest.warns(cd.ChunkDataWarning, match="earlier release"):
        rest = {str(row["answer"]) for batch in loader for row in batch}
    seen = {line.split()[1] for line in record["seen"]} - {"answer"}
    assert seen | rest == set(map(str, range(mended.LINES)))
    assert len(seen & rest) <= loader.stats.changed["maybe_repeated_records"]


def test_a_transform_that_drops_other_samples_is_still_refused(tmp_path):
    loader = mended.plain(tmp_path, transform=lambda row: row if row["n"] % 2 else None)
    loader.load_state_dict(RECORDS["plain"]["state"])
    with pytest.raises(cd.ChunkDataError, match="not the same now"):
        list(loader)


class Reversing(cd.Pretrain):
    def build(self, samples, context):
        return super().build(list(samples)[::-1], context)


@HOLDERS
def test_a_block_whose_rows_are_made_otherwise_starts_over(tmp_path, holder):
    (dataset, everything), record = mended.lines(tmp_path), RECORDS[f"lines, {holder}"]
    dataset.task = Reversing(None, 64, eos_token_id=EOS, pad_token_id=0)
    loader = resumed(dataset, holder, record["state"])
    loader = resumed(dataset, holder, loader.state_dict())  # saved again before any step
    with pytest.warns(cd.ChunkDataWarning, match="earlier release.*repeated_rows"):
        rest = ids_of(loader)
    assert set(rest) | set(record["seen"]) == everything
    assert len(set(rest)) == len(rest)
    if holder != "iterator":
        assert loader.stats.changed["repeated_rows"] == 200


def test_a_state_of_this_release_is_still_refused_for_other_rows(tmp_path):
    dataset, _ = mended.lines(tmp_path)
    loader = resumed(dataset, "loader", RECORDS["lines, streams=None"]["state"])
    next(iter(loader))
    state = loader.state_dict()
    dataset.task = Reversing(None, 64, eos_token_id=EOS, pad_token_id=0)
    with pytest.raises(cd.ChunkDataError, match="not the same now"):
        list(resumed(dataset, "loader", state))


class Shortening(cd.Pretrain):
    """Has an option that the release lacked, and whose default is not what that did."""

    released_defaults = cd.Pretrain.released_defaults | {"keep": 9}

    def __init__(self, keep=None):
        super().__init__(None, 64, eos_token_id=EOS, pad_token_id=0)
        self.keep = self.or_default("keep", keep, 5)

    def settings(self):
        return super().settings() | {"keep": self.keep}

    def build(self, samples, context):
        cut = [{"input_ids": list(each["input_ids"])[: self.keep]} for each in samples]
        return super().build(cut, context)


@HOLDERS
def test_an_unset_option_takes_the_state_s_value_until_the_epoch_ends(tmp_path, holder):
    (dataset, everything), record = mended.lines(tmp_path), RECORDS[f"lines, {holder}"]
    dataset.task = Shortening()
    loader = resumed(dataset, holder, record["state"])
    seen = record["seen"] + ids_of(islice(loader, 3))
    loader = resumed(dataset, holder, loader.state_dict())
    assert Counter(seen + ids_of(loader)) == Counter(everything)
    shortened = Counter(each for each in everything if (each - mended.FIRST) % 9 < 5)
    if holder == "iterator":
        assert Counter(ids_of(dataset)) == shortened
    else:
        assert Counter(ids_of(resumed(dataset, holder, loader.state_dict()))) == shortened
    dataset.task = Shortening(5)
    with pytest.raises(cd.ChunkDataError, match="keep"):
        resumed(dataset, holder, record["state"])


@pytest.mark.parametrize("adds_a_file", [False, True])
def test_a_reader_s_released_default_holds_until_the_epoch_ends(tmp_path, adds_a_file):
    class Whole(JsonlFormat):
        def count_parts(self, file, chunk_bytes):
            return 1

        def as_released(self):
            return released

    def write(name, numbers):
        (tmp_path / name).write_text("".join(f'{{"n": {n}}}\n' for n in numbers))

    def load(form):
        reader = FileReader([(file, form) for file in list_files(tmp_path)], 500)
        return cd.load(reader, batch_size=10, collate_fn=lambda rows: [row["n"] for row in rows])

    write("a.jsonl", range(300))
    file, detected = cd.open_reader(tmp_path).files[0]
    released = detected.of(file)
    today = object.__new__(Whole)
    vars(today).update(vars(released))
    old = load(released)
    seen = [n for batch in islice(old, 7) for n in batch]
    if adds_a_file:
        write("b.jsonl", range(300, 400))
    loader, fresh = load(today), load(today)
    loader.load_state_dict(old.state_dict(), adapt=adds_a_file)
    assert sorted(seen + [n for batch in loader for n in batch]) == [
        *range(300 + 100 * adds_a_file)
    ]
    fresh.dataset.reset(1)
    assert list(loader) == list(fresh)
