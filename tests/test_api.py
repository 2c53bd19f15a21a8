"""The Python API, and the recipes in jobs/."""

import json
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from pathlib import Path

import datasets
import jsonschema
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

import batchgen
from command import PROMPTS, ROOT, InlineSupervisor, ids, invoke, refused, run
from random_models import random_model, save_model

JOBS = ROOT / "jobs"
SETTINGS = {"dtype": "float32", "max_tokens": 24, "token_ids": True}
ONE_ROW = datasets.Dataset.from_dict({"prompt": ["a"]})


@pytest.fixture
def inline(monkeypatch):
    monkeypatch.setattr("batchgen.runtime.run.Supervisor", InlineSupervisor)


def test_a_list_gives_the_commands_completions_from_any_thread(tiny, prompts, tmp_path):
    mixed = [[{"role": "user", "content": PROMPTS[0]}], *PROMPTS[1:]]
    with ThreadPoolExecutor() as pool:
        rows = pool.submit(
            batchgen.generate, mixed, model=tiny, stop=["a", "b"], **SETTINGS
        ).result()
    assert ids(rows) == ids(run(tiny, prompts, tmp_path, "--stop=a", "--stop=b"))


def test_a_dataset_gives_a_dataset(tiny, inline):
    dataset = datasets.Dataset.from_dict({"id": range(6), "text": PROMPTS}).select([4, 1])
    schema = {"type": "integer", "minimum": 3, "maximum": 5}
    result = batchgen.generate(dataset, model=tiny, json_schema=schema, keep_columns=["id"], n=2)
    assert list(result["id"]) == [4, 4, 1, 1] and set(result["completion"]) <= set("345")


def test_rows_keep_their_own_values_in_the_prompt_and_the_result(tiny, inline):
    day = date(2024, 1, 5)
    rows = [
        {"n": 18, "m": {"a": True}, "day": day},
        {"n": np.float32(2.5), "m": {"b": np.arange(2)}},
    ]
    result = batchgen.generate(
        iter(rows), model=tiny, prompt_template="{{ n }} {{ m }}", **SETTINGS
    )
    texts = ["18 {'a': True}", "2.5 {'b': [0, 1]}"]
    plain = batchgen.generate(texts, model=tiny, **SETTINGS)
    assert ids(result) == ids(plain) and result[0].keys() ^ plain[0].keys() == {"prompt", *rows[0]}
    assert [f"{row['n']} {row['m']}" for row in result] == texts and result[0]["day"] == day


def test_a_dataset_may_hold_its_chats_as_json(tiny, inline):
    chat = [{"role": "user", "content": "Why?"}]
    features = datasets.Features(messages=datasets.List(datasets.Json()))
    result = batchgen.generate(
        datasets.Dataset.from_dict({"messages": [chat]}, features), model=tiny, **SETTINGS
    )
    assert ids(result) == ids(batchgen.generate(["Why?"], model=tiny, **SETTINGS))
    assert result[0]["messages"] == chat


def test_a_job_runs_from_a_script_and_its_output_feeds_the_next(tiny, prompts, tmp_path, inline):
    first = batchgen.run(prompts, tmp_path / "a", model=tiny, rows_per_part=3, **SETTINGS)
    assert batchgen.status(first)["samples_done"] == 6
    second = batchgen.run(
        first,
        tmp_path / "b",
        job=JOBS / "cluster.yaml",
        model=tiny,
        max_model_len=256,
        prompt_column="completion",
        n=1,
        **SETTINGS,
    )
    assert (
        pq.read_table(second)["input_completion"].to_pylist()
        == pq.read_table(first)["completion"].to_pylist()
    )
    (first / "part-000001.parquet").unlink()
    assert "unfinished" in refused(tiny, first, tmp_path / "c")


@pytest.mark.parametrize(
    ("prompts", "settings", "message"),
    [
        (["a"], {"max_token": 3}, "nearest is 'max_tokens'"),
        (["a"], {"top_p": 2}, "--top-p"),
        (["a"], {"n": [1, 2]}, "one value"),
        ("a", {}, "must be a list"),
        ([], {}, "empty"),
        (None, {}, "not NoneType"),
        (Path("a.jsonl"), {}, "`batchgen.run` reads files"),
        ([1, 2.5], {}, "texts, chats or rows, and it begins with 1"),
        ([{"prompt": "a", 1: "b"}], {}, "the key 1"),
        ([{"prompt": "a", "b": object()}], {}, "Parquet can't"),
        (pd.DataFrame({"prompt": ["a"]}), {}, "to_dict"),
        (datasets.DatasetDict(dev=ONE_ROW, test=ONE_ROW), {}, "splits: 'dev', 'test'"),
        (ONE_ROW.to_iterable_dataset(), {}, "take"),
    ],
)
def test_bad_arguments_raise_a_refusal(prompts, settings, message):
    with pytest.raises(batchgen.Refusal, match=message):
        batchgen.generate(prompts, **settings)


def test_odd_values_mean_what_they_meant_in_the_first_release(tmp_path, monkeypatch):
    monkeypatch.setattr("batchgen.api.complete_job", lambda job, *_: jobs.append(job))
    jobs, file = [], tmp_path / "job.yaml"
    file.write_text("input: a\nstop: x\nlogprobs: false\nkeep-columns: b")
    odd = {"temperature": np.float32(0.7), "reasoning": "high", "stop": [], "keep_columns": []}
    assert batchgen.run([], ["out"], job=[file], **odd) == Path("out")
    text = jobs[0].text
    assert (jobs[0].inputs, text.stop, text.keep_columns) == (("a",), ("x",), "")
    assert (text.temperature, text.reasoning, text.logprobs) == (0.699999988079071, True, False)


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    model = save_model(tmp_path / "model", random_model(max_position_embeddings=4096))
    (tmp_path / "jobs").symlink_to(JOBS)
    monkeypatch.chdir(tmp_path)
    return lambda name, *flags: invoke(
        "run", "--job", f"jobs/{name}.yaml", "--model", model, *flags
    )


def test_the_rephrasing_recipe_goes_from_documents_to_a_dataset(recipe):
    recipe("rephrase", "--max-tokens=20", "--min-tokens=10")
    invoke(
        "export", "rephrased", "dataset", "--form=text", "--keep-truncated", "--keep-columns=path"
    )
    dataset = datasets.load_dataset("dataset", cache_dir="cache")["train"]
    assert list(dataset["path"]) == sorted(path.name for path in (JOBS / "documents").iterdir())


def test_the_judge_grades_each_of_the_solutions(recipe):
    recipe("solutions", "--max-tokens=20")
    recipe("judge", "--max-tokens=1300")
    rows, schema = (
        pq.read_table("judged").to_pylist(),
        json.loads((JOBS / "verdict.schema.json").read_text()),
    )
    assert [row["input_sample_index"] for row in rows] == [0, 1, 2, 3] * 5
    for row in rows:
        jsonschema.validate(json.loads(row["completion"]), schema)
