"""Tokenizing ahead of time gives what tokenizing on the way would."""

import json
import struct
import subprocess
import sys
import warnings
from collections import Counter

import numpy as np
import pytest
import tokenizers
import torch
from huggingface_hub import hf_hub_download

import chunkdata as cd
from tests.optimizing.functions import read_back
from tests.support.conversations import chat, tokenizer
from tests.support.data import (
    EOS,
    NumberTokenizer,
    ids_of,
    numbered_documents,
    real_tokens,
    write_jsonl,
)
from tests.support.resume import check_restore_at_every_step, plain
from tests.support.torchrun import ROOT

TEXTS = numbered_documents([1 + number * 37 % 90 for number in range(200)], first=65_000)


def tokenize(source, task, folder, **options):
    return cd.tokenize(source, task, folder, progress=False, **options)


def corpus(folder, texts=TEXTS):
    return write_jsonl(folder / "corpus.jsonl", [{"text": text} for text in texts])


def megatron_documents(folder):
    """The dtype codes and the documents, read by the format's description."""
    codes, documents = set(), []
    for path in sorted(folder.glob("*.idx")):
        index = path.read_bytes()
        magic, version, code, count, entries = struct.unpack_from("<9sQBQQ", index)
        assert (magic, version, entries) == (b"MMIDIDX\0\0", 1, count + 1)
        numbers = struct.unpack(f"<{count}i{count}q{entries}q", index[34:])
        assert list(numbers[2 * count :]) == list(range(entries))
        data, dtype = path.with_suffix(".bin").read_bytes(), {4: "<i4", 8: "<u2"}[code]
        for length, offset in zip(numbers[:count], numbers[count : 2 * count], strict=True):
            documents.append(np.frombuffer(data, dtype, length, offset).tolist())
        codes.add(code)
    return codes, documents


def test_text_becomes_megatron_files_with_the_reference_ids(tmp_path):
    path = hf_hub_download("openai-community/gpt2", "tokenizer.json")
    texts = [f"Document {number}: naïve 日本語 " + "and so on " * number for number in range(150)]
    summary = tokenize(corpus(tmp_path, texts), cd.Pretrain(path, 8), tmp_path / "out")
    reference = tokenizers.Tokenizer.from_file(path)
    expected = [[*reference.encode(text).ids, 50256] for text in texts]
    assert megatron_documents(tmp_path / "out") == ({8}, expected)
    assert (summary.samples, summary.tokens) == (150, sum(map(len, expected)))


class KnownVocabulary(NumberTokenizer):
    def __init__(self, size):
        self.size = size

    def get_vocab(self):
        return {"last": self.size - 1}


@pytest.mark.parametrize(
    ("source", "largest", "options", "code"),
    [
        (KnownVocabulary(65_536), 65_535, {}, 8),
        (KnownVocabulary(65_537), 65_536, {}, 4),
        (KnownVocabulary(100), 99, {"eos_token_id": 70_000}, 4),
        (NumberTokenizer(), 70_000, {}, 4),
    ],
)
def test_large_ids_never_wrap(tmp_path, source, largest, options, code):
    tokenize(corpus(tmp_path, [f"7 {largest}"]), cd.Pretrain(source, 8, **options), tmp_path / "o")
    expected = [7, largest, options.get("eos_token_id", EOS)]
    assert megatron_documents(tmp_path / "o") == ({code}, [expected])


def test_an_id_that_the_vocabulary_hides_is_an_error(tmp_path):
    with pytest.raises(cd.ChunkDataError, match="the id 70000"):
        tokenize(corpus(tmp_path, ["70000"]), cd.Pretrain(KnownVocabulary(9), 8), tmp_path / "o")


def test_the_loader_delivers_each_token_of_the_output_once_and_restores(tmp_path):
    options = {"chunk_bytes": 2000, "file_bytes": 9000}
    tokenize(corpus(tmp_path), cd.Pretrain(NumberTokenizer(), 8), tmp_path / "out", **options)
    assert len(list(tmp_path.glob("out/*.bin"))) > 3
    assert megatron_documents(tmp_path / "out")[1] == [ids_of([text]) for text in TEXTS]

    def make_loader(batch_size):
        task = cd.Pretrain(None, 512, eos_token_id=EOS)
        return cd.load(tmp_path / "out", task, batch_size=batch_size)

    with make_loader(2) as loader:
        found = Counter(token for batch in loader for token in real_tokens(batch))
    assert found == Counter(ids_of(TEXTS))
    check_restore_at_every_step(make_loader)


def test_a_bad_line_is_named_or_counted_and_unfinished_tokens_are_refused(tmp_path):
    path, out, task = corpus(tmp_path), tmp_path / "out", cd.Pretrain(NumberTokenizer(), 8)
    with open(path, "a") as stream:
        stream.write('{"text": ""}\n{"body": "5"}\n{broken\n{"text": "9"}\n')
    options = {"chunk_bytes": 2000, "file_bytes": 3000}
    with pytest.raises(cd.ChunkDataError, match=r"corpus.jsonl, line 203 .*not valid JSON"):
        tokenize(path, task, out, **options)
    for reader in (cd.open_reader, cd.TokenReader):
        with pytest.raises(cd.ChunkDataError, match="is unfinished"):
            reader(out / "*.bin")
    with pytest.raises(cd.ChunkDataError, match="another job: eos_token_id is 0 there but 3"):
        tokenize(path, cd.Pretrain(NumberTokenizer(), 8, eos_token_id=3), out, **options)

    with pytest.warns(cd.ChunkDataWarning, match="Left out"):
        summary = tokenize(path, task, out, on_error="skip", **options)
    expected = {"empty_document": 1, "missing_field": 1, "bad_record": 1}
    assert summary.left_out == expected
    assert json.loads((out / "chunkdata.json").read_text())["left_out"] == expected
    assert megatron_documents(out)[1] == [ids_of([text]) for text in [*TEXTS, "9"]]


def test_a_custom_reader_and_a_transform_are_honoured(tmp_path):
    summary = tokenize(
        cd.IterableReader(range(2, 2503)),
        cd.Pretrain(NumberTokenizer(), 8),
        tmp_path,
        transform=lambda number: str(number) if number % 2 else None,
    )
    assert megatron_documents(tmp_path)[1] == [[number, EOS] for number in range(3, 2503, 2)]
    assert summary.left_out == {"transform": 1251}


def test_the_input_is_never_overwritten(tmp_path):
    task = cd.Pretrain(NumberTokenizer(), 8)
    tokenize(cd.SequenceReader(["5 6"]), task, tmp_path)
    with pytest.raises(cd.ChunkDataError, match="is an input"):
        tokenize(tmp_path, task, tmp_path, overwrite=True)
    assert [ids.tolist() for ids in read_back(tmp_path)] == [[5, 6, EOS]]


def test_a_pair_of_files_may_be_copied_without_the_manifest(tmp_path):
    tokenize(cd.SequenceReader(["5 6"]), cd.Pretrain(NumberTokenizer(), 8), tmp_path)
    (tmp_path / "chunkdata.json").unlink()
    assert [ids.tolist() for ids in read_back(tmp_path)] == [[5, 6, EOS]]


@pytest.mark.parametrize(("turns", "num_workers"), [("all", 0), ("each", 1)])
def test_conversations_come_back_with_the_same_masks(tmp_path, turns, num_workers):
    chats = [chat(f"Say {n}.", "Sure. " * (n + 1), "Again?", "No.") for n in range(30)]
    chats.append(chat("Too long. " * 50, "Yes."))
    path = write_jsonl(tmp_path / "chats.jsonl", [{"messages": each} for each in chats])
    task = cd.SFT(tokenizer(), 96, pack=False, turns=turns, overflow="truncate")
    with pytest.warns(cd.ChunkDataWarning, match="prompt_too_long"):
        summary = tokenize(path, task, tmp_path / "out", num_workers=num_workers)

    def epoch(source, task):
        with (
            warnings.catch_warnings(),
            cd.load(source, task, batch_size=4, shuffle=False) as loader,
        ):
            warnings.simplefilter("ignore", cd.ChunkDataWarning)
            return plain(list(loader)), loader.stats

    expected, stats = epoch(path, task)
    again = cd.SFT(None, 96, pack=False, pad_token_id=task.pad_token_id)
    assert epoch(tmp_path / "out", again)[0] == expected
    assert summary.left_out == stats.left_out == {"prompt_too_long": 1}
    assert summary.changed == stats.changed
    assert summary.changed["truncated"] > 0
    assert summary.tokens == stats.tokens
    row = read_back(tmp_path / "out")[0]
    assert list(row) == ["input_ids", "labels", "token_types"]
    assert tokenizer().decode(row["labels"][row["labels"] >= 0]).startswith("Sure. <|im_end|>")


def test_text_needs_no_extras(tmp_path):
    script = (
        "import sys\n"
        "sys.modules.update(dict.fromkeys(['pyarrow', 'PIL', 'obstore', 'transformers']))\n"
        "import chunkdata as cd; from tests.support.data import NumberTokenizer\n"
        f"cd.tokenize({str(corpus(tmp_path))!r}, cd.Pretrain(NumberTokenizer(), 8), sys.argv[1])\n"
        "assert len(cd.open_reader(sys.argv[1])(0))"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "out"], cwd=ROOT, check=True)
    assert len(megatron_documents(tmp_path / "out")[1]) == len(TEXTS)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("dtype", "first"), [(np.uint16, 50_000), (np.int32, 65_000)])
def test_megatron_core_reads_our_files_and_we_read_its_own(tmp_path, dtype, first):
    megatron = pytest.importorskip("megatron.core.datasets.indexed_dataset")
    texts = numbered_documents([3, 1, 2000, 40], first)
    documents = [ids_of([text]) for text in texts]
    task = cd.Pretrain(KnownVocabulary(first + 3000), 8)
    tokenize(cd.SequenceReader(texts), task, tmp_path / "ours")
    (ours,) = (str(path.with_suffix("")) for path in tmp_path.glob("ours/*.bin"))
    for mmap in (True, False):
        dataset = megatron.IndexedDataset(ours, mmap=mmap)
        assert [dataset[number].tolist() for number in range(len(dataset))] == documents
        assert dataset.document_indices.tolist() == [0, 1, 2, 3, 4]

    for name, length in (("whole", 9999), ("sentences", 30)):
        builder = megatron.IndexedDatasetBuilder(str(tmp_path / f"{name}.bin"), dtype)
        for document in documents:
            for sequence in torch.tensor(document).split(length):
                builder.add_item(sequence)
            builder.end_document()
        builder.finalize(str(tmp_path / f"{name}.idx"))
        assert [ids.tolist() for ids in read_back(tmp_path / f"{name}.bin")] == documents
    for suffix in (".bin", ".idx"):
        with open(ours + suffix, "rb") as stream:
            assert stream.read() == (tmp_path / f"whole{suffix}").read_bytes()
