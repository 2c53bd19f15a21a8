"""Rollouts through the real command, on a tiny model."""

import json
import re
import signal
from contextlib import suppress

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchgen.errors import EXIT_STOPPED
from command import PROMPTS, ROOT, invoke, spawn, status, wait_for

SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
SCHEMA["additionalProperties"] = False
GREEDY = ("--device=cpu", "--dtype=float32", "--temperature=0", "--max-tokens=24")
CALLS = f"""
import asyncio
from dataclasses import dataclass
import batchgen

@dataclass
class Replies:
    plain: str
    short: str
    stopped: str
    drawn: list[str]
    ok: bool
    digits: str
    label: str
    refusal: str
    second_turn: str

async def roll(row, llm) -> Replies:
    prompt = row["prompt"]
    plain = await llm.generate(prompt)
    letter = next(c for c in plain.text[2:] + "x" if c.isascii())
    chat = [{{"role": "user", "content": prompt}}, plain.message]
    chat.append({{"role": "user", "content": "Go"}})
    short, stopped, drawn, typed, digits, label, second = await asyncio.gather(
        llm.generate(prompt, max_tokens=3),
        llm.generate(prompt, stop=letter),
        llm.generate(prompt, n=3, temperature=1.5),
        llm.generate(prompt, json_schema={SCHEMA}),
        llm.generate(prompt, regex="[0-9]{{4}}"),
        llm.generate(prompt, choice=["yes", "no"]),
        llm.generate(chat),
    )
    assert (short.finish_reason, short.completion_tokens) == ("length", 3)
    try:
        await llm.generate(prompt, regex="(")
    except batchgen.CallError as error:
        texts = [reply.text for reply in drawn]
        return Replies(plain.text, short.text, stopped.text, texts, typed.json()["ok"], digits.text,
                       label.text, str(error), second.text)
"""
MATHS = f"--rollout={ROOT}/jobs/maths.py:solve"
BUGGY = """
async def roll(row, llm) -> str:
    text = (await llm.generate(row["prompt"], max_tokens=4)).text
    return f"{text} {1 // (row['id'] % 2)}"
"""
# While a file named `hold` is beside it, each dialogue waits for a tool before its last turn.
DIALOGUE = """
import asyncio, pathlib
import batchgen

HERE = pathlib.Path(__file__).parent

async def roll(row, llm) -> list[batchgen.Message]:
    chat = []
    for turn in range(3):
        if turn == 2 and (HERE / "hold").exists():
            await (await asyncio.create_subprocess_exec("sleep", "1000")).wait()
            raise RuntimeError("the tool was ended")
        chat.append({"role": "user", "content": f"Say {llm.random.randrange(1000)}"})
        chat.append((await llm.generate(chat, temperature=1, max_tokens=6)).message)
    return chat
"""


def rows_of(model, source, output, *flags, code=0):
    arguments = ("--model", model, "--input", source, "--output", output, *GREEDY, *flags)
    result = invoke("run", *arguments, code=code)
    return result.stderr if code else pq.read_table(output).to_pylist()


def test_each_call_has_its_own_settings_and_a_plain_job_s_text(tiny, prompts, tmp_path):
    (tmp_path / "roll.py").write_text(CALLS)
    rollout = f"--rollout={tmp_path}/roll.py:roll"
    rows = rows_of(tiny, prompts, tmp_path / "out", rollout)
    assert [(row["error"], row["calls"]) for row in rows] == [(None, 11)] * len(PROMPTS)

    chats = [
        [{"role": role, "content": text} for role, text in turns]
        for row in rows
        for turns in (
            [("user", row["prompt"])],
            [("user", row["prompt"]), ("assistant", row["plain"]), ("user", "Go")],
        )
    ]
    pq.write_table(pa.table({"messages": chats}), tmp_path / "chats.parquet")
    plain = rows_of(tiny, tmp_path / "chats.parquet", tmp_path / "plain")
    assert [row[k] for row in rows for k in ("plain", "second_turn")] == [
        row["completion"] for row in plain
    ]
    for row in rows:
        letter = next(c for c in row["plain"][2:] + "x" if c.isascii())
        assert row["stopped"] == row["plain"].partition(letter)[0]
        assert len(set(row["drawn"])) == 3 and re.fullmatch("[0-9]{4}", row["digits"])
        assert row["label"] in ("yes", "no") and row["ok"] in (True, False)
        assert "regex" in row["refusal"]

    fast = ("--max-num-seqs=3", "--num-speculative-tokens=3", "--rollout-processes=1")
    again = rows_of(tiny, prompts, tmp_path / "again", rollout, *fast)
    names = re.findall(r"(?m)^    (\w+): ", CALLS)
    assert [[row[k] for k in names] for row in again] == [[row[k] for k in names] for row in rows]
    invoke("verify", tmp_path / "out")


def test_a_fixed_function_is_refused_until_the_change_is_meant(tiny, prompts, tmp_path, caplog):
    (file := tmp_path / "roll.py").write_text(BUGGY)
    job = (tiny, prompts, tmp_path / "out", f"--rollout={file}:roll")
    before = rows_of(*job)
    assert "first error: 'ZeroDivisionError" in caplog.text
    assert [row["finish_reason"] for row in before] == ["error", "stop"] * 3
    assert "1 // (row['id'] % 2)" in before[0]["error"]

    file.write_bytes(b"\xef\xbb\xbf" + BUGGY.replace("\n", "\r\n").encode())
    assert rows_of(*job) == before
    file.write_text(BUGGY.replace("1 // (row['id'] % 2)", "2"))
    invoke("retry", tmp_path / "out", "--errors")
    assert "--rollout-changed" in rows_of(*job, code=2)
    after = rows_of(*job, "--rollout-changed")
    assert [row["completion"][-1] for row in after] == ["2", "1"] * 3
    assert rows_of(*job) == after and status(tmp_path / "out")["errors"] == 0

    file.write_text(BUGGY.replace("-> str", "-> int"))
    assert "other settings" in rows_of(*job, "--rollout-changed", code=2)
    assert json.loads((tmp_path / "out/.batchgen/manifest.json").read_text())["format"] == 2


def chats(rows):
    return [(row["completion"], row["error"], row["completion_tokens"]) for row in rows]


def test_a_top_up_equals_a_fresh_job_and_a_seed_column_follows_its_row(tiny, tmp_path):
    (tmp_path / "roll.py").write_text(DIALOGUE)
    pq.write_table(pa.table({"seed": [7, 8, 7]}), source := tmp_path / "in.parquet")
    flags = (f"--rollout={tmp_path}/roll.py:roll", "--seed-column=seed", "--rollout-processes=1")
    rows_of(tiny, source, tmp_path / "out", *flags)
    topped = chats(rows_of(tiny, source, tmp_path / "out", *flags, "--n=2"))
    assert topped == chats(rows_of(tiny, source, tmp_path / "fresh", *flags, "--n=2"))
    assert topped[:2] == topped[4:] and len(set(map(str, topped))) == 4
    stage = rows_of(tiny, source, tmp_path / "stage", *flags, "--output-column=chat")
    assert stage[0]["chat"][0] != topped[0][0][0]  # Another stage's draws are its own.


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_job_that_is_killed_or_stopped_mid_dialogue_gives_the_same_rows(tiny, prompts, tmp_path):
    (tmp_path / "roll.py").write_text(DIALOGUE)
    flags = (f"--rollout={tmp_path}/roll.py:roll", "--rollout-timeout=1000")
    (tmp_path / "hold").touch()
    output = tmp_path / "out"
    for number in (signal.SIGKILL, signal.SIGTERM):
        job = spawn("run", "--model", tiny, "--input", prompts, "--output", output, *GREEDY, *flags)
        family = psutil.Process(job.pid).children

        def waiting(family=family):
            with suppress(psutil.NoSuchProcess):
                return sum(child.name() == "sleep" for child in family(True)) == len(PROMPTS)

        wait_for(waiting, job)
        wait_for(lambda: any(b'"samples"' in p.read_bytes() for p in output.rglob("*.[0-9]")), job)
        children = family(True)
        # Slurm signals every process, and may reach the tools first.
        for process in [*reversed(children), job] if number == signal.SIGTERM else [job]:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        assert job.wait() == (EXIT_STOPPED if number == signal.SIGTERM else -number)
        wait_for(lambda children=children: not any(map(is_alive, children)))
    (tmp_path / "hold").unlink()
    calm = rows_of(tiny, prompts, tmp_path / "calm", *flags)
    assert chats(rows_of(tiny, prompts, output, *flags)) == chats(calm)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--rollout=roll.py"], "must name a file and a function"),
        (["--rollout=missing.py:roll"], "Can't read --rollout missing.py"),
        ([MATHS, "--prompt-column=prompt"], "--prompt-column can't be used"),
        ([MATHS, "--logprobs"], "--logprobs can't be used"),
    ],
)
def test_flags_that_a_rollout_would_ignore_are_refused(tiny, prompts, tmp_path, flags, message):
    assert message in rows_of(tiny, prompts, tmp_path / "out", *flags, code=2)
