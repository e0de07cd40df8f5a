"""Values that a process computes once."""

import pickle
import threading
import time

from chunkdata.storage.concurrency import overlapped
from chunkdata.storage.memo import Memo


def test_threads_share_one_value_and_do_not_wait_for_those_of_other_keys():
    memo, both = Memo(2), threading.Barrier(2, timeout=30)

    def compute():
        both.wait()
        time.sleep(0.01)
        return object()

    values = overlapped(lambda key: memo.get(key, compute), "aaaabbbb")
    assert values == [values[0]] * 4 + [values[4]] * 4 and values[0] is not values[4]


def test_the_key_unused_for_longest_goes_and_a_copy_starts_empty():
    memo = Memo(2)
    assert [memo.get(key, lambda n=n: n) for n, key in enumerate("abacab")] == [0, 1, 0, 3, 0, 5]
    assert pickle.loads(pickle.dumps(memo)).get("a", lambda: 9) == 9
