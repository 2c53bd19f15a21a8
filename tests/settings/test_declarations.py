"""A setting is declared once, and its flag, key, keyword and manifest entry follow from that."""

import inspect
import shutil
from dataclasses import fields

import pyarrow as pa
import pytest
from datasets import Dataset, DatasetDict

import batchgen
from batchgen.cli import main
from batchgen.runtime.prepare import prepare
from batchgen.runtime.run import build_job
from batchgen.settings import JOB_GROUPS, TextSettings
from batchgen.settings.declaration import declared
from batchgen.settings.files import COMMAND_KEYS
from batchgen.store.resume import join_job
from random_models import random_model, save_model

COLUMNS = {"prompt": ["a", "b"], "other": ["c", "d"], "number": [3, 4]}
FILES = {"one.txt": "a\nb\n", "roll.py": "async def roll(row, llm) -> str: ...\n"}
BOTH_COLUMNS = {"prompt_template": "{{ prompt }}{{ other }}", "truncate_documents": True}
# For each text setting, a value that is not its default.
CHANGES = {
    **dict.fromkeys(("max_tokens", "min_tokens", "seed", "n", "top_k", "split_tokens"), 3),
    **dict.fromkeys(("temperature", "top_p", "min_p", "repetition_penalty"), 0.5),
    **dict.fromkeys(("presence_penalty", "frequency_penalty"), 0.5),
    **dict.fromkeys(("quantization", "kv_cache_dtype"), "fp8"),
    **dict.fromkeys(("prompt_column", "document_column", "keep_columns", "tools_column"), "other"),
    **dict.fromkeys(("max_tokens_column", "temperature_column", "seed_column"), "number"),
    **dict.fromkeys(("system_prompt", "regex", "choice", "stop"), "x"),
    **dict.fromkeys(("reasoning_start", "reasoning_end"), "x"),
    **{setting.name: True for setting in declared(TextSettings) if setting.is_switch},
    "prompt_template": "{{ prompt }}!",
    "chat_template_kwargs": {"mood": "calm"},
    "json_schema": {"type": "integer"},
    "max_examples": 1,
    "where": "number > 3",
    "prompt_variants": {"one": "{{ prompt }}"},
    "system_template": "{{ other }}",
    "chat_template": "{{ messages[0].content }}",
    "json_schema_column": "other",
    "top_logprobs": 2,
    "output_column": "answer",
    "rows": 1,
    "draw": "word=one.txt",
    "rollout": "roll.py:roll",
    "max_model_len": 100,
    "load_format": "dummy",
    "input_dataset_split": "test",
}
# What a job needs for the setting to mean anything.
NEEDS = {
    "document_column": BOTH_COLUMNS | {"document_column": "prompt"},
    "parse_json": {"json_schema": {"type": "integer"}},
    "rows": {"input": None, "rows": 2, "prompt_template": "Write {{ row_index }}."},
    "reasoning_start": {"reasoning": True},
    "reasoning_end": {"reasoning": True},
}
# These choose the model's or the input's files, which are pinned by content. They need the Hub.
CHOOSE_FILES = {"model", "revision", "input_dataset_config"}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    splits = {"train": Dataset(pa.table(COLUMNS)), "test": Dataset(pa.table(COLUMNS).slice(1))}
    DatasetDict(splits).save_to_disk(folder := tmp_path_factory.mktemp("dataset"))
    return folder


def begin(**keywords):
    prepared = prepare(build_job({"max_tokens": 8} | keywords), workers=1)
    join_job(prepared.folder, prepared.manifest)


@pytest.mark.parametrize(
    "name", [f.name for f in fields(TextSettings) if f.name not in CHOOSE_FILES]
)
def test_no_text_setting_can_change_while_a_job_is_under_way(
    name, tiny, dataset, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    for file, text in FILES.items():
        (tmp_path / file).write_text(text)
    job = {"input": dataset, "output": "out", "model": tiny} | NEEDS.get(name, {})
    begin(**job)
    begin(**job)
    with pytest.raises(batchgen.Refusal, match=r"other settings|has changed|only a finished job"):
        begin(**job | {name: CHANGES[name]})


def test_a_model_is_pinned_by_its_files_and_not_by_its_name(tiny, dataset, tmp_path):
    job = {"input": dataset, "output": tmp_path / "out"}
    begin(**job, model=tiny)
    begin(**job, model=shutil.copytree(tiny, tmp_path / "copy"))
    with pytest.raises(batchgen.Refusal, match="other weights"):
        begin(**job, model=save_model(tmp_path / "other", random_model(seed=1)))


def test_the_python_keywords_are_the_flags_of_run_with_the_same_defaults():
    flags = {param.name: param for param in main.commands["run"].params}
    keywords = inspect.signature(batchgen.run).parameters
    assert keywords.keys() == flags.keys()
    for setting in declared(*JOB_GROUPS):
        assert keywords[setting.name].default == flags[setting.name].default
    assert keywords["max_tokens"].annotation is int


def test_a_job_file_may_hold_every_flag_of_the_commands_that_read_one():
    flags = [{p.opts[0] for p in command.params} for command in main.commands.values()]
    wanted = set().union(*(names for names in flags if "--job" in names)) - {"--job"}
    assert wanted == {f"--{key}" for key in COMMAND_KEYS} | {s.flag for s in declared(*JOB_GROUPS)}


def test_python_values_give_the_same_job_as_the_flags_do(tmp_path):
    flags = ["--input=a", f"--model={tmp_path}", "--stop=x", "--keep-columns=b,c", "--logprobs"]
    flags += ['--json-schema={"type": "null"}', "--kv-cache-memory-bytes=1024", "--top-p=1"]
    values = {"input": "a", "model": tmp_path, "stop": "x", "keep_columns": ["b", "c"], "top_p": 1}
    values |= {"logprobs": 1, "json_schema": {"type": "null"}, "kv_cache_memory_bytes": "1K"}
    job = build_job(values | {"seed": None})
    assert job == build_job(main.commands["run"].make_context("run", flags).params)
    assert (job.text.stop, job.text.seed, job.speed.kv_cache_memory_bytes) == (("x",), 0, 1024)


@pytest.mark.parametrize("bad", [{"n": 1.5}, {"n": True}, {"model": ""}, {"top_p": float("nan")}])
def test_a_python_value_is_checked_as_its_flag_is(bad):
    with pytest.raises(batchgen.Refusal, match=f"--{next(iter(bad)).replace('_', '-')}"):
        TextSettings(**bad)
