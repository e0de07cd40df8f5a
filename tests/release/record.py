"""Records tests/fixtures/release-v1/. It must run against the package of commit 0db0407.

    git worktree add /tmp/release 0db0407
    cp -r tests/release /tmp/release/tests/ && cp -r tests/fixtures /tmp/release/tests/
    cd /tmp/release && python -m tests.release.record

It only adds the cases and files that are missing. Copy those back.
"""

import bz2
import gzip
import io
import json
import lzma
import tarfile
import tempfile
import warnings
from collections import Counter
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import zstandard

import chunkdata as cd
from tests.release import cases, corpus, runs
from tests.release.corpus import STORED

COMPRESS = {
    "": bytes,
    "gz": lambda data: gzip.compress(data, mtime=0),
    "zst": zstandard.compress,
    "bz2": bz2.compress,
    "xz": lambda data: lzma.compress(data, preset=1),
}
LIGHT = "parquet feather arrow tar.gz json.gz txt.zst csv.xz jsonl.bz2 jsonl.gz"
HEAVY = "parquet feather arrow.zst tar.gz jsonl.gz jsonl.zst jsonl.bz2 jsonl.xz"


def parquet(rows):
    sink = io.BytesIO()
    options = {"compression": "zstd", "use_dictionary": False, "write_statistics": False}
    # Long enough, in heavy data, to stream in pieces.
    group = 115 if len(rows[0].get("text", "")) > 1000 else 30
    pq.write_table(pa.Table.from_pylist(rows), sink, row_group_size=group, **options)
    return sink.getvalue()


def arrow(rows, new_writer=pa.ipc.new_stream, compression=None):
    sink, table = io.BytesIO(), pa.Table.from_pylist(rows)
    options = pa.ipc.IpcWriteOptions(compression=compression)
    with new_writer(sink, table.schema, options=options) as writer:
        writer.write_table(table, max_chunksize=80)
    return sink.getvalue()


def tar(rows):
    sink = io.BytesIO()
    with tarfile.open(fileobj=sink, mode="w") as archive:
        for row in rows:
            for suffix, content in ("html", row["html"]), ("text", row["text"]):
                member = tarfile.TarInfo(f"{row['text'].split()[0]}.{suffix}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content.encode()))
    return sink.getvalue()


ENCODERS = corpus.ENCODERS | {
    "parquet": parquet,
    "feather": lambda rows: arrow(rows, pa.ipc.new_file, "zstd"),
    "arrow": arrow,
    "tar": tar,
}


def store_files(folder):
    for weight, kinds in ("light", LIGHT), ("heavy", HEAVY):
        rows = corpus.rows(heavy=weight == "heavy")
        for kind in kinds.split():
            form, _, codec = kind.partition(".")
            if not (target := STORED / f"{weight}-{kind}").exists():
                target.mkdir(parents=True)
                for name, shard in corpus.SHARDS.items():
                    content = COMPRESS[codec](ENCODERS[form](rows[shard]))
                    (target / f"{name}.{kind}").write_bytes(content)
    if not (target := STORED / "long-parquet").exists():
        target.mkdir()
        rows = corpus.rows(520, 10_000, heavy=True)
        (target / "a.parquet").write_bytes(parquet(rows[:270]))
        (target / "b.parquet").write_bytes(parquet(rows[270:]))
    if not (STORED / "optimized").exists():
        (STORED / "pairs.parquet").write_bytes(parquet(corpus.pairs()))
        quiet = {"num_workers": 0, "progress": False}
        cd.optimize(dict, corpus.rows(), STORED / "optimized", chunk_size=100, **quiet)
        cd.tokenize(folder / "light-jsonl", cases.numbers(), STORED / "tokenized", **quiet)
        cd.tokenize(
            cd.SequenceReader(corpus.pairs(70)),
            cases.chat(cd.SFT),
            STORED / "tokenized-sft",
            **quiet,
        )


def places(state):
    return [source["places"] for source in json.loads(state["position"])["sources"].values()]


def hands_over(states, step):
    """Whether a rank has run out of rows by now, though steps are still to come."""
    return step + 1 < len(states) and any(
        now == last and not now[1]
        for source in zip(places(states[step]), places(states[-1]), strict=True)
        for now, last in zip(*source, strict=True)
    )


def record_stop(case, folder, stop, whole, lacking):
    layouts, epoch, must_be = stop
    state, seen = None, Counter()
    for number, layout in enumerate(layouts, 1):
        run = runs.run(case, folder, layout, state, epoch, keep_states=True)
        step = len(run.states) // 5
        if number == len(layouts):
            found = [runs.depths(each) for each in run.states]
            for each, ways in enumerate(found):
                ways |= {"hand-over"} if hands_over(run.states, each) else set()
            step = max(
                (each for each in range(len(found) - 1) if must_be in {None, *found[each]}),
                key=lambda each: (
                    len(found[each] & lacking),
                    each + 3 < len(found),
                    len(found[each] - {"hand-over"}),
                    -abs(each - len(found) // 2),
                ),
            )
        state = run.states[step]
        seen += runs.units(case, [batches[: step + 1] for batches in run.batches])
    rest = runs.run(case, folder, layout, state)
    unbroken = [batches[step + 1 :] for batches in run.batches]
    assert [batches[: len(unbroken[0])] for batches in rest.batches] == unbroken
    recorded = {"layout": layout, "state": state, "rest": runs.summary(rest)}
    if case.ends != "all":
        return recorded | {"seen": {count: ranges(seen, count) for count in set(seen.values())}}
    unseen = runs.units(case, rest.batches)
    assert seen + unseen == whole
    return recorded | {"unseen": runs.digest_of_units(unseen)}


def ranges(seen, count):
    """The numbers that were seen so often, as the bounds of their runs."""
    numbers = {number for number in seen if seen[number] == count}
    return " ".join(map(str, sorted(numbers ^ {number + 1 for number in numbers})))


def record_iterator(case, folder):
    items = iter(case.dataset(folder))
    if not hasattr(items, "state_dict"):
        rest = runs.rest_of(case, items)
        return {"state": None, "items": len(rest), "rest": runs.digest(rest)}
    states = []
    while len(states) < 2500 and runs.rest_of(case, islice(items, 1)):
        states.append(json.loads(json.dumps(items.state_dict())))
    step = max(
        range(len(states) - 5),
        key=lambda each: (len(iterator_depths(states[each])), -abs(each - len(states) // 2)),
    )
    assert iterator_depths(states[step]), states[step]
    items = iter(case.dataset(folder))
    items.load_state_dict(states[step])
    rest = runs.rest_of(case, items)
    return {"state": states[step], "items": len(rest), "rest": runs.digest(rest)}


def iterator_depths(state):
    return runs.depths_of_cursors(json.loads(state["state"])[-1][1])


def record_case(name, case, folder):
    fresh = [runs.run(case, folder, layout) for layout in runs.FRESH_LAYOUTS]
    whole = runs.units(case, fresh[0].batches)
    assert case.ends != "all" or case.unit == "segment" or set(whole.values()) == {1}
    lacking, stops = set(case.deep.split()), []
    for stop in case.stops:
        stops.append(record_stop(case, folder, stop, whole, lacking))
        lacking -= runs.depths(stops[-1]["state"])
    assert not lacking, f"no state lies in a later {lacking}"
    recorded = {"fresh": list(map(runs.summary, fresh)), "stops": stops}
    return recorded | (
        {"iterator": record_iterator(case, folder)} if name in cases.ITERATED else {}
    )


def main():
    assert (Path(cd.__file__).parent / "shuffling").exists(), "this is not the released package"
    warnings.simplefilter("ignore", cd.ChunkDataWarning)
    path = STORED / "recorded.jsonl"
    with tempfile.TemporaryDirectory() as temporary:
        folder = corpus.generate(Path(temporary))
        store_files(folder)
        path.touch()
        known = {json.loads(line)["case"] for line in path.read_text().splitlines()}
        for name, case in cases.CASES.items():
            if name not in known:
                recorded = {"case": name} | record_case(name, case, folder)
                with path.open("a") as stream:
                    print(json.dumps(recorded, separators=(",", ":")), file=stream)
                print(name, [sorted(runs.depths(stop["state"])) for stop in recorded["stops"]])


if __name__ == "__main__":
    main()
