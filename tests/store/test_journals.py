import math
import os
from dataclasses import replace
from itertools import pairwise

import pytest

from batchgen.engine.request import Sample
from batchgen.store.claims import STALL_SECONDS, Claims
from batchgen.store.journal import Journal, Owner, replay
from batchgen.store.manifest import read_manifest
from batchgen.store.parts import Totals
from batchgen.store.status import read_status, saved_work
from fake_job import FakeJob

HERE = Owner.this_process()
ELSEWHERE = Owner("another node", "another boot", 1)


@pytest.fixture
def folder(tmp_path):
    return FakeJob(tmp_path, rows=10).folder


def begin(folder, attempt, samples, owner=ELSEWHERE):
    journal = Journal(folder, 0, attempt)
    assert journal.begin(owner, samples, Totals())
    return journal


def test_a_journal_cut_or_damaged_anywhere_replays_to_an_earlier_save(folder):
    saves = [
        {0: Sample([1])},
        {0: Sample([1, 2, 3], decode_steps=3), 1: Sample([7])},
        {0: Sample([1, 2], "stop", seconds=0.5), 1: Sample([7, 8])},
    ]
    journal = begin(folder, 0, saves[0])
    for save in saves[1:]:
        assert journal.append(save, Totals())
    path = folder.journal(0, 0)
    content, seen = path.read_bytes(), []
    for size in range(len(content) + 1):
        path.write_bytes(content[:size])
        cut = replay(folder, 0, [0])
        seen += [cut] * (cut not in seen)
        path.write_bytes(content[:size] + b"\0" + content[size + 1 :])
        assert replay(folder, 0, [0]) == cut
    assert seen == [{}, *saves]


def test_only_the_newest_whole_attempt_is_replayed(folder):
    begin(folder, 0, {0: Sample([1, 2, 3]), 1: Sample([4])})
    begin(folder, 1, {0: Sample([1, 9])})
    begin(folder, 2, {0: Sample([1, 9, 9])})
    os.truncate(folder.journal(0, 2), 130)
    assert replay(folder, 0, folder.attempts()[0]) == {0: Sample([1, 9])}


def test_a_silent_journal_is_taken_over_and_its_owner_then_lets_go(folder):
    stalled, now = begin(folder, 0, {0: Sample([1])}), [0.0]
    claims = Claims(folder, read_manifest(folder), HERE, clock=lambda: now[0])
    assert claims.claim() is None
    now[0] += STALL_SECONDS
    assert stalled.append({}, Totals())
    assert claims.claim() is None
    now[0] += STALL_SECONDS - 1
    assert claims.claim() is None
    now[0] += 1
    assert claims.claim()[1] == {0: Sample([1])}
    assert not stalled.append({0: Sample([1, 2])}, Totals())


def test_a_released_journal_is_taken_over_at_once(folder):
    begin(folder, 0, {}).append({3: Sample([5])}, Totals(), release=True)
    assert Claims(folder, read_manifest(folder), HERE).claim()[1] == {3: Sample([5])}


@pytest.mark.parametrize(("pid", "taken"), [(os.getppid(), False), (2**22 + 1, True)])
def test_a_journal_from_this_machine_is_taken_only_if_its_process_is_dead(folder, pid, taken):
    begin(folder, 0, {}, replace(HERE, pid=pid))
    assert (Claims(folder, read_manifest(folder), HERE).claim() is not None) == taken


def test_the_first_writer_of_a_file_wins(folder):
    assert folder.publish(0, folder.part(0), lambda file: file.write(b"first"))
    assert not folder.publish(0, folder.part(0), lambda file: file.write(b"second"))
    assert folder.part(0).read_bytes() == b"first"
    assert not list(folder.work.iterdir())


def test_a_link_that_is_made_but_reported_as_failed_counts(folder, monkeypatch):
    def misreport(source, target, link=os.link):
        link(source, target)
        raise FileExistsError

    monkeypatch.setattr(os, "link", misreport)
    assert folder.publish(0, folder.part(0), lambda file: file.write(b"ours"))


def test_each_log_probability_is_saved_once_and_goes_when_its_sample_restarts(folder):
    sample = Sample(key=1, prompt_token_ids=[7001, 7002], prompt_logprobs=[-7.003])
    journal = begin(folder, 0, {})
    sizes = []
    for token in range(1000, 1009):
        sample.tokens.append(token)
        sample.logprobs.append(-1.0)
        sample.top_token_ids.append([token, 5])
        sample.top_logprobs.append([-token / 1024, -math.inf])
        assert journal.append({0: sample}, Totals())
        assert replay(folder, 0, [0]) == {0: sample}
        sizes.append(folder.journal(0, 0).stat().st_size)
    assert len({after - before for before, after in pairwise(sizes)}) == 1
    assert folder.journal(0, 0).read_text().count("-7.003") == 1

    other_prompt = Sample([1], key=2, prompt_token_ids=[5, 6], prompt_logprobs=[-2.0])
    for later in (other_prompt, Sample(key=2, finish_reason="error")):
        assert journal.append({0: later}, Totals())
        assert replay(folder, 0, [0]) == {0: later}


def test_a_rollouts_calls_are_saved_work_but_not_samples(tmp_path):
    job = FakeJob(tmp_path, rows=10)
    before, calls = saved_work(job.output, job.manifest), {-1: Sample([1, 2], "length", key=5)}
    begin(job.folder, 0, calls)
    assert replay(job.folder, 0, [0]) == calls
    # Without its last line, a journal's totals come from its samples.
    for torn in (b"", b"torn"):
        with job.folder.journal(0, 0).open("ab") as file:
            file.write(torn)
        assert read_status(job.output).totals == Totals()
        assert saved_work(job.output, read_manifest(job.output)) != before
