"""Many ranks in one process, each in a thread, for quick property tests."""

import pickle
import queue
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

from chunkdata.loader.loader import engine_of
from chunkdata.loader.ranks import Transport

WAIT_SECONDS = 120


class Hub:
    def __init__(self, ranks):
        self.ranks = ranks
        self.barrier = threading.Barrier(ranks, timeout=WAIT_SECONDS)
        self.messages = [None] * ranks
        self.mail = defaultdict(queue.SimpleQueue)
        self.lock = threading.Lock()

    def mailbox(self, sender, receiver):
        with self.lock:
            return self.mail[sender, receiver]


class ThreadTransport(Transport):
    def __init__(self, hub, rank):
        self.hub, self.rank, self.ranks = hub, rank, hub.ranks

    def gather(self, message):
        self.hub.messages[self.rank] = pickle.dumps(message)
        self.hub.barrier.wait()
        messages = list(self.hub.messages)
        self.hub.barrier.wait()
        return [pickle.loads(each) for each in messages]

    def swap(self, outgoing, senders):
        for rank, data in outgoing.items():
            self.hub.mailbox(self.rank, rank).put(data)
        return {
            rank: self.hub.mailbox(rank, self.rank).get(timeout=WAIT_SECONDS) for rank in senders
        }


def on_ranks(ranks, make_loader, work):
    """Each rank's `work(loader)`. `make_loader()` must give a loader that follows its group."""
    return on_loaders([make_loader() for _ in range(ranks)], work)


def on_loaders(loaders, work):
    hub = Hub(len(loaders))

    def run(rank):
        with loaders[rank] as loader:
            engine_of(loader).connection.transport = ThreadTransport(hub, rank)
            return work(loader)

    with ThreadPoolExecutor(len(loaders)) as pool:
        return list(pool.map(run, range(len(loaders))))
