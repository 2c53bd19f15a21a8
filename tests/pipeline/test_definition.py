"""How a job file's keys become each stage's settings, and what is refused before any work."""

import re
from pathlib import Path

import pytest

from batchgen.cli import main
from batchgen.cli.options import given_pipeline
from command import invoke, run
from pipelines import save


def read(*flags):
    with main.commands["run"].make_context("run", list(flags)):
        return given_pipeline()


def settings(top, *stages, flags=()):
    stages = [{"name": f"s{number}"} | stage for number, stage in enumerate(stages)]
    pipeline = read(save({"input": "in", "stages": stages} | top), *flags)
    assert read(f"--output={pipeline.output}", *pipeline.flags()).stages[0].job.inputs == ("in",)
    assert read(*pipeline.flags()).digest == pipeline.digest
    jobs = [stage.job for stage in read(*pipeline.flags()).stages]
    assert jobs == [stage.job for stage in pipeline.stages]
    return [vars(job.text) | vars(job.speed) for job in jobs]


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_stage_outranks_the_command_line_which_outranks_the_top(caplog):
    stages = ({}, {"seed": 3, "stop": None})
    found = settings({"seed": 1, "stop": "é😀\n"}, *stages, flags=["--seed=2"])
    assert [(s["seed"], s["stop"]) for s in found] == [(2, ("é😀\n",)), (3, ())]
    assert "Stage `s1` keeps its own value in place of --seed" in caplog.text


def test_what_describes_the_input_is_for_the_first_stage_alone():
    top = {"max_examples": 5, "split_tokens": 9, "keep_columns": "a", "input_dataset_split": "dev"}
    top |= {"document_column": "a", "prompt_variants": "v.yaml"}
    first, second = settings(top | {"where": "a > 1", "draw": "b=c", "n": 2}, {}, {})
    assert first.items() >= (top | {"where": "a > 1", "draw": ("b=c",)}).items()
    assert not any(second[name] for name in (*top, "draw")) and "a > 1" not in second["where"]
    assert first["n"] == second["n"] == 2


def test_what_belongs_to_the_top_s_model_stays_with_it(caplog):
    top = {"model": "a", "revision": "v1", "draft-model": "d", "speculate": "draft"}
    found = settings(top, {}, {"model": "b"}, {"model": "a"})
    seen = [(s["revision"], s["draft_model"], s["speculate"]) for s in found]
    assert seen == [("v1", "d", "draft"), (None, None, "auto"), ("v1", "d", "draft")]
    assert not caplog.text
    settings(top, {"model": "b"})
    assert "No stage uses the `draft-model`" in caplog.text


def test_a_stage_s_prompt_or_grammar_replaces_the_top_s():
    top = {"prompt-template": "{{ a }}", "json-schema": {"type": "integer"}}
    found = settings(top, {}, {"prompt-column": "s0", "choice": ["x"]}, {"parse-json": False})
    seen = [(bool(s["prompt_template"]), bool(s["json_schema"]), s["parse_json"]) for s in found]
    assert seen == [(True, True, True), (False, False, False), (True, True, False)]
    assert not settings(top | {"parse-json": False}, {})[0]["parse_json"]
    assert not settings(top, {"rollout": "a.py:b"})[0]["parse_json"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"name": "../up"}, "Stage 3 needs a `name`"),
        ({"name": None}, "Stage 3 needs a `name`"),
        ({"name": "Answer"}, "Two stages are named `Answer`"),
        ({"name": "Dataset"}, "can't be named"),
        ({"temprature": 1}, "unknown key `temprature`. The nearest is `temperature`"),
        ({"input": "x"}, "`input` goes at the top"),
        ({"rows": 3}, "Stage `verdict`: `rows` goes at the top"),
        ({"output-column": "x"}, "Stage `verdict`: its name is its output column"),
        ({"accept": "long"}, "Stage `verdict`: `accept` lists"),
        ({"n": 0}, "Stage `verdict`: Invalid value for '--n'"),
        ({"prompt-template": "{{ anwser }}"}, "Stage `verdict`: .*anwser"),
        ({"prompt-template": "{{ answer.text }}"}, "Stage `verdict`: .*'text'.* of a text"),
        ({"prompt-template": "{% if %}"}, "Stage `verdict`: .*line 1"),
        ({"where": "lenght > 1"}, "Stage `verdict`: where `lenght > 1`"),
        ({"where": "true) OR (true"}, "Stage `verdict`: .*not one SQL expression"),
        ({"model": "./nowhere"}, "Stage `verdict`: Can't open --model"),
        ({"json-schema": {"type": "whatever"}}, "Stage `verdict`: .*schema"),
        ({"tensor-parallel-size": 3}, "Stage `verdict`: .*3"),
        ({"json-schema": {"properties": {"mark": {}}}}, "`export`: .*score"),
    ],
    ids=str,
)
def test_a_fault_in_stage_three_is_refused_before_stage_one_begins(job, change, message):
    job["stages"][2] |= change
    stderr = invoke("run", save(job), code=2).stderr
    assert re.search(message, stderr, re.DOTALL), stderr
    assert not list(Path().glob("out/*/.batchgen")) and "Loading" not in stderr


def test_accept_in_the_first_stage_is_sent_to_the_next(job):
    job["stages"][0]["accept"] = "length"
    assert "goes in the next stage" in invoke("run", save(job), code=2).stderr


def test_a_misspelt_field_of_an_earlier_stage_s_json_is_refused(job):
    template = "{{ verdict.items() | list }} {{ verdict.why | default('') }} {{ verdict['scroe'] }}"
    job["stages"].append({"name": "again", "prompt-template": template})
    assert "field 'scroe'" in invoke("run", save(job), code=2).stderr


def test_fields_are_checked_in_message_blocks_and_on_lists(job):
    job["stages"][-1]["token-ids"] = True
    template = '{% message "user" %}{{ verdict_completion_token_ids.text }}{% endmessage %}'
    job["stages"].append({"name": "again", "prompt-template": template})
    assert "'text', in line 1, of a list" in invoke("run", save(job), code=2).stderr


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"stages": []}, "`stages` takes a list"),
        ({"stages": ["question"]}, "`key: value` lines"),
        ({"export": {"usr": "question"}}, "The nearest is `user`"),
        ({"export": {"partial": True}}, "takes no `partial`"),
        ({"export": {"user": "qestion"}}, "qestion"),
        ({"rows": 3}, "only one of the two"),
        ({"input": ".", "output": "out"}, "inside --input"),
        ({"output": "."}, "holds other files"),
    ],
    ids=str,
)
def test_a_fault_outside_the_stages_is_refused(job, change, message):
    assert message in invoke("run", save(job | change), code=2).stderr


def test_a_job_and_a_pipeline_never_share_a_folder(finished, tiny, prompts):
    plain = ("--model", tiny, "--input", prompts)
    assert "holds a pipeline" in invoke("run", *plain, "--output=out", code=2).stderr
    run(tiny, prompts, "plain")
    assert "without stages" in invoke("run", save(finished), "--output=plain", code=2).stderr
    assert "takes one job" in invoke("bench", save(finished), code=2).stderr
    del finished["stages"]
    assert "needs `stages`" in invoke("run", save(finished), code=2).stderr
