"""Writing rows in each format with its own library, and reading them back."""

import bz2
import csv
import gzip
import io
import json
import lzma
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import zstandard

import chunkdata as cd
from chunkdata.readers.needs import Needs
from chunkdata.storage.files import File
from chunkdata.tally import Tally

CODECS = {
    ".gz": gzip.compress,
    ".zst": zstandard.compress,
    ".bz2": bz2.compress,
    ".xz": lambda data: lzma.compress(data, preset=1),
}
AWKWARD = [
    '"',
    "\\",
    "\\\\",
    '\\"',
    "{",
    "]",
    "},",
    ",",
    "\n",
    "\u2028",
    "\x85",
    "é",
    "語",
    "😀",
    " ",
]


def random_rows(rng, count, longest=60):
    def text():
        length = rng.randint(0, rng.choice([5, longest]))
        return "x" + "".join(rng.choices([*AWKWARD, *"abcdef"], k=length))

    return [{"id": str(number), "text": text()} for number in range(count)]


def jsonl_bytes(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def csv_bytes(rows, **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, rows[0], **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode()


def parquet_bytes(rows, row_group_size=7, **options):
    sink = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), sink, row_group_size=row_group_size, **options)
    return sink.getvalue()


def arrow_bytes(rows, new=pa.ipc.new_file):
    sink, table = io.BytesIO(), pa.Table.from_pylist(rows)
    with new(sink, table.schema) as writer:
        writer.write_table(table, max_chunksize=7)
    return sink.getvalue()


def tar_bytes(members):
    sink = io.BytesIO()
    with tarfile.open(fileobj=sink, mode="w") as archive:
        for name, data in members:
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return sink.getvalue()


# By file name, all that give back the rows that they were given. The generic tests try each.
WRITERS = {
    "rows.jsonl": jsonl_bytes,
    "rows.jsonl.zst": lambda rows: zstandard.compress(jsonl_bytes(rows)),
    "array.json": lambda rows: json.dumps(rows, indent=2, ensure_ascii=False).encode(),
    "compact.json": lambda rows: json.dumps(rows).encode(),
    "objects.json": lambda rows: "\n".join(json.dumps(row, indent=1) for row in rows).encode(),
    "rows.csv": csv_bytes,
    "rows.tsv": lambda rows: csv_bytes(rows, delimiter="\t"),
    "rows.parquet": parquet_bytes,
    "rows.feather": arrow_bytes,
    "rows.arrow": lambda rows: arrow_bytes(rows, pa.ipc.new_stream),
}


def write(folder, name, data):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def read_all(reader):
    return [sample for index in range(len(reader)) for sample in reader(index)]


def read(paths, **options):
    return read_all(cd.open_reader(paths, **options))


def pieces_of(reader, **needs):
    return [piece for index in range(len(reader)) for piece in reader.pieces(index, Needs(**needs))]


def samples_of(pieces):
    return [
        piece.decoder.decode(record, Tally()) if piece.decoder else record
        for piece in pieces
        for record in piece.records
    ]


def record_reads(monkeypatch):
    """The name, start and length of each ranged read from now on."""
    reads, original = [], File.read

    def read_range(file, start, stop):
        data = original(file, start, stop)
        reads.append((file.name, start, len(data)))
        return data

    monkeypatch.setattr(File, "read", read_range)
    return reads
