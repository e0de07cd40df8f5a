import numpy as np
import pytest

import chunkdata as cd
from tests.readers.support import read_all
from tests.support.resume import check_restore_at_every_step


@pytest.mark.parametrize("chunk_size", [None, 1, 7, 1000])
@pytest.mark.parametrize("count", [0, 1, 700])
def test_any_chunk_size_gives_the_whole_sequence(chunk_size, count):
    assert read_all(cd.SequenceReader(range(count), chunk_size=chunk_size)) == list(range(count))


def test_the_fingerprint_of_data_in_memory_follows_its_content():
    for reader, convert in (cd.SequenceReader, list), (cd.TokenArrayReader, np.array):
        first, same, other = (reader(convert([1, last])).fingerprint() for last in (2, 2, 3))
        assert first == same != other


def test_a_one_shot_iterator_says_that_it_cannot_be_reset():
    reader = cd.IterableReader(iter("abc"))
    assert read_all(reader) == ["a", "b", "c"]
    with pytest.raises(cd.ChunkDataError, match="cannot be reset"):
        reader(0)


def test_tokens_in_memory_must_be_one_dimension_of_integers():
    for array in np.ones(3), np.ones((2, 2), int):
        with pytest.raises(ValueError, match="one dimension of integers"):
            cd.TokenArrayReader(array)


@pytest.mark.filterwarnings("ignore::chunkdata.ChunkDataWarning")
@pytest.mark.parametrize("reader", [cd.SequenceReader, cd.IterableReader])
def test_readers_of_memory_resume_at_every_step(reader):
    check_restore_at_every_step(
        lambda batch_size: cd.load(reader(list(range(14))), batch_size=batch_size, cache_samples=5)
    )
