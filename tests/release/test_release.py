"""Programs and states of the first release go on with the batches that it gave them."""

import json
from collections import Counter
from functools import cache

import pytest

from tests.release import corpus, runs
from tests.release.cases import CASES, ITERATED

pytestmark = pytest.mark.filterwarnings("ignore::chunkdata.ChunkDataWarning")

STOPS = [(name, number) for name, case in CASES.items() for number in range(len(case.stops))]


@cache
def recorded():
    lines = (corpus.STORED / "recorded.jsonl").read_text().splitlines()
    return {each["case"]: each for each in map(json.loads, lines)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return corpus.generate(tmp_path_factory.mktemp("release"))


def test_every_case_has_states_deep_in_its_epoch():
    assert recorded().keys() == CASES.keys()
    for name, case in CASES.items():
        found = set().union(*(runs.depths(stop["state"]) for stop in recorded()[name]["stops"]))
        assert found >= set(case.deep.split()), name


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.same_order])
def test_a_fresh_epoch_has_the_released_batches_and_stats(name, folder):
    for layout, expected in zip(runs.FRESH_LAYOUTS, recorded()[name]["fresh"], strict=True):
        assert runs.summary(runs.run(CASES[name], folder, layout)) == expected, layout


@pytest.mark.parametrize(("name", "number"), STOPS)
def test_a_state_goes_on_identically_on_its_layout_and_exactly_once_on_another(
    name, number, folder
):
    case, stop = CASES[name], recorded()[name]["stops"][number]
    own = runs.run(case, folder, stop["layout"], stop["state"])
    if case.same_order:
        assert runs.summary(own) == stop["rest"]
    else:
        check_exactly_once(case, stop, own)
    # Inside an accumulation group, a state fits no other layout.
    if "in a group" not in runs.depths(stop["state"]):
        other = {1: 2, 2: 3, 3: 1}[stop["layout"][0]], 5, 1
        check_exactly_once(case, stop, runs.run(case, folder, other, stop["state"]))


def check_exactly_once(case, stop, run):
    counts = runs.units(case, run.batches)
    if case.ends == "all":
        assert runs.digest_of_units(counts) == stop["unseen"]
        return
    assert counts
    for count, text in stop["seen"].items():
        bounds = list(map(int, text.split()))
        for start, end in zip(bounds[::2], bounds[1::2], strict=True):
            counts += Counter(dict.fromkeys(range(start, end), int(count)))
    # How often the rarest and the commonest number of each source came.
    spans = [
        (min(map(counts.__getitem__, ids)), max(map(counts.__getitem__, ids)))
        for ids in sources(case)
    ]
    if case.ends == "never":
        assert all(most - least <= 1 for least, most in spans), spans
    elif case.ends == "first":
        assert max(counts.values()) == 1 and (1, 1) in spans, spans
    else:
        lost = sum(not counts[number] for number in sources(case)[0])
        assert max(counts.values()) == 1
        assert lost <= 16 * run.stats["left_out"].get("drop_last_rows", 0)


def sources(case):
    return [
        [number for run in corpus.documents(count, first) for number in run]
        for count, first in case.sources
    ]


@pytest.mark.parametrize("name", ITERATED)
def test_an_iterator_goes_on_with_the_released_rows(name, folder):
    stored = recorded()[name]["iterator"]
    items = iter(CASES[name].dataset(folder))
    if stored["state"]:
        items.load_state_dict(stored["state"])
    rest = runs.rest_of(CASES[name], items)
    assert (len(rest), runs.digest(rest)) == (stored["items"], stored["rest"])
