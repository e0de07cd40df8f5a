"""Users' own file formats, against the samples that the files were written from."""

import csv
import gzip
import io
import random
import struct
from collections import Counter

import numpy as np
import pytest

import chunkdata as cd
from tests.readers.support import CODECS, pieces_of, read, write
from tests.support.data import NumberTokenizer, ids_of, numbered_documents, real_tokens
from tests.support.resume import (
    check_resize_chain,
    check_restore_at_every_step,
    count_units,
    plain,
    run_epoch,
)
from tests.support.s3 import bucket, s3_server  # noqa: F401

TEXTS = numbered_documents([1 + number % 7 for number in range(40)])


class Prefixed(cd.FileFormat):
    """Each record follows its length."""

    suffixes = (".rec",)

    def __init__(self, encoding="utf-8"):
        self.encoding = encoding

    def records(self, file):
        while header := file.read(4):
            (length,) = struct.unpack("<I", header)
            record = file.read(length)
            if len(record) < length:
                raise cd.BadSample("the file ends inside this record. Write it again.")
            yield record

    def decode(self, record):
        if not record:
            raise cd.BadSample("this record is empty. Remove it.", "empty")
        return record.decode(self.encoding)


def prefixed(texts):
    return b"".join(struct.pack("<I", len(text)) + text.encode() for text in texts)


def format_of(records):
    return type("Mine", (cd.FileFormat,), {"records": lambda self, file: records(file)})()


@pytest.fixture
def folder(tmp_path):
    for number, (suffix, compress) in enumerate({"": bytes, **CODECS}.items()):
        texts = TEXTS[8 * number : 8 * number + 8]
        write(tmp_path, f"data/{number}.REC{suffix}", compress(prefixed(texts)))
    return tmp_path / "data"


def loaders(paths, task=None, **options):
    return lambda size: cd.load(paths, task, format=Prefixed(), batch_size=size, **options)


def test_plain_and_compressed_files_give_their_records_in_pieces_of_any_size(folder):
    assert read(folder, format=Prefixed()) == TEXTS
    reader = cd.open_reader(f"{folder}/*", format=Prefixed())
    pieces = pieces_of(reader, piece_bytes=500)
    assert max(len(piece.records) for piece in pieces) == 3
    assert sum(piece.extent for piece in pieces) == reader.size


def test_a_bucket_gives_the_same_batches(folder, bucket):  # noqa: F811
    remote = loaders(bucket.upload(folder), storage_options=bucket.options)(4)
    assert list(remote) == list(loaders(folder)(4))


@pytest.mark.parametrize("options", [{}, {"cache_bytes": 1500}, {"streams": 3}], ids=str)
def test_it_resumes_at_every_step_and_on_other_ranks(folder, options):
    make_loader = loaders(folder, **options)
    check_restore_at_every_step(make_loader)
    check_resize_chain(make_loader, list, TEXTS, random.Random(0))


def test_with_streams_and_a_task_the_steps_are_the_same_on_any_ranks(folder):
    def steps(ranks):
        make_loader = loaders(folder, cd.Pretrain(NumberTokenizer(), 8), streams=4)
        by_rank, _ = run_epoch(make_loader, ranks, 6 // ranks)
        assert count_units(by_rank, real_tokens) == Counter(ids_of(TEXTS))
        return [count_units([step], real_tokens) for step in zip(*by_rank, strict=True)]

    assert steps(1) == steps(2) == steps(3)


def test_workers_give_the_same_batches_or_say_what_does_not_pickle(folder):
    task = cd.Pretrain(NumberTokenizer(), 8)
    with loaders(folder, task, num_workers=1)(4) as loader:
        assert plain(list(loader)) == plain(list(loaders(folder, task)(4)))
    local = format_of(lambda file: ["1 2"])
    with pytest.raises(cd.ChunkDataError, match=r"format Mine must pickle.*top level"):
        list(cd.load(folder, task, format=local, batch_size=4, num_workers=1))


def test_origins_name_the_file_and_the_record(folder):
    loader, files = loaders(folder, track_origins=True)(4), sorted(map(str, folder.iterdir()))
    for batch in loader:
        for text, (origin,) in zip(batch, loader.origins, strict=True):
            number, record = divmod(TEXTS.index(text), 8)
            assert origin == (files[number], "record", record)


def test_find_steps_takes_a_records_number(folder):
    make_loader = loaders(folder, streams=2)
    step = next(n for n, batch in enumerate(make_loader(4)) if TEXTS[11] in batch)
    assert cd.find_steps(make_loader(4), "1.REC.gz", 3).steps == [step]


def test_a_resume_follows_added_files_and_refuses_other_settings(folder):
    with loaders(folder)(4) as loader:
        seen, state = next(iter(loader)), loader.state_dict()
    other = cd.load(folder, format=Prefixed("ascii"), batch_size=4)
    with pytest.raises(cd.ChunkDataError, match="does not fit"):
        other.load_state_dict(state, adapt=True)
    write(folder, "new.rec", prefixed(["new"]))
    loader = loaders(folder)(4)
    loader.load_state_dict(state, adapt=True)
    assert count_units([[seen], loader], list) == Counter([*TEXTS, "new"])


def test_suffixes_choose_among_a_folders_files_but_not_among_named_ones(tmp_path):
    other = write(tmp_path, "b.dat", prefixed(["b"]))
    with pytest.raises(cd.ChunkDataError, match=r"Prefixed reads files that end in \.rec.*b\.dat"):
        read(tmp_path, format=Prefixed())
    assert read(other, format=Prefixed()) == ["b"]
    write(tmp_path, "README.md", "Notes")
    write(tmp_path, "a.rec", prefixed(["a"]))
    with pytest.warns(cd.ChunkDataWarning, match=r"not read: 1, such as .*b\.dat"):
        assert read(tmp_path, format=Prefixed()) == ["a"]
    assert read(tmp_path, format=format_of(lambda file: [file.read()[4:]])) == [b"a", b"b"]
    write(tmp_path, "a.rec.gz", gzip.compress(prefixed(["a"])))
    with pytest.raises(cd.ChunkDataError, match="come twice"):
        read(f"{tmp_path}/a*", format=Prefixed())


def test_the_file_is_an_ordinary_one_and_only_its_name_says_that_it_is_compressed(tmp_path):
    def records(file):
        yield {"name": file.name, "start": file.read(2), "at": file.tell()}
        yield from io.TextIOWrapper(file)

    path = write(tmp_path, "a.x.gz", gzip.compress("..é\nb".encode()))
    expected = [{"name": str(path), "start": b"..", "at": 2}, "é\n", "b"]
    assert read(path, format=format_of(records)) == expected
    data = path.read_bytes()
    assert read(write(tmp_path, "b.x", data), format=format_of(lambda f: [f.read()])) == [data]


def test_the_cache_weighs_what_records_hold(tmp_path):
    def records(file):
        for number in range(100):
            made.append(number)
            yield {"arrays": [np.zeros(100_000, np.uint8)]}

    made, path = [], write(tmp_path, "a.x", "x")
    next(iter(cd.open_dataset(path, format=format_of(records), cache_bytes="2MB")))
    assert 0 < len(made) < 30


def test_bad_records_and_damaged_files_are_named_or_counted(tmp_path):
    write(tmp_path, "a.rec", prefixed(["a", "", "c"]))
    cut = write(tmp_path, "b.rec", prefixed(["d", "eee"])[:-1])
    broken = write(tmp_path, "c.rec.gz", gzip.compress(prefixed(["f"]))[:-6])
    for name, message in [
        ("a.rec", r"a\.rec, record 1: this record is empty"),
        ("b.rec", r"b\.rec, record 1: the file ends inside"),
        ("c.rec.gz", r"c\.rec\.gz, near byte \d+: the gzip stream is cut"),
    ]:
        with pytest.raises(cd.ChunkDataError, match=message):
            list(loaders(tmp_path / name)(2))
    loader = loaders(tmp_path, on_error="skip")(2)
    with pytest.warns(cd.ChunkDataWarning):
        assert count_units([loader], list) == Counter("ac")
    lost = cut.stat().st_size + broken.stat().st_size
    assert loader.stats.left_out == {"empty": 1, "unreadable_bytes": lost}


@pytest.mark.parametrize(
    ("form", "message"),
    [
        (format_of(lambda file: (1 // n for n in (1, 0))), r"record 1: Mine\.records .*ZeroDiv"),
        (format_of(lambda file: file.read()), "returned bytes. Yield"),
        (format_of(lambda file: [object()]), "cannot tell the size of a object"),
        (format_of(lambda file: [file.seek(0)]), r"not seekable.*io\.BytesIO"),
        (format_of(lambda file: file.read().split(",")), r"gives bytes.*TextIOWrapper"),
        (format_of(csv.reader), r"gives bytes.*TextIOWrapper"),
        (format_of(lambda file: [len(1)]), r"'int' has no len\(\)$"),
        (format_of(lambda file: [file.fileno()]), "fileno$"),
        (format_of(open), "is open already"),
        (Prefixed("no such"), r"record 0: Prefixed\.decode failed with LookupError"),
    ],
)
def test_a_mistake_in_a_format_is_an_error_even_when_skipping(tmp_path, form, message):
    path = write(tmp_path, "a.rec", prefixed(["a"]))
    with pytest.raises(cd.ChunkDataError, match=rf"a\.rec.*{message}"):
        list(cd.load(path, format=form, batch_size=2, on_error="skip"))


def test_a_format_without_the_base_or_in_place_of_the_task_is_told_so(folder):
    with pytest.raises(ValueError, match="must derive from FileFormat"):
        cd.open_reader(folder, format=type("Mine", (), {"records": Prefixed.records})())
    with pytest.raises(ValueError, match="as format="):
        cd.open_dataset(write(folder, "a.txt", "a"), Prefixed())


def test_a_record_that_never_ends_is_stopped_early(tmp_path):
    def records(file):
        try:
            yield file.readline()
        finally:
            reached.append(file.tell())

    reached, path = [], write(tmp_path, "a.x.gz", gzip.compress(b"a" * 20_000_000))
    with pytest.raises(cd.ChunkDataError, match=r"a\.x\.gz, record 0.*max_record_bytes"):
        read(path, format=format_of(records), max_record_bytes="1MB")
    assert reached[0] < 2_000_000
    parts = format_of(lambda file: iter(lambda: file.read(500_000), b""))
    assert len(read(path, format=parts, max_record_bytes="1MB")) == 40


def test_wrong_arguments_are_refused_at_once(folder):
    with pytest.raises(TypeError, match=r"format=Prefixed\(\)"):
        cd.open_reader(folder, format=Prefixed)
    with pytest.raises(TypeError, match=r"\['encoding'\] are for built-in formats"):
        cd.open_reader(folder, format=Prefixed(), encoding="ascii")
    with pytest.raises(TypeError, match=r"Prefixed\.encoding cannot be compared.*_encoding"):
        cd.open_reader(folder, format=Prefixed(lambda: "utf-8"))
