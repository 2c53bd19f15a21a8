"""The columns that settings add or rename, through writing, resuming, `retry` and growth."""

import json
from dataclasses import replace
from typing import TypedDict

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from transformers import AutoModelForCausalLM

from batchgen.engine.request import Sample
from batchgen.errors import Refusal
from batchgen.job.early_stop import MostlyFailing, check_early_samples
from batchgen.runtime.output_settings import resolve_outputs
from batchgen.settings import Recipe, Safeguards
from batchgen.store import rounds
from batchgen.store.columns import build_part, part_schema, result_columns
from batchgen.store.manifest import require_manifest
from batchgen.store.parts import Totals, sum_samples
from command import ids, invoke, run, status
from fake_job import FakeJob, after
from row_prompts import TOOL_TEMPLATE, save_rows


def test_an_output_column_renames_the_samples_columns_and_changes_nothing_else(tmp_path):
    tables, counts = [], []
    for name in (None, "answer"):
        prompts = ["x" * 300, *(f"prompt {row}" for row in range(11))]
        job = FakeJob(tmp_path / str(name), 12, 5, max_tokens=8, prompts=prompts, begin=False)
        for rows, n in ((7, 1), (12, 2)):
            recipe = replace(job.manifest.recipe, output_column=name, max_examples=rows, n=n)
            job.manifest = replace(job.manifest, recipe=recipe)
            job.work(after(5))
            job.work()
        assert rounds.retry(job.output, True, 20) > 2
        job.work()
        invoke("verify", job.output.root)
        with pytest.raises(MostlyFailing, match="such as: the prompt has 300 tokens"):
            check_early_samples(
                job.output, require_manifest(job.output), Safeguards(max_error_share=0)
            )
        tables.append(pq.read_table(job.output.root))
        counts.append({k: v for k, v in status(job.output.root).items() if "seconds" not in k})
    plain, named = tables
    assert named.column_names[:4] == ["prompt", "answer_row_index", "answer_sample_index", "answer"]
    assert named.column_names[4:] == [f"answer_{name}" for name in plain.column_names[4:]]
    untimed = [name for name in plain.column_names if "seconds" not in name]
    assert named.rename_columns(plain.column_names).select(untimed) == plain.select(untimed)
    assert counts[0] == counts[1]


def test_only_an_input_column_that_really_clashes_is_renamed():
    inputs = pa.schema(dict.fromkeys(["completion", "error", "answer", "answer_error"], pa.int8()))
    names = part_schema(inputs, Recipe(max_model_len=9, output_column="answer")).names
    assert names[:4] == ["completion", "error", "input_answer", "input_answer_error"]


def test_parsed_json_is_the_texts_value_and_a_misfit_is_an_error_that_keeps_its_text(
    tiny, prompts, tmp_path
):
    tag = {"type": "string", "pattern": "^[ab]{1,2}$"}
    properties = {"n": {"enum": [1, 2, 2**63]}, "tags": {"type": "array", "items": tag}}
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    flags = ("--json-schema", json.dumps(schema), "--n=8", "--output-column=v", "--parse-json")
    arguments = (tiny, prompts, tmp_path / "out", *flags, "--rows-per-part=2", "--max-tokens=48")
    rows = run(*arguments)
    assert {row["v_finish_reason"] for row in rows} == {"stop", "length", "error"}
    for row in rows:
        if row["v_finish_reason"] == "stop":
            value = json.loads(row["v_completion_text"])
            assert row["v"] == {key: value[key] for key in properties}
        else:
            assert row["v"] is None and row["v_completion_text"].startswith('{"n"')
    errors = [row for row in rows if row["v_error"]]
    assert all(json.loads(row["v_completion_text"])["n"] >= 2**63 for row in errors)
    assert "only in v_completion_text, since $.n is an integer of over" in errors[0]["v_error"]
    assert status(tmp_path / "out")["errors"] == len(errors)

    invoke("retry", tmp_path / "out", "--truncated", "--max-tokens=64")
    fresh = run(tiny, prompts, tmp_path / "fresh", *flags, "--max-tokens=64")
    rows = run(*arguments)
    for name in ("v", "v_completion_text", "v_error"):
        assert [row[name] for row in rows] == [row[name] for row in fresh]


def test_calls_are_typed_by_their_own_rows_tools_and_the_completion_keeps_its_markup(
    tiny, tmp_path
):
    text = "So: <tool_call><function=f><parameter=a>7</parameter></function></tool_call>"
    chats = [
        {
            "messages": [{"role": "user", "content": "Go."}],
            "tools": kind and [{"name": "f", "parameters": {"properties": {"a": {"type": kind}}}}],
        }
        for kind in ("integer", "string", None)
    ]
    flags = ("--choice", text, "--max-tokens=99", "--n=2", "--chat-template", TOOL_TEMPLATE)
    rows = run(tiny, save_rows(tmp_path, chats), tmp_path / "out", *flags)
    assert {row["completion"] for row in rows} == {text}
    calls = [
        [{"id": None, "type": "function", "function": {"name": "f", "arguments": arguments}}]
        for arguments in ('{"a": 7}', '{"a": 7}', '{"a": "7"}', '{"a": "7"}')
    ]
    assert [row["tool_calls"] for row in rows] == [*calls, None, None]


def test_a_template_that_reads_sample_index_gives_each_sample_its_own_prompt(
    tiny, prompts, tmp_path
):
    template = "{{ id }}{{ 'x' * (6 // sample_index) }}"
    flags = ("--prompt-template", template, "--n=3", "--max-examples=2", "--no-chat-template")
    rows = run(tiny, prompts, tmp_path / "out", *flags)
    assert [row["prompt_tokens"] for row in rows] == [0, 8, 5] * 2
    assert [bool(tokens) for tokens in ids(rows)] == [False, True, True] * 2


def test_log_probabilities_stay_with_their_tokens_when_a_sample_is_continued(
    tiny, prompts, tmp_path
):
    flags = ("--top-logprobs=3", "--prompt-logprobs", "--output-column=a", "--max-examples=2")
    run(tiny, prompts, tmp_path / "out", *flags, "--max-tokens=3")
    invoke("retry", tmp_path / "out", "--truncated", "--max-tokens=7")
    rows = run(tiny, prompts, tmp_path / "out", *flags, "--max-tokens=7")
    scored = run(tiny, prompts, tmp_path / "scored", *flags, "--max-tokens=0")
    model = AutoModelForCausalLM.from_pretrained(tiny)
    for row, score in zip(rows, scored, strict=True):
        prompt = row["a_prompt_token_ids"]
        tokens = torch.tensor(prompt + row["a_completion_token_ids"])
        logprobs = model(tokens[None]).logits[0, :-1].log_softmax(-1).detach()
        own = [None, *logprobs.gather(1, tokens[1:, None])[: len(prompt) - 1, 0].tolist()]
        top = logprobs[len(prompt) - 1 :].topk(3)
        assert len(top.indices) == 7 and row["a_top_token_ids"] == top.indices.tolist()
        assert np.allclose(row["a_top_logprobs"], top.values, atol=1e-3)
        for found in (row, score):
            assert found["a_prompt_logprobs"] == pytest.approx(own, abs=1e-3)
        assert (score["a"], score["a_finish_reason"], score["a_top_logprobs"]) == ("", "stop", [])


class Solved(TypedDict):
    prompt: str
    tries: int


def rollout(returns, **settings):
    schema = json.dumps(msgspec.json.schema(returns))
    return Recipe(max_model_len=9, rollout="solve", result_schema=schema, **settings)


@pytest.mark.parametrize(
    ("recipe", "result", "columns"),
    [
        (rollout(Solved | None), {"prompt": "a", "tries": 2}, {"prompt": "a", "tries": 2}),
        (rollout(list[int]), [1], {"completion": [1]}),
        (rollout(dict), {"a": 1}, {"completion": '{"a": 1}'}),
        (rollout(Solved, output_column="s"), {"tries": 2}, {"s": {"prompt": None, "tries": 2}}),
    ],
)
def test_a_rollouts_result_fills_its_columns_and_its_calls_count_once(recipe, result, columns):
    done = Sample(finish_reason="stop", result=json.dumps(result), calls=2, call_tokens=5)
    samples, inputs = [done, Sample(finish_reason="dropped")], pa.table({"prompt": ["p", "q"]})
    table = build_part(inputs, range(2), samples, recipe, None, {})
    assert table.schema == part_schema(inputs.schema, recipe)
    assert table.select(list(result_columns(recipe))).to_pylist() == [
        columns,
        dict.fromkeys(columns),
    ]
    assert table[0].to_pylist() == ["p", "q"] and table[recipe.column("calls")].to_pylist() == [
        2,
        0,
    ]
    expected = Totals(samples_done=2, completion_tokens=5, accepted_tokens=5, dropped=1)
    assert sum_samples(table, 1, recipe.column) == expected
    assert Totals.of({-1: Sample([1, 2], "length"), **dict(enumerate(samples))}, 0) == expected


class Clashing(TypedDict):
    error: str


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (rollout(Clashing), "returns the key 'error'"),
        (Recipe(max_model_len=9, parse_json=True), "needs --json-schema"),
        (Recipe(max_model_len=9, max_tokens=0), "needs --prompt-logprobs"),
        (Recipe(max_model_len=9, max_tokens=0, prompt_logprobs=True, regex="a"), "no room"),
        (Recipe(max_model_len=9, output_column=" "), "--output-column can't be ' '"),
    ],
)
def test_output_settings_that_cannot_work_are_refused(recipe, message):
    with pytest.raises(Refusal, match=message):
        resolve_outputs(recipe, pa.schema([]))
