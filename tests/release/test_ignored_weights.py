"""An epoch that a release began without weights ends so, and the next one asks about them."""

import json
from itertools import islice

import pytest

import chunkdata as cd
from tests.release.weighted import FIRST, FIXTURE, LENGTH, ROWS, TASKS, ids_of, load

RECORDS = json.loads(FIXTURE.read_text())
EVERYTHING = list(range(FIRST, FIRST + ROWS * LENGTH))


@pytest.mark.filterwarnings("ignore:.*would not be applied:chunkdata.ChunkDataWarning")
@pytest.mark.parametrize("kind", TASKS)
def test_the_epoch_goes_on_with_exactly_the_unseen_rows(tmp_path, kind):
    first, second = load(tmp_path, kind), load(tmp_path, kind)
    first.load_state_dict(RECORDS[kind]["state"])
    batches = list(islice(first, 3))
    second.load_state_dict(first.state_dict())
    batches += second
    assert sorted(RECORDS[kind]["seen"] + ids_of(batches)) == EVERYTHING
    assert all("labels" in batch and "title" not in batch for batch in batches)
    if kind == "TokenTask":
        assert sorted(ids_of(second)) == EVERYTHING
    else:
        with pytest.raises(cd.ChunkDataError, match="weighted=True"):
            list(second)
