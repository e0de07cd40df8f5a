"""`model(**batch)`, with no `for_model`. `python -m tests.sweep --plain` tries every class."""

import pytest
import torch
from torch.utils.data import DataLoader

import chunkdata as cd
from tests.support.data import NumberTokenizer, numbered_documents
from tests.support.models import tiny_llama
from tests.support.resume import plain

pytestmark = pytest.mark.filterwarnings("ignore::chunkdata.ChunkDataWarning")
TEXTS = numbered_documents([5, 9, 2, 14, 7, 3, 30, 1, 1, 12, 4])


def batches_of(task, **options):
    return list(cd.load(cd.SequenceReader(TEXTS), task, batch_size=2, **options))


@pytest.mark.parametrize("packing", ["concatenate", "best_fit"])
def test_a_packed_batch_holds_the_bounds_of_its_segments(packing):
    task = cd.Pretrain(NumberTokenizer(), 16, packing=packing)
    stock = DataLoader(cd.open_dataset(cd.SequenceReader(TEXTS), task), 2, collate_fn=task.collate)
    for batch in [*batches_of(task), *stock]:
        positions = batch["position_ids"].flatten().tolist()
        bounds = [at for at, position in enumerate([*positions, 0]) if position == 0]
        for side in "qk":
            assert batch[f"cu_seq_lens_{side}"].dtype == torch.int32
            assert plain(batch[f"cu_seq_lens_{side}"]) == bounds
            assert batch.to("meta")[f"max_length_{side}"] == max(positions) + 1
        assert batch["seq_idx"] is batch["segment_ids"]
        assert "cu_seq_lens_q" not in batch.shard_sequence(0, 2)


def test_a_batch_that_isolates_nothing_holds_no_bounds():
    (batch, *_) = batches_of(cd.Pretrain(NumberTokenizer(), 16, isolate_documents=False))
    assert batch.keys().isdisjoint(["cu_seq_lens_q", "max_length_q", "seq_idx", "use_cache"])


@pytest.mark.parametrize(
    ("name", "expected"), [("LlamaForCausalLM", "equal"), ("Lfm2ForCausalLM", "raises")]
)
def test_an_ordinary_model_is_right_also_under_flash_attention_and_a_hybrid_raises(name, expected):
    tiny_llama()  # On the oldest versions this skips, before the sweep fails to import.
    from tests.sweep.plain import loaded_batch, plain_outcomes
    from tests.sweep.tiny import tiny_model

    assert plain_outcomes(tiny_model(name, "sdpa"), loaded_batch(2)) == (expected, expected)


def test_a_compiled_model_is_right_and_not_compiled_again_for_other_bounds():
    model, graphs = tiny_llama(), []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    compiled, counts = torch.compile(model, backend=backend), set()
    batches = batches_of(cd.Pretrain(NumberTokenizer(), 16))
    assert len({len(batch["cu_seq_lens_q"]) for batch in batches}) > 1
    for batch in batches:
        expected = model(
            input_ids=batch["input_ids"],
            position_ids=batch["position_ids"],
            attention_mask=batch.additive_mask(),
        )
        torch.testing.assert_close(compiled(**batch).logits, expected.logits)
        counts.add(len(graphs))
    assert len(counts) == 1 and graphs
