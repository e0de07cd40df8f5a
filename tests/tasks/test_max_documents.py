"""A limit on the documents in a packed row."""

import random
from collections import Counter

import pytest

import chunkdata as cd
from tests.support.data import NumberTokenizer, ids_of, numbered_documents, real_tokens

TEXTS = numbered_documents(random.Random(0).choices([1, 1, 2, 3, 12], k=60))
ROWS = [{"text": text} for text in TEXTS]
CHATS = [{"prompt": "2 ", "completion": text} for text in TEXTS]
KINDS = {
    "concatenate": (cd.Pretrain, ROWS, {}),
    "best_fit": (cd.Pretrain, ROWS, {"packing": "best_fit"}),
    "sft": (cd.SFT, CHATS, {"renderer": "plain"}),
}


def make_loader(kind, most):
    task, rows, options = KINDS[kind]
    task = task(NumberTokenizer(), 16, max_documents=most, **options)
    return cd.load(cd.SequenceReader(rows), task, batch_size=2)


def documents_of(batches):
    rows = (pair for b in batches for pair in zip(b["labels"], b["segment_ids"], strict=True))
    return Counter(tuple(row[ids == n].tolist()) for row, ids in rows for n in ids.unique() if n)


@pytest.mark.parametrize("most", [1, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_rows_keep_to_the_limit_and_train_the_same_targets(kind, most):
    free, limited = (list(make_loader(kind, each)) for each in (None, most))
    widest = [max(int(b["segment_ids"].max()) for b in each) for each in (free, limited)]
    assert widest[0] > widest[1] == most
    assert documents_of(limited) == documents_of(free)
    assert {*ids_of(TEXTS)} <= {token for batch in limited for token in real_tokens(batch)}


@pytest.mark.parametrize("kind", KINDS)
def test_a_state_with_another_limit_is_refused(kind):
    next(iter(loader := make_loader(kind, 3)))
    with pytest.raises(cd.ChunkDataError, match="max_documents"):
        make_loader(kind, 2).load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match="max_documents must be a whole number of at least 1"):
        make_loader(kind, 0)
