"""Whatever a user's function does costs only its own sample."""

import time

import psutil
import pytest

from batchgen import Refusal
from batchgen.rollouts.pool import read_result_schema
from batchgen.rollouts.wire import Source
from fake_rollouts import HEADER, RolloutJob
from fake_runner import next_token

MISBEHAVING = """
class Result(TypedDict):
    text: str
    score: float
    count: int

async def spin():
    while True:
        pass

async def roll(row, llm) -> Result | None:
    reply, case = await llm.generate("hello " + str(row["row_index"])), row["prompt"]
    result = {"text": reply.text, "score": 1, "count": 2}
    if case != "fine":
        scope = globals() | locals()
        exec(f"async def misbehave():\\n {case}", scope)
        return await scope["misbehave"]()
    await asyncio.sleep(0.01)
    return result | {"text": (await llm.generate(reply.text + "?")).text}
"""
FAULTS = {
    "return 1 / 0": "ZeroDivisionError: division by zero\nTraceback",
    "sys.exit(3)": "SystemExit: 3",
    "raise KeyboardInterrupt": "KeyboardInterrupt",
    "raise asyncio.CancelledError": "CancelledError",
    "raise ValueError('\\ud800')": "ValueError: \\ud800",
    "os._exit(0)": "ended its process: it exited with 0",
    "os.kill(os.getpid(), signal.SIGSEGV)": "ended its process: it got a signal: Segmentation",
    "await asyncio.to_thread(lambda: (time.sleep(0.02), os._exit(7)))": "it exited with 7",
    "return 'text'": "Expected `object`, got `str`",
    "return result | {'score': '1'}": "Expected `float`, got `str` - at `$.score`",
    "return result | {'count': True}": "Expected `int`, got `bool`",
    "return {'text': 'a'}": "missing required field `score`",
    "return result | {'extra': 1}": "unknown field `extra`",
    "return result | {'score': float('nan')}": "nan is no JSON number",
    "return result | {'count': 2**63}": "can't be stored",
    "return result | {'text': '\\ud800'}": "surrogates",
    "return result | {'text': object()}": "does not fit its annotation",
    "await llm.generate('a' * 300)": "CallError: the prompt has",
    "await llm.generate('a', max_token=3)": "no option 'max_token'",
    "await llm.generate('a', temperature=-1)": "temperature can't be -1",
    "await llm.generate('a', choice='yes')": "choice must be a list",
    "await llm.generate('a', stop='b', regex='c')": "regex and stop can't be used together",
    "await llm.generate(None)": "the prompt must be text or a list",
    "await asyncio.gather(*(llm.generate('a', n=3000) for _ in 'ab'))": "over 4,096 replies",
}
HANGS = {
    "await asyncio.Event().wait()": "took over 1.5 s",
    "time.sleep(1000)": "took over 1.5 s",
    "await asyncio.gather(spin())": "in spin",
    "await asyncio.to_thread(time.sleep, 1000)": "took over 1.5 s",
    "signal.signal(signal.SIGUSR2, signal.SIG_IGN); await spin()": "took over 1.5 s",
}


@pytest.mark.parametrize(
    ("faults", "timeout"), [(FAULTS, 120), pytest.param(HANGS, 1.5, marks=pytest.mark.slow)]
)
def test_a_fault_costs_only_its_own_sample_and_says_why(faults, timeout, tmp_path, monkeypatch):
    monkeypatch.setattr("batchgen.rollouts.pool.INTERRUPT_SECONDS", 1)
    cases = [case for fault in faults for case in ("fine", fault)] + ["return None", "fine"]
    before = psutil.Process().children(recursive=True)
    calm = RolloutJob(tmp_path / "calm", MISBEHAVING, prompts=["fine"] * len(cases))
    calm.work()
    (job := RolloutJob(tmp_path / "job", MISBEHAVING, prompts=cases)).work(
        timeout=timeout, processes=2
    )
    for case, row, usual in zip(cases, job.samples(), calm.samples(), strict=True):
        if case in faults:
            assert (row["finish_reason"], row["text"]) == ("error", None)
            assert faults[case] in row["error"] and "batchgen/rollouts" not in row["error"]
        elif case == "fine":
            assert (row["error"], row["text"], row["calls"]) == (None, usual["text"], 2)
        else:
            assert (row["finish_reason"], row["error"], row["text"]) == ("dropped", None, None)
    assert set(psutil.Process().children(recursive=True)) <= set(before)


def test_the_wait_for_the_model_is_not_a_rollout_s_own_time(tmp_path):
    code = "async def roll(row, llm) -> str:\n return (await llm.generate('a', max_tokens=20)).text"

    def slow(key, tokens):
        time.sleep(0.1)
        return next_token(key, tokens) or 1

    (job := RolloutJob(tmp_path, code, rows=1)).work(timeout=1, model=slow)
    assert len(job.samples()[0]["completion"]) == 20


def test_the_engine_goes_on_while_a_function_blocks_its_process(tmp_path):
    """Row 0 returns only once the last part is written."""
    code = """
async def roll(row, llm) -> str:
    last = os.path.dirname(__file__) + "/out/part-000009.parquet"
    while row["row_index"] == 0 and not os.path.exists(last):
        time.sleep(0.01)
    return (await llm.generate(row["prompt"])).text
"""
    (job := RolloutJob(tmp_path, code, rows=100)).work(slots=2, timeout=60)
    assert [row["error"] for row in job.samples()] == [None] * 100


def test_equal_calls_differ_and_n_is_that_many_of_them(tmp_path):
    code = """
async def roll(row, llm) -> list[str]:
    if os.path.basename(os.path.dirname(__file__)) == "together":
        return [reply.text for reply in await llm.generate("a", n=4)]
    return [(await llm.generate("a")).text for _ in range(4)]
"""
    together, in_turn = (
        RolloutJob(tmp_path / name, code, rows=2, n=2) for name in ("together", "b")
    )
    together.work(), in_turn.work()
    assert (rows := together.samples("completion")) == in_turn.samples("completion")
    assert len({text for row in rows for text in row["completion"]}) > 12


def test_later_turns_find_their_earlier_tokens_in_the_cache(tmp_path):
    code = """
async def roll(row, llm) -> int:
    text, earlier = row["prompt"] * 3, 0
    for turn in range(4):
        earlier += len(text) * (turn > 0)
        text += "AND SO"
        await asyncio.sleep(0.005)
        text += (await llm.generate(text, max_tokens=40)).text
    return earlier
"""
    prompts = [f"{row:03d} ROWS" for row in range(40)]
    job = RolloutJob(tmp_path, code, prompts=prompts)
    job.work(model=lambda key, tokens: next_token(key, tokens) or 1, pages=4000)
    assert all(0.9 <= row["cached_tokens"] / row["completion"] <= 1 for row in job.samples())


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("async def other(row, llm) -> str: ...", "no `async def roll`. It has: other"),
        ("async def roll(row) -> str: ...", "must take two arguments"),
        ("async def roll(row, llm): ...", "needs a return annotation"),
        ("async def roll(row, llm) -> re.Pattern: ...", "can't be stored"),
        ("import no_such_module", r"ModuleNotFoundError(.|\n)*line 4"),
        ("os._exit(1)", "could not be imported: it exited with 1"),
    ],
)
def test_an_unusable_function_is_refused(code, message):
    with pytest.raises(Refusal, match=message):
        read_result_schema(Source("roll.py", HEADER + code, "roll"))
