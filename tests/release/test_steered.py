"""A stored recipe with shapes and exclusions opens, and its steered states go on as recorded."""

import gzip
import json
from collections import Counter
from functools import cache, partial

import pytest

from chunkdata.stream.position import ALGORITHM
from chunkdata.tokenizing.tokenizer import Tokenizer
from tests.release import corpus, runs
from tests.release.steered import FIXTURE, held_out, loader_of
from tests.support.steering import steered

pytestmark = pytest.mark.filterwarnings("ignore::chunkdata.ChunkDataWarning")

RECORD = json.loads(gzip.decompress(FIXTURE.read_bytes()))
STEPS = [[(source, tuple(ids)) for source, ids in rows] for rows in RECORD["steps"]]


@pytest.fixture(scope="module", autouse=True)
def one_tokenizer():
    """Each rank's recipe would load it again, which takes longer than the run."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Tokenizer, "of", cache(Tokenizer.of))
        yield


def tokens_of(steps, sources):
    rows = (ids for rows in steps for source, ids in rows if source in sources)
    return Counter(n for ids in rows for n in ids if n >= 0)


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize(("step", "state"), RECORD["states"], ids=["at a call", "later"])
def test_a_steered_state_goes_on_with_the_recorded_data(data, step, state, ranks):
    steps, _ = steered(partial(loader_of, RECORD["recipe"], data, 3), state=state, ranks=ranks)
    # The third source ends in mid-pass, so what it gives depends on the order.
    assert tokens_of(steps.values(), (0, 1)) == tokens_of(STEPS[step:], (0, 1))
    if json.loads(state["position"])["algorithm"] == ALGORITHM:
        assert steps == dict(enumerate(STEPS[step:], step))


def test_the_recipe_holds_out_the_same_rows(data):
    loader_of(RECORD["recipe"], data, 1)
    assert held_out(data) == RECORD["held_out"]


def test_a_state_of_format_2_goes_on_under_shapes_and_exclusions(data):
    recipe = """
    task: {name: pretrain, seq_len: 16, eos_token_id: 0}
    sources:
      first: {paths: first.npy, chunk_bytes: 600, max_passes: 1}
      second: {paths: second.npy, chunk_bytes: 600, max_passes: 1, exclude: [second.npy]}
    phases:
      - {tokens: 1M, global_batch: 5, seq_len: 40, weights: {first: 1, second: 1}}
    """
    record = runs.records(2)["recipe"]
    steps, _ = steered(partial(loader_of, recipe, data, 2), state=record["state"], ranks=2)
    seen, rest = runs.unpack(record["seen"]), tokens_of(steps.values(), (0, 1))
    del rest[0]
    assert rest and rest == Counter(n for each in corpus.documents() for n in each if not seen[n])
