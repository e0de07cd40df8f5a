"""A state that a release saved goes on with exactly the unseen data, on any number of ranks."""

import zlib
from functools import partial

import pytest

from tests.release import format_1, format_2, format_3, oracle, runs
from tests.release.record import places

pytestmark = pytest.mark.filterwarnings("ignore::chunkdata.ChunkDataWarning")

FORMATS = {1: format_1.STORIES, 2: format_2.STORIES, 3: format_3.STORIES}
JUST_ADAPTED = "shards, just adapted", "shards, shorter rows, no step"  # so no block is open


@pytest.mark.parametrize(
    ("version", "name"), [(version, name) for version in FORMATS for name in FORMATS[version]]
)
def test_a_stored_state_goes_on_exactly_once(version, name, data, tmp_path):
    story, record = FORMATS[version][name], runs.records(version)[name]
    oracle.check(story, record, data, tmp_path, zlib.crc32(f"{version} {name}".encode()))


@pytest.mark.parametrize("version", FORMATS)
def test_no_recorded_state_has_lost_its_story(version):
    assert runs.records(version).keys() == FORMATS[version].keys()


@pytest.mark.parametrize("version", FORMATS)
def test_the_stored_states_lie_in_mid_block(version):
    for name, story in FORMATS[version].items():
        state = runs.records(version)[name].get("state", story.state)
        assert any(row for *_, row in places(state)) == (name not in JUST_ADAPTED), name


@pytest.mark.parametrize(
    ("version", "name"),
    [
        *((1, name) for name in ("jsonl: 0", "jsonl: iterator", "mixture: 1", "split: 0")),
        *((2, name) for name in ("jsonl: streams", "jsonl, no task", "jsonl: iterator", "stride")),
        *((2, name) for name in ("sft", "jsonl, drop_last", "mixture, cycling", "recipe")),
    ],
)
def test_the_oracle_refuses_a_state_that_is_one_row_off(version, name, data, tmp_path):
    story, record = FORMATS[version][name], runs.records(version)[name]
    *_, (folder, (case, contents, *_)) = story.stages(data, tmp_path)
    by_row = partial(runs.run, story, case, folder, (1, 1, 1))
    steps = by_row(record.get("state", story.state), saves=4)
    oracle.check_run(story, case, contents, record, steps)
    with pytest.raises(AssertionError):
        oracle.check_run(story, case, contents, record, by_row(steps[1].state))
    # The units alone show it too, for a row that has any.
    row = next(step for step in steps if len(step.units))
    with pytest.raises(AssertionError, match=r"lost (?!\[\])"):
        oracle.check_units(case, contents, record, by_row(row.state))
    one_more = runs.pack(runs.unpack(record["seen"]) + runs.count([row.units]))
    with pytest.raises(AssertionError, match=r"repeated(?! \[\])"):
        oracle.check_units(case, contents, record | {"seen": one_more}, steps)


def test_the_oracle_refuses_another_order_and_other_counts(data, tmp_path):
    name = "jsonl, unshuffled: one rank"
    story, record = format_2.STORIES[name], runs.records(2)[name]
    ((folder, (case, contents, layout, *_)),) = story.stages(data, tmp_path)
    *steps, last = runs.run(story, case, folder, layout, record["state"])
    with pytest.raises(AssertionError, match="out of order"):
        oracle.check_order(contents, record, [last, *steps])
    for count in "samples", "tokens":
        wrong = last._replace(stats=last.stats | {count: last.stats[count] + 1})
        with pytest.raises(AssertionError):
            oracle.check_stats(case, contents, record, [*steps, wrong])
