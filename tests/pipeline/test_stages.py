"""Pipelines that run: what flows on, what may change afterwards, and what the commands show."""

import json
import re
import shlex
import shutil
import subprocess
from collections import Counter
from pathlib import Path

import datasets
import pyarrow.parquet as pq
import pytest
import torch

import batchgen
from command import ROOT, InlineSupervisor, invoke, status
from pipelines import TOPICS, everything, rows_of, save
from random_models import END, byte_tokenizer, random_model, save_model


def progress(output="out"):
    shares = ("--max-error-share=1", "--max-truncated-share=1")
    return invoke("progress", output, *shares).stdout.strip()


def states(output="out"):
    found = status(output)
    return [entry["state"] for entry in (*found["stages"], found["dataset"]) if entry]


def follow_remedy(message):
    subprocess.run(shlex.split(re.search(r"`(rm -r .*?)`", message)[1]), check=True)


def files(output="out"):
    return {path: path.stat().st_mtime_ns for path in Path(output).rglob("*.parquet")}


def test_stages_give_what_three_plain_jobs_would(finished, tiny, judge):
    source, shared = (
        "topics.jsonl",
        {k: v for k, v in finished.items() if k not in ("stages", "export")},
    )
    for stage in finished["stages"]:
        own = {key: value for key, value in stage.items() if key != "name"}
        own |= {"input": source, "output": stage["name"], "output-column": stage["name"]}
        invoke("run", save(shared | own | {"parse-json": "json-schema" in own}))
        source = stage["name"]
    rows = rows_of("verdict")
    assert rows_of("out/verdict") == rows and len(rows) == 12

    good = [row for row in rows if row["verdict"]["score"] >= 2]
    records = datasets.load_dataset("out/dataset", cache_dir="cache")["train"]
    chats = [[turn["content"] for turn in record["messages"]] for record in records]
    assert chats == [[row["question"], row["answer"]] for row in good] and 0 < len(good) < 12
    found = status("out")
    assert found["complete"] and found["dataset"]["kept"] == len(good)
    assert sum(found["dataset"]["lost"].values()) == 12 - len(good)
    assert progress() == "complete" and "36 samples" in invoke("verify", "out").stdout


def test_lost_samples_are_counted_and_flow_on_only_if_accepted(job):
    limits = [40, 2, 40, 40, 2, 40]
    rows = [{"topic": topic, "limit": n} for topic, n in zip(TOPICS, limits, strict=True)]
    Path("topics.jsonl").write_text("\n".join(map(json.dumps, [*rows, {"topic": None}])))
    job["stages"][0] |= {"max-tokens-column": "limit"}
    # The cast would fail on the rows that were lost.
    job["stages"][1] |= {"where": "topic != 'owls' AND if(length(question) < 8, 'x', '1')::INT = 1"}
    del job["stages"][2], job["export"]
    assert "2 failed, 4 cut off, 2 filtered out" in invoke("run", save(job)).stdout
    first, second = status("out")["stages"]
    assert (first["rows"], first["kept"], second["rows"], second["kept"]) == (7, 6, 6, 6)
    assert first["lost"] == {"errors": 2, "truncated": 4, "where": 2}
    topics = Counter(row["topic"] for row in rows_of("out/answer"))
    assert topics == dict.fromkeys(["tides", "yeast", "glass"], 2)

    shutil.rmtree("out/answer")
    job["stages"][1] |= {"where": "false"}
    assert (
        "lost all its samples: 2 failed, 4 cut off, 8 filt"
        in invoke("run", save(job), code=2).stderr
    )
    job["stages"][1] |= {"where": None, "accept": "length"}
    invoke("run", save(job))
    assert Counter(row["topic"] for row in rows_of("out/answer")) == dict.fromkeys(TOPICS, 2)
    assert status("out")["stages"][0]["lost"] == {"errors": 2}


def test_a_row_draws_independently_in_each_stage(tiny, tmp_path):
    draw = "{{ ['a', 'bb'] | random }}"
    stages = [
        {"name": "one", "prompt-template": draw, "regex": "x"},
        {"name": "two", "prompt-template": draw + "{{ one }}", "regex": "y"},
    ]
    flags = [f"--stages={json.dumps(stage)}" for stage in stages]
    invoke("run", "--rows=40", "--model", tiny, "--output", tmp_path, *flags)
    rows = pq.read_table(tmp_path / "two").to_pylist()
    assert len({(row["one_prompt_tokens"], row["two_prompt_tokens"]) for row in rows}) == 4


def test_a_moved_pipeline_is_exported_again_only_for_a_reason(finished, undisturbed):
    before = files()
    invoke("run", save(finished))
    assert files() == before

    finished["export"]["where"] = "verdict.score >= 1"
    invoke("run", save(finished))
    assert len(rows_of("out/dataset/data")) == 12
    assert {path.parts[1] for path, _ in files().items() - before.items()} == {"dataset"}

    next(Path("out/dataset/data").iterdir()).unlink()
    assert states()[-1] == "stale" and progress() != "complete" and not status("out")["complete"]
    assert "dataset is missing, changed" in invoke("verify", "out", code=1).stdout
    invoke("run", save(finished))
    invoke("export", "out", "by hand", "--user=question", "--assistant=answer")
    assert rows_of("out/dataset/data") == rows_of("by hand/data")
    assert "inside the stage" in invoke("export", "out", "out/answer/x", code=2).stderr


def test_a_stage_may_be_appended_but_one_that_has_begun_stays(finished):
    stages, before = finished["stages"], rows_of("out/verdict")
    assert (
        "no longer in the job"
        in invoke("run", save(finished | {"stages": stages[:2]}), code=2).stderr
    )
    inserted = [stages[0], {"name": "new", "prompt-column": "question"}, *stages[1:]]
    stderr = invoke("run", save(finished | {"stages": inserted}), code=2).stderr
    assert "`answer` began on other rows" in stderr

    stages.append({"name": "why", "prompt-template": "{{ verdict.score }}", "regex": "[ab]"})
    stages[2]["seed"] = 7
    stderr = invoke("run", save(finished), code=2).stderr
    assert "Stage `verdict`" in stderr and "--seed was 0 and is now 7" in stderr
    follow_remedy(stderr)
    assert states() == ["complete", "complete", "waiting", "stale"]
    invoke("run", save(finished))
    after = rows_of("out/why")
    assert [row["answer"] for row in after] == [row["answer"] for row in before]
    assert [row["verdict"] for row in after] != [row["verdict"] for row in before]
    assert len(rows_of("out/dataset/data")) == sum(row["verdict"]["score"] >= 2 for row in after)


@pytest.mark.parametrize("more", ["rows", "samples"])
def test_an_earlier_stage_grows_only_once_the_later_ones_are_removed(job, undisturbed, more):
    trial = json.loads(json.dumps(job))
    trial["stages"][0] |= {"max-examples": 4} if more == "rows" else {"n": 1}
    invoke("run", save(trial))
    stderr = invoke("run", save(job), code=2).stderr
    assert "`question` would get more samples" in stderr and status("out")["complete"]
    follow_remedy(stderr)
    invoke("run", save(job))
    assert everything("out") == everything(undisturbed)


def test_a_retry_never_leaves_a_later_result_stale(job, undisturbed):
    job["stages"][2]["max-tokens"] = 3
    assert "No record is left" in invoke("run", save(job), code=2).stderr
    assert states() == ["complete"] * 3 + ["waiting"] and progress() != "complete"
    assert "which a retry would change" in invoke("retry", "out/answer", code=2).stderr
    assert "reopened: 12" in invoke("retry", "out", "--truncated", "--max-tokens=40").stdout
    invoke("run", save(job))
    assert everything("out") == everything(undisturbed)


@pytest.mark.parametrize("how", ["grown as a plain job", "deleted", "without a part"])
def test_an_earlier_stage_that_changed_behind_the_pipeline_s_back_is_noticed(finished, how):
    if how == "deleted":
        shutil.rmtree("out/question")
    elif how == "without a part":
        Path("out/question/part-000000.parquet").unlink()
    else:
        alone = finished | finished["stages"][0] | {"output": "out/question", "n": 3}
        plain = {k: v for k, v in alone.items() if k not in ("stages", "export", "name")}
        invoke("run", save(plain), "--output-column=question")
    assert states()[1:] == ["stale"] * 3 and progress() != "complete"
    message = "`answer` began on other rows"
    assert message in invoke("status", "out").stdout
    assert message in invoke("verify", "out", code=1).stdout
    assert message in invoke("export", "out", "copy", code=2).stderr
    assert message in invoke("run", save(finished), code=2).stderr


def test_a_stage_whose_samples_mostly_fail_stops_the_pipeline_each_time(job):
    job["stages"][1] |= {"max-tokens": 2, "max-truncated-share": 0.005}
    job["stages"][2] |= {"accept": "length"}
    for _ in range(2):
        assert "Stage `answer`: At least" in invoke("run", save(job), code=1).stderr
    assert progress() == "failing" and states()[2] == "waiting"


def test_python_runs_stages_with_no_input_and_parses_their_json(job, tiny, monkeypatch):
    monkeypatch.setattr("batchgen.runtime.run.Supervisor", InlineSupervisor)
    free = {"enum": [{"a": [1]}, "text"]}
    schema = {
        "properties": {"items": {"type": "array", "items": free, "minItems": 1, "maxItems": 2}}
    }
    schema |= {"type": "object", "required": ["items"], "additionalProperties": False}
    stages = [
        {"name": "list", "prompt_template": "Row {{ row_index }}", "json_schema": schema},
        {"name": "word", "prompt_template": "{{ list['items'][0] }}", "choice": ["yes", "no"]},
    ]
    flags = {"stages": stages, "model": tiny, "max_tokens": 60, "kv_cache_memory_bytes": "8M"}
    assert batchgen.run(rows=5, **flags) == Path("rows-completions")
    assert [stage["kept"] for stage in batchgen.status("rows-completions")["stages"]] == [5, 5]
    for prompts in (list("abcde"), datasets.Dataset.from_dict({"prompt": list("abcde")})):
        rows = list(batchgen.generate(prompts, **flags))
        assert [row["list"] for row in rows] == [
            json.loads(row["list_completion_text"]) for row in rows
        ]
        assert {row["word"] for row in rows} <= {"yes", "no"} and len(rows) == 5


@torch.no_grad()
def terse_model():
    """Says 5 after a colon, and otherwise ends as soon as a grammar lets it."""
    model = random_model(max_position_embeddings=4096, tie_word_embeddings=False)
    for name, weight in model.named_parameters():
        weight.fill_("norm" in name)
        if "proj" in name or "lm_head" in name:
            weight.normal_(std=0.01)
    colon, five, *closing = byte_tokenizer().convert_tokens_to_ids(list(":5?}"))
    model.model.embed_tokens.weight[:, 0] = 1
    model.model.embed_tokens.weight[colon, :2] = torch.tensor([0, 1])
    model.lm_head.weight[[END, *closing, five], :2] = torch.tensor(
        [[9.0, 0], [6, 0], [6, 0], [3, 9]]
    )
    return model


def test_the_first_recipe_goes_from_documents_to_a_dataset(tmp_path, monkeypatch):
    model = save_model(tmp_path / "model", terse_model())
    (tmp_path / "jobs").symlink_to(ROOT / "jobs")
    monkeypatch.chdir(tmp_path)
    invoke("run", "--job=jobs/qa.yaml", "--model", model, "--kv-cache-memory-bytes=16M")
    questions = set(pq.read_table("qa/question")["question"].to_pylist())
    records = datasets.load_dataset("qa/dataset", cache_dir="cache")["train"]
    chats = [tuple(turn["content"] for turn in record["messages"]) for record in records]
    assert sorted(chats) == sorted((question, "5") for question in questions)
    assert set(records["path"]) <= {path.name for path in Path("jobs/documents").iterdir()}


def test_the_example_in_the_manual_runs_as_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = re.search(r"```yaml\n(.*?)```", (ROOT / "docs/pipelines.md").read_text(), re.DOTALL)[
        1
    ]
    Path("job.yaml").write_text(example)
    shutil.copytree(ROOT / "jobs/documents", "documents")
    for name in re.findall("model: (.*)", example):
        save_model(Path(name), terse_model())  # A folder comes before the Hub.
    invoke("run", "--job=job.yaml", "--kv-cache-memory-bytes=16M")
    found = status("out")
    assert [entry["kept"] for entry in (*found["stages"], found["dataset"])] == [3, 3, 3, 1]
    assert [turn["content"] for turn in rows_of("out/dataset/data")[0]["messages"]] == ["5", "5"]
