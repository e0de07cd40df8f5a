"""Sources that are paired by their order, and differ in length."""

import gzip

import pytest

import chunkdata as cd
from tests.support.data import ListReader


def paired(*sources, **options):
    return cd.ParallelDataset([cd.open_dataset(each, shuffle=False) for each in sources], **options)


def loader_of(dataset, **options):
    return cd.ChunkLoader(dataset, 4, collate_fn=list, **options)


def lines(count):
    return "".join(f"line {n}\n" for n in range(count)).encode()


def test_files_and_lists_are_refused_before_the_first_pair(tmp_path):
    (en := tmp_path / "en.txt").write_bytes(lines(5000))
    (de := tmp_path / "de.txt.gz").write_bytes(gzip.compress(lines(4999)))
    for other in de, cd.SequenceReader(range(4999)):
        for pairs in paired(en, other), loader_of(paired(en, other)):
            with pytest.raises(cd.ChunkDataError, match=r"'0': 5000, '1': 4999.*random_pairs=True"):
                next(iter(pairs))
    with pytest.warns(cd.ChunkDataWarning, match="shortest source"):
        batches = list(loader_of(paired(en, de, random_pairs=True)))
    assert [pair for batch in batches for pair in batch] == [
        (f"line {n}",) * 2 for n in range(4999)
    ]


@pytest.mark.parametrize("lengths", [(30, 31), (31, 30), (32, 90)])
def test_sources_that_cannot_be_counted_are_refused_when_one_ends(lengths):
    dataset = paired(*(ListReader([10, length - 10]) for length in lengths))
    for pairs in dataset, loader_of(dataset), loader_of(dataset, drop_last=True):
        with pytest.raises(cd.ChunkDataError, match=rf"\['{lengths.index(max(lengths))}'\] are"):
            list(pairs)


@pytest.mark.parametrize("drop_last", [False, True])
def test_equal_lengths_cause_no_alarm(tmp_path, drop_last):
    (path := tmp_path / "a.txt").write_bytes(lines(30) + b"\n\n")
    dataset = paired(path, cd.SequenceReader(range(30)), ListReader([7, 23]))
    assert sum(map(len, loader_of(dataset, drop_last=drop_last))) == (28 if drop_last else 30)
    assert len(list(dataset)) == 30
