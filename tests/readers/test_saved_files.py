"""Files and folders as people really save them."""

import gzip
import json
import pickle
import random

import pytest

import chunkdata as cd
from tests.readers.support import CODECS, WRITERS, random_rows, read, read_all, tar_bytes, write

ROWS = [{"id": str(number), "text": f"café {number}"} for number in range(5)]
TEXTS = {name: WRITERS[name](ROWS) for name in ("rows.jsonl", "array.json", "rows.csv")}
TEXTS = {name: (data.decode().replace("\r", ""), ROWS) for name, data in TEXTS.items()}
TEXTS["rows.txt"] = "café 1\ncafé 2\n", ["café 1", "café 2"]
SAVINGS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be with no mark": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "gzipped utf-16": lambda text: gzip.compress(text.encode("utf-16")),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n\n")).encode(),
    "no final newline": lambda text: text.rstrip().encode(),
}


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("name", TEXTS)
def test_any_way_of_saving_gives_the_clean_result(tmp_path, name, saving):
    text, expected = TEXTS[name]
    path = write(tmp_path, f"my [1] {name}".upper(), SAVINGS[saving](text))
    assert read(path, chunk_bytes=7) == read(tmp_path) == expected


@pytest.mark.parametrize("name", TEXTS)
def test_a_legacy_encoding_is_never_guessed_and_can_be_named(tmp_path, name):
    text, expected = TEXTS[name]
    path = write(tmp_path, name, text.replace("\\u00e9", "é").encode("cp1252"))
    with pytest.raises(cd.ChunkDataError, match=r"line \d.*not UTF-8.*encoding="):
        read(path)
    assert read(path, encoding="cp1252") == expected


@pytest.mark.parametrize("saving", ["crlf", "cr", "utf-16", "gzipped utf-16"])
def test_errors_name_the_right_line_however_the_file_is_saved(tmp_path, saving):
    text = '{"text": "\u0a0a"}\n\n' * 20 + "oops\n"
    with pytest.raises(cd.ChunkDataError, match=r"a\.jsonl, line 41\b"):
        read(write(tmp_path, "a.jsonl", SAVINGS[saving](text)), chunk_bytes=50)


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.txt"])
def test_files_with_marks_may_be_joined(tmp_path, name):
    text, expected = TEXTS[name]
    assert read(write(tmp_path, name, text.encode("utf-8-sig") * 2)) == expected * 2


def test_a_folder_of_mixed_formats_is_read_without_its_clutter(tmp_path):
    rows = random_rows(random.Random(0), 5)
    for number, (name, writer) in enumerate(WRITERS.items()):
        write(tmp_path, f"sub folder/{number}{name}", writer(rows))
    clutter = [
        *("README.md", "README_zh.md", "LICENSE", "_SUCCESS", "_metadata", "Thumbs.db"),
        *("dataset_info.json", "metadata.json", "SHA256SUMS", "prepare.py", "meta.pkl"),
        *("~$rows.csv", "__MACOSX/rows.csv"),
    ]
    for name in [*clutter, ".DS_Store", ".git/config"]:
        write(tmp_path, name, '{"text": "clutter"}')
    reader = cd.open_reader(tmp_path)
    assert read_all(reader) == rows * len(WRITERS)
    assert set(reader.ignored) == {str(tmp_path / name) for name in clutter}
    assert read(tmp_path / "metadata.json") == [{"text": "clutter"}]


@pytest.mark.parametrize("name", ["license_plates.txt", "readme.jsonl", "player_stats.json"])
def test_data_whose_name_resembles_clutter_is_read(tmp_path, name):
    for each in (name, "other.jsonl"):
        write(tmp_path, each, '{"text": "a"}')
    assert len(read(tmp_path)) == 2


@pytest.mark.parametrize(
    "name", ["a.jsonl.bak", "a.jsonl.tmp", "images/1.png", "NOTES.md", "metadata.csv"]
)
def test_leftovers_notes_and_media_beside_data_are_passed_over_with_a_warning(tmp_path, name):
    for each in ("a.jsonl", name):
        write(tmp_path, each, '{"text": "a"}')
    with pytest.warns(cd.ChunkDataWarning, match=name):
        assert read(tmp_path) == [{"text": "a"}]


def test_a_file_beside_its_compressed_copy_is_refused(tmp_path):
    paths = [write(tmp_path, "a.txt", "a"), write(tmp_path, "a.txt.gz", gzip.compress(b"a"))]
    with pytest.raises(cd.ChunkDataError, match="twice"):
        read(tmp_path)
    assert read(paths) == ["a", "a"]


def test_an_unknown_file_in_a_folder_asks_for_a_format(tmp_path):
    path = write(tmp_path, "train.en", "Hello.\n")
    with pytest.raises(cd.ChunkDataError, match=r"train\.en is in no known format.*format="):
        read(tmp_path)
    assert read(tmp_path, format="text") == read(path) == ["Hello."]


@pytest.mark.parametrize("name", ["rows.parquet", "rows.feather", "rows.arrow", "rows.jsonl.zst"])
@pytest.mark.parametrize("misnomer", ["data", "data.txt", "data.parquet.gzip"])
def test_content_outranks_the_name(tmp_path, name, misnomer):
    assert read(write(tmp_path, misnomer, WRITERS[name](ROWS))) == ROWS


@pytest.mark.parametrize("suffix", ["", *CODECS])
def test_webdataset_members_are_grouped_and_nothing_is_unpickled(tmp_path, suffix):
    long, pickled = "folder/" + "b" * 120, pickle.dumps([1])
    members = [
        *[("./a.TXT", "é".encode()), ("./._a.jpg", b"?"), ("./a.seg.png", b"\x89")],
        *[(f"{long}.json", b'{"x": 1}'), (f"{long}.cls", b"3"), (f"{long}.pyd", pickled)],
    ]
    data = CODECS.get(suffix, bytes)(tar_bytes(members))
    assert read(write(tmp_path, f"a.tar{suffix}", data)) == [
        {"__key__": "a", "txt": "é", "seg.png": b"\x89"},
        {"__key__": long, "json": {"x": 1}, "cls": 3, "pyd": pickled},
    ]


def test_raw_files_are_samples_of_path_and_bytes(tmp_path):
    paths = [write(tmp_path, name, name) for name in ("cat/1.JPG", "dog/2.wav")]
    write(tmp_path, "README.md", "Animals")
    assert read(tmp_path) == [{"path": str(path), "bytes": path.read_bytes()} for path in paths]
    write(tmp_path, "labels.csv", "a,b")
    assert read(tmp_path, format="raw")[-1]["bytes"] == b"a,b"


@pytest.mark.filterwarnings("error")
def test_a_folder_like_a_published_data_set_opens_with_no_options(tmp_path):
    """Files of many chunks, with nested rows, and with lines longer than detection's first look."""
    rng = random.Random(0)

    def texts(count, longest):
        return [row["text"] for row in random_rows(rng, count, longest)]

    tools = json.dumps([{"name": "add", "parameters": {"a": [1, 2]}}])
    files = {
        "chats.json": [
            {"conversations": [{"from": "human", "value": text}], "tools": tools}
            for text in texts(300, 600)
        ],
        "escaped.jsonl": [{"question": text, "answer": "#### 7"} for text in texts(300, 600)],
        "instructions.json": [{"instruction": text, "input": ""} for text in texts(300, 600)],
        "long.jsonl": [{"text": "é " * 20_000 + text} for text in texts(5, 600)],
        "wiki.txt": ["A " * 5000 + text.replace("\n", "") + "." for text in texts(20, 600)],
    }
    write(tmp_path, "README.md", "# A data set")
    for name, rows in files.items():
        lines = (json.dumps(row, ensure_ascii=name == "escaped.jsonl") for row in rows)
        content = {
            "json": json.dumps(rows, indent=2, ensure_ascii=False),
            "jsonl": "\n".join(lines),
            "txt": "\n\n".join(map(str, rows)),
        }
        assert read(write(tmp_path, name, content[name.partition(".")[2]] + "\n")) == rows
    assert read(tmp_path) == [row for rows in files.values() for row in rows]


@pytest.mark.parametrize(
    ("name", "rows"), [("state.json", 1), ("2024_stats.json", 1), ("events.log", 100_000)]
)
def test_a_file_that_may_be_data_is_not_passed_over_in_silence(tmp_path, name, rows):
    write(tmp_path, "city.json", '{"text": "a"}')
    write(tmp_path, name, '{"text": "b"}\n' * rows)
    with pytest.warns(cd.ChunkDataWarning, match=name):
        assert read(tmp_path) == [{"text": "a"}]


@pytest.mark.filterwarnings("error")
def test_plain_clutter_causes_no_warning(tmp_path):
    for name in ("train.jsonl", "latest.jsonl", "state.json", "run.log"):
        write(tmp_path, name, '{"text": "a"}')
    write(tmp_path, "tokenizer.json", " " * 2_000_000)
    assert len(read(tmp_path)) == 2


def test_a_tar_whose_samples_are_scattered_is_refused(tmp_path):
    members = [(name, b"1") for name in ("a.jpg", "b.jpg", "a.txt", "b.txt")]
    with pytest.raises(cd.ChunkDataError, match=r"members of a are not.*--sort=name"):
        read(write(tmp_path, "a.tar", tar_bytes(members)))
    # Joined shards may repeat whole samples' keys.
    assert len(read(write(tmp_path, "b.tar", tar_bytes(sorted(members) * 2)))) == 4


@pytest.mark.parametrize("encoding", ["utf-16", "utf-8"])
@pytest.mark.parametrize("names", [("instruction", "output"), ("Row id", "Text")])
def test_a_table_that_excel_saved_as_text_is_a_table(tmp_path, names, encoding):
    rows = [dict(zip(names, (str(n), f'two\n"lines" {n}'), strict=True)) for n in range(3)]
    path = write(tmp_path, "a.txt", WRITERS["rows.tsv"](rows).decode().encode(encoding))
    assert read(path) == read(tmp_path) == rows
    assert read(path, format="text")[0] == "\t".join(names)


@pytest.mark.parametrize("delimiter", ",;|")
def test_a_table_in_a_text_file_may_have_any_delimiter(tmp_path, delimiter):
    path = write(tmp_path, "a.txt", 'id,prompt,answer\r\n1,"a",b\r\n'.replace(",", delimiter))
    assert read(path) == [{"id": "1", "prompt": "a", "answer": "b"}]


@pytest.mark.parametrize(
    "text",
    [
        "Go.\tVa !\nHi.\tSalut.",
        "question\tWhy so?\nanswer\tSo.",
        "\ttext\n\tmore",
        "a\tb\n1\t2",
        "question, answer\nand, so on",
        "text,\nmore,",
    ],
)
def test_other_text_with_delimiters_stays_text(tmp_path, text):
    assert read(write(tmp_path, "a.txt", text)) == text.split("\n")


@pytest.mark.parametrize("name", ["a.warc.gz", "a.warc.wet", "a.wet.txt"])
def test_a_web_archive_is_refused_by_name(tmp_path, name):
    data = b"WARC/1.0\r\nWARC-Type: conversion\r\nContent-Length: 2\r\n\r\nHi\r\n\r\n"
    path = write(tmp_path, name, gzip.compress(data) if name.endswith(".gz") else data)
    for given in path, tmp_path:
        with pytest.raises(cd.ChunkDataError, match=f"{name} is a web archive"):
            read(given)
    assert read(path, format="text")[0] == "WARC/1.0"
