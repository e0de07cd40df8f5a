"""What becomes of `model(**batch)`, with no `for_model` to check the model."""

import contextlib

import torch

import chunkdata as cd
from tests.support.data import NumberTokenizer
from tests.sweep.kernels import flash_attention, scan_kernels, takes_flash_attention
from tests.sweep.trials import DOCUMENTS


def loaded_batch(rows):
    reader = cd.SequenceReader([each.tolist() for each in DOCUMENTS])
    with cd.load(
        reader, cd.Pretrain(NumberTokenizer(), 50), batch_size=rows, shuffle=False
    ) as each:
        return next(iter(each))


@torch.no_grad()
def logits_alone(model, batch):
    rows = zip(batch["input_ids"], batch["segment_ids"], strict=True)
    documents = [ids[numbers == n] for ids, numbers in rows for n in numbers.unique() if n]
    return torch.cat([model(input_ids=ids[None], use_cache=False).logits[0] for ids in documents])


@torch.no_grad()
def outcome(model, batch, alone):
    try:
        packed = model(**batch).logits[batch["segment_ids"] > 0]
    except Exception:
        return "raises"
    return "equal" if (packed - alone).abs().max() < 1e-3 * alone.std() else "WRONG"


def plain_outcomes(model, batch):
    """Without and with flash attention. A hybrid is tried without its kernels, and with them."""

    def worst(alone):
        found = [outcome(model, batch, alone)]
        if found == ["raises"]:
            with scan_kernels(model):
                found.append(outcome(model, batch, alone))
        return "WRONG" if "WRONG" in found else found[0]

    dense = worst(logits_alone(model, batch))
    if takes_flash_attention(model):
        with contextlib.suppress(Exception), flash_attention(model):
            return dense, worst(logits_alone(model, batch))
    return dense, "untried"
