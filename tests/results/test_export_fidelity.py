"""An export holds what the model saw and wrote, in a form that TRL and JSON parsers accept."""

import base64
import json
import os
import signal
import subprocess
import sys

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

from batchgen.results import export as exporting
from command import invoke, run, run_arguments
from random_models import CHAT_TEMPLATE, random_model
from row_prompts import published_tokenizer, save_rows, sentencepiece_tokenizer, with_template

ASKED = {"role": "user", "content": "When?"}


def tool(name, argument):
    schema = {"type": "object", "properties": {argument: {"type": "string", "description": "d"}}}
    function = {"name": name, "description": "d", "parameters": schema}
    return {"type": "function", "function": function}


def chat_with_call(name, arguments):
    call = {"id": "c1", "type": "function", "function": {"name": name, "arguments": arguments}}
    result = {"role": "tool", "tool_call_id": "c1", "content": "17:00"}
    return [ASKED, {"role": "assistant", "content": "", "tool_calls": [call]}, result]


def save_model(folder, tokenizer):
    model = random_model(vocab_size=len(tokenizer), max_position_embeddings=4096)
    model.save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    return folder / "model"


def export(folder, *flags, name="dataset"):
    log = invoke("export", folder / "out", folder / name, *flags).stderr
    return datasets.load_dataset(str(folder / name), cache_dir=folder / "cache")["train"], log


def strict_lines(folder, *flags):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    invoke("export", folder / "out", folder / "lines", "--format=jsonl", *flags)
    lines = (folder / "lines/data/train-00000.jsonl").read_text().splitlines()
    return [json.loads(line, parse_constant=refuse) for line in lines]


def write_samples(monkeypatch, text):
    """Each sample's text becomes this, since a random model neither thinks nor stops."""
    monkeypatch.setattr("batchgen.engine.stops.StopRules.text", lambda *_: text)
    return "--reasoning", "--max-tokens=1"


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "gemma4_v10"])
def test_trl_trains_on_an_exports_thinking_and_tool_calls(tmp_path, monkeypatch, name):
    model = save_model(tmp_path, published_tokenizer(name))
    given = [
        {"prompt": [ASKED]},
        {"prompt": chat_with_call("tide", '{"port": "Oslo"}'), "tools": [tool("tide", "port")]},
        {"prompt": chat_with_call("moon", {"night": 18}), "tools": [tool("moon", "night")]},
    ]
    flags = write_samples(monkeypatch, "<think>It rises twice</think>At five")
    run(model, save_rows(tmp_path, given), tmp_path / "out", *flags)
    tokenizer = AutoTokenizer.from_pretrained(model)
    for kind in ("parquet", "jsonl"):
        dataset, log = export(
            tmp_path, "--format", kind, "--keep-columns=prompt", "--keep-truncated", name=kind
        )
        assert "exported as 'kept_prompt'" in log and "--inline-thinking" not in log
        trainer = SFTTrainer(
            AutoModelForCausalLM.from_pretrained(model),
            SFTConfig(tmp_path / "trained", use_cpu=True, max_length=None, report_to="none"),
            train_dataset=dataset,
            processing_class=tokenizer,
        )
        plain, tide, moon = tokenizer.batch_decode(list(trainer.train_dataset["input_ids"]))
        assert all("It rises twice" in text and "At five" in text for text in (plain, tide, moon))
        assert tide.count("port") > 1 and "Oslo" in tide and "17:00" in tide and "\\" not in tide
        assert moon.count("night") > 1 and "Oslo" not in moon and "moon" not in tide + plain
        assert dataset[2]["messages"][1]["tool_calls"] == given[2]["prompt"][1]["tool_calls"]
        # Releases of transformers before 5.27 pass no aliases to the template.
        assert ("thinking" in dataset[0]["messages"][-1]) == (name == "gptoss")


def test_thinking_goes_into_the_content_on_request(tiny, tmp_path, monkeypatch):
    flags = write_samples(monkeypatch, "<think>Hm</think>Five")
    run(tiny, save_rows(tmp_path, [{"text": "When?"}]), tmp_path / "out", *flags)
    dataset, log = export(tmp_path, "--keep-truncated")
    assert "--inline-thinking" in log and dataset[0]["messages"][1]["reasoning_content"] == "Hm"
    dataset, _ = export(tmp_path, "--inline-thinking", "--keep-truncated", name="inline")
    assert dataset[0]["messages"][1] == {
        "role": "assistant",
        "content": "<think>\nHm\n</think>\n\nFive",
    }


@pytest.mark.parametrize(
    ("begun", "written"),
    [("<think>Let me", "\nsee</think>Five"), ("<think>Let me\nsee</think>F", "ive")],
)
def test_a_continued_thought_is_exported_whole(tiny, tmp_path, monkeypatch, begun, written):
    source = save_rows(tmp_path, [{"messages": [ASKED, {"role": "assistant", "content": begun}]}])
    flags = (*write_samples(monkeypatch, written), "--continue-final-message")
    run(tiny, source, tmp_path / "out", *flags)
    answer = {"role": "assistant", "content": "Five", "reasoning_content": "Let me\nsee"}
    assert strict_lines(tmp_path, "--keep-truncated") == [{"messages": [ASKED, answer]}]


def test_a_continued_turn_keeps_the_space_that_sentencepiece_would_drop(tmp_path):
    source = save_rows(tmp_path, [{"messages": [ASKED, {"role": "assistant", "content": "Sky"}]}])
    model = save_model(tmp_path, sentencepiece_tokenizer())
    run(model, source, tmp_path / "out", "--continue-final-message", "--choice= is blue")
    assert strict_lines(tmp_path)[0]["messages"][1]["content"] == "Sky is blue"


@pytest.mark.parametrize(
    ("name", "begun", "written", "content"),
    [("llama3", "Sky ", " is blue", "Sky is blue"), ("mistral", None, " Blue", "Blue")],
)
def test_an_export_has_no_space_that_the_model_never_saw(tmp_path, name, begun, written, content):
    chat = [ASKED, *[{"role": "assistant", "content": begun}] * bool(begun)]
    model, source = save_model(tmp_path, published_tokenizer(name)), [{"messages": chat}]
    flags = ("--continue-final-message", f"--choice={written}")
    run(model, save_rows(tmp_path, source), tmp_path / "out", *flags)
    assert strict_lines(tmp_path)[0]["messages"][1]["content"] == content


def test_carried_text_stays_text_in_jsonl(tiny, tmp_path):
    columns = {"messages": [[ASKED | {"name": "A"}]], "id": pa.array(["123"], pa.large_string())}
    run(tiny, save_rows(tmp_path, pa.table(columns)), tmp_path / "out", "--choice=a")
    dataset, _ = export(tmp_path, "--format=jsonl", "--keep-columns=id,seconds,sample_index")
    assert dataset[0]["id"] == "123" and dataset[0]["messages"][0]["name"] == "A"


def test_an_export_has_the_draws_and_the_values_that_the_model_saw(tmp_path):
    model = save_model(tmp_path, with_template(CHAT_TEMPLATE.replace("<turn>", "{{ mood }}<turn>")))
    given = [{"n": n, "o": {"k": n}} for n in (18, 2.5, 2**53 + 1)] + [{"n": 1, "o": {"j": None}}]
    flags = ("--max-tokens=8", "--ignore-eos", '--chat-template-kwargs={"mood": "!"}')
    template = "--prompt-template={{ range(9999) | random }} <s>{{ n }} {{ o }}"
    samples = run(model, save_rows(tmp_path, given), tmp_path / "out", template, *flags)
    records = strict_lines(tmp_path, "--keep-truncated", "--keep-columns=n,o")
    dataset, _ = export(tmp_path, "--keep-truncated", "--keep-columns=n,o")
    assert repr(dataset.to_list()) == repr(records)
    assert repr([{"n": r["n"], "o": r["o"]} for r in records]) == repr(given)

    # The same prompts at the same rows give the same samples.
    tokenizer = AutoTokenizer.from_pretrained(model)
    prompts = [
        tokenizer.apply_chat_template(
            r["messages"][:1],
            tokenize=False,
            add_generation_prompt=True,
            **r["chat_template_kwargs"],
        )
        for r in records
    ]
    source = save_rows(tmp_path, [{"text": prompt} for prompt in prompts])
    again = run(model, source, tmp_path / "again", *flags[:2], "--no-chat-template")
    assert [s["completion"] for s in again] == [s["completion"] for s in samples]


def test_whatever_a_run_can_write_is_reported_and_exported(tiny, tmp_path):
    latin = pa.array([b"caf\xe9", b"ok"]).view(pa.string())
    columns = {
        "text": pa.array([b"When?", b"Caf\xe9?"]).view(pa.string()),
        "note": latin,
        "when": pa.array([10**15, 0], pa.timestamp("ms")),
        "score": [[float("nan"), float("inf"), 1.5], []],
        "picture": [{"bytes": b"\x89PNG"}, None],
        "nested": pa.StructArray.from_arrays([latin, pa.array([float("nan"), 1])], ["a", "b"]),
        "map": pa.array([[(b"k", 1)], []], pa.map_(pa.binary(), pa.int8())),
        "view": pa.array(["v", "w"], pa.string_view()),
    }
    source = save_rows(tmp_path, pa.table(columns))
    invoke(*run_arguments(tiny, source, tmp_path / "out", "--choice=a"))
    invoke("verify", tmp_path / "out")
    invoke("report", tmp_path / "out", "--output", tmp_path / "page.html")
    carry = f"--keep-columns={','.join(columns)}"
    [record] = strict_lines(tmp_path, carry)
    assert record["note"] == "caf\ufffd" and record["score"] == [None, None, 1.5]
    assert base64.b64decode(record["picture"]["bytes"]) == b"\x89PNG"
    assert record["nested"] == {"a": "caf\ufffd", "b": None} and record["map"] == {"aw==": 1}
    assert "33658" in record["when"] or "1000000000000000" in record["when"]
    invoke("export", tmp_path / "out", tmp_path / "dataset", carry)
    table = pq.read_table(tmp_path / "dataset/data")
    assert table["note"].chunk(0).equals(latin[:1]) and table["when"][0].value == 10**15


def test_an_export_that_is_ended_leaves_nothing_behind(tiny, tmp_path, monkeypatch):
    run(tiny, source := save_rows(tmp_path, [{"text": "a"}]), tmp_path / "out", "--choice=a")
    with monkeypatch.context() as patched:
        patched.setattr(exporting, "render", lambda *_, **__: os.kill(os.getpid(), signal.SIGTERM))
        invoke("export", tmp_path / "out", tmp_path / "a", code=128 + signal.SIGTERM)
    assert set(tmp_path.iterdir()) == {source, tmp_path / "out"}
    (tmp_path / f".a-{'0' * 32}/data").mkdir(parents=True)  # as SIGKILL leaves it
    invoke("export", tmp_path / "out", tmp_path / "a")
    assert set(tmp_path.iterdir()) == {source, tmp_path / "out", tmp_path / "a"}


@pytest.mark.slow
def test_a_document_with_many_samples_is_not_held_once_for_each(tiny, tmp_path):
    """All 2,000 copies would take 1 GB."""
    source = save_rows(tmp_path, [{"text": "word " * 100_000}])
    flags = ("--truncate-documents", "--n=2000", "--max-tokens=3")
    invoke(*run_arguments(tiny, source, tmp_path / "out", *flags))
    carry = ("--keep-columns=text", "--keep-truncated", "--keep-duplicates")
    script = (
        "import atexit, runpy; atexit.register(lambda: print(open('/proc/self/status').read()));"
        "runpy.run_module('batchgen')"
    )
    for command in (("report", "--output", "page.html"), ("export", "dataset", *carry)):
        arguments = [sys.executable, "-c", script, command[0], "out", *command[1:]]
        shown = subprocess.run(arguments, cwd=tmp_path, check=True, capture_output=True, text=True)
        assert int(shown.stdout.split("VmHWM:")[1].split()[0]) < 500_000
