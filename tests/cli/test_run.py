"""Generation through the real command."""

import json
import os
import pty
import re
import shutil
import termios
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from command import PROMPTS, ids, invoke, refused, run, run_arguments, spawn, status
from engines import greedy, slightly_different
from random_models import END, START, TURN, byte_tokenizer, random_model, save_model

TOKENIZER = byte_tokenizer()


def chat_tokens(prompt):
    chat = [{"role": "user", "content": prompt}]
    return TOKENIZER.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)


def edited(model, folder, name, content):
    shutil.copytree(model, folder)
    (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


@pytest.fixture(scope="module")
def drafter(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("drafter"), slightly_different(random_model()))


@pytest.fixture(scope="module")
def sampled(tiny, prompts, tmp_path_factory):
    return run(tiny, prompts, tmp_path_factory.mktemp("sampled"), "--speculate=off")


def test_greedy_output_is_what_generate_gives(tiny, prompts, tmp_path):
    rows = run(tiny, prompts, tmp_path, "--temperature=0")
    for number, (row, prompt) in enumerate(zip(rows, PROMPTS, strict=True)):
        expected = greedy(random_model(), chat_tokens(prompt), 24)
        assert (row["id"], row["prompt"], row["row_index"]) == (number, prompt, number)
        assert row["completion_token_ids"] == expected
        assert row["completion"] == TOKENIZER.decode(expected, skip_special_tokens=True)
        assert row["finish_reason"] == ("stop" if expected[-1] == END else "length")
        assert row["completion_tokens"] == len(expected)
        # The tokenizer would add a second start token to the template's.
        assert chat_tokens(prompt).count(START) == 1
        assert row["prompt_tokens"] == len(chat_tokens(prompt))


def test_without_a_template_text_is_fed_as_it_is(tiny, prompts, tmp_path):
    rows = run(tiny, prompts, tmp_path, "--temperature=0", "--no-chat-template", "--max-examples=2")
    assert ids(rows) == [greedy(random_model(), TOKENIZER.encode(p), 24) for p in PROMPTS[:2]]


@pytest.mark.parametrize(
    "flags",
    [
        "--speculate=ngram",
        "--speculate=draft --draft-model={}",
        "--draft-model={} --num-speculative-tokens=2 --max-num-batched-tokens=9",
        "--max-num-seqs=1 --rows-per-part=2",
        "--kernels=torch --kv-cache-memory-bytes=80K",
    ],
)
def test_speed_flags_keep_the_tokens(tiny, drafter, prompts, sampled, tmp_path, flags):
    assert ids(run(tiny, prompts, tmp_path, *flags.format(drafter).split())) == ids(sampled)


@pytest.mark.exhaustive  # CI runs such a job on the compiled gfx942 code.
@pytest.mark.slow
def test_triton_in_the_interpreter_gives_the_reference_s_tokens(tiny, drafter, prompts, tmp_path):
    text = ("--max-examples=3", "--max-tokens=7", "--top-p=0.9", "--top-k=50", "--temperature=0.8")
    speed = ("--draft-model", drafter, "--num-speculative-tokens=2", "--max-num-seqs=3")
    references = run(
        tiny, prompts, tmp_path / "references", *text, "--kernels=torch", "--speculate=off"
    )
    triton = run(tiny, prompts, tmp_path / "triton", *text, "--kernels=triton", *speed)
    assert ids(triton) == ids(references)
    assert sum(row["accepted_tokens"] for row in triton) > 0


def test_repeated_prompts_samples_and_seeds_all_differ(tiny, tmp_path):
    source = tmp_path / "same.parquet"
    pq.write_table(pa.table({"prompt": ["Tell me a story about a lighthouse."] * 3}), source)
    first = run(tiny, source, tmp_path / "a", "--n=8", "--rows-per-part=1")
    second = run(tiny, source, tmp_path / "b", "--n=8", "--seed=1")
    places = [(row["row_index"], row["sample_index"]) for row in first]
    assert places == [(row, sample) for row in range(3) for sample in range(8)]
    assert len(set(map(tuple, ids(first + second)))) == 48
    assert sum(row["cached_tokens"] > 0 for row in first) == 23


@pytest.mark.parametrize("speculate", ["off", "draft"])
def test_a_stop_string_that_spans_tokens_cuts_text_ids_and_counts(
    tiny, prompts, tmp_path, speculate
):
    full = run(tiny, prompts, tmp_path / "full", "--max-tokens=60", "--ignore-eos")[0]
    pieces = [TOKENIZER.decode([token]) for token in full["completion_token_ids"]]
    end = next(i for i in range(4, 60) if (pieces[i - 2] + pieces[i - 1]).isascii())
    stop = pieces[end - 2] + pieces[end - 1]
    flags = ("--max-tokens=60", "--ignore-eos", "--speculate", speculate, "--draft-model", tiny)
    flags += ("--num-speculative-tokens=4", "--max-examples=1")
    row = run(tiny, prompts, tmp_path / "cut", *flags, f"--stop={stop}", "--stop=never said")[0]
    assert row["completion"] == full["completion"].partition(stop)[0]
    assert row["completion_token_ids"] == full["completion_token_ids"][:end]
    assert (row["finish_reason"], row["completion_tokens"]) == ("stop", end)
    steps = end if speculate == "off" else 1 + -(-(end - 1) // 5)
    assert (row["decode_steps"], row["accepted_tokens"]) == (steps, end - steps)


def test_each_listed_end_token_ends_a_sample(tiny, prompts, sampled, tmp_path):
    ends = [ids(sampled)[0][3], ids(sampled)[1][5]]
    model = edited(tiny, tmp_path / "model", "generation_config.json", {"eos_token_id": ends})
    rows = run(
        model, prompts, tmp_path / "ends", "--draft-model", model, "--num-speculative-tokens=4"
    )
    assert ids(rows)[:2] == [ids(sampled)[0][:4], ids(sampled)[1][:6]]
    assert rows[0]["finish_reason"] == rows[1]["finish_reason"] == "stop"
    assert rows[0]["completion"] == TOKENIZER.decode(ids(sampled)[0][:3], skip_special_tokens=True)
    ignored = run(model, prompts, tmp_path / "ignored", "--ignore-eos")
    assert {(row["completion_tokens"], row["finish_reason"]) for row in ignored} == {(24, "length")}


def test_a_special_token_works_as_a_stop_string(tiny, prompts, tmp_path):
    rows = run(
        tiny, prompts, tmp_path, "--stop=<turn>", "--ignore-eos", "--n=40", "--temperature=9"
    )
    assert not any(TURN in tokens[:-1] for tokens in ids(rows))
    assert {row["completion_token_ids"][-1] for row in rows if row["finish_reason"] == "stop"} == {
        TURN
    }


def test_sampling_defaults_come_from_the_model_and_flags_win(tiny, prompts, sampled, tmp_path):
    defaults = {"temperature": 0.5, "top_k": 3, "do_sample": True}
    model = edited(tiny, tmp_path / "model", "generation_config.json", defaults)
    by_flags = run(tiny, prompts, tmp_path / "a", "--temperature=0.5", "--top-k=3")
    assert ids(run(model, prompts, tmp_path / "b")) == ids(by_flags) != ids(sampled)
    assert ids(run(model, prompts, tmp_path / "c", "--temperature=1", "--top-k=0")) == ids(sampled)


def test_the_template_sees_the_date_on_which_the_job_began(tiny, prompts, tmp_path, monkeypatch):
    template = "{{ strftime_now('%B') }}{{ messages[0].content }}"
    model = edited(tiny, tmp_path / "model", "chat_template.jinja", template)
    with monkeypatch.context() as patch:
        may = type("May", (), {"now": lambda: datetime(2020, 5, 1)})
        patch.setattr("batchgen.runtime.prepare.datetime", may)
        first = run(model, prompts, tmp_path / "out", "--rows-per-part=3")
    (tmp_path / "out/part-000001.parquet").unlink()
    assert first[2]["prompt_tokens"] == len("MayWhy?")
    assert ids(run(model, prompts, tmp_path / "out")) == ids(first)


def test_a_prompt_too_long_for_the_context_is_an_error_row(tiny, prompts, tmp_path):
    rows = run(tiny, prompts, tmp_path, "--max-model-len=40", "--ignore-eos")
    lengths = [len(chat_tokens(prompt)) for prompt in PROMPTS]
    assert [row["finish_reason"] for row in rows[:3]] == ["length", "error", "length"]
    assert [row["completion_tokens"] for row in rows[:3]] == [40 - lengths[0], 0, 40 - lengths[2]]
    assert rows[1]["completion"] is None
    assert f"{lengths[1]} tokens" in rows[1]["error"] and "40" in rows[1]["error"]
    assert status(tmp_path)["errors"] == sum(length >= 40 for length in lengths)


def test_status_and_summary_agree_with_the_parts(tiny, drafter, prompts, tmp_path):
    flags = ("--draft-model", drafter, "--num-speculative-tokens=3", "--rows-per-part=4")
    result = invoke(*run_arguments(tiny, prompts, tmp_path, *flags))
    table, state = pq.read_table(tmp_path), status(tmp_path)
    for name in ("prompt_tokens", "completion_tokens", "draft_tokens", "accepted_tokens"):
        assert state[name] == sum(table[name].to_pylist()) > 0
    assert (state["complete"], state["samples_done"], state["samples_total"]) == (True, 6, 6)
    assert state["engine_seconds"] >= max(table["seconds"].to_pylist())
    assert "Complete: 6 of 6 samples, 2 of 2 parts" in result.stdout
    summary = state["speculation"]
    for split in (summary["by_position"], summary["by_drafter"].values()):
        for name in ("draft_tokens", "accepted_tokens"):
            assert sum(counts[name] for counts in split) == state[name]
    steps = sum(table["decode_steps"].to_pylist())
    assert summary["tokens_per_step"] == pytest.approx(state["completion_tokens"] / steps)
    assert "Accepted by position" in result.stdout and "times the speed without" in result.stdout
    assert "column 'prompt'" in result.stderr
    assert invoke("status", tmp_path).stdout in result.stdout


def test_a_terminal_gets_a_bar(tiny, prompts, tmp_path):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 120))
    shown = b""
    with spawn(*run_arguments(tiny, prompts, tmp_path), stderr=terminal) as process:
        os.close(terminal)
        # Reading fails once the last process has closed the terminal.
        with os.fdopen(screen, "rb", buffering=0) as file, suppress(OSError):
            while piece := file.read(4096):
                shown += piece
    assert process.returncode == 0
    assert re.search(rb"\r *\d+%\|.*\| \d/6 samples, [\d,]+ tokens/s", shown)


def test_a_log_gets_plain_progress_lines(tiny, drafter, prompts, tmp_path, monkeypatch):
    monkeypatch.setattr("batchgen.job.progress.LOG_SECONDS", 0)
    flags = ("--draft-model", drafter, "--num-speculative-tokens=2")
    log = invoke(*run_arguments(tiny, prompts, tmp_path, *flags)).stderr
    last = [line for line in log.splitlines() if "6/6 samples" in line][-1]
    assert "tokens/s" in last and "of drafts accepted" in last and "00:00 left" in last
    assert "\r" not in log


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--temperature=nan", "not a finite number"),
        ("--top-p=0", "--top-p"),
        ("--stop=", "can't be empty"),
        ("--speculate=draft", "needs --draft-model"),
        ("--device=cuda:99", "GPUs"),
        ("--kernels=triton --dtype=bfloat16", "interpreter"),
        ("--max-model-len=257", "at most 256"),
        ("--kv-cache-memory-bytes=100", "each page"),
        ("--prompt-column=promt", "Its columns are id, prompt"),
        ("--prompt-column=id", "neither text nor a chat"),
        ("--model=./no/such/model", "Can't open --model"),
        ("--input=nothing*.parquet", "matches nothing"),
    ],
)
def test_bad_flags_are_refused_and_leave_nothing_behind(tiny, prompts, tmp_path, flags, message):
    assert message in refused(tiny, prompts, tmp_path / "out", *flags.split())
    assert not (tmp_path / "out").exists()


def test_triton_on_a_cpu_asks_for_the_interpreter(tiny, prompts, tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    assert "TRITON_INTERPRET=1" in refused(tiny, prompts, tmp_path, "--kernels=triton")


def test_a_drafter_with_another_tokenizer_is_refused(tiny, prompts, tmp_path):
    other = save_model(tmp_path / "other", random_model(vocab_size=300), extra_tokens=41)
    assert "another tokenizer" in refused(tiny, prompts, tmp_path / "out", "--draft-model", other)


def test_a_checkpoint_with_missing_weights_is_refused(tiny, prompts, tmp_path):
    config = json.loads((Path(tiny) / "config.json").read_text()) | {"num_hidden_layers": 3}
    model = edited(tiny, tmp_path / "model", "config.json", config)
    assert "lacks 9 of the model's weights" in refused(model, prompts, tmp_path / "out")


def test_a_cache_too_small_for_a_row_fails_and_a_larger_one_resumes(
    tiny, prompts, sampled, tmp_path
):
    assert "Row 1 needs room" in refused(
        tiny, prompts, tmp_path, "--kv-cache-memory-bytes=40K", code=1
    )
    assert ids(run(tiny, prompts, tmp_path)) == ids(sampled)
