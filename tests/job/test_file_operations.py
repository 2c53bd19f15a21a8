"""benchmarks/file_operations.py runs the same simulation with 1,000 workers and 100,000 parts."""

import pytest

import file_operations
from batchgen.store.claims import SCAN_SECONDS, STALL_SECONDS, Claims
from batchgen.store.journal import Journal, Owner
from batchgen.store.manifest import require_manifest
from batchgen.store.parts import Totals
from fake_job import FakeJob
from file_calls import reporting_calls


@pytest.mark.parametrize(
    ("workers", "parts"), [(3, 30), pytest.param(40, 12_000, marks=pytest.mark.slow)]
)
def test_no_worker_makes_over_20_operations_a_second_and_a_dead_one_s_chunks_are_finished(
    tmp_path, monkeypatch, workers, parts
):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    figures = file_operations.simulate(tmp_path, workers, parts, left=3)
    assert figures["complete"] and figures["most_per_second"] <= 20
    # The death, the wait that shows it, a scan, and what is left of a chunk and of a listing.
    assert figures["simulated_seconds"] < 40 + STALL_SECONDS + SCAN_SECONDS + 60


def test_a_lone_worker_takes_over_hundreds_of_dead_journals_at_a_limited_rate(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    job, now = FakeJob(tmp_path, rows=300, rows_per_part=1), [0.0]
    folder, calls, taken = job.folder, [], []
    for chunk in range(300):
        Journal(folder, chunk, 0).begin(Owner("dead node", "", chunk), {}, Totals())
    manifest, owner = require_manifest(folder), Owner.this_process()
    claims = Claims(folder, manifest, owner, clock=lambda: now[0])
    with reporting_calls(lambda name: calls.append(now[0])):
        while len(taken) < 300:
            now[0] += 1
            assert now[0] < 900
            taken += [now[0]] * (claims.claim() is not None)
    assert STALL_SECONDS <= taken[0] < STALL_SECONDS + 10
    assert file_operations.busiest(calls, 10) <= 200
