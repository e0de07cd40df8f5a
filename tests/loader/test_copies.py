"""A loader and its dataset through pickling, forking and Ctrl-C."""

import copy
import os
import pickle
import sys
import threading
from itertools import count, islice

import psutil
import pytest

import chunkdata as cd
from tests.support.data import ListReader, NumberTokenizer, numbered_documents
from tests.support.resume import plain


def make_loader(**options):
    reader = cd.SequenceReader(numbered_documents([1 + n % 9 for n in range(300)]), chunk_size=20)
    return cd.load(reader, cd.Pretrain(NumberTokenizer(), 8), batch_size=2, **options)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))]
)
@pytest.mark.parametrize("steps", [0, 7])
def test_a_copy_goes_on_from_the_same_place_and_on_its_own(duplicate, steps):
    loader = make_loader(rewind=False)
    loader.skip(1)
    batches = iter(loader)
    list(islice(batches, steps))
    twin = duplicate(loader)
    assert twin.state_dict() == loader.state_dict()
    rest = plain(list(twin))
    assert (loader.epoch, loader.step, twin.epoch) == (0, 1 + steps, 1)
    assert len(rest) > 50 and rest == plain(list(batches))
    assert twin.stats == loader.stats


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_takes_no_descriptor():
    datasets = [cd.open_dataset(ListReader([3])) for _ in range(50)]
    before = psutil.Process().num_fds()
    if not (child := os.fork()):
        os._exit(0)
    os.waitpid(child, 0)
    assert psutil.Process().num_fds() <= before
    assert [each.epoch for each in datasets] == [0] * 50


STARTING = "loader.py", "iteration.py", "engine.py", "run.py", "connection.py"


def our_threads():
    return {each for each in threading.enumerate() if each.name.startswith("chunkdata")}


def test_ctrl_c_at_any_line_of_iter_leaves_no_thread_after_close():
    others = our_threads()
    for stop in count():
        loader, lines = make_loader(), count()

        def interrupt(frame, event, _, lines=lines, stop=stop):
            if not frame.f_code.co_filename.endswith(STARTING):
                return None
            if event == "line" and next(lines) == stop:
                raise KeyboardInterrupt
            return interrupt

        sys.settrace(interrupt)
        try:
            batches = iter(loader)
        except KeyboardInterrupt:
            batches = None
        finally:
            sys.settrace(None)
        loader.close()
        assert our_threads() <= others, stop
        if batches:
            break
    assert stop > 50
