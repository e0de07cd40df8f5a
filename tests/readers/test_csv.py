import csv
import gzip

import pytest

import chunkdata as cd
from tests.readers.support import csv_bytes, pieces_of, read, samples_of, write

ROWS = [{"id": "1", "text": "a, b; c"}, {"id": "2", "text": "d\ne"}, {"id": "3", "text": "f"}]
PLAIN = csv_bytes(ROWS, lineterminator="\n").decode()


def test_cells_stay_text(tmp_path):
    cells = ["null", "NA", "", "007", "1e3", "true", "two\nlines", " padded ", "x" * 200_000]
    rows = [{"id": str(number), "text": cell} for number, cell in enumerate(cells)]
    assert read(write(tmp_path, "a.csv", csv_bytes(rows))) == rows


@pytest.mark.parametrize("delimiter", ",;\t|")
def test_the_delimiter_is_found(tmp_path, delimiter):
    assert read(write(tmp_path, "a.csv", csv_bytes(ROWS, delimiter=delimiter))) == ROWS


@pytest.mark.parametrize(
    "text",
    [
        csv_bytes(ROWS, lineterminator="\r", quoting=csv.QUOTE_ALL),
        'id, text\n1, "a, b; c"\n2, "d\ne"\n3, f\n',
        "sep=,\n" + PLAIN,
        "\n\n" + PLAIN + ",\n\n",
        PLAIN.replace("id,text", " id , text"),
        'id,text,,\n1,"a, b; c",,\n2,"d\ne",,\n3,f,,\n',
    ],
)
def test_what_spreadsheets_add_is_passed_over(tmp_path, text):
    assert read(write(tmp_path, "a.csv", text)) == ROWS


@pytest.mark.parametrize("title", ["Export of May\n", "Export of May,\n,\n", "Export\nof May\n\n"])
def test_a_title_above_the_header_is_passed_over_with_a_warning(tmp_path, title):
    path = write(tmp_path, "a.csv", title + PLAIN)
    with pytest.warns(cd.ChunkDataWarning, match="'Export.*for a title.*skip_rows"):
        assert read(path) == ROWS
    assert read(path, skip_rows=title.count("\n")) == ROWS


@pytest.mark.parametrize("delimiter", ";\t|")
def test_a_comma_in_every_row_does_not_make_the_header_a_title(tmp_path, delimiter):
    rows = [{"id": str(number), "text": "Well, yes"} for number in range(4)]
    assert read(write(tmp_path, "a.csv", csv_bytes(rows, delimiter=delimiter))) == rows


def test_one_column_with_bare_commas_is_not_taken_for_a_titled_table(tmp_path):
    path = write(tmp_path, "a.csv", "text\nWell, yes.\nNo, never.\nOh, I see.\n")
    with pytest.raises(cd.ChunkDataError, match=r"line 2.*2 cells.*delimiter="):
        read(path)
    assert read(path, delimiter="\t")[0] == {"text": "Well, yes."}


def test_a_column_in_another_case_serves_a_task_and_is_otherwise_unchanged(tmp_path):
    reader = cd.open_reader(write(tmp_path, "a.csv", "ID,Text\n1,a\n"))
    assert reader(0) == [{"ID": "1", "Text": "a"}]
    assert samples_of(pieces_of(reader, columns={"text"})) == [{"ID": "1", "text": "a"}]


def test_a_file_with_no_header_takes_column_names(tmp_path):
    path = write(tmp_path, "a.csv", PLAIN.partition("\n")[2])
    assert read(path, column_names=["id", "text"]) == ROWS
    with pytest.raises(cd.ChunkDataError, match=r"no header.*column_names"):
        read(path)


@pytest.mark.parametrize("name", ["a.tab.csv", "a.tsv.csv.gz", "a.csv.tsv", "a.TSV.gz"])
def test_only_the_last_suffix_decides_between_commas_and_tabs(tmp_path, name):
    data = b"a,b\tc\n1,2\t3\n"
    path = write(tmp_path, name, gzip.compress(data) if name.endswith("gz") else data)
    by_commas = name.removesuffix(".gz").endswith("csv")
    assert read(path) == [{"a": "1", "b\tc": "2\t3"} if by_commas else {"a,b": "1,2", "c": "3"}]


def test_tsv_with_no_quoting_keeps_its_quotes(tmp_path):
    path = write(tmp_path, "a.tsv", 'id\ttext\n1\t"Hi," she said\n2\t"Bye"\n')
    assert [row["text"] for row in read(path)] == ['"Hi," she said', '"Bye"']


def test_quotes_inside_early_cells_show_that_tsv_has_no_quoting(tmp_path):
    path = write(tmp_path, "a.tsv", "id\ttext\n" + '1\tShe said "hi"\n' * 5000 + '2\t"Bye"\n')
    assert read(path)[-1]["text"] == '"Bye"'
    assert read(path, quoted=True)[-1]["text"] == "Bye"


def test_a_ragged_row_is_named_or_skipped(tmp_path):
    path = write(tmp_path, "a.csv", PLAIN + "4,g,h\n")
    with pytest.raises(cd.ChunkDataError, match=r"a\.csv, line 6: the row has 3 cells"):
        read(path)
    with pytest.warns(cd.ChunkDataWarning, match="bad_record"):
        assert read(path, on_error="skip") == ROWS


@pytest.mark.parametrize(
    ("text", "cause"), [(PLAIN + '4,"cut', "line 6.*quoted=False"), ("a,a\n1,2\n", "column_names")]
)
def test_an_open_quote_or_repeated_name_raises(tmp_path, text, cause):
    with pytest.raises(cd.ChunkDataError, match=cause):
        read(write(tmp_path, "a.csv", text))


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r\r\n"])
@pytest.mark.parametrize("quoted", [None, False, True])
@pytest.mark.parametrize(("name", "delimiter"), [("a.tsv", "\t"), ("a.csv", ",")])
def test_a_carriage_return_within_a_line_is_text(tmp_path, name, delimiter, quoted, end):
    rows = [("id", "text"), ("1", "Left \r right"), ("2\r", "\r\rx"), ("3", "Plain")]
    path = write(tmp_path, name, "".join(delimiter.join(row) + end for row in rows))
    assert read(path, quoted=quoted) == [{"id": id, "text": text} for id, text in rows[1:]]
