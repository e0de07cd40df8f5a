"""Jobs: their files, their workers, and what happens when they stop."""

import json
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
from functools import partial

import pyarrow as pa
import pytest

import chunkdata as cd
from tests.optimizing.functions import (
    Flaky,
    all_of,
    calls,
    held_up,
    logged,
    read_back,
    same,
    several,
    write,
)
from tests.support.resume import check_resize_chain, check_restore_at_every_step
from tests.support.s3 import bucket, s3_server  # noqa: F401
from tests.support.torchrun import ROOT, torchrun


def rows_per_file(folder):
    return [pa.ipc.open_file(file).read_all().num_rows for file in sorted(folder.glob("*.arrow"))]


def assert_unfinished(folder):
    assert list(folder.glob("*.arrow"))
    for path in (folder, folder / "*.arrow", min(folder.glob("*.arrow"))):
        with pytest.raises(cd.ChunkDataError, match="is unfinished"):
            cd.open_reader(path)


def test_chunk_size_and_chunk_bytes_limit_the_files(tmp_path):
    summary = write(same, range(10), tmp_path / "count")
    assert rows_per_file(tmp_path / "count") == [4, 4, 2]
    assert (summary.samples, summary.files) == (10, 3)
    assert summary.bytes == sum(file.stat().st_size for file in tmp_path.glob("count/*.arrow"))
    write(bytes, [30_000] * 7 + [200_000, 10], tmp_path / "bytes", chunk_bytes="100KB")
    assert rows_per_file(tmp_path / "bytes") == [3, 3, 1, 1, 1]


def test_none_is_left_out_and_counted(tmp_path):
    summary = write(lambda n: n if n % 3 else None, iter(range(10)), tmp_path)
    assert read_back(tmp_path) == [1, 2, 4, 5, 7, 8]
    assert summary.left_out == {"transform": 4}


def test_progress_is_shown(tmp_path, capsys):
    write(same, range(10), tmp_path, progress=True)
    assert "10/10" in capsys.readouterr().err


def test_a_folders_name_is_shown_without_its_controls(tmp_path, capsys):
    tmp_path /= "deep" * 30
    write(same, range(10), tmp_path / "a\x1b[2Jb", progress=True)
    (*_, bar) = capsys.readouterr().err.splitlines()
    assert r"a\x1b[2Jb" in bar[:79] and "10/10" in bar[:79]
    with pytest.raises(cd.ChunkDataError, match=r"a\\x1b\[2Jb holds finished output"):
        write(same, range(10), tmp_path / "a\x1b[2Jb")


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ([1], {}, "exactly one of"),
        ([1], {"chunk_size": 1, "chunk_bytes": 1}, "exactly one of"),
        ([1], {"chunk_bytes": "lots"}, "chunk_bytes must be"),
        ([1], {"chunk_size": 0}, "chunk_size must be"),
        ([1], {"chunk_size": 1, "num_workers": -1}, "num_workers must be"),
        ([], {"chunk_size": 1}, "inputs is empty"),
        ("data/*.txt", {"chunk_size": 1}, "not a str"),
        ({"a", "b"}, {"chunk_size": 1}, "not a set"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_written(tmp_path, inputs, options, message):
    with pytest.raises(ValueError, match=message):
        cd.optimize(same, inputs, tmp_path, **options)
    assert not list(tmp_path.iterdir())


def test_no_samples_at_all_is_an_error(tmp_path):
    with pytest.raises(cd.ChunkDataError, match=r"No input gave a sample.*'transform': 3"):
        write(lambda n: None, range(3), tmp_path)


def test_nothing_is_overwritten_unasked(tmp_path):
    write(same, range(20), tmp_path / "out")
    with pytest.raises(cd.ChunkDataError, match=r"holds finished output.*overwrite=True"):
        write(str, range(3), tmp_path / "out")
    assert read_back(tmp_path / "out") == list(range(20))
    write(str, range(3), tmp_path / "out", overwrite=True)
    assert read_back(tmp_path / "out") == ["0", "1", "2"]
    assert len(list((tmp_path / "out").iterdir())) == 2

    with pytest.raises(cd.ChunkDataError, match="holds other files"):
        write(same, range(3), tmp_path, overwrite=True)


def test_a_failing_fn_names_its_input_and_the_next_call_continues(tmp_path):
    with pytest.raises(
        cd.ChunkDataError, match=r"Input 17 \(17\): fn failed with KeyError"
    ) as info:
        write(Flaky({17}), range(30), tmp_path)
    assert isinstance(info.value.__cause__, KeyError)
    assert_unfinished(tmp_path)
    with pytest.raises(cd.ChunkDataError, match=r"another job: inputs is 'range\(0, 30\)' there"):
        write(Flaky(), range(31), tmp_path)
    with pytest.raises(cd.ChunkDataError, match="another job: function is 'Flaky' there"):
        write(several, range(30), tmp_path)
    write(mended := Flaky(), range(30), tmp_path)
    assert mended.called == list(range(17, 30))
    assert read_back(tmp_path) == all_of(range(30))


def test_continuing_with_changed_code_needs_consent(tmp_path):
    def fn(number):
        return 10 // (9 - number)

    with pytest.raises(cd.ChunkDataError):
        write(fn, range(10), tmp_path, chunk_size=2)

    def fn(number):
        return 0

    with pytest.raises(cd.ChunkDataError, match=r"code has changed.*accept_changed_code"):
        write(fn, range(10), tmp_path)
    write(fn, range(10), tmp_path, accept_changed_code=True)
    assert read_back(tmp_path) == [1, 1, 1, 1, 2, 2, 3, 5, 0, 0]  # 8 was in an open file


def test_a_change_in_a_function_that_fn_calls_is_noticed(tmp_path):
    def inner(number):
        return 10 // (9 - number)

    def fn(number):
        return inner(number)

    with pytest.raises(cd.ChunkDataError):
        write(fn, range(10), tmp_path, chunk_size=2)

    def inner(number):  # noqa: F811
        return 0

    with pytest.raises(cd.ChunkDataError, match="code has changed"):
        write(fn, range(10), tmp_path)


@pytest.mark.parametrize("ordered", [True, False])
def test_any_chain_of_failures_and_lost_files_gives_each_sample_once(tmp_path, ordered):
    for seed in range(12):
        rng, folder = random.Random(seed), tmp_path / str(seed)
        for bad in sorted(rng.sample(range(25), 3)):
            size = rng.randint(1, 12)
            with pytest.raises(cd.ChunkDataError, match=f"Input {bad} "):
                write(Flaky({bad}), range(25), folder, chunk_size=size, keep_data_ordered=ordered)
            if files := sorted(folder.glob("*part-*")):
                rng.choice(files).unlink()
        write(Flaky(), range(25), folder, chunk_size=30, keep_data_ordered=ordered)
        found = read_back(folder)
        if not ordered:
            found.sort(key=lambda sample: sample["input"])
        assert found == all_of(range(25)), seed
        assert not list(folder.glob(".*"))


def test_two_jobs_in_one_folder_never_give_a_sample_twice(tmp_path):
    for size in (2, 3):
        with pytest.raises(cd.ChunkDataError, match="Input 9"):
            write(Flaky({9}), range(10), tmp_path / str(size), chunk_size=10 * size)

    def beside_another_job(number):
        for file in tmp_path.glob("2/*.arrow"):
            shutil.copy(file, tmp_path / "running")
        return number

    with pytest.raises(cd.ChunkDataError, match="is not as this job wrote it"):
        write(beside_another_job, range(2), tmp_path / "running")
    for file in tmp_path.glob("2/*part-*"):
        if not (tmp_path / "3" / file.name).exists():
            shutil.copy(file, tmp_path / "3")
    with pytest.raises(cd.ChunkDataError, match="twice, as two jobs wrote"):
        write(Flaky(), range(10), tmp_path / "3")


def test_other_input_paths_are_another_job(tmp_path):
    def fn(path):
        return int(path.name)

    with pytest.raises(cd.ChunkDataError, match="Input 4"):
        write(fn, [tmp_path / "train" / name for name in "1234x"], tmp_path)
    with pytest.raises(cd.ChunkDataError, match="another job: inputs"):
        write(fn, [tmp_path / "test" / name for name in "1234x"], tmp_path)


def test_a_script_with_no_main_guard_is_told_so(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("import chunkdata as cd\ncd.optimize(str, [1], 'out', chunk_size=1)")
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    result = subprocess.run(
        [sys.executable, script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 1
    assert "Put that call under `if __name__ == '__main__':`" in result.stderr


def test_a_full_disk_leaves_output_that_is_refused_and_can_be_continued(tmp_path):
    sizes = [100] * 8 + [50_000] + [100] * 3
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    # As on a full disk, the system takes the start of a file and refuses the rest.
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(cd.ChunkDataError, match=r"cannot be written.*free space"):
            write(bytes, sizes, tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_unfinished(tmp_path)
    write(bytes, sizes, tmp_path)
    assert list(map(len, read_back(tmp_path))) == sizes


def test_a_killed_job_is_refused_and_continues_on_other_workers(tmp_path):
    out = tmp_path / "out"
    (tmp_path / "die").write_text("25")
    script = (
        "from functools import partial; from tests.optimizing.functions import *\n"
        f"write(partial(logged, {str(tmp_path)!r}), range(40), {str(out)!r})"
    )
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode == -signal.SIGKILL
    assert calls(tmp_path) == list(range(26))
    assert_unfinished(out)

    (tmp_path / "die").unlink()
    write(partial(logged, str(tmp_path)), range(40), out, num_workers=2)
    assert sorted(calls(tmp_path)) == list(range(25, 40))
    assert read_back(out) == all_of(range(40))
    assert max(rows_per_file(out)) == 4


def test_with_a_shared_queue_one_worker_takes_over_from_a_busy_one(tmp_path):
    # With fixed shares, inputs 0 and 9 would be one worker's, which would wait for ever.
    fn = partial(held_up, tmp_path, 9)
    write(fn, range(20), tmp_path / "out", num_workers=2, keep_data_ordered=False)
    samples = read_back(tmp_path / "out")
    assert sorted(sample["input"] for sample in samples) == list(range(20))
    assert len({sample["pid"] for sample in samples}) == 2


def test_a_function_that_does_not_pickle_is_refused_with_a_remedy(tmp_path):
    with pytest.raises(cd.ChunkDataError, match=r"to pickle: .*lambda.*num_workers=0"):
        write(lambda n: n, range(3), tmp_path, num_workers=2)
    assert not list(tmp_path.iterdir())


def test_a_function_that_workers_cannot_import_is_refused_with_a_remedy(tmp_path, monkeypatch):
    def typed_in(number):
        return number

    typed_in.__qualname__ = "typed_in"
    typed_in.__module__ = "json"
    monkeypatch.setattr(json, "typed_in", typed_in, raising=False)
    with pytest.raises(cd.ChunkDataError, match=r"cannot import the function.*notebook"):
        write(typed_in, range(3), tmp_path, num_workers=1)


def test_output_goes_to_object_storage_and_continues_there(bucket):  # noqa: F811
    url, options = f"{bucket.url}/out", {"storage_options": bucket.options}
    with pytest.raises(cd.ChunkDataError, match="Input 5"):
        write(Flaky({5}), range(8), url, chunk_size=10, **options)
    with pytest.raises(cd.ChunkDataError, match="is unfinished"):
        cd.open_reader(url, **options)
    write(mended := Flaky(), range(8), url, chunk_size=10, **options)
    assert 0 not in mended.called
    assert read_back(url, **options) == all_of(range(8))


def test_ranks_share_a_job_and_continue_one_that_was_begun_alone(tmp_path):
    with pytest.raises(cd.ChunkDataError, match="Input 9"):
        write(Flaky({9}), range(40), tmp_path / "continued")
    torchrun(2, "-m", "tests.optimizing.on_ranks", tmp_path)
    assert read_back(tmp_path / "continued") == all_of(range(40))
    assert read_back(tmp_path / "in_group") == read_back(tmp_path / "alone") == [0]
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert (first["called"], second["called"]) == (list(range(9, 25)), list(range(25, 40)))
    for report in (first, second):
        assert report["samples"] == len(all_of(range(40)))
        assert "holds finished output" in report["again"]
        assert "'range(0, 5)' on rank 0 but 'range(0, 6)' on rank 1" in report["different"]
        assert "Input 4: sample['x'] is float, but int for input 0" in report["types"]
        assert "all ranks share it" in report["unshared"]
    assert "lost contact with another rank" in first["failing"]
    assert "Input 6 (6): fn failed" in second["failing"]
    assert_unfinished(tmp_path / "failing")


def test_the_output_restores_at_every_step_and_on_other_ranks(tmp_path):
    write(lambda n: {"id": n, "filler": bytes(5000)}, range(31), tmp_path, chunk_size=12)

    def make_loader(batch_size):
        options = {"chunk_bytes": 30_000, "cache_bytes": 50_000}
        return cd.load(tmp_path, batch_size=batch_size, **options)

    def ids(batch):
        return batch["id"].tolist() if batch else []

    check_restore_at_every_step(make_loader)
    check_resize_chain(make_loader, ids, range(31), random.Random(0))


def test_output_of_equal_size_but_other_content_has_another_fingerprint(tmp_path):
    for name in "ab":
        write(same, [b"0" * 9000, name.encode(), b"0" * 9000], tmp_path / name)
    assert len({cd.open_reader(tmp_path / name).fingerprint() for name in "ab"}) == 2
