import io
import lzma
import random
import struct
import tracemalloc
import weakref

import pytest
import zstandard

import chunkdata as cd
from chunkdata.readers.needs import Needs
from chunkdata.storage.codecs import Decompressed, codec_of
from tests.readers.support import CODECS, WRITERS, jsonl_bytes, random_rows, read, write

ROWS = random_rows(random.Random(0), 12)
DATA = jsonl_bytes(ROWS)


def zstd_stream(data, window_log=20, **options):
    """As the command writes from a pipe: the header has a window and no content size."""
    parameters = zstandard.ZstdCompressionParameters.from_level(1, window_log=window_log, **options)
    compressor = zstandard.ZstdCompressor(compression_params=parameters).compressobj()
    return compressor.compress(data) + compressor.flush()


@pytest.mark.parametrize("suffix", CODECS)
@pytest.mark.parametrize("name", ["rows.jsonl", "array.json", "rows.csv", "rows.arrow"])
def test_each_codec_wraps_each_streamed_format(tmp_path, name, suffix):
    assert read(write(tmp_path, name + suffix, CODECS[suffix](WRITERS[name](ROWS)))) == ROWS


@pytest.mark.parametrize("suffix", CODECS)
def test_all_members_or_frames_are_read(tmp_path, suffix):
    parts = [DATA[:50], b"", DATA[50:], DATA]
    path = write(tmp_path, f"a.jsonl{suffix}", b"".join(map(CODECS[suffix], parts)))
    assert read(path) == ROWS * 2


def test_zstd_may_have_skippable_frames_checksums_and_a_long_window(tmp_path):
    skippable = struct.pack("<II", 0x184D2A50, 4) + b"size"
    data = skippable + zstd_stream(DATA, write_checksum=True) + skippable
    # The window's byte, as `zstd --long=31` writes it.
    long = bytearray(zstd_stream(DATA))
    long[5] = (31 - 10) << 3
    assert zstandard.get_frame_parameters(bytes(long)).window_size == 1 << 31
    assert read(write(tmp_path, "a.jsonl.zst", data + long)) == ROWS * 2


@pytest.mark.parametrize("suffix", CODECS)
def test_a_cut_file_is_an_error_even_when_skipping(tmp_path, suffix):
    member = CODECS[suffix](DATA)
    for size in [0, *range(10, len(member), 23), len(member) - 1, len(member) + 2]:
        with pytest.raises(cd.ChunkDataError, match=rf"a\.jsonl\{suffix}.*cut or corrupt"):
            read(write(tmp_path, f"a.jsonl{suffix}", (member * 2)[:size]), on_error="skip")


@pytest.mark.parametrize("suffix", CODECS)
def test_a_flipped_byte_or_trailing_garbage_is_an_error(tmp_path, suffix):
    data = zstd_stream(DATA, write_checksum=True) if suffix == ".zst" else CODECS[suffix](DATA)
    for damaged in data[:99] + bytes([data[99] ^ 1]) + data[100:], data + b"trailing garbage":
        with pytest.raises(cd.ChunkDataError, match="cut or corrupt"):
            read(write(tmp_path, f"a.jsonl{suffix}", damaged))


@pytest.mark.parametrize("suffix", [".gz", ".zst"])
def test_a_long_stream_is_read_in_flat_memory(tmp_path, suffix):
    rng = random.Random(0)
    lines = [rng.randbytes(500).hex() for _ in range(1000)]
    member = CODECS[suffix]("".join(line + "\n" for line in lines).encode())
    reader = cd.open_reader(write(tmp_path, f"a.txt{suffix}", member * 48))
    tracemalloc.start()
    try:
        matches = [text == lines[number % 1000] for number, text in enumerate(reader(0))]
        assert tracemalloc.get_traced_memory()[1] < 10 << 20
    finally:
        tracemalloc.stop()
    assert matches == [True] * 48_000


@pytest.mark.parametrize("window_log", [22, 24])
def test_a_decoder_is_charged_for_the_window_in_its_header(tmp_path, window_log):
    filters = [{"id": lzma.FILTER_LZMA2, "preset": 0, "dict_size": 1 << window_log}]
    for data in zstd_stream(DATA * 9, window_log), lzma.compress(DATA * 9, filters=filters):
        reader = cd.open_reader(write(tmp_path, "a.jsonl", data))
        held = next(reader.pieces(0, Needs(piece_bytes=100))).held
        assert 0 < held - (1 << window_log) < 2 << 20


@pytest.mark.parametrize("suffix", CODECS)
def test_a_decoder_is_freed_as_soon_as_it_is_dropped(suffix):
    data = CODECS[suffix](DATA)
    stream = Decompressed("rows", io.BytesIO(data).read, codec_of(data))
    assert stream.read(9) == DATA[:9]
    decoder = weakref.ref(stream._decoder)
    del stream
    assert decoder() is None
