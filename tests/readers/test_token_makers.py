"""Token files as other tools write them, and what those tools leave beside them."""

import gzip
import pickle
import struct

import numpy as np
import pytest

import chunkdata as cd
from chunkdata.readers.formats import boundaries, token_arrays
from tests.readers.support import pieces_of, read, read_all, samples_of, write
from tests.readers.test_tokens import write_megatron
from tests.support.data import EOS, real_tokens
from tests.support.resume import check_restore_at_every_step

pytestmark = pytest.mark.filterwarnings("error:.*not read:chunkdata.ChunkDataWarning")
IDS = np.random.default_rng(0).integers(1, 30_000, 500)


def ids_in(paths, **options):
    return np.concatenate(read(paths, **options)).tolist()


@pytest.mark.parametrize(
    ("stored", "given", "vocabulary"),
    [("u4", "u2", 50_257), ("u4", "u2", 262_144), ("u8", "u2", 256), ("u8", "u4", 150_000)],
)
def test_ids_read_too_narrowly_are_refused(tmp_path, stored, given, vocabulary):
    ids = np.random.default_rng(0).integers(0, vocabulary, 40).astype(stored)
    path = write(tmp_path, "a.npy", ids.tobytes())
    with pytest.raises(cd.ChunkDataError, match=rf'a\.npy read as .*dtype="{ids.dtype}"'):
        read(path, dtype=given)
    assert ids_in(path, dtype=stored) == ids.tolist()


@pytest.mark.parametrize("ids", [IDS % 4, IDS * 0, IDS * (np.arange(500) < 9), IDS % 256])
def test_small_vocabularies_and_padding_are_not_taken_for_wider_ids(tmp_path, ids):
    assert ids_in(write(tmp_path, "a.bin", ids.astype("u2").tobytes()), dtype="u2") == ids.tolist()


@pytest.mark.parametrize(("code", "dtype"), [(8, "<u2"), (4, "<i4")])
@pytest.mark.parametrize("name", ["train_0000000000.bin", "packed"])
def test_the_header_of_lit_gpt_is_read(tmp_path, name, code, dtype):
    data = b"LITPKDS" + struct.pack("<QBQ", 1, code, len(IDS)) + IDS.astype(dtype).tobytes()
    path = write(tmp_path, name, data)
    assert ids_in(path) == ids_in(path, dtype="uint16") == IDS.tolist()
    with pytest.raises(cd.ChunkDataError, match="cut or corrupt"):
        read(write(tmp_path, name, data[:-4]))


@pytest.mark.parametrize("options", [{}, {"dtype": "uint16"}])
def test_an_evaluation_file_of_llm_c_is_refused_by_name(tmp_path, options):
    write(tmp_path, "hellaswag_val.bin", struct.pack("<4i", 20240522, 1, 2, 9).ljust(1100, b"\0"))
    with pytest.raises(cd.ChunkDataError, match=r"hellaswag_val\.bin is an evaluation file"):
        read(tmp_path, **options)


@pytest.mark.parametrize("first", [640, 896, 1152, 1408])
def test_tokens_may_begin_like_a_pickle(tmp_path, first):
    for second in 11, ord("."), ord("B"), ord("V"):
        ids = np.concatenate([[first, second], np.tile(IDS, 9)]).astype("<u2")
        path = write(tmp_path, "a.tokens", ids.tobytes())
        assert ids_in(path, dtype="uint16") == ids.tolist()
        with pytest.raises(cd.ChunkDataError, match="dtype="):
            read(path)
    for content in [1, 2], list(range(9000)), bytes(9000):
        with pytest.raises(cd.ChunkDataError, match="is a pickle"):
            read(write(tmp_path, "a.tokens", pickle.dumps(content, first >> 8)), dtype="uint8")


CACHES = [
    "web_text_document/cache/GPTDataset_indices/ab12cd34-GPTDataset-train-description.txt",
    "web_text_document/cache/GPTDataset_indices/ab12cd34-GPTDataset-train-sample_index.npy",
    f"cache/{'0f' * 16}-BlendedDataset-valid-dataset_sample_index.npy",
    f"index-cache/{'0f' * 16}.dsc",
    f"index-cache/{'0f' * 16}_doc_idx.npy",
    "web_text_document_train_indexmap_10ns_2048sl_1234s_shuffle_idx.npy",
]


@pytest.mark.parametrize("trained", [False, True])
def test_megatron_data_is_found_by_its_prefix_and_without_its_cache(tmp_path, trained):
    write_megatron(tmp_path, [[[1, 2]], [[3]]], "web_text_document")
    for name in CACHES * trained:
        write(tmp_path, name, bytes(1_100_000))
    for given in tmp_path, tmp_path / "web_text_document", tmp_path / "*_document":
        assert ids_in(given) == [1, 2, 3]
    other = write_megatron(tmp_path, [[[4]]], "v1.5")
    assert ids_in([tmp_path / "v1.5", tmp_path / "web_text_document"]) == [4, 1, 2, 3]
    with pytest.raises(cd.ChunkDataError, match=r"No file is at or matches \S*nothing\. "):
        read([other, tmp_path / "nothing"])


def write_dolma(folder, documents):
    ends = np.cumsum(list(map(len, documents)))
    rows = (f"{a},{b},id,s3://a/b.gz,7\r\n" for a, b in zip([0, *ends], ends, strict=False))
    write(folder, "part-0.csv.gz", gzip.compress("".join(rows).encode()))
    return write(folder, "part-0.npy", np.concatenate(documents).astype("<u4").tobytes())


def write_datatrove(folder, documents, width=4, tokenizer="gpt2|4"):
    ends = np.cumsum(list(map(len, documents)))
    write(folder, "000.ds.index", ends.astype("<u8").tobytes())
    write(folder, "000.ds.metadata", f"{tokenizer}\n{ends[-1]}\n1.00 kT")
    return write(folder, "000.ds", np.concatenate(documents).astype(f"<u{width}").tobytes())


@pytest.mark.parametrize(
    ("width", "tokenizer"), [(2, "gpt2|2"), (4, "Unknown Tokenizer|4|4"), (2, "gpt2")]
)
def test_datatrove_output_needs_no_dtype(tmp_path, width, tokenizer):
    path = write_datatrove(tmp_path, [IDS], width, tokenizer)
    assert ids_in(tmp_path) == ids_in(path) == ids_in(path, dtype="uint16") == IDS.tolist()
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(cd.ChunkDataError, match=r"000\.ds is cut"):
        read(tmp_path)


def documents_of(count, lacking_eos):
    rng = np.random.default_rng(0)
    documents = [rng.integers(9, 99_000, rng.integers(2, 60)).tolist() for _ in range(count)]
    return [each + [EOS] * (number not in lacking_eos) for number, each in enumerate(documents)]


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("writer", [write_dolma, write_datatrove])
def test_a_side_file_ends_the_documents_that_lack_an_eos(tmp_path, monkeypatch, writer, large):
    monkeypatch.setattr(boundaries, "_BLOCK_BYTES", 1000)
    if large:
        monkeypatch.setattr(boundaries, "_LARGE_BYTES", 10)
    documents = documents_of(400, {0, 7, 8, 250, 399})
    writer(tmp_path, documents)

    def make_loader(batch_size):
        task = cd.Pretrain(None, 512, eos_token_id=EOS)
        return cd.load(tmp_path, task, batch_size=batch_size, dtype="uint32", chunk_bytes=9000)

    ends = set(np.cumsum(list(map(len, documents))).tolist())
    reader = cd.open_reader(tmp_path, dtype="uint32", chunk_bytes=9000)
    runs = samples_of(pieces_of(reader, eos_token_id=EOS))
    ids = np.concatenate(runs)
    assert ids.tolist() == np.concatenate(documents).tolist()
    assert {*np.cumsum(list(map(len, runs))), *np.flatnonzero(ids == EOS) + 1} == ends
    segments = [
        row[numbers == number].tolist()
        for batch in make_loader(1)
        for row, numbers in zip(batch["input_ids"], batch["segment_ids"], strict=True)
        for number in numbers[numbers > 0].unique()
    ]
    assert {documents[n][-1] for n in (0, 7, 8, 250)} <= {segment[-1] for segment in segments}
    check_restore_at_every_step(make_loader)


@pytest.mark.parametrize("writer", [write_dolma, write_datatrove])
def test_a_side_file_that_agrees_changes_no_piece(tmp_path, writer):
    path = writer(tmp_path / "with", documents_of(400, ()))
    found = []
    for given in path.parent, write(tmp_path, path.name, path.read_bytes()):
        reader = cd.open_reader(given, dtype="uint32", chunk_bytes=9000)
        pieces = pieces_of(reader, eos_token_id=EOS)
        bounds = [(piece.positions.tolist(), piece.sizes.tolist()) for piece in pieces]
        found.append((reader.fingerprint(), bounds, list(map(len, read_all(reader)))))
    assert found[0] == found[1]


def test_a_side_file_of_other_tokens_is_refused(tmp_path):
    path = write_dolma(tmp_path, documents_of(9, ()))
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(cd.ChunkDataError, match=r"part-0\.csv\.gz does not fit"):
        pieces_of(cd.open_reader(path, dtype="uint32"), eos_token_id=EOS)


QUESTIONS = [[11, 12, 13, 14], [21, 22, 23]]
LABELS = [[-100, -100, 13, 14], [-100, -100, 23]]


@pytest.mark.parametrize("name", ["qa_label_document", "qa_chat_label_document"])
def test_the_labels_of_gpt_neox_are_used(tmp_path, name):
    path = write_megatron(tmp_path, [[ids] for ids in QUESTIONS], "qa_chat_document")
    write_megatron(tmp_path, [[ids] for ids in LABELS], name)
    for given in tmp_path, path, tmp_path / "qa_chat_document":
        (batch,) = cd.load(given, cd.SFT(None, 16), batch_size=2)
        assert sorted(batch["labels"][batch["labels"] != -100].tolist()) == [13, 14, 23]
    rows = read(tmp_path, chunk_bytes=1)
    assert [row["input_ids"].tolist() for row in rows] == QUESTIONS
    assert [row["labels"].tolist() for row in rows] == LABELS
    write_megatron(tmp_path, [LABELS[:1]], name)
    with pytest.raises(cd.ChunkDataError, match=f"{name}.bin has labels for 4 tokens in 1 doc"):
        read(tmp_path)


def test_sft_honours_a_mask_file(tmp_path):
    np.save(tmp_path / "token_ids_0.npy", np.array(QUESTIONS[:1]))
    np.save(tmp_path / "labels_mask_0.npy", np.array(LABELS[:1]) > 0)
    for given in tmp_path, tmp_path / "token_ids*", tmp_path / "token_ids_0.npy":
        (batch,) = cd.load(given, cd.SFT(None, 16), batch_size=1)
        assert batch["labels"][0, :4].tolist() == LABELS[0]
    (batch,) = cd.load(tmp_path, cd.SFT(None, 16, columns={"loss_mask": None}), batch_size=1)
    assert batch["labels"][0, 1:4].tolist() == QUESTIONS[0][1:]


def write_rows(folder, documents):
    np.save(folder / "a.npy", np.array(documents, "<i4"))


def write_offsets(folder, documents):
    np.save(folder / "a.npy", np.concatenate(documents).astype("<i4"))
    np.save(folder / "a_offsets.npy", np.cumsum([0, *map(len, documents)]))


def write_documents(folder, documents):
    write_megatron(folder, [[ids] for ids in documents])


@pytest.mark.parametrize(
    ("writer", "lengths"),
    [
        (write_rows, [90_000]),
        (write_rows, [70_000] * 2),
        (write_documents, [5, 90_000, 7, 65_536]),
        (write_offsets, [5, 90_000, 7]),
    ],
)
def test_a_huge_document_is_read_in_spans_and_gets_one_bos_and_eos(
    tmp_path, monkeypatch, writer, lengths
):
    monkeypatch.setattr(token_arrays, "longest_whole", lambda limits: 200_000)
    ids = np.arange(sum(lengths)) + 10
    writer(tmp_path, np.split(ids, np.cumsum(lengths)[:-1]))
    reader = cd.open_reader(tmp_path)
    pieces = pieces_of(reader, piece_bytes=50_000, eos_token_id=EOS, side_files={"offsets"})
    assert np.concatenate(samples_of(pieces)).tolist() == ids.tolist()
    assert max(piece.sizes.sum() for piece in pieces) < 150_000
    assert sum(piece.extent for piece in pieces) == ids.size * 4

    def make_loader(batch_size):
        return cd.load(
            reader, cd.Pretrain(None, 4096, eos_token_id=EOS, bos_token_id=1), batch_size=batch_size
        )

    found = np.concatenate([real_tokens(batch) for batch in make_loader(1)])
    assert sorted(found) == [EOS] * len(lengths) + [1] * len(lengths) + ids.tolist()
    assert sorted(found[np.flatnonzero(found == 1) + 1]) == list(ids[np.cumsum(lengths) - lengths])
    assert sorted(found[np.flatnonzero(found == EOS) - 1]) == list(ids[np.cumsum(lengths) - 1])
    check_restore_at_every_step(make_loader)
