import gzip
import io
import pickle
import random
import tracemalloc
import zipfile

import pyarrow as pa
import pytest
import zstandard

import chunkdata as cd
from tests.readers.support import CODECS, WRITERS, random_rows, read, tar_bytes, write

ROWS = random_rows(random.Random(0), 30)
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"
NAMES = ["a.jsonl", "a.txt", "a.csv", "a.parquet", "a.json.gz", "a.bin", "a.tar", "a.jpg"]


@pytest.mark.parametrize("name", NAMES)
def test_a_git_lfs_pointer_is_named(tmp_path, name):
    with pytest.raises(cd.ChunkDataError, match=f"{name} is a Git LFS.*git lfs pull"):
        read(write(tmp_path, name, POINTER))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("page", ["\n<!DOCTYPE html><title>404", "<?xml version='1.0'?>\n<Error>"])
def test_an_error_page_is_named(tmp_path, name, page):
    path = write(tmp_path, name, page)
    with pytest.raises(cd.ChunkDataError, match=f"{name}(: this)? is an HTML or XML page"):
        read(path)
    assert read(path, format="text", document="file") == [page]
    assert read(path, format="raw")[0]["bytes"] == page.encode()


def test_pickles_and_zip_archives_are_refused(tmp_path):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as writer:
        writer.writestr("a.txt", "text")
    for name, data in [("pickle", pickle.dumps(ROWS)), ("zip", archive.getvalue())]:
        with pytest.raises(cd.ChunkDataError, match=f"is a {name}"):
            read(write(tmp_path, f"a.{name}", data))


@pytest.mark.parametrize("name", ["rows.parquet", "rows.feather", "rows.arrow", "array.json"])
def test_a_file_cut_anywhere_is_an_error(tmp_path, name):
    data = WRITERS[name](ROWS)
    for size in [*range(1, len(data), 97), len(data) - 8, len(data) - 1]:
        with pytest.raises(cd.ChunkDataError, match=name):
            read(write(tmp_path, name, data[:size]), on_error="skip")


def test_a_tar_cut_anywhere_or_with_a_corrupt_header_is_an_error(tmp_path):
    data = tar_bytes([(f"{number}.txt", b"text") for number in range(3)])
    damaged = [data[:size] for size in range(0, 3 * 1024 + 1, 256)]
    for each in [*damaged, data[:1024] + b"?" + data[1025:], data + data]:
        with pytest.raises(cd.ChunkDataError, match=r"a\.tar is cut or corrupt"):
            read(write(tmp_path, "a.tar", each))


@pytest.mark.parametrize("name", ["rows.parquet", "rows.feather", "rows.arrow"])
def test_a_corrupt_table_raises_no_other_kind_of_error(tmp_path, name):
    rng, data, errors = random.Random(0), WRITERS[name](ROWS), 0
    for number in range(40):
        at = rng.randrange(len(data) - 8)
        path = write(tmp_path, f"{number}{name}", data[:at] + b"\xf7" * 8 + data[at + 8 :])
        try:
            read(path)
        except cd.ChunkDataError as error:
            errors += path.name in str(error)
    assert errors > 15


def _peak_bytes_of_refusal(path, **options):
    tracemalloc.start()
    try:
        with pytest.raises(cd.ChunkDataError, match=rf"{path.name}.*max_record_bytes"):
            read(path, max_record_bytes="2MB", **options)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "start", "filler"),
    [
        ("a.jsonl", b'{"text": "', b"a"),
        ("a.json", b'[{"text": "', b"a"),
        ("a.json", b"[{}, ", b"["),
        ("a.json", b"[{}, ", b" "),
        ("a.txt", b"a", b"\n"),
        ("a.csv", b'text\n"', b"a" * 63 + b"\n"),
    ],
)
def test_a_bomb_of_10_gb_is_refused_in_little_memory(tmp_path, name, start, filler):
    frame = zstandard.compress(filler * ((1 << 24) // len(filler)))
    path = write(tmp_path, f"{name}.zst", zstandard.compress(start) + frame * 600)
    assert _peak_bytes_of_refusal(path) < 64 << 20


@pytest.mark.parametrize("suffix", CODECS)
def test_each_codec_expands_only_as_far_as_it_is_read(tmp_path, suffix):
    path = write(tmp_path, f"a.txt{suffix}", CODECS[suffix](b"a" * (40 << 20)))
    assert _peak_bytes_of_refusal(path) < 20 << 20


@pytest.mark.parametrize("options", [{}, {"document": "file"}, {"format": "raw"}])
def test_a_line_of_10_gb_is_refused_in_little_memory(tmp_path, options):
    path = write(tmp_path, "a.txt", "a" * 5000)
    with path.open("r+b") as stream:
        stream.truncate(10**10)
    assert _peak_bytes_of_refusal(path, **options) < 16 << 20


@pytest.mark.parametrize("name", [*WRITERS, "a.tar"])
def test_the_record_limit_is_settable_for_each_format(tmp_path, name):
    rows = [{"id": "0", "text": "a" * 5000}]
    data = WRITERS[name](rows) if name in WRITERS else tar_bytes([("a.jpg", bytes(5000))])
    path = write(tmp_path, name, data)
    assert len(read(path, max_record_bytes=6000)) == 1
    with pytest.raises(cd.ChunkDataError, match="max_record_bytes"):
        read(path, max_record_bytes=4000)


def test_a_table_compressed_as_a_whole_says_what_to_do(tmp_path):
    with pytest.raises(cd.ChunkDataError, match="Decompress it"):
        read(write(tmp_path, "a.parquet.gz", gzip.compress(WRITERS["rows.parquet"](ROWS))))


@pytest.mark.parametrize(
    "option",
    [
        {"format": "xml"},
        {"document": "page"},
        {"dtype": "float32"},
        {"encoding": "klingon"},
        {"delimiter": "::"},
        {"column_names": "text"},
        {"max_record_bytes": "lots"},
        {"chunk_bytes": 0},
        {"on_error": "ignore"},
    ],
)
def test_an_impossible_option_is_named(tmp_path, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        read(write(tmp_path, "a.txt", "a"), **option)


def test_a_misspelt_option_is_named_with_the_real_ones(tmp_path):
    with pytest.raises(TypeError, match=r"'delimeter'.*delimiter"):
        read(write(tmp_path, "a.txt", "a"), delimeter=";")


def test_an_arrow_stream_cut_between_two_batches_is_an_error(tmp_path):
    sink, table, ends = io.BytesIO(), pa.Table.from_pylist(ROWS), []
    with pa.ipc.new_stream(sink, table.schema) as writer:
        for _ in range(3):
            writer.write_table(table)
            ends.append(sink.tell())
    for end in ends:
        with pytest.raises(cd.ChunkDataError, match="no end marker"):
            read(write(tmp_path, "a.arrow", sink.getvalue()[:end]))


LONG = "a" * 5000
OBJECT = f'{{"a": "{LONG[9:]}"}}'
EXACTLY_5000_BYTES = {
    "a.txt": f"b\n{LONG}\nc\n",
    "crlf.txt": f"b\r\n{LONG}\r\nc",
    "paragraphs.txt": f"b\n\n{LONG}\r\n \r\n\r\nc",
    "a.txt.gz": gzip.compress(f"b\n{LONG}\nc\n".encode()),
    "a.jsonl": f"{{}}\n{OBJECT}\r\n{{}}\n",
    "a.json": f"[\n  {{}},\n  {{}},\n  {OBJECT}\n]",
    "a.csv": f"text\r\nb\r\n{LONG}\r\nc\r\n",
    "a.tar": tar_bytes([("a.x", b"b"), ("b.x", bytes(4000)), ("b.y", bytes(1000)), ("c.x", b"")]),
    "a.parquet": WRITERS["rows.parquet"]([{"text": LONG}] * 3),
    "a.arrow": WRITERS["rows.arrow"]([{"text": LONG}] * 3),
}


@pytest.mark.parametrize("name", EXACTLY_5000_BYTES)
def test_a_record_of_exactly_the_limit_passes_and_one_more_byte_does_not(tmp_path, name):
    path = write(tmp_path, name, EXACTLY_5000_BYTES[name])
    options = {"document": "paragraph"} if "paragraph" in name else {}
    for chunk_bytes in 3, 10**6:
        assert len(read(path, max_record_bytes=5000, chunk_bytes=chunk_bytes, **options)) == 3
        with pytest.raises(cd.ChunkDataError, match="longer than 4999 bytes"):
            read(path, max_record_bytes=4999, chunk_bytes=chunk_bytes, **options)


@pytest.mark.parametrize("innermost", ["[]", "{}", "[1]", '{"a": null}'])
def test_exactly_max_nesting_levels_pass(tmp_path, innermost):
    def nested(levels):
        return write(tmp_path, "a.jsonl", '{"a": ' * (levels - 1) + innermost + "}" * (levels - 1))

    assert len(read(nested(200))) == len(list(cd.open_dataset(nested(200)))) == 1
    for consume in read, lambda path: list(cd.open_dataset(path)):
        with pytest.raises(cd.ChunkDataError, match="max_nesting=200"):
            consume(nested(201))


def test_a_shards_own_metadata_is_no_sample(tmp_path):
    names = "__meta__", "./__meta__/a.json", "a.txt", "__meta__.json", "a.cls", "__b.txt"
    path = write(tmp_path, "a.tar", tar_bytes([(name, b"1") for name in names]))
    assert read(path) == [{"__key__": "a", "txt": "1", "cls": 1}, {"__key__": "__b", "txt": "1"}]
