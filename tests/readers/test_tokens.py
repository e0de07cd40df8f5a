import random
import re
import struct

import numpy as np
import pytest
import torch

import chunkdata as cd
from tests.readers.support import pieces_of, read, read_all, samples_of, write
from tests.support.data import EOS, NumberTokenizer, real_tokens
from tests.support.resume import check_restore_at_every_step


def write_megatron(folder, documents, name="a"):
    """Each document is a list of sequences."""
    sequences = [sequence for document in documents for sequence in document]
    lengths = np.array([len(sequence) for sequence in sequences], "<i4")
    offsets = (np.cumsum(lengths) - lengths).astype("<i8") * 4
    bounds = np.cumsum([0, *map(len, documents)]).astype("<i8")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 4, len(sequences), len(bounds))
    write(folder, f"{name}.idx", header + lengths.tobytes() + offsets.tobytes() + bounds.tobytes())
    return write(folder, f"{name}.bin", np.concatenate(sequences).astype("<i4").tobytes())


def write_llmc(folder, ids):
    magic = (20240520, 1) if ids.itemsize == 2 else (20240801, 7)
    return write(folder, "a.bin", struct.pack("<3i", *magic, len(ids)).ljust(1024) + ids.tobytes())


def open_stream(kind, folder, ids, **options):
    if kind == "memory":
        return cd.TokenArrayReader(torch.from_numpy(ids.astype(np.int64)), **options)
    if kind == "bare":
        return cd.TokenReader(write(folder, "a.bin", ids.tobytes()), dtype=ids.dtype, **options)
    if kind == "npy":
        np.save(folder / "a.npy", ids)
        return cd.open_reader(folder / "a.npy", **options)
    return cd.open_reader(write_llmc(folder, ids), **options)


STREAMS = ["bare", "llm.c", "npy", "memory"]


@pytest.mark.parametrize("dtype", ["<u2", "<u4"])
@pytest.mark.parametrize("kind", STREAMS)
def test_any_chunk_size_cuts_a_token_stream_alike(tmp_path, kind, dtype):
    rng = np.random.default_rng(0)
    for count, documents in [(1, 1), (5000, 0), (150_000, 3), (150_000, 400)]:
        ids = rng.integers(1, 65_000 if dtype == "<u2" else 200_000, count).astype(dtype)
        ids[rng.integers(0, count, documents)] = EOS
        cuts = set()
        for chunk_bytes, piece_bytes in [(1, 10**6), (30_000, 9000), (300_000, 1), (10**7, 10**6)]:
            reader = open_stream(kind, tmp_path, ids, chunk_bytes=chunk_bytes)
            spans = samples_of(pieces_of(reader, piece_bytes=piece_bytes, eos_token_id=EOS))
            assert np.array_equal(np.concatenate(spans), ids)
            cuts.add(tuple(map(len, spans)))
        assert len(cuts) == 1
        assert documents < 400 or all(span[-1] == EOS for span in spans[:-1])


def test_many_token_files_split_by_size_alone(tmp_path):
    ids = np.arange(3000, dtype="<u2")
    for number in range(11):
        write_llmc(tmp_path / f"{number:02}a", ids)
        write_megatron(tmp_path, [[ids[:9]], [ids[9:]]], f"{number:02}b")
        np.save(tmp_path / f"{number:02}c.npy", ids.reshape(3, -1))
    assert np.array_equal(np.concatenate(read(tmp_path, chunk_bytes=500)), np.tile(ids, 33))


def test_any_chunk_size_gives_the_documents_of_megatron_files(tmp_path):
    rng = random.Random(0)
    documents = [
        [rng.choices(range(90_000), k=rng.randint(1, 30)) for _ in range(rng.randint(1, 3))]
        for _ in range(50)
    ]
    path = write_megatron(tmp_path, documents)
    expected = [np.concatenate(document).tolist() for document in documents]
    for paths in path, path.with_suffix(".idx"), tmp_path:
        for chunk_bytes in 1, 100, 1000, 10**6:
            reader = cd.TokenReader(paths, chunk_bytes=chunk_bytes)
            pieces = pieces_of(reader, piece_bytes=rng.choice([1, 200, 10**6]))
            assert [ids.tolist() for ids in samples_of(pieces)] == expected


@pytest.mark.parametrize("chunk_bytes", [1, 100, 10**6])
def test_each_row_of_a_two_dimensional_array_is_a_document(tmp_path, chunk_bytes):
    ids = np.arange(70_000, 70_060, dtype=">i4").reshape(12, 5)
    np.save(tmp_path / "a.npy", ids)
    assert np.array_equal(read(tmp_path, chunk_bytes=chunk_bytes), ids)


@pytest.mark.parametrize("name", ["a.bin", "a.npy", "a.tokens"])
def test_bare_tokens_need_a_dtype_and_may_begin_like_gzip(tmp_path, name):
    ids = np.frombuffer(b"\x1f\x8b\x08\0\1\0", "<u2")
    path = write(tmp_path, name, ids.tobytes())
    with pytest.raises(cd.ChunkDataError, match='dtype="uint16"'):
        cd.TokenReader(path)
    with pytest.raises(cd.ChunkDataError, match="no whole number of uint32"):
        cd.TokenReader(path, dtype="uint32")
    assert np.array_equal(read_all(cd.TokenReader(path, dtype=torch.uint16))[0], ids)


@pytest.mark.parametrize("name", ["llmc/a.bin", "a.bin", "a.idx", "a.npy"])
def test_a_cut_token_file_is_refused(tmp_path, name):
    ids = np.arange(100, dtype="<u2")
    write_llmc(tmp_path / "llmc", ids)
    write_megatron(tmp_path, [[ids]])
    np.save(tmp_path / "a.npy", ids)
    path = write(tmp_path, name, (tmp_path / name).read_bytes()[:-4])
    with pytest.raises(cd.ChunkDataError, match=f"{name} is cut or corrupt"):
        cd.open_reader(path)


def test_an_index_with_no_data_is_refused(tmp_path):
    write_megatron(tmp_path, [[[1]]]).unlink()
    with pytest.raises(cd.ChunkDataError, match=r"no \.bin beside it"):
        cd.open_reader(tmp_path)


@pytest.mark.parametrize(
    "array", [np.array([[1], None], object), np.ones(3), np.ones((1, 1, 1), int)]
)
def test_arrays_of_objects_or_floats_are_refused(tmp_path, array):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(cd.ChunkDataError, match=r"a\.npy holds .*integers"):
        cd.open_reader(tmp_path)


@pytest.mark.filterwarnings("ignore::chunkdata.ChunkDataWarning")
@pytest.mark.parametrize("kind", [*STREAMS, "megatron"])
def test_pretraining_delivers_each_token_once_and_resumes(tmp_path, kind):
    ids = np.arange(70_000, 77_000, dtype="<u4")
    ids[99::100] = EOS
    if kind == "megatron":
        reader = cd.open_reader(write_megatron(tmp_path, ids.reshape(70, 1, 100)), chunk_bytes=9000)
    else:
        reader = open_stream(kind, tmp_path, ids, chunk_bytes=9000)

    def make_loader(batch_size):
        return cd.load(reader, cd.Pretrain(None, 512, eos_token_id=EOS), batch_size=batch_size)

    tokens = [token for batch in make_loader(2) for token in real_tokens(batch)]
    assert sorted(tokens) == sorted(ids.tolist())
    check_restore_at_every_step(make_loader)


@pytest.mark.parametrize("bounds", [[], [0], [0, 2, 3], [2, 6]])
def test_sequences_that_the_document_index_leaves_out_all_arrive(tmp_path, bounds):
    sequences = [[number] * (number + 1) for number in range(6)]
    index = write_megatron(tmp_path, [[each] for each in sequences]).with_suffix(".idx")
    data = index.read_bytes()
    entries = struct.pack("<Q", len(bounds))
    index.write_bytes(data[:26] + entries + data[34:-56] + np.array(bounds, "<i8").tobytes())
    with pytest.warns(cd.ChunkDataWarning, match=r"a\.idx: its documents cover only"):
        assert [ids.tolist() for ids in read(tmp_path, chunk_bytes=30)] == sequences


@pytest.mark.parametrize("options", [{}, {"format": "tokens"}])
@pytest.mark.parametrize(
    ("tokens", "others"),
    [
        (["input_ids.npy"], ["label_mask.npy", "attention_mask.npy", "labels.npy"]),
        (["token_ids_part_0001.npy"], ["labels_mask_part_0001.npy", "token_ids_part_0001.csv.gz"]),
        (["000_a.ds", "001_a.ds"], ["000_a.ds.index", "000_a.ds.loss", "001_a.ds.extra"]),
        (["train.bin", "web_index_pages.bin"], ["train_mask.bin", "9f-train-shuffle_index.npy"]),
        (["a", "a.1", "bitmask.bin"], ["a.offsets", "position_ids.bin", "seqlens-00-of-01.bin"]),
    ],
)
def test_masks_and_indexes_beside_token_files_are_not_trained(tmp_path, tokens, others, options):
    for name in tokens + others:
        write(tmp_path, name, np.array([7 if name in tokens else 1], "<u2").tobytes())
    with pytest.warns(cd.ChunkDataWarning, match="beside token files") as caught:
        reader = cd.open_reader(tmp_path, dtype="uint16", **options)
        assert np.concatenate(read_all(reader)).tolist() == [7] * len(tokens)
    read_by_tasks = "mask|label|loss|offsets|lens|e_index|position"
    indexes = sum(not re.search(read_by_tasks, name) for name in others)
    said = " ".join(str(each.message) for each in caught)
    assert (f"are not read: {indexes}," in said) == bool(indexes)
    assert ("Only Pretrain and SFT read masks" in said) == (indexes < len(others))
    assert sorted(reader.ignored) == sorted(str(tmp_path / name) for name in others)
    named = [tmp_path / tokens[0], tmp_path / others[0]]
    assert np.concatenate(read(named, dtype="uint16", **options)).tolist() == [7, 1]


class ShiftedTokenizer(NumberTokenizer):
    def encode(self, text):
        return [number + 1 for number in super().encode(text)]


def test_tokenized_files_are_refused_under_another_tokenizer(tmp_path):
    ours, other = cd.Pretrain(NumberTokenizer(), 8), cd.Pretrain(ShiftedTokenizer(), 8)
    for name, task in ("ours", ours), ("other", other):
        cd.tokenize(cd.SequenceReader(["5 6"]), task, tmp_path / name, progress=False)
    for task in cd.Pretrain(NumberTokenizer(), 4), cd.Pretrain(None, 8, eos_token_id=EOS):
        (batch,) = cd.load(tmp_path / "ours", task, batch_size=1)
        assert real_tokens(batch) == [5, 6, EOS]
    assert cd.open_reader(tmp_path / "ours").recorded_tokenizer == ours.settings()["tokenizer"]
    for paths in tmp_path / "ours", tmp_path / "ours" / "*.bin":
        with pytest.raises(cd.ChunkDataError, match="ours were made with another tokenizer"):
            list(cd.load(paths, other, batch_size=1, on_error="skip"))
    with pytest.raises(cd.ChunkDataError, match=r"other/ .* and .*ours/ .* different tokenizers"):
        cd.open_reader(tmp_path)
