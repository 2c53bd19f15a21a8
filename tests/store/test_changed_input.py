"""An input that changes under a job, and one whose footer miscounts its rows."""

import os
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchgen.errors import Refusal
from batchgen.inputs import checksums, shards
from batchgen.inputs.shards import RowReader, check_unchanged, fingerprint, pin_content, scan
from command import refused, run
from fake_job import FakeJob, write_plainly

ROWS = 3000


def padded(word, rows=ROWS):
    return [f"{word} {row:04d} {'x' * 990}" for row in range(rows)]


def overwrite(path, old, new):
    """Change a few bytes in place, and put the file's time back, as `rsync --inplace -t` may."""
    before, offset = path.stat(), path.read_bytes().index(old)
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(new)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def edit_unseen(path):
    """Change a middle row at a place that the fingerprint does not sample."""
    before = fingerprint(path)
    overwrite(path, b"old 1500", b"new 1500")
    assert fingerprint(path) == before


def replace_by_rename(path):
    write_plainly(path.with_name("next"), padded("new"), 100)
    path.with_name("next").replace(path)


CHANGES = {
    "rewritten": lambda path: write_plainly(path, padded("new"), 100),
    "replaced": replace_by_rename,
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
    "edited": edit_unseen,
}


@pytest.fixture
def source(tmp_path):
    write_plainly(tmp_path / "in.parquet", padded("old"), 100)
    return tmp_path / "in.parquet"


def pinned(path, rows=ROWS):
    found, schema = scan([path])
    return pin_content([path], found, rows), schema


@pytest.mark.parametrize("change", CHANGES)
def test_a_reader_stops_at_a_change_to_its_open_file(source, change):
    reader = RowReader([source], *pinned(source))
    reader.read(range(10))
    CHANGES[change](source)
    with pytest.raises(Refusal, match=r"input has changed|Can't read"):
        reader.read(range(10, 20))


@pytest.mark.parametrize("change", ["rewritten", "replaced", "truncated"])
def test_so_does_one_without_checksums_as_in_a_job_of_the_first_release(source, change):
    os.utime(source, (0, 0))
    reader = RowReader([source], *scan([source]))
    reader.read(range(10))
    CHANGES[change](source)
    with pytest.raises(Refusal, match="input has changed"):
        reader.read(range(10, 20))


def test_a_changed_row_is_never_returned_even_if_no_time_or_sample_shows_it(source, monkeypatch):
    monkeypatch.setattr(shards, "RECHECKED_BLOCKS", 0)
    found, schema = pinned(source)
    edit_unseen(source)
    check_unchanged([source], found)
    with pytest.raises(Refusal, match="input has changed"):
        RowReader([source], found, schema).read(range(1500, 1501))


def test_touching_copying_or_moving_a_file_is_no_change(source):
    found, schema = pinned(source)
    reader = RowReader([source], found, schema)
    reader.read(range(10))
    shutil.copy(source, source.with_name("copy")).replace(source)
    check_unchanged([source], found)
    reader.read(range(10, 20))
    source.unlink()
    assert reader.read(range(20, ROWS))["prompt"].to_pylist() == padded("old")[20:]


def test_a_trial_reads_only_the_blocks_of_its_own_rows(source):
    assert len(pinned(source, 100)[0][0].checksums) == checksums.DIGITS
    assert len(pinned(source)[0][0].checksums) == 3 * checksums.DIGITS


def test_a_running_job_stops_and_no_part_holds_a_changed_row(tmp_path):
    job = FakeJob(tmp_path, prompts=[f"old {row}" for row in range(60)], max_tokens=2)

    def rewrite(runner):
        if len(runner.plans) == 3:
            write_plainly(job.paths[0], [f"new {row}" for row in range(60)], 10)

    with pytest.raises(Refusal, match="input has changed"):
        job.work(rewrite)
    write_plainly(job.paths[0], [f"old {row}" for row in range(60)], 10)
    job.work()
    assert [row["prompt"] for row in job.samples()] == [f"old {row}" for row in range(60)]


@pytest.mark.parametrize("grows", [False, True])
def test_an_edit_between_runs_is_refused_where_the_fingerprint_misses_it(
    tiny, source, tmp_path, grows
):
    flags = ("--max-tokens=1", "--prompt-template={{ prompt[:3] }}", "--max-examples=40")
    run(tiny, source, tmp_path / "out", *flags)
    before = fingerprint(source)
    overwrite(source, b"old 0030", b"new 0030")
    assert fingerprint(source) == before
    more = ["--max-examples=50"] * grows
    assert "input has changed" in refused(tiny, source, tmp_path / "out", *flags, *more)


def miscounted(path, column, field, claimed):
    """Write six rows, and change one of the counts of six in the footer's Thrift."""
    pq.write_table(pa.table({"prompt": column}), path, write_statistics=False)
    data = path.read_bytes()
    footer = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
    for place in range(footer, len(data)):
        if data[place : place + 2] == b"\x16\x0c":
            path.write_bytes(data[: place + 1] + bytes([2 * claimed]) + data[place + 2 :])
            metadata = pq.read_metadata(path)
            if {"file": metadata, "group": metadata.row_group(0)}[field].num_rows == claimed:
                return path
    raise AssertionError("the count was not found")


COLUMNS = {"flat": list("abcdef"), "nested": [[letter] * 2 for letter in "abcdef"]}


@pytest.mark.parametrize(
    ("kind", "claimed"), [("flat", 0), ("flat", 4), ("flat", 9), ("nested", 0)]
)
def test_a_wrong_total_in_the_footer_loses_no_row(tmp_path, kind, claimed):
    odd, last = miscounted(tmp_path / "a", COLUMNS[kind], "file", claimed), tmp_path / "b"
    pq.write_table(pa.table({"prompt": COLUMNS[kind][:2]}), last)
    found, schema = scan([odd, last])
    assert [shard.rows for shard in found] == [6, 2]
    rows = RowReader([odd, last], found, schema).read(range(8))["prompt"].to_pylist()
    assert rows == COLUMNS[kind] + COLUMNS[kind][:2]


@pytest.mark.parametrize("kind", COLUMNS)
@pytest.mark.parametrize("claimed", [0, 4, 9])
def test_a_row_group_with_a_wrong_count_is_named(tmp_path, kind, claimed):
    paths = [miscounted(tmp_path / "a", COLUMNS[kind], "group", claimed)]
    with pytest.raises(Refusal, match=r"is damaged: its footer says .*row group"):
        RowReader(paths, *scan(paths)).read(range(claimed))
