"""A job on the oldest versions that pyproject.toml allows, which `make test-oldest` installs."""

import json
import os
import shutil
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

import jsonschema
import pyarrow.parquet as pq
import pytest
import sentencepiece
from packaging.utils import canonicalize_name
from packaging.version import Version

from command import PROMPTS, ROOT, ids, run, run_arguments

pytestmark = pytest.mark.slow

OLDEST = Path(sys.prefix, "oldest")
SCHEMA = {
    "type": "object",
    "properties": {"score": {"enum": [1, 2, 3]}, "why": {"type": "string", "maxLength": 5}},
    "required": ["score", "why"],
    "additionalProperties": False,
}


def old_python(*arguments):
    path = os.pathsep.join(map(str, (OLDEST, ROOT, ROOT / "kernels")))
    command, environment = [sys.executable, *map(str, arguments)], os.environ | {"PYTHONPATH": path}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_versions_under_test_are_the_floors():
    pins = (pin.split("==") for pin in old_python(ROOT / ".ci/oldest_versions.py").split())
    found = {canonicalize_name(d.name): d.version for d in distributions(path=[str(OLDEST)])}
    assert "torch" not in found
    for name, floor in pins:
        assert Version(found[name]) == Version(floor), name


def test_a_job_with_a_grammar_runs_exports_and_reports_as_on_the_newest_versions(tiny, tmp_path):
    source, output = tmp_path / "in.jsonl", tmp_path / "out"
    chats = [{"messages": [{"role": "user", "content": prompt}]} for prompt in PROMPTS]
    source.write_text("".join(f"{json.dumps(chat)}\n" for chat in chats))
    (tmp_path / "job.yaml").write_text(f"json-schema: '{json.dumps(SCHEMA)}'\nn: 2\n")
    flags = ("--job", tmp_path / "job.yaml", "--max-tokens=80")
    old_python("-m", "batchgen", *run_arguments(tiny, source, output, *flags))
    rows = pq.read_table(output).to_pylist()
    assert ids(rows) == ids(run(tiny, source, tmp_path / "newest", *flags))
    for row in rows:
        jsonschema.validate(json.loads(row["completion"]), SCHEMA)

    old_python("-m", "batchgen", "verify", output)
    old_python("-m", "batchgen", "export", output, tmp_path / "export")
    exported = pq.read_table(list(tmp_path.glob("export/**/*.parquet"))).to_pylist()
    assert [chat["messages"][-1]["content"] for chat in exported] == [r["completion"] for r in rows]
    old_python("-m", "batchgen", "report", output, "--output", tmp_path / "report.html")
    assert PROMPTS[0] in (tmp_path / "report.html").read_text()


def test_a_saved_dataset_and_a_sentencepiece_tokenizer_are_read(tiny, tmp_path):
    model = shutil.copytree(
        tiny, tmp_path / "model", ignore=shutil.ignore_patterns("tok*", "chat*")
    )
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PROMPTS),
        model_prefix=model / "tokenizer",
        model_type="bpe",
        vocab_size=99,
        minloglevel=2,
    )
    (model / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    save = f"import datasets; datasets.Dataset.from_dict({{'prompt': {PROMPTS}}}).save_to_disk"
    old_python("-c", f"{save}({str(tmp_path / 'saved')!r})")
    plan = old_python("-m", "batchgen", "plan", "--model", model, "--input", tmp_path / "saved")
    assert f"Rows: {len(PROMPTS)}," in plan and PROMPTS[0] in plan
