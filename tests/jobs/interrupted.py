"""Gets Ctrl-C during a slow transform, and then exits in the middle of a Parquet file."""

import os
import signal
import sys
import threading
import time

import chunkdata as cd
from tests.support.data import ListReader

signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
sent = []


def slow(sample):
    if not sent:
        sent.append(time.monotonic())
        os.kill(os.getpid(), signal.SIGINT)
    threading.Event().wait()


try:
    with cd.load(ListReader([10] * 4), batch_size=2, transform=slow) as loader:
        list(loader)
except KeyboardInterrupt:
    print(time.monotonic() - sent[0])

options = {"cache_bytes": "20kB", "chunk_bytes": "1GB"}
samples = iter(cd.open_dataset(sys.argv[1], **options))
batches = iter(cd.load(sys.argv[1], batch_size=2, **options))
next(samples), next(batches)
