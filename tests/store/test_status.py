"""What `status` shows before a job begins and after a retry, and the workers' reports."""

import shutil
from contextlib import suppress
from itertools import count

import pyarrow.parquet as pq
import pytest

from batchgen.store import reports, rounds
from batchgen.store.folder import OutputFolder
from batchgen.store.status import read_status
from command import InlineSupervisor, invoke, refused, run, status
from fake_job import FakeJob, after
from stalls import stalled_at


def test_status_says_starting_while_the_model_loads(tiny, prompts, tmp_path, monkeypatch):
    out, seen = tmp_path / "out", []

    def look_then_run(self, run=InlineSupervisor.run):
        state = read_status(OutputFolder(out))
        seen.append((str(state).split(":")[0], state.to_record()["starting"], state.complete))
        return run(self)

    monkeypatch.setattr(InlineSupervisor, "run", look_then_run)
    run(tiny, prompts, out, "--rows-per-part=3", "--max-tokens=1")
    (out / "part-000001.parquet").unlink()
    assert invoke("status", out).stdout.startswith("Not running")
    run(tiny, prompts, out, "--max-tokens=1")
    assert seen == [("Starting", True, False)] * 2
    assert [path.name for path in out.glob(".*")] == [".batchgen"]


def test_a_refused_job_leaves_no_folder(tiny, prompts, tmp_path):
    assert "each page" in refused(tiny, prompts, tmp_path / "a/b", "--kv-cache-memory-bytes=100")
    assert not list(tmp_path.iterdir())


def test_after_a_retry_the_drafts_have_one_total(tmp_path):
    job = FakeJob(tmp_path, rows=6)
    job.work(model=lambda key, tokens: 1, drafts=2)
    job.folder.part(0).unlink()
    job.work(model=lambda key, tokens: 1, drafts=2)
    rounds.retry(job.output, False, 40)
    for _ in range(2):
        state = status(job.output.root)
        for split in (
            state["speculation"]["by_position"],
            state["speculation"]["by_drafter"].values(),
        ):
            for name in ("draft_tokens", "accepted_tokens"):
                assert sum(counts[name] for counts in split) == state[name]
        job.work(model=lambda key, tokens: 1, drafts=2)
    total = sum(pq.read_table(job.output.root)["draft_tokens"].to_pylist())
    text = invoke("status", job.output.root).stdout
    assert f"Drafts: {total}," in text and f"% of {total}\n" in text


def test_a_job_goes_on_without_its_workers_folder(tmp_path):
    job = FakeJob(tmp_path, rows=6)
    shutil.rmtree(job.output.workers)
    job.work(lambda runner: after(3)(runner) and not shutil.rmtree(job.output.workers))
    assert len(read_status(job.output).reports) == 1
    job.work()
    assert status(job.output.root)["complete"]


def totals(job):
    state = read_status(job.output)
    tokens = sum(report.tokens for report in state.reports)
    return tokens, pytest.approx(state.engine_seconds), state.speculation["by_position"]


def with_reports(root, count):
    job = FakeJob(root, rows=4)
    tokens = sum(job.work(after(2), drafts=2).counts.tokens for _ in range(count))
    assert totals(job)[0] == tokens
    return job


def test_each_run_merges_the_reports_of_earlier_ones(tiny, prompts, tmp_path):
    tokens = 0
    for _ in range(4):
        (tmp_path / "part-000000.parquet").unlink(missing_ok=True)
        tokens += sum(row["completion_tokens"] for row in run(tiny, prompts, tmp_path))
        assert len(list(OutputFolder(tmp_path).workers.iterdir())) <= 2
    assert sum(report.tokens for report in read_status(OutputFolder(tmp_path)).reports) == tokens


@pytest.mark.parametrize("fault", ["killed", "overtaken"])
def test_pruning_keeps_the_totals_wherever_it_is_interrupted(tmp_path, monkeypatch, fault):
    monkeypatch.setattr(reports, "MERGED_AT_ONCE", 2)
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    job = with_reports(tmp_path, 4)
    folder, expected = job.folder, totals(job)
    start = shutil.copytree(folder.workers, tmp_path / "start")

    def interrupt():
        if fault == "killed":
            raise KeyboardInterrupt
        list(reports.prune_reports(folder))

    for operation in count():
        with suppress(KeyboardInterrupt), stalled_at(operation, interrupt) as happened:
            list(reports.prune_reports(folder))
        assert totals(job) == expected
        list(reports.prune_reports(folder))
        assert totals(job) == expected and len(list(folder.workers.iterdir())) == 1
        if not happened:
            break
        shutil.rmtree(folder.workers)
        shutil.copytree(start, folder.workers)
    assert operation > 30
