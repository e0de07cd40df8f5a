import random

import numpy as np
import pytest

import chunkdata as cd
from tests.readers.support import WRITERS, pieces_of, random_rows, samples_of, write
from tests.support.s3 import bucket, s3_server  # noqa: F401


@pytest.mark.parametrize("copies", [1, 4], ids=["few files", "many files"])
def test_each_format_divides_alike_on_disk_and_in_a_bucket(bucket, tmp_path, copies):  # noqa: F811
    rows = random_rows(random.Random(0), 20)
    for number, name in enumerate([*WRITERS] * copies):
        write(tmp_path, f"{number:02}{name}", WRITERS[name](rows))
    options = {"chunk_bytes": 1000, "storage_options": bucket.options}
    readers = [cd.open_reader(path, **options) for path in (tmp_path, bucket.upload(tmp_path))]
    local, remote = (pieces_of(reader, piece_bytes=700) for reader in readers)
    assert samples_of(remote) == rows * len(WRITERS) * copies
    assert readers[0].fingerprint() == readers[1].fingerprint()
    for ours, theirs in zip(local, remote, strict=True):
        assert ours.sizes.tolist() == theirs.sizes.tolist()
        assert (ours.extent, ours.held, ours.last) == (theirs.extent, theirs.held, theirs.last)


def test_side_files_are_found_beside_a_token_file_that_is_named_in_full(bucket, tmp_path):  # noqa: F811
    np.save(tmp_path / "tokens.npy", np.arange(1, 7))
    np.save(tmp_path / "offsets.npy", np.array([0, 3, 6]))
    np.save(tmp_path / "mask.npy", np.arange(1, 7) != 2)
    url, task = bucket.upload(tmp_path).rstrip("/"), cd.Pretrain(None, 8, eos_token_id=0)
    options = {"batch_size": 1, "shuffle": False, "storage_options": bucket.options}
    (batch,) = cd.load(f"{url}/tokens.npy", task, **options)
    assert batch["labels"].tolist() == [[-100, -100, 3, 0, -100, 5, 6, 0]]
