"""What a user's collate_fn gets, and that the loader leaves its result alone."""

import pytest
import torch
from torch.utils.data import DataLoader

import chunkdata as cd
from chunkdata.loader.batches import _pinned
from tests.support.chat import SMOL
from tests.support.data import NumberTokenizer, numbered_documents
from tests.support.resume import plain


def test_a_wrapped_collate_keeps_its_rows_and_its_count():
    task = cd.Pretrain(NumberTokenizer(), 8)
    sources = [
        cd.open_dataset(cd.SequenceReader(numbered_documents([7] * count, first)), task)
        for count, first in ((2, 10), (1, 100))
    ]

    def collate(items):
        batch = task.collate(items)
        batch["num_items_in_batch"] = torch.tensor(123.0)
        return batch

    loader = cd.ChunkLoader(cd.CombinedDataset(sources), 8, collate_fn=collate, track_origins=True)
    (batch,) = loader
    assert batch["source_ids"].tolist() == (batch["input_ids"][:, 0] >= 100).int().tolist()
    assert batch["source_ids"].tolist() == loader.source_ids
    assert [len(each) for each in batch.origins] == [1, 1, 1]
    assert batch["num_items_in_batch"] == 123


@pytest.mark.parametrize("pack", [True, False])
@pytest.mark.parametrize("way", ["stock DataLoader", "own collate_fn"])
def test_pairs_keep_their_margins_and_endings(pack, way):
    rows = [
        {"prompt": f"Say {n}.", "chosen": "Yes.", "rejected": "No, never.", "margin": n / 10}
        for n in range(1, 8)
    ]
    task = cd.Preference(SMOL, 128, pack=pack)
    dataset = cd.open_dataset(cd.SequenceReader(rows), task, shuffle=False)
    (direct,) = cd.ChunkLoader(dataset, len(list(dataset)))
    if way == "stock DataLoader":
        (batch,) = DataLoader(dataset, 8, collate_fn=task.collate)
    else:
        (batch,) = cd.ChunkLoader(dataset, 8, collate_fn=lambda items: task.collate(items[:]))
    assert sorted(batch.margins) == pytest.approx([n / 10 for n in range(1, 8)])
    assert batch.margins == direct.margins
    assert batch.endings == direct.endings and all(batch.endings)


def test_pinning_passes_over_device_tensors_and_lists_of_ids(monkeypatch):
    pinned = []
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self: pinned.append(self) or self)
    ids, on_cpu, on_device = [1, 2, 3], torch.ones(2), torch.ones(2, device="meta")
    batch = _pinned({"ids": ids, "pair": (on_cpu, on_device), "own": cd.Batch(labels=on_device)})
    assert [id(each) for each in pinned] == [id(on_cpu)]
    assert batch["ids"] is ids and batch["pair"][1] is batch["own"]["labels"] is on_device


@pytest.mark.parametrize("isolates", [True, False])
def test_late_tensors_are_filled_straight_into_pinned_memory(monkeypatch, isolates):
    def batches(**options):
        task = cd.Pretrain(NumberTokenizer(), 8, isolate_documents=isolates)
        reader = cd.SequenceReader(numbered_documents([3, 11, 5] * 9))
        return list(cd.load(reader, task, batch_size=4, **options))

    expected, pinned, empty = batches(pin_memory=False), [], torch.empty

    def pretend(*shape, pin_memory=False, **options):
        pinned.append(empty(*shape, **options).fill_(-7))
        return pinned[-1] if pin_memory else pinned.pop()

    for name, result in {"is_available": True, "current_device": 0, "set_device": None}.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, result=result: result)
    monkeypatch.setattr(torch, "empty", pretend)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self: self)
    found = batches()
    assert plain(found) == plain(expected)
    tables = {id(each) for batch in found for each in batch.values() if each.ndim > 1}
    assert tables == set(map(id, pinned))
