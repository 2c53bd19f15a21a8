"""Whatever a user's function does costs only its own sample."""

import subprocess
import sys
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

async def leave():
    sys.exit(4)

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
    "await asyncio.gather(leave())": "SystemExit: 4",
    "raise type('Mute', (Exception,), {'__str__': None})": "Mute",
    "asyncio.run(asyncio.Event().wait())": "cannot be called from a running event loop",
    "raise OSError(os.waitpid(os.fork() or sys.exit(5), 0)[1] >> 8)": "OSError: 5",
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
    "return result | {'text': b'bytes'}": "Expected `str`, got `bytes`",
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
    "await asyncio.Event().wait()": "took over 4 s",
    "await asyncio.Semaphore(0).acquire()": "took over 4 s",
    "time.sleep(1000)": "took over 4 s",
    "await asyncio.gather(spin())": "in spin",
    "await asyncio.to_thread(time.sleep, 1000)": "took over 4 s",
    "signal.signal(signal.SIGUSR2, signal.SIG_IGN); await spin()": "took over 4 s",
}


@pytest.mark.parametrize(
    ("faults", "timeout"),
    [(FAULTS, 120), pytest.param(HANGS, 4, marks=[pytest.mark.slow, pytest.mark.exhaustive])],
)
def test_a_fault_costs_only_its_own_sample_and_says_why(faults, timeout, tmp_path):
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


def test_waiting_for_the_model_or_a_semaphore_is_not_a_rollout_s_own_time(tmp_path):
    """Row 0 waits for the model for twice the timeout, and row 1 for row 0."""
    code = """
LIMIT = asyncio.Semaphore(1)

async def ask(llm, tokens):
    async with LIMIT:
        return (await llm.generate("a", max_tokens=tokens)).text

async def roll(row, llm) -> list[str]:
    return await asyncio.gather(ask(llm, 1 if row["row_index"] else 20))
"""

    def slow(key, tokens):
        time.sleep(0.2)
        return next_token(key, tokens) or 1

    (job := RolloutJob(tmp_path, code, rows=2)).work(timeout=2, model=slow)
    assert [len(row["completion"][0]) for row in job.samples()] == [20, 1]


def test_a_function_that_hangs_times_out(tmp_path):
    code = "async def roll(row, llm) -> str:\n await asyncio.Semaphore(0).acquire()"
    (job := RolloutJob(tmp_path, code, rows=1)).work(timeout=0.3)
    assert "took over 0.3 s" in job.samples()[0]["error"]


def test_a_suspension_is_not_a_rollout_s_own_time(tmp_path, monkeypatch):
    """The worker stands still, as if suspended, for the whole of a step that passes the timeout."""
    monkeypatch.setattr("batchgen.rollouts.pool.MOST_GAP_SECONDS", 0.01)
    code = """
async def roll(row, llm) -> str:
    open(__file__ + ".began", "w").close()
    while not os.path.exists(__file__ + ".woke"):
        time.sleep(0.01)
    await asyncio.sleep(0.15)
    return "done"
"""

    def suspend(runner):
        if (tmp_path / "roll.py.began").exists() and not (tmp_path / "roll.py.woke").exists():
            time.sleep(2.6)
            (tmp_path / "roll.py.woke").touch()

    (job := RolloutJob(tmp_path, code, rows=1)).work(suspend, timeout=2.5)
    assert job.samples("completion", "error") == [{"completion": "done", "error": None}]


def test_concurrent_calls_give_one_result_at_any_speed(tmp_path):
    """Branches make equal calls after replies of unequal lengths, and then two calls race."""
    code = """
async def branch(llm, tokens):
    await asyncio.wait_for(llm.generate("first", max_tokens=tokens), 1000)
    return (await llm.generate("equal", max_tokens=8)).text

async def roll(row, llm) -> list[str]:
    texts = await asyncio.gather(*(branch(llm, tokens) for tokens in (60, 30, 1)))
    tasks = [asyncio.create_task(llm.generate("race", max_tokens=n)) for n in (60, 1)]
    done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in pending:
        task.cancel()
    return [*texts, *(task.result().text for task in done)]
"""

    def slow(key, tokens):
        time.sleep(0.001)
        return next_token(key, tokens) or 1

    rows = []
    for slots in (1, 4):
        (job := RolloutJob(tmp_path / str(slots), code, rows=1)).work(slots=slots, model=slow)
        rows += job.samples("completion", "calls", "completion_tokens")
    assert rows[0] == rows[1]
    assert (rows[0]["calls"], rows[0]["completion_tokens"]) == (7, 91 + 3 * 8 + 60)


def test_a_crash_among_many_that_wait_is_found_with_few_processes(tmp_path):
    """Every process notes its import, and the second, which is the job's first, dies in it."""
    code = """
with open(__file__ + ".imports", "a") as imports:
    imports.write("x")
if os.path.getsize(imports.name) == 2:
    os._exit(1)

async def roll(row, llm) -> str:
    if row["row_index"] == 0:
        await asyncio.to_thread(lambda: (time.sleep(0.05), os._exit(9)))
    while os.path.getsize(imports.name) < 4:
        await asyncio.sleep(0.2)
    return "fine"
"""
    (job := RolloutJob(tmp_path, code, rows=64, rows_per_part=64)).work(slots=64, step_tokens=64)
    first, *others = job.samples()
    assert "exited with 9" in first["error"] and {row["completion"] for row in others} == {"fine"}
    assert len((tmp_path / "roll.py.imports").read_text()) < 32


def test_functions_that_sleep_get_more_processes(tmp_path):
    code = """
async def roll(row, llm) -> int:
    open(f"{__file__}.{os.getpid()}.pid", "w").close()
    if sum(name.endswith(".pid") for name in os.listdir(os.path.dirname(__file__))) == 1:
        time.sleep(0.1)
    return os.getpid()
"""
    (job := RolloutJob(tmp_path, code, rows=200, rows_per_part=100)).work(processes=1)
    assert len({row["completion"] for row in job.samples()}) > 1


def test_libraries_that_inspect_tasks_work(tmp_path):
    code = """
import anyio, inspect

async def roll(row, llm) -> str:
    assert inspect.getcoroutinestate(asyncio.current_task().get_coro()) == inspect.CORO_RUNNING
    async with anyio.create_task_group() as sleepers:
        sleepers.start_soon(anyio.sleep, 1000)
        await anyio.sleep(0)
        sleepers.cancel_scope.cancel()
    async with asyncio.TaskGroup() as group:
        task = group.create_task(llm.generate("a"))
    return task.result().finish_reason
"""
    (job := RolloutJob(tmp_path, code, rows=1)).work(timeout=30)
    assert job.samples("error", "calls") == [{"error": None, "calls": 1}]


def test_a_killed_worker_leaves_none_of_its_functions_programs(tmp_path):
    function = """
async def roll(row, llm) -> str:
    os.system("echo $$; exec sleep 1000")
"""
    worker = f"""
import pickle, time
from batchgen.rollouts import pool, wire
process = pool.RolloutProcess(wire.Load(wire.Source("r.py", {HEADER + function!r}, "roll"), 1000))
process.start(wire.Start(0, {{}}, pickle.dumps({{}}), ""))
process.channel.flush()
time.sleep(1000)
"""
    with subprocess.Popen([sys.executable, "-c", worker], stdout=subprocess.PIPE) as process:
        assert psutil.pid_exists(int(process.stdout.readline()))
        process.kill()
        # The pipe closes only when every process that has inherited it has ended.
        assert process.communicate(timeout=60)[0] == b""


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
