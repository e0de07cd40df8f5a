import json
import math

import pytest

import chunkdata as cd
from tests.readers.support import jsonl_bytes, pieces_of, read, read_all, write

ROWS = [{"text": "one"}, {"text": "two", "tags": [{"a": None}]}, {"text": "three"}]
LINES = [json.dumps(row) for row in ROWS]
PRETTY = [json.dumps(row, indent=2) for row in ROWS]


@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "a.txt", "a.csv", "a"])
@pytest.mark.parametrize(
    "text",
    [
        "\n".join(LINES),
        "\n\n  " + "\n \n".join(LINES) + "\n\n",
        "".join(LINES),
        ",\n".join(LINES),
        "\n".join(PRETTY),
        json.dumps(ROWS),
        json.dumps(ROWS, indent=0) + "\n",
        "[" + ",\n".join(LINES) + "]",
        "[\n" + ",\n".join(LINES) + ",\n]",
    ],
)
def test_the_layout_of_json_is_found_by_content_whatever_the_name(tmp_path, name, text):
    assert read(write(tmp_path, name, text), chunk_bytes=20) == ROWS


@pytest.mark.parametrize("width", [3, 5000])
@pytest.mark.parametrize("count", [1, 3])
def test_lines_of_token_ids_are_records_and_not_an_array(tmp_path, width, count):
    rows = [list(range(width))] * count
    assert read(write(tmp_path, "a.jsonl", jsonl_bytes(rows))) == rows


def test_lines_that_are_long_lists_of_messages_are_records(tmp_path):
    rows = [[{"role": "user", "content": "hi " * 9000}]] * 2
    assert read(write(tmp_path, "a.jsonl", jsonl_bytes(rows))) == rows


@pytest.mark.parametrize("text", ["", "\n", "[]", " [ \n] "])
def test_an_empty_file_or_array_has_no_records(tmp_path, text):
    assert read(write(tmp_path, "a.json", text)) == []


def test_unicode_line_separators_stay_inside_strings(tmp_path):
    rows = [{"text": "a\u2028b\x85c\u2029d"}] * 2
    assert read(write(tmp_path, "a.jsonl", jsonl_bytes(rows)), chunk_bytes=5) == rows


def test_a_lone_surrogate_is_replaced_and_counted_and_nan_is_tolerated(tmp_path):
    path = write(tmp_path, "a.jsonl", '{"text": "a\\ud83db"}\n{"text": "c", "score": NaN}\n')
    with cd.load(path, batch_size=2, shuffle=False, collate_fn=list) as loader:
        [[first, second]] = list(loader)
        assert first == {"text": "a\ufffdb"}
        assert math.isnan(second["score"])
        assert loader.stats.changed == {"lone_surrogate": 1}


@pytest.mark.parametrize("layout", ["{}\n{}\n", "[{},\n{}]"])
def test_a_bad_record_is_named_by_file_and_line_or_skipped_and_counted(tmp_path, layout):
    path = write(tmp_path, "a.json", layout.format(LINES[0], '{"text": oops}'))
    with pytest.raises(cd.ChunkDataError, match=r"a\.json, line 2.*not valid JSON.*on_error"):
        read(path, chunk_bytes=10)
    options = {"batch_size": 4, "collate_fn": list, "on_error": "skip"}
    with pytest.warns(cd.ChunkDataWarning, match="oops"), cd.load(path, **options) as loader:
        assert list(loader) == [ROWS[:1]]
        assert loader.stats.left_out == {"bad_record": 1}


def test_a_bad_first_line_does_not_hide_that_the_file_is_jsonl(tmp_path):
    path = write(tmp_path, "a.jsonl", '{"text": "cut\n' + "\n".join(LINES))
    with pytest.warns(cd.ChunkDataWarning, match="bad_record"):
        assert read(path, on_error="skip") == ROWS


def test_records_of_an_array_know_their_lines(tmp_path):
    path = write(tmp_path, "a.json", "\n" + json.dumps([{"a": 1}] * 3, indent=2))
    pieces = pieces_of(cd.open_reader(path), piece_bytes=7)
    assert [line for piece in pieces for line in piece.positions] == [3, 6, 9]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (json.dumps(ROWS, indent=1)[:-1], "cut or corrupt"),
        ("\n".join(PRETTY)[:-1], "cut or corrupt"),
        ("\n".join(PRETTY) + "}", "closes nothing"),
        ('[\n{"text": "one},\n{"text": "two"}]', "line 2.*string is not closed"),
        (json.dumps(ROWS, indent=1) * 2, "more follows the end"),
    ],
)
def test_broken_structure_raises_even_when_skipping(tmp_path, text, cause):
    with pytest.raises(cd.ChunkDataError, match=rf"a\.json.*{cause}"):
        read(write(tmp_path, "a.json", text), on_error="skip")


def test_nesting_has_a_settable_limit(tmp_path):
    def nested(depth):
        return write(tmp_path, f"{depth}.jsonl", '{"a":' * depth + "1" + "}" * depth)

    assert len(read(nested(200))) == len(read(nested(201), max_nesting=201)) == 1
    for path in nested(201), nested(100_000):
        with pytest.raises(cd.ChunkDataError, match="max_nesting=200"):
            read(path)
        with pytest.raises(cd.ChunkDataError, match="max_nesting=200"):
            list(cd.load(path, batch_size=1, collate_fn=list))


def test_reader_classes_fix_the_format(tmp_path):
    path = write(tmp_path, "a.dat", "\n".join(LINES))
    assert read_all(cd.JsonlReader(path)) == ROWS
    assert read_all(cd.TextReader(path)) == LINES
