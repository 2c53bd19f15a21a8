import subprocess
import sys
import zipfile

import pyarrow.parquet as pq
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from command import ROOT, ids, run, run_arguments
from engines import greedy
from real_model import NAME, REVISION

HEAVY = ["torch", "transformers", "triton", "datasets"]


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [
        (["--help"], [*HEAVY, "numpy", "pyarrow"]),
        (["run", "--help"], [*HEAVY, "numpy", "pyarrow"]),
        (["status", "nowhere"], HEAVY),
    ],
)
def test_help_and_status_import_nothing_heavy(arguments, unwanted):
    command = [sys.executable, "-X", "importtime", "-m", "batchgen", *arguments]
    trace = subprocess.run(command, capture_output=True, text=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in trace.splitlines()}
    assert "click" in imported and not imported & set(unwanted)


@pytest.mark.slow
def test_the_wheel_runs_a_job_outside_the_checkout(tiny, prompts, tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path)
    script = (
        "import batchgen.cli, batchgen_kernels as k; print(batchgen.__file__, k.__file__);"
        "batchgen.cli.main()"
    )
    arguments = map(str, run_arguments(tiny, prompts, "out"))
    done = subprocess.run(
        [sys.executable, "-c", script, *arguments], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0 and "Could not compile" not in done.stderr, done.stderr
    assert done.stdout.count(str(tmp_path)) == 2
    assert pq.read_table(tmp_path / "out").num_rows == 6


@pytest.mark.slow
def test_a_real_model_completes_the_example_prompts_as_generate_does(tmp_path):
    flags = ("--temperature=0", "--max-examples=4", "--max-tokens=16", "--speculate=ngram")
    rows = run(NAME, ROOT / "jobs/prompts.parquet", tmp_path, f"--revision={REVISION}", *flags)
    tokenizer = AutoTokenizer.from_pretrained(NAME, revision=REVISION)
    model = AutoModelForCausalLM.from_pretrained(NAME, revision=REVISION, dtype=torch.float32)
    chats = [[{"role": "user", "content": row["prompt"]}] for row in rows]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    assert ids(rows) == [greedy(model, prompt, 16) for prompt in prompts]
