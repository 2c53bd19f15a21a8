"""Calls are journaled, so a function that starts again gets its earlier replies."""

import random

import pytest

from batchgen import Failure
from batchgen.job.crash_recovery import record_crash
from batchgen.job.worker import WorkerContext
from batchgen.store.journal import replay
from batchgen.store.manifest import read_manifest
from batchgen.store.verify import find_problems
from fake_rollouts import RolloutJob
from fake_runner import next_token

# One to five calls: in turn, at once, equal to each other, and with limits and stops of their own.
UP_TO_FIVE = """
class Result(TypedDict):
    texts: list[str]

async def roll(row, llm) -> Result | None:
    texts, calls = [], llm.random.randint(1, 5)
    while (left := calls - len(texts)):
        prompt, way = row["prompt"] + "".join(texts[-2:]), llm.random.randrange(4)
        if way == 0:
            replies = await llm.generate(prompt, n=min(left, 2))
        elif way == 1 and left > 1:
            replies = await asyncio.gather(llm.generate(prompt), llm.generate(prompt, stop="q"))
        elif way == 2:
            replies = [await llm.generate(row["prompt"])]
        else:
            replies = [await llm.generate(prompt, max_tokens=7)]
        texts += [reply.text for reply in replies]
    return None if texts[0].startswith("a") else {"texts": texts}
"""
COLUMNS = ("row_index", "sample_index", "texts", "finish_reason", "calls", "completion_tokens")


class Killed(BaseException):
    pass


def saved_replies(job):
    """By key. Those of finished samples count too."""
    attempts = job.folder.attempts().items()
    journals = [replay(job.folder, chunk, numbers) for chunk, numbers in attempts]
    return {r.key: r for journal in journals for entry, r in journal.items() if entry < 0}


def kill_until_done(job, rng, monkeypatch):
    """Returns the number of kills, and how many found whole and half-written replies saved."""
    kills = whole = begun = 0
    while not read_manifest(job.output).is_complete(job.output):
        saved, steps = saved_replies(job), rng.randrange(1, 40)
        whole += any(reply.finish_reason for reply in saved.values())
        begun += any(not reply.finish_reason for reply in saved.values())

        def model(key, tokens, saved=saved):
            if reply := saved.get(key):
                assert not reply.finish_reason
                assert len(tokens) >= reply.prompt_tokens + len(reply.tokens)
            return next_token(key, tokens)

        def kill(runner, steps=steps):
            # Saves come at random, so a kill loses the work of some steps.
            monkeypatch.setattr("batchgen.job.worker.SAVE_SECONDS", rng.choice([0, 0, 0.002]))
            if len(runner.plans) >= steps:
                raise Killed

        monkeypatch.setattr("batchgen.job.worker.SAVE_SECONDS", 0)
        try:
            job.work(kill, model=model, slots=rng.choice([2, 4, 8]), steps_ahead=rng.randrange(2))
        except Killed:
            kills += 1
    return kills, whole, begun


@pytest.mark.parametrize(
    "wanted", [20, pytest.param(200, marks=[pytest.mark.slow, pytest.mark.exhaustive])]
)
def test_seeded_kills_change_no_row_and_repeat_no_saved_call(wanted, tmp_path, monkeypatch):
    monkeypatch.setattr("batchgen.rollouts.worker.GRACE_SECONDS", 0)
    shape = {"rows": 16, "rows_per_part": 5, "n": 2}
    (calm := RolloutJob(tmp_path / "calm", UP_TO_FIVE, **shape)).work(drafts=3, processes=2)
    expected = calm.samples(*COLUMNS)
    assert {row["calls"] for row in expected} == {1, 2, 3, 4, 5}
    assert {row["finish_reason"] for row in expected} == {"stop", "dropped"}

    kills = whole = begun = seed = 0
    while kills < wanted:
        job = RolloutJob(tmp_path / f"{seed}", UP_TO_FIVE, **shape)
        counts = kill_until_done(job, random.Random(seed := seed + 1), monkeypatch)
        kills, whole, begun = kills + counts[0], whole + counts[1], begun + counts[2]
        assert job.samples(*COLUMNS) == expected
        assert not list(find_problems(job.output, read_manifest(job.output)))
    assert min(whole, begun) > wanted / 4


def test_a_tool_that_answers_otherwise_after_a_restart_makes_a_new_call(tmp_path):
    code = """
async def roll(row, llm) -> list[str]:
    first = await llm.generate(row["prompt"], max_tokens=5)
    second = await llm.generate(row["prompt"] + os.environ["TOOL"], max_tokens=200)
    return [first.text, second.text]
"""

    def endless(key, tokens):
        return next_token(key, tokens) or 1

    calm, job = (RolloutJob(tmp_path / name, code, rows=2) for name in ("calm", "stopped"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TOOL", "rain")
        job.work(lambda runner: len(runner.plans) >= 100, model=endless)
        assert max(len(reply.tokens) for reply in saved_replies(job).values()) > 5
        patch.setenv("TOOL", "snow")
        job.work(model=endless)
        calm.work(model=endless)
    assert job.samples("completion") == calm.samples("completion")


def test_a_call_that_crashes_the_engine_fails_only_its_own_row(tmp_path):
    code = """
async def roll(row, llm) -> str:
    first = await llm.generate(row["prompt"], max_tokens=5)
    return (await llm.generate(row["prompt"] + "!" * (row["row_index"] == 2) + first.text)).text
"""

    def fragile(key, tokens):
        if ord("!") in tokens:
            raise Killed
        return next_token(key, tokens)

    calm, job = (RolloutJob(tmp_path / name, code, rows=4) for name in ("calm", "crashing"))
    announced, crashed = [], None
    for _ in range(10):
        try:
            job.work(
                model=fragile,
                context=WorkerContext(announce=announced.append, crashed_rows=crashed),
            )
            break
        except Killed:  # As the supervisor does.
            rows, proven = announced[-1]
            if proven:
                record_crash(job.output, read_manifest(job.output), rows, "a fault")
            crashed = frozenset(rows if len(rows) == 1 else ())
    calm.work()
    found, usual = job.samples("completion", "error"), calm.samples("completion", "error")
    assert "crashed the engine 2 times" in found.pop(2)["error"]
    assert found == usual[:2] + usual[3:]


def test_a_call_too_large_for_the_cache_waits_for_a_larger_one(tmp_path):
    code = """
async def roll(row, llm) -> str:
    first = await llm.generate(row["prompt"], max_tokens=5)
    limit = 200 if row["row_index"] == 1 else 5
    return (await llm.generate(first.text + "!", max_tokens=limit)).text
"""
    calm, job = (RolloutJob(tmp_path / name, code, rows=4) for name in ("calm", "small"))
    with pytest.raises(Failure, match="Row 1 needs room"):
        job.work(pages=20)
    job.work()
    calm.work()
    assert job.samples("completion", "error") == calm.samples("completion", "error")
