import errno
import gc
import tracemalloc
from itertools import count
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from batchgen.errors import Failure
from batchgen.job.crash_recovery import InFlight
from batchgen.job.worker import WorkerContext
from batchgen.settings import Recipe, Safeguards
from batchgen.store.folder import RoundFolder
from batchgen.store.manifest import choose_rows_per_part, require_manifest
from batchgen.store.status import read_status
from command import invoke
from fake_job import FakeJob, after, work
from fake_runner import fake_engine


@pytest.fixture
def job(tmp_path):
    return FakeJob(tmp_path / "job", n=2)


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    job = FakeJob(tmp_path_factory.mktemp("undisturbed"), n=2)
    job.work()
    return job.samples()


@pytest.mark.parametrize("steps", [3, 20, 75])
def test_stopping_and_resuming_repeats_no_token_and_skips_no_row(job, undisturbed, steps):
    generated, done = 0, []
    while not read_status(job.folder).complete:
        generated += job.work(after(steps), drafts=len(done) % 3).counts.tokens
        done.append(read_status(job.folder).totals.samples_done)
    assert job.samples() == undisturbed
    assert generated == sum(len(sample["completion_token_ids"]) for sample in undisturbed)
    assert len(done) > 2 and done == sorted(done)
    assert not list(job.folder.work.iterdir())


def test_a_slow_early_row_is_finished_after_later_parts(tmp_path):
    def model(key, tokens):
        return 1 if bytes(tokens[:9]) in (b"prompt 3", b"prompt 3\1") else 0

    job = FakeJob(tmp_path, max_tokens=200)
    job.work(after(50), model=model)
    assert job.folder.parts() == {1, 2, 3}
    assert read_status(job.folder).totals.samples_done == 39
    job.work(model=model)
    assert [len(s["completion_token_ids"]) for s in job.samples()] == [1] * 3 + [200] + [1] * 36


def test_dying_between_a_part_and_its_record_makes_no_duplicate(job, undisturbed, monkeypatch):
    class Killed(BaseException):
        pass

    def die_after_a_part(self, chunk, target, write, publish=RoundFolder.publish):
        won = publish(self, chunk, target, write)
        if target.suffix == ".parquet":
            raise Killed
        return won

    monkeypatch.setattr(RoundFolder, "publish", die_after_a_part)
    for parts in range(1, 5):
        with pytest.raises(Killed):
            job.work()
        assert len(job.folder.parts()) == parts
        assert job.folder.parts() & job.folder.attempts().keys()
    assert job.samples() == undisturbed
    assert read_status(job.folder).totals.samples_done == 80


@pytest.mark.slow
def test_resuming_reads_no_finished_row(tmp_path, monkeypatch):
    job = FakeJob(tmp_path, rows=1000, max_tokens=1)
    job.work()
    job.folder.part(98).unlink()
    groups = []

    def spy(self, size, row_groups, read=pq.ParquetFile.iter_batches, **options):
        groups.extend(row_groups)
        return read(self, size, row_groups, **options)

    monkeypatch.setattr(pq.ParquetFile, "iter_batches", spy)
    assert job.work().counts.tokens == 10
    assert groups == [98]


@pytest.mark.slow
def test_memory_stays_flat_over_a_long_job(tmp_path):
    job, sizes = FakeJob(tmp_path, rows=6000, rows_per_part=100, max_tokens=2), {}

    def measure(runner):
        runner.plans.clear()
        if (parts := len(job.folder.parts())) in (10, 55) and parts not in sizes:
            gc.collect()
            sizes[parts] = tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        job.work(measure, slots=32, step_tokens=256)
    finally:
        tracemalloc.stop()
    # Keeping as little as each row's prompt tokens would add over 100 bytes a row.
    assert sizes[55] - sizes[10] < 30 * 4500


def test_workers_that_start_together_begin_far_apart(job):
    job.work(after(1), index=2, workers=4)
    assert list(job.folder.attempts()) == [2]


def test_the_early_chunks_do_not_wait_for_a_worker_that_never_starts(tmp_path):
    job = FakeJob(tmp_path, rows=4000, rows_per_part=500, max_tokens=1)
    job.work(lambda runner: len(job.folder.parts()) == 4, index=1, workers=2, slots=64)
    assert job.folder.parts() == {4, 0, 1, 5}


def test_only_saved_work_counts_as_a_chain_s_progress(tmp_path):
    job = FakeJob(tmp_path, max_tokens=100)

    def progress():
        shares = ("--max-error-share=1", "--max-truncated-share=1")
        return invoke("progress", job.folder.root, *shares).stdout

    def crash(runner):
        assert len(runner.plans) < 5

    start = progress()
    with pytest.raises(AssertionError):
        job.work(crash, model=lambda key, tokens: 1)
    assert progress() == start
    job.work(after(5), model=lambda key, tokens: 1)
    assert progress() != start and read_status(job.folder).totals.samples_done == 0


def test_a_file_that_goes_stale_on_nfs_counts_as_gone(job, undisturbed, monkeypatch):
    job.work(after(5))
    opens, folder = count(), job.folder

    def sometimes_stale(path, mode="r", *arguments, real=Path.open, **options):
        ours = path.parent in (folder.work, folder.workers)
        if ours and mode in ("rb", "r+b") and next(opens) in range(0, 100, 7):
            raise OSError(errno.ESTALE, "Stale file handle")
        return real(path, mode, *arguments, **options)

    monkeypatch.setattr(Path, "open", sometimes_stale)
    monkeypatch.setattr("batchgen.job.worker.SAVE_SECONDS", 0)
    job.work(lambda runner: read_status(job.folder).complete)
    assert job.samples() == undisturbed


def test_status_names_a_damaged_part(job):
    job.work()
    job.folder.part(2).write_bytes(b"PAR1")
    with pytest.raises(Failure, match=r"part-000002\.parquet is damaged"):
        read_status(job.folder)


@pytest.mark.parametrize(
    ("rows", "n", "max_tokens", "workers", "expected"),
    [
        (100, 1, 1024, 1, 256),
        (10**6, 1, 1024, 1, 1000),
        (10**6, 4, 1024, 1, 500),
        (10**6, 1, 32768, 1, 512),
        (10**7, 1, 1024, 64, 3162),
        (10**5, 1, 1024, 64, 97),
        (100, 1, 1024, 64, 1),
    ],
)
def test_a_part_holds_about_the_square_root_of_the_samples(rows, n, max_tokens, workers, expected):
    recipe = Recipe(prompt_column="prompt", max_tokens=max_tokens, max_model_len=10**5, n=n)
    assert choose_rows_per_part(rows, recipe, None, workers) == expected


def test_rows_too_large_for_the_kv_cache_wait_until_all_others_are_done(tmp_path):
    prompts = [f"row {row}" * (9 if row in (3, 4) else 12 if row == 25 else 1) for row in range(40)]
    job, whole = (FakeJob(tmp_path / name, prompts=prompts, max_tokens=8) for name in "ab")
    message = "Row 3 needs room for 53 tokens, .* holds 40.* needs 80. Raise --kv-cache-memory"
    with pytest.raises(Failure, match=message):
        job.work(pages=11)
    assert job.folder.parts() == {1, 3} and read_status(job.folder).totals.samples_done == 37
    # Another worker with as small a cache learns that without taking the chunks over.
    with pytest.raises(Failure, match=message):
        job.work(pages=11)
    assert job.folder.attempts() == {0: [0], 2: [0]}

    tokens, _ = job.work().counts.tokens, whole.work()
    assert job.samples() == whole.samples() and not list(job.folder.work.iterdir())
    assert tokens == sum(len(job.samples()[row]["completion_token_ids"]) for row in (3, 4, 25))


def test_the_canary_s_row_is_announced_while_it_is_tokenized(tmp_path):
    job, announced = FakeJob(tmp_path, prompts=["untokenizable"]), []
    context = WorkerContext(announce=announced.append, crashed_rows=frozenset())
    manifest = require_manifest(job.output)
    with pytest.raises(MemoryError):
        work(job.output, manifest, job.paths, fake_engine()[0], context, Safeguards())
    assert announced == [InFlight([0], proven=False)] and not job.folder.attempts()
