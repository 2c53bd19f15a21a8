import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from transformers import AutoConfig

from batchgen.cluster.gpus import GPUS
from command import invoke, refused
from random_models import LLAMA_3_8B, LLAMA_3_70B, byte_tokenizer


@pytest.fixture
def plan(tmp_path):
    """Plans a job for a model that has no weights."""

    def run_plan(texts, *flags, shape=LLAMA_3_8B, code=0):
        AutoConfig.for_model("llama", **shape).save_pretrained(tmp_path / "model")
        byte_tokenizer().save_pretrained(tmp_path / "model")
        pq.write_table(pa.table({"text": texts}), tmp_path / "in.parquet")
        places = ("--input", tmp_path / "in.parquet", "--output", tmp_path / "out")
        result = invoke("plan", "--model", tmp_path / "model", *places, *flags, code=code)
        assert not (tmp_path / "out").exists()
        return result.output

    return run_plan


def test_plan_shows_the_prompts_and_the_rows_that_will_not_fit(plan):
    printed = plan(["Why?\x1b[2J", None, "x" * 9000, "x" * 8000], "--prompt-template=Q: {{ text }}")
    assert "<s>user:Q: Why?\\x1b[2J<turn>assistant:" in printed
    assert "least 28, median 4,024" in printed and "most 8,020" in printed
    assert "Rows that would be errors: 2 (50.0%)" in printed
    assert "row 2: the prompt has 9020 tokens" in printed
    assert "less room than --max-tokens: 1 (25.0%)" in printed


def test_plan_samples_a_large_input_from_end_to_end(plan):
    assert "errors: about 10,000 (50.0%)" in plan(["a"] * 10_000 + [None] * 10_000)


def test_plan_warns_of_a_row_that_is_too_large_for_the_kv_cache(plan):
    # 256 MiB hold 2,048 tokens of 128 KiB. The template adds 17, and the completion 1,024.
    flag = "--kv-cache-memory-bytes=256M"
    assert "Warning" not in plan(["a", "x" * 1007], flag)
    printed = plan(["a", "x" * 1008], flag)
    assert (
        "about 2,048 tokens" in printed
        and "1 would not fit, and the largest needs 2,049" in printed
    )
    assert "Of 5,000 rows checked, 0 would not fit" in plan(["a"] * 5001, flag)


def test_plan_says_whether_the_model_fits(plan):
    # 8.03 billion parameters, and 128 KiB a token in what is left of 92% of 64 GiB.
    printed = plan(["a"], "--gpu=MI250X")
    assert "weights take 15.0 GiB" in printed and "about 327,0" in printed
    printed = plan(["a"], "--gpu=mi250x", shape=LLAMA_3_70B, code=2)
    assert "does not fit one MI250X" in printed and "Use -tp 4" in printed
    printed = plan(["a"], "--gpu=mi250x", "-tp", 4, "--quantization=fp8", shape=LLAMA_3_70B)
    assert "fits 4 MI250X" in printed and "16.9 GiB on each" in printed and "-tp 2:" in printed
    assert "weights take 131.4 GiB" in plan(["a"], "--gpu=mi300x", shape=LLAMA_3_70B)


@pytest.mark.slow
def test_plan_prices_the_job_from_a_benchmark(plan, tiny, tmp_path):
    printed = invoke(
        "bench", "--model", tiny, "--input-len=18", "--max-tokens=9", "--max-examples=2", "--json"
    )
    result = json.loads(printed.stdout) | {"output_tokens_per_s": 2.5}
    (tmp_path / "bench.json").write_text(json.dumps(result))
    printed = plan(["a"] * 1000, "--n=2", "--max-tokens=90", "--bench", tmp_path / "bench.json")
    assert "GPU hours: about 2 for 18,000 output tokens" in printed and "20 if every" in printed
    assert "Output size" in printed and "ran another model" in printed
    (tmp_path / "bench.json").write_text("{}")
    assert "not the output of" in plan(["a"], "--bench", tmp_path / "bench.json", code=2)


@pytest.mark.parametrize("command", ["run", "submit"])
def test_a_model_that_does_not_fit_is_refused_before_its_weights_are_read(
    plan, tmp_path, monkeypatch, command
):
    plan(["a"], shape=LLAMA_3_70B)
    monkeypatch.setattr("batchgen.runtime.prepare.local_gpu", lambda device: GPUS["mi250x"])
    job = ("--model", tmp_path / "model", "--input", tmp_path / "in.parquet", "-tp", 2)
    where = ("--site=lumi", "--account=a", "--nodes=1", "--time=9") if command == "submit" else ()
    message = invoke(command, *job, "--output", tmp_path / "out", *where, code=2).stderr
    assert "does not fit 2 MI250X" in message and "Use -tp 4" in message
    assert not (tmp_path / "out").exists()


def test_a_cpu_refuses_weights_that_exceed_its_memory(plan, tmp_path):
    plan(["a"], shape=LLAMA_3_70B | {"num_hidden_layers": 4, "intermediate_size": 2**28})
    message = refused(tmp_path / "model", tmp_path / "in.parquet", tmp_path / "out")
    assert "does not fit this machine" in message
