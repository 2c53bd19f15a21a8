"""A grown job's new rows get chunks of the size that a fresh job would have."""

import random
from dataclasses import replace

import numpy as np
import pytest

from batchgen.job.early_stop import check_early_samples
from batchgen.settings import Safeguards
from batchgen.store import rounds
from batchgen.store.manifest import choose_rows_per_part, require_manifest
from batchgen.store.resume import join_job
from command import invoke
from fake_job import FakeJob, as_first_release


def resize(job, rows, workers):
    """Describe the job with this many rows, as `run` would on this many workers."""
    recipe = replace(job.manifest.recipe, max_examples=rows)
    stored = require_manifest(job.output) if job.output.state.exists() else None
    size = choose_rows_per_part(rows, recipe, None, workers, stored)
    job.manifest = replace(job.manifest, recipe=recipe, rows_per_part=size)


@pytest.mark.parametrize("first_release", [False, True])
def test_a_trial_of_one_row_a_part_grows_in_large_parts(tmp_path, first_release):
    job = FakeJob(tmp_path, rows=620, rows_per_part=1000, max_tokens=1, begin=False)
    resize(job, 20, workers=32)
    assert join_job(job.output, job.manifest).chunks == 20
    if first_release:
        as_first_release(job)
    job.work()
    resize(job, 620, workers=1)
    job.work(slots=64, step_tokens=1024, pages=1024)
    assert len(job.folder.parts()) == 20 + 3
    assert [row["prompt"] for row in job.samples()] == [f"prompt {row}" for row in range(620)]
    invoke("verify", job.output.root)


def grown(stored, rows, workers):
    recipe = replace(stored.recipe, max_examples=rows)
    wanted = replace(stored, recipe=recipe, later_segments=())
    wanted = replace(
        wanted, rows_per_part=choose_rows_per_part(rows, recipe, None, workers, stored)
    )
    return replace(stored, recipe=recipe, later_segments=rounds.grown_segments(stored, wanted))


def trial(job, rows, workers):
    shard = replace(job.manifest.shards[0], rows=10**7)
    recipe = replace(job.manifest.recipe, max_examples=rows)
    size = choose_rows_per_part(rows, recipe, None, workers)
    return replace(job.manifest, shards=[shard], recipe=recipe, rows_per_part=size)


@pytest.mark.parametrize("rows", [3200, 10**5, 10**7])
@pytest.mark.parametrize("trial_workers", [1, 32])
def test_a_grown_job_has_no_more_parts_than_a_fresh_one_and_enough_for_its_workers(
    tmp_path, rows, trial_workers
):
    job = FakeJob(tmp_path, rows=1, begin=False)
    stored, fresh = trial(job, 200, trial_workers), trial(job, rows, 32)
    chunks = grown(stored, rows, 32).chunks
    assert stored.chunks + 8 * 32 <= chunks <= fresh.chunks


def test_chunks_cover_the_rows_in_order_and_old_parts_keep_theirs_after_any_growth(tmp_path):
    job, rng = FakeJob(tmp_path, rows=1, begin=False), random.Random(0)
    for _ in range(30):
        stored = trial(job, rng.randint(1, 300), rng.choice([1, 2, 8]))
        for _ in range(4):
            after = grown(stored, stored.rows + rng.randint(1, 400), rng.choice([1, 2, 8]))
            ranges = [after.chunk_rows(chunk) for chunk in range(after.chunks)]
            owners = [chunk for chunk, rows in enumerate(ranges) for _ in rows]
            assert [row for rows in ranges for row in rows] == list(range(after.rows))
            assert [after.chunk_of(row) for row in range(after.rows)] == owners
            *whole, last = [stored.chunk_rows(chunk) for chunk in range(stored.chunks)]
            assert ranges[: len(whole)] == whole and set(last) <= set(ranges[len(whole)])
            chosen = np.array([rng.random() < 0.5 for _ in ranges])
            assert after.rows_in(chosen) == chosen[owners].sum()
            stored = after


def test_a_worker_that_is_overtaken_while_it_grows_the_job_joins_the_new_round(
    tmp_path, monkeypatch
):
    job = FakeJob(tmp_path, rows=9, max_tokens=1, begin=False)
    resize(job, 3, workers=1)
    job.work()
    stored = require_manifest(job.output)
    resize(job, 9, workers=1)

    def overtake(folder):
        monkeypatch.undo()
        job.work()

    monkeypatch.setattr(rounds, "sync_folder", overtake)
    assert join_job(job.output, job.manifest).round == 1
    check_early_samples(job.output, stored, Safeguards())
    assert len(job.samples()) == 9
