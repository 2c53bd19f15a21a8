import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from transformers import AutoConfig

from batchgen.cluster.gpus import GPUS
from batchgen.measure.bench import read_workload
from batchgen.model.checkpoint import Checkpoint
from batchgen.settings import TextSettings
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


def figures(pattern, printed):
    found = re.search(pattern.replace("#", r"([\d,.]+)"), printed)
    assert found, printed
    return [float(number.replace(",", "")) for number in found.groups()]


def seconds_by_hand(prompt, computed, completion):
    """A sample of Llama 3 8B on one MI250X die, at 75% of 1.6 TB/s and 50% of 191 TFLOP/s.

    A token is multiplied by 7.505 billion weights, and has 128 KiB of KV. A pair of tokens takes
    4 FLOPs for each of 32 layers and 4,096 dimensions.
    """
    matmuls = 2 * 7.505e9 * (computed + completion) / 95.5e12
    decoding = completion * (prompt + completion / 2) * 2**17 / 1.2e12
    return matmuls + decoding + computed * prompt / 2 * 4 * 32 * 4096 / 95.5e12


def test_the_estimate_agrees_with_a_calculation_by_hand_and_is_billed_as_the_site_does(plan):
    # Each prompt has 4,017 tokens, of which the first 6 are the same in all.
    texts = [letter * 4000 for letter in "abcdefghij"]
    printed = plan(texts, "--site=lumi", "--max-tokens=800", "--n=4")
    low, high = seconds_by_hand(4017, 4011 / 4, 200), 2 * seconds_by_hand(4017, 4011 / 4, 800)
    speeds = figures(r"200 out, at # output.*\n.*800 out, at # output", printed)
    assert speeds == pytest.approx([200 / low, 800 / high], rel=0.01)
    hours = [40 * low / 3600, 40 * high / 3600]
    for pattern, share in (
        (r"GPU hours: roughly # to # on MI250X \(an estimate", 1),
        ("Node hours: # to #, with 8", 1 / 8),
        ("bills that as # to # GPU-hours", 1 / 2),
    ):
        assert figures(pattern, printed) == pytest.approx([h * share for h in hours], rel=0.05)
    assert "fits one MI250X" in printed and "one die" in printed and "default" not in printed


def test_without_a_gpu_the_estimate_names_a_default_and_refuses_no_model(plan):
    printed = plan(["a"], "--choice=yes", "--choice=no", shape=LLAMA_3_70B | {"vocab_size": 2**22})
    assert "MI300X is only a default" in printed and "with -tp 2, the least" in printed
    assert printed.count("18 tokens in and 4 out") == 2 and "Node hours" not in printed


def test_a_profile_of_ones_own_gives_the_billing(plan, tmp_path):
    (site := tmp_path / "site.yaml").write_text("gpu: h100\nnode-hour-cost: 512 service units")
    printed = plan(["a"], "--site", site, "--gpus-per-node=4", "--ignore-eos", "--n=10000")
    [hours], [bill] = figures("roughly #", printed), figures("as # to .* service units", printed)
    assert bill == pytest.approx(128 * hours, rel=0.1) and printed.count("1,024 out") == 2
    site.write_text("node-hour-cost: a lot")
    assert "a number and a unit" in plan(["a"], "--site", site, code=2)


def test_plan_checks_each_sample_whose_prompt_is_its_own(plan):
    printed = plan(["a", "b"], "--n=2", "--prompt-template={{ text * 9000 ** sample_index }}")
    assert "Row 1, sample 0, 18 tokens" in printed and "Row 0, sample 1 would be an" in printed
    assert "Samples that would be errors: 2 (50.0%)" in printed


def test_a_rollout_is_priced_as_one_call_a_sample_and_is_not_benchmarked(plan, tmp_path):
    (tmp_path / "f.py").write_text("async def f(row, llm) -> list[int]: ...")
    flags = ("--rollout", f"{tmp_path}/f.py:f")
    printed = plan(["a", None], *flags, "--n=3", "--kv-cache-memory-bytes=256M")
    assert "completion: list<item: int64>" in printed and "one call a sample" in printed
    assert "6 samples of 512 tokens in and 1,024 out" in printed and "may not fit" in printed
    assert "can't run a --rollout" in invoke("bench", *flags, code=2).stderr


STAGES = """
stages:
  - {name: question, n: 20000, max-tokens: 400}
  - name: answer
    max-tokens: 40
    prompt-variants: '{"a": "{{ text }}:{{ question }}", "b": "{{ question }};{{ text }}"}'
"""


def test_a_pipeline_is_planned_stage_by_stage(plan, tmp_path):
    (job := tmp_path / "job.yaml").write_text(STAGES)
    printed = plan(["x" * 100, "y" * 300], "--job", job, "--site=frontier")
    assert "user:" + "x" * 100 in printed and "Variant b\n{{ question }};{{ text }}" in printed
    # The chat template's 17 tokens, the template's 1, a mean text, and a short or a full question.
    assert "80,000 samples of 318 tokens in and 10 out" in printed
    assert "80,000 samples of 618 tokens in and 40 out" in printed
    first, second, total = (float(n) for n in re.findall(r"roughly \S+ to (\S+)", printed))
    assert total == pytest.approx(first + second, rel=0.1)
    assert "has stages" in invoke("bench", "--job", job, code=2).stderr
    assert "Leave it out" in plan(["a"], "--job", job, "--bench", job, code=2)
    job.write_text(STAGES.replace("{{ question }};", "{{ qestion }};"))
    assert "Stage `answer`" in plan(["a"], "--job", job, code=2)


def test_bench_gives_each_sample_its_own_prompt(tiny):
    text = TextSettings(rows=2, n=2, prompt_template="{{ 'x' * (1 + sample_index) }}")
    requests = read_workload((), text, Checkpoint(str(tiny), None)).requests
    assert [len(request.prompt) for request in requests] == [18, 19, 18, 19]
