"""A format needs one file and one line: the steps of CONTRIBUTING.md, on a copy of the package."""

import gzip
import json
import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import chunkdata as cd
from chunkdata.cli.main import main
from chunkdata.readers.formats.registry import FORMATS

ROOT = Path(__file__).parents[2]
ROWS = [{"input_ids": [number] * 5} for number in range(1, 9)]
# Files of these would be passed over as clutter, or refused, if they had no format.
OTHERS = """
from chunkdata.readers.delimited import DelimitedFormat
from chunkdata.readers.formats.text import TextDecoder

class LogFormat(DelimitedFormat):
    name, suffixes, decoder = "log", (".log",), TextDecoder("line")

class WarcFormat(LogFormat):
    name, suffixes, magic = "warc", (), rb"WARC/"
"""


def test_each_format_has_suffixes_of_its_own_and_a_row_in_the_manual():
    suffixes = Counter(suffix for form in FORMATS.values() for suffix in form.suffixes)
    assert set(suffixes.values()) == {1}
    assert all(re.fullmatch(r"\.[a-z0-9_-]+", suffix) for suffix in suffixes)
    page = (ROOT / "docs" / "readers.md").read_text("utf-8")
    assert [name for name in FORMATS if f'\n| `"{name}"` |' not in page] == []


def test_the_steps_for_contributors_add_a_format(tmp_path):
    steps = (ROOT / "CONTRIBUTING.md").read_text("utf-8").partition("## Add a format")[2]
    path, source = re.search(r"such as `(.*?)`:\s+```python\n(.*?)```", steps, re.DOTALL).groups()
    line, name, registry = re.search(r"Add the line `(.*?)` to `(.*?)` in `(.*?)`", steps).groups()
    shutil.copytree(ROOT / "chunkdata", tmp_path / "chunkdata")
    (tmp_path / path).write_text(source)
    (tmp_path / path).with_name("others.py").write_text(OTHERS)
    lines = f'{name} = ({line} "others:LogFormat", "others:WarcFormat",'
    (tmp_path / registry).write_text((ROOT / registry).read_text().replace(f"{name} = (", lines))

    command = [sys.executable, shutil.copy(__file__, tmp_path)]  # which imports the copy
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "frames+gzip: 1 file" in done.stdout


def use_the_added_formats():
    def read(path, **options):
        return list(cd.open_dataset(path, shuffle=False, **options))

    records = [json.dumps(row).encode() for row in ROWS]
    data = b"FRAMES\x01" + b"".join(len(each).to_bytes(4, "little") + each for each in records)
    Path("data").mkdir()
    Path("data/a.frames").write_bytes(data)
    Path("data/b.frames.gz").write_bytes(gzip.compress(data))
    Path("data/c").write_bytes(data)
    Path("data/d.log").write_text("one\ntwo\n", "utf-16")
    Path("data/e.txt").write_text("WARC/1.0\n")
    Path("data/run.yaml").write_text("no: data")
    assert read("data") == [*ROWS * 3, "one", "two", "WARC/1.0"]

    Path("wrong.frames").write_text("text\n")
    for path, options in ("wrong.frames", {}), ("data/d.log", {"format": "frames"}):
        with pytest.raises(cd.ChunkDataError, match="does not begin with FRAMES"):
            read(path, **options)
    Path("cut.frames").write_bytes(data[:-1])
    with pytest.raises(cd.ChunkDataError, match="ends within record 7"):
        read("cut.frames")
    Path("unknown").write_bytes(b"\0\1\2\3" * 9)
    with pytest.raises(cd.ChunkDataError, match=r"no known format.*frames"):
        read("unknown")

    Path("recipe.yaml").write_text(
        "task: {name: pretrain, seq_len: 48, eos_token_id: 0}\n"
        "sources: {only: {paths: data/c, format: frames}}\n"
    )
    batch = next(iter(cd.load_recipe("recipe.yaml", batch_size=1)))
    assert set(batch["input_ids"][0].tolist()) == set(range(9))
    assert main(["inspect", "data/b.frames.gz", "--format", "frames"]) == 0


if __name__ == "__main__":
    use_the_added_formats()
