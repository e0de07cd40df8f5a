"""Closing a gloo group, which torch 2.6 does with the GIL held."""

import threading

import pytest
import torch.distributed as dist

from chunkdata.loader.ranks import GlooTransport


@pytest.fixture
def transport(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield GlooTransport(None, 30)
    dist.destroy_process_group()


def test_a_group_is_closed_only_when_no_other_thread_has_tensors_to_free(transport, monkeypatch):
    gather, held = dist.all_gather, []

    def lingering(tensors, *arguments, **options):
        """As a thread of gloo's that gets no core for a while after its work is done."""
        held.append(tensors)
        return gather(tensors, *arguments, **options)

    monkeypatch.setattr(dist, "all_gather", lingering)
    assert transport.gather("short") == ["short"]
    assert transport.gather("long" * 1000) == ["long" * 1000]
    threading.Timer(0.1, held.clear).start()
    transport.close()
    assert not held
