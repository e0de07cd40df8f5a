"""Records tests/fixtures/runs_v<N>.json.gz, with the release that wrote states of format N.

    mkdir /tmp/release && git archive <its commit> | tar -xC /tmp/release
    cp -r tests/release tests/fixtures /tmp/release/tests/
    cd /tmp/release && python -m tests.release.record <N>

It only adds the stories of `format_<N>.py` that are missing. Copy the file back. For a further
format, write its `STORIES`, teach `places` to read it, and add it to `FORMATS` in the tests.
"""

import gzip
import importlib
import json
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import chunkdata as cd
from tests.release import corpus, format_1, runs

ALL = sys.maxsize
FIELDS = "first", "fill", "block", "row"


def places(state):
    """For each open window: its source's pass, its first chunk, and its fill, block and row."""
    if "format_version" in state:
        version, sources = state["format_version"], json.loads(state["position"])["sources"]
    elif state.get("version") == 3:
        route = json.loads(state["state"])["place"]["route"][:-1]
        return [(0, *(at[name] for name in FIELDS)) for at in route]
    elif "version" in state:
        version, route = state["version"], json.loads(state["state"])[4]
        own = {"lap": 0, "places": [route], "routes": [route]}
        sources = {"": own} if version == 1 else [own]
    else:
        workers = state["_snapshot"]["_worker_snapshots"].values()
        return [
            at for each in workers for at in places(each["fetcher_state"]["dataset_iter_state"])
        ]
    if version == 3:
        return [
            (source["lap"], *at)
            for source in sources
            for at in zip(*(source["windows"].get(name, ()) for name in FIELDS), strict=True)
        ]
    if version == 1:
        return [
            (source["lap"], window[2], fill, block, row)
            for source in sources.values()
            for _, cursors in source["places"]
            for window, fill, block, row, _ in cursors
        ]
    return [
        (source["lap"], at[2], *at[4:7])
        for source in sources
        for route in source["routes"]
        for at in route[:-1]
    ]


def deepest(story, case, steps):
    """A step in mid-block, since a state can misread no other, with some more to come."""

    def merit(number):
        depths = {
            name
            for *place, row in places(steps[number].state)
            for name, value in zip(("lap", "window", "fill", "block"), place, strict=True)
            if value and row
        }
        wanted, is_early = depths & set(case.deep.split()), number + 4 < len(steps)
        return is_early, len(wanted), len(depths), -abs(number - len(steps) // 2)

    fitting = [
        number
        for number, step in enumerate(steps[1:-1], 1)
        if step.ends_group != story.in_group and any(at[-1] for at in places(step.state))
    ]
    return max(fitting, key=merit)


def replay(story, stages, version):
    """The state at the end of the stages, what came before it, and the steps after it."""
    state, seen = None, Counter()
    if story.follows:
        state = format_1.STORIES[story.follows].state
        seen = runs.unpack(runs.records(1)[story.follows]["seen"])
    for is_last, (folder, stage) in stages:
        case, _, layout, count, skip, _ = stage
        how = {"epoch": story.epoch} | ({"adapt": True} if version > 1 else {})
        if skip:
            skipped = runs.run_loader(case, folder, layout, state, steps=skip, **how)
            seen += runs.count(each.units for each in skipped)
        if story.kind != "loader":
            steps = runs.run(story, case, folder, layout, state, ALL)
        else:
            # The first release's states of endless runs lie in runs of 240 rows.
            limit = 240 // (layout[0] * layout[1]) if case.ends == "never" else count
            steps = runs.run_loader(case, folder, layout, state, ALL, skip=skip, steps=limit, **how)
        if count is None and not is_last:
            count = (len(steps) - 1) // 5 + 1
        elif count is None and story.state:
            count = [each.state for each in steps].index(story.state)
        elif count is None:
            count = deepest(story, case, steps)
        state = steps[count].state
        seen += runs.count(each.units for each in steps[: count + 1])
    return state, seen, steps[count + 1 :]


def record(story, version, data, scratch):
    (scratch / "counting").mkdir()
    (scratch / "run").mkdir()
    total = len(list(story.stages(data, scratch / "counting")))
    stages = []

    def in_turn():
        for each in story.stages(data, scratch / "run"):
            stages.append(each)
            yield len(stages) == total, each

    if story.seen:
        list(in_turn())
        state, seen = story.state, runs.count([[n for n in story.seen if n >= 10]])
    else:
        state, seen, unseen = replay(story, in_turn(), version)
    folder, (case, contents, layout, *_, after_removal) = stages[-1]
    found = {} if story.state else {"state": state}
    state = story.state or state
    if after_removal:
        seen = without_repeats(seen, after_removal, contents, folder, layout, state)
    found["seen"] = runs.pack(seen)
    if contents.sources is None:
        whole = runs.run(story, case, folder, layout, None)
        found["whole"] = runs.pack(runs.count(each.units for each in whole))
    if story.kind == "loader":
        rest = runs.run_loader(case, folder, layout, state)
        found["first"] = {name: rest[0].stats[name] for name in ("rows", "samples", "tokens")}
        found["last"] = rest[-1].stats
    else:
        found["unseen_tokens"] = int(sum(each.tokens for each in unseen))
    return found


def without_repeats(seen, case, contents, folder, layout, state):
    """A block that loses a file starts over, so its rows count as unseen again."""
    rest = runs.count(each.units for each in runs.run_loader(case, folder, layout, state))
    first, *others = ({n for each in source for n in each} for source in contents.sources)
    kept = (first - rest.keys()).union(*others)
    return Counter({n: 1 if n in first else seen[n] for n in kept & seen.keys()})


def main(version):
    written = cd.load(cd.SequenceReader([0]), batch_size=1).state_dict()["format_version"]
    assert written == version, f"this package writes format {written}"
    warnings.simplefilter("ignore", cd.ChunkDataWarning)
    path = runs.records_path(version)
    found = dict(runs.records(version)) if path.exists() else {}
    stories = importlib.import_module(f"tests.release.format_{version}").STORIES
    with tempfile.TemporaryDirectory() as temporary:
        data = corpus.generate(Path(temporary))
        try:
            for name in [name for name in stories if name not in found]:
                print(name, flush=True)
                with tempfile.TemporaryDirectory() as scratch:
                    found[name] = record(stories[name], version, data, Path(scratch))
        finally:
            text = json.dumps(found, separators=(",", ":"))
            path.write_bytes(gzip.compress(text.encode(), mtime=0))


if __name__ == "__main__":
    main(int(sys.argv[1]))
