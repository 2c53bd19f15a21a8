"""No write of one job lands in another, and every reader knows whose part it reads."""

import json
import shutil
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import count

import pyarrow.parquet as pq
import pytest

import batchgen
from batchgen.errors import Failure
from batchgen.job.crash_recovery import record_crash
from batchgen.job.worker import Membership
from batchgen.store import rounds
from batchgen.store.folder import OutputFolder
from batchgen.store.manifest import require_manifest, require_same_job
from batchgen.store.reports import prune_reports
from batchgen.store.resume import join_job
from command import FIXTURES, InlineSupervisor, invoke, refused, run, status
from fake_job import FakeJob, after, as_first_release
from stalls import stalled_at


def files(root):
    return {p.relative_to(root): p.is_file() and p.read_bytes() for p in root.rglob("*")}


def small_job(root, first_release=False, seed=0):
    job = FakeJob(root, rows=2, rows_per_part=1, max_tokens=3, begin=False)
    job.manifest = replace(job.manifest, recipe=replace(job.manifest.recipe, seed=seed))
    join_job(job.output, job.manifest)
    if first_release:
        as_first_release(job)
    return job


@pytest.fixture(params=["new", "first release"])
def two_jobs(request, tmp_path, monkeypatch):
    monkeypatch.setattr("batchgen.job.worker.SAVE_SECONDS", 0)
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    return [small_job(tmp_path / str(seed), request.param != "new", seed) for seed in (0, 1)]


def errors_if_replaced(job, other, act):
    """Put `other` in `job`'s place before each operation of `act` in turn. It must not change."""
    root, expected, errors = job.output.root, files(other.output.root), []
    start = root.rename(root.with_name("start"))

    def swap():
        root.rename(root.with_name(f"moved-{len(errors)}"))
        other.output.root.rename(root)

    while True:
        shutil.copytree(start, root)
        manifest, error = require_manifest(job.output), None
        with stalled_at(len(errors), swap) as happened:
            try:
                act(manifest)
            except (Failure, OSError) as raised:
                error = raised
        if not happened:
            return errors
        assert files(root) == expected, (len(errors), happened)
        errors.append(error)
        root.rename(other.output.root)


@pytest.mark.slow
def test_a_worker_changes_nothing_in_a_job_that_replaces_its_own_at_any_point(two_jobs):
    job, other = two_jobs
    other.work(after(2))
    errors = errors_if_replaced(job, other, partial(job.work_on, model=lambda key, tokens: 1))
    assert len(errors) > 60 and all("no longer holds the job" in str(error) for error in errors)


@pytest.mark.slow
def test_neither_do_crash_records_pruning_retry_and_the_marks_of_a_round(two_jobs):
    job, other = two_jobs
    for each in two_jobs:
        each.work(model=lambda key, tokens: 1)

    def act(manifest):
        record_crash(job.output, manifest, [0], "a fault")
        list(prune_reports(manifest.bind(job.output)))
        rounds.reopen(job.output, manifest, False, 4)
        job.work_on(require_same_job(job.output, manifest.identity))

    assert len(errors_if_replaced(job, other, act)) > 100
    assert status(job.output.root)["complete"] and job.folder.round == 1


def test_a_stalled_worker_of_the_first_release_finds_none_of_its_paths(tmp_path):
    """It writes in round-N/work, marks parts in round-N, and may create a round or a report."""
    job = FakeJob(tmp_path, rows=2, max_tokens=2)
    job.work(model=lambda key, tokens: 1)
    rounds.retry(job.folder, False, 3)
    old, state, before = (
        FIXTURES / "format-1/out/.batchgen",
        job.output.state,
        status(job.output.root),
    )
    assert not [path for path in state.iterdir() if path.name in ("round-0", "round-1")]
    (state / "round-2/work").mkdir(parents=True)
    record = json.loads((old / "manifest.json").read_text()) | {"round": 2}
    (state / "round-2/manifest.json").write_text(json.dumps(record))
    shutil.copytree(old / "workers", state / "workers", dirs_exist_ok=True)
    assert status(job.output.root) == before


def test_a_journal_is_not_continued_in_an_older_copy_of_the_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("batchgen.job.worker.SAVE_SECONDS", 0)
    whole, job = (FakeJob(tmp_path / name, rows=2, max_tokens=40) for name in "ab")
    root, copy = job.output.root, tmp_path / "copy"

    def model(key, tokens):
        return len(tokens)

    def copy_then_swap(runner):
        if len(runner.plans) == 5:
            shutil.copytree(root, copy)
        if len(runner.plans) == 15:
            shutil.rmtree(root)
            copy.rename(root)
        return len(runner.plans) == 25

    whole.work(model=model)
    job.work(copy_then_swap, model=model)
    job.work(model=model)
    assert job.samples() == whole.samples()


@pytest.mark.slow
@pytest.mark.parametrize("then_retry", [False, True])
def test_an_older_copy_swapped_in_at_any_point_gets_no_false_mark_and_skips_no_round(
    tmp_path, monkeypatch, then_retry
):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    job = FakeJob(tmp_path, rows=1, max_tokens=2)
    job.work(model=lambda key, tokens: 1)
    rounds.retry(job.output, False, 3)
    root, start = job.output.root, shutil.copytree(job.output.root, tmp_path / "start")

    def swap():
        root.rename(tmp_path / f"moved-{operation}")
        shutil.copytree(start, root)

    for operation in count():
        shutil.rmtree(root)
        shutil.copytree(start, root)
        with stalled_at(operation, swap) as happened, suppress(Failure, OSError):
            job.work(model=lambda key, tokens: 1)
            if then_retry:
                rounds.retry(job.output, False, 4)
        if not happened:
            break
        folder = job.folder
        assert folder.looks_finished(0) == (not folder.is_outdated(0)), operation
        assert folder.round == 1 or job.samples()[0]["completion_token_ids"] == [1] * 3, operation
    assert operation > 40


def test_a_copy_that_was_reopened_differently_is_another_job(tmp_path):
    job = FakeJob(tmp_path, rows=2, max_tokens=2)
    job.work(model=lambda key, tokens: 1)
    root = job.output.root
    twin = OutputFolder(shutil.copytree(root, tmp_path / "twin"))
    rounds.retry(job.output, False, 9)
    rounds.retry(twin, False, 5)
    expected = files(twin.root)

    def swap(runner):
        if len(runner.plans) == 2 and twin.root.exists():
            root.rename(tmp_path / "moved")
            twin.root.rename(root)

    with pytest.raises(Failure, match="no longer holds the job"):
        job.work(swap, model=lambda key, tokens: 1)
    assert files(root) == expected


def test_a_command_does_not_succeed_by_the_parts_of_the_job_that_replaced_its_own(
    tmp_path, monkeypatch
):
    job, other = small_job(tmp_path / "a"), small_job(tmp_path / "b")
    other.work()

    class Suspended(InlineSupervisor):
        def run(self):
            joined = Membership(job.folder.identity)
            shutil.rmtree(job.output.root)
            other.output.root.rename(job.output.root)
            return [joined]

    monkeypatch.setattr("batchgen.runtime.run.Supervisor", Suspended)
    with pytest.raises(Failure, match="no longer holds the job"):
        batchgen.run(job.paths, job.output.root)


def test_every_reader_refuses_a_part_of_another_job(tiny, prompts, tmp_path):
    out, flags = tmp_path / "out", ("--rows-per-part=2", "--max-tokens=2")
    rows = run(tiny, prompts, out, *flags)
    run(tiny, prompts, tmp_path / "other", *flags, "--seed=1")
    part, message = "part-000001.parquet", "part-000001.parquet was written by another job"
    shutil.copy(tmp_path / "other" / part, out)

    assert message in refused(tiny, prompts, out, *flags, code=1)
    assert message in invoke("verify", out, code=1).stdout
    for command in (["status"], ["retry"], ["report", "--output", tmp_path / "page.html"]):
        assert message in invoke(*command, out, code=1).stderr
    assert message in invoke("export", out, tmp_path / "set", "--keep-truncated", code=1).stderr

    shutil.copy(out / "part-000002.parquet", out / part)
    assert "is a copy of part-000002.parquet" in refused(tiny, prompts, out, *flags, code=1)
    (out / part).rename(out / "part-000003.parquet")
    assert "000003.parquet is not a part of this job" in refused(tiny, prompts, out, *flags, code=1)
    (out / "part-000003.parquet").unlink()
    copy = shutil.copytree(out, tmp_path / "copy")
    invoke("verify", copy)
    assert pq.read_table(copy)["completion"].to_pylist() == [row["completion"] for row in rows]


def test_a_part_without_an_identity_passes_only_in_a_job_of_the_first_release(tmp_path):
    job = FakeJob(tmp_path, rows=2, n=2)
    shutil.copy(FIXTURES / "format-1/out/part-000000.parquet", job.output.root)
    assert "written by another job" in invoke("status", job.output.root, code=1).stderr


def test_a_copy_with_a_newer_mark_than_its_part_is_found_out_and_finished(tiny, prompts, tmp_path):
    """`cp -r` gives that if it copies a part just before the part is replaced."""
    flags, part = ("--max-tokens=2", "--ignore-eos"), tmp_path / "out/part-000000.parquet"
    run(tiny, prompts, part.parent, *flags)
    old = part.read_bytes()
    invoke("retry", part.parent, "--truncated", "--max-tokens=4")
    run(tiny, prompts, part.parent, *flags)
    part.write_bytes(old)
    assert not status(part.parent)["complete"]
    assert "Run the job again" in refused(tiny, prompts, part.parent, *flags, code=1)
    assert {row["completion_tokens"] for row in run(tiny, prompts, part.parent, *flags)} == {4}
