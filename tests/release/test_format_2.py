"""Stored states of format 2 must go on with the same rows, for ever."""

import json

import pytest

from tests.release.record_format_2 import CASES, FIXTURE, iterator_of, rest_of, stages_of
from tests.release.runs import digest, released

pytestmark = pytest.mark.filterwarnings("ignore::chunkdata.ChunkDataWarning")

STORED = json.loads(FIXTURE.read_text())


@pytest.mark.parametrize("case", CASES)
def test_a_loader_state_goes_on_with_the_stored_rows(case, tmp_path):
    *_, (_, make_loader) = stages_of(case, tmp_path)
    state, rest = STORED[case]["state"], STORED[case]["rest"]
    assert state["format_version"] == 2 and rest[0]["steps"] > 3
    assert rest_of(make_loader, state) == rest


def test_an_iterator_state_goes_on_with_the_stored_rows(tmp_path):
    rows, stored = iterator_of(tmp_path), STORED["iterator"]
    assert stored["state"]["version"] == 2
    rows.load_state_dict(stored["state"])
    assert digest(list(map(released, rows))) == stored["rest"]
