import json
from pathlib import Path

import pytest

from batchgen.settings.files import read_job_file
from command import ROOT, ids, invoke, run

JOBS = ROOT / "jobs"
BOMB = ", ".join(f"k{n + 1}: &k{n + 1} [*k{n}, *k{n}]" for n in range(60))
FILE = """\
input: {prompts}
output: out
model: {tiny}
device: cpu
dtype: float32
max_tokens: 5   # either spelling
seed: 010
token-ids: true
top-p:
stop: [no, "Grüße\\n"]
time: 2:00:00
"""


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_a_job_file_is_the_same_as_flags_and_the_command_line_wins(
    tiny, prompts, tmp_path, monkeypatch, encoding, newline
):
    monkeypatch.chdir(tmp_path)
    Path("job.yaml").write_text(FILE.format(tiny=tiny, prompts=prompts), encoding, newline=newline)
    invoke("run", "--max-tokens=7", "--job=job.yaml")
    recipe = json.loads(Path("out/.batchgen/manifest.json").read_text())["recipe"]
    assert (recipe["max_tokens"], recipe["seed"], recipe["stop"]) == (7, 10, ["Grüße\n", "no"])
    flags = ("--max-tokens=7", "--seed=10", "--stop=no", "--stop=Grüße\n")
    assert ids(run(tiny, prompts, "out", *flags)) == ids(run(tiny, prompts, "again", *flags))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            "input: x\ntemprature: 1",
            "line 2: unknown key `temprature`. The nearest is `temperature`",
        ),
        ("max-tokens: 1\nmax_tokens: 2", "`max-tokens` is given twice"),
        ("input: x\nmax-tokens: many", "'many' is not a valid"),
        ("model: [a, b]", "takes one value"),
        ("stop: {a}", "Quote text"),
        ("- input", "`key: value` lines"),
        ("input: 'x", "as YAML"),
        ("#" * 2**20 + "\ninput: x", "too large"),
        ("json-schema: {a: 1, a: 2}", "`a` is given twice"),
        ("json-schema: &self {items: *self}", "too large once its aliases"),
        (f"json-schema: {{k0: &k0 [], {BOMB}}}", "too large once its aliases"),
        ("json-schema: {a: &a {b: 1}, <<: *a}", "`<<` is not supported"),
        ("chat-template-kwargs: {enable_thinking: no}", "write true or false"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_job_file_is_refused_with_its_cause(tmp_path, content, message):
    (tmp_path / "job.yaml").write_text(content)
    assert message in invoke("run", "--job", tmp_path / "job.yaml", code=2).stderr


@pytest.mark.parametrize("path", sorted(JOBS.glob("*.yaml")), ids=lambda path: path.name)
def test_the_example_job_files_are_valid(path):
    flags = ("--site=frontier", "--nodes=1", "--account=abc123", "--dry-run")
    time = () if "time:" in path.read_text() else ("--time=120",)
    assert "--time=2:00:00" in invoke("submit", "--job", path, *flags, *time).stdout


def test_a_tilde_is_the_home_folder_in_a_path_but_not_in_text(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "a").touch()
    paths = ("model", "draft_model", "prompt_template", "json_schema", "container", "setup", "site")
    file = tmp_path / "job.yaml"
    file.write_text(
        "".join(f"{key}: ~/a\n" for key in (*paths, "system_prompt")) + "bind: ~/a:/b,~/c"
    )
    assert read_job_file(file) == dict.fromkeys(paths, f"{tmp_path}/a") | {
        "system_prompt": "~/a",
        "bind": [f"{tmp_path}/a:/b,{tmp_path}/c"],
    }
    file.write_text("prompt-template: ~/ {{ text }}\nstop: ~/a")
    assert read_job_file(file) == {"prompt_template": "~/ {{ text }}", "stop": ["~/a"]}


def test_nested_yaml_is_json_with_its_keys_in_order_and_its_words_as_text(tmp_path):
    (file := tmp_path / "job.yaml").write_text(
        "json-schema:\n"
        "  properties:\n"
        "    on: &word {enum: [no, 2026-01-31, 1:30, 010, '7', 1e3, -2, True, null, é]}\n"
        "    1: *word\n"
        "prompt-variants: {b: 5, a: '{{ x }}'}\n"
        "keep-columns: [a, b]\n"
    )
    values = read_job_file(file)
    word = {"enum": ["no", "2026-01-31", "1:30", "010", "7", 1000.0, -2, True, None, "é"]}
    schema = {"properties": {"on": word, "1": word}}
    assert json.dumps(json.loads(values["json_schema"])) == json.dumps(schema)
    assert values["prompt_variants"] == '{"b": "5", "a": "{{ x }}"}'
    assert values["keep_columns"] == "a,b"


def test_rows_stand_in_for_an_input_in_the_batch_script(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    Path("job.yaml").write_text("rows: 5\nmodel: m\ndraw: who=~/people\nrollout: ~/a.py:f")
    where = ("--site=generic", "--nodes=1", "--time=5", "--dry-run")
    script = invoke("submit", "--job=job.yaml", *where).stdout
    flags = {"--rows=5", f"--draw=who={tmp_path}/people", f"--rollout={tmp_path}/a.py:f"}
    assert flags <= set(script.split()) and "--input" not in script
    assert f"output={tmp_path}/rows-completions" in script
    assert "give --rows N" in invoke("run", code=2).stderr
