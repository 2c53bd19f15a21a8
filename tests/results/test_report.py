"""`report`."""

import json
import os
import random
import shutil
import subprocess
from datetime import datetime
from html.parser import HTMLParser

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchgen.engine.request import Sample
from batchgen.inputs.shards import Shard
from batchgen.results import report_summary
from batchgen.settings import Recipe
from batchgen.store.columns import build_part
from batchgen.store.folder import OutputFolder
from batchgen.store.manifest import Manifest, ModelIdentity
from batchgen.store.parts import write_part
from batchgen.store.resume import join_job
from command import invoke, run, run_arguments
from fake_job import FakeJob

MARKUP = '</pre><script>document.title="run"</script><img src=x onerror=alert(1)> &amp;'


@pytest.fixture
def job(tiny, tmp_path):
    def run_columns(columns, *flags):
        pq.write_table(pa.table(columns), tmp_path / "in.parquet")
        return run(tiny, tmp_path / "in.parquet", tmp_path / "out", *flags)

    return run_columns


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        assert not {"src", "href"} & dict(attributes).keys()

    def handle_data(self, text):
        self.texts += filter(None, [text.strip()])


@pytest.mark.skipif(not (shutil.which("chromium") or os.environ.get("CI")), reason="needs Chromium")
def test_in_a_browser_the_report_has_its_figures_and_completions_stay_text(job, tmp_path):
    columns = {"text": [MARKUP, "b", "c", None], "limit": [99, 99, 5, 5]}
    flags = ("--choice", MARKUP, "--max-tokens-column=limit", "--num-speculative-tokens=4")
    job(columns, *flags, "--system-prompt", MARKUP[:40])
    invoke("report", tmp_path / "out", "--output", tmp_path / "page.html")
    command = ["chromium", "--headless", "--disable-gpu", "--disable-quic", "--no-first-run"]
    command += ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    command += ["--no-sandbox"] * (os.getuid() == 0) + [f"--user-data-dir={tmp_path / 'browser'}"]
    command += ["--dump-dom", (tmp_path / "page.html").as_uri()]
    page = Page(subprocess.run(command, capture_output=True, check=True, text=True).stdout)
    assert page.texts[0] == "out: batchgen report" and not {"script", "img"} & set(page.tags)
    assert page.texts.count(MARKUP) == 3 and page.tags.count("svg") == 7
    shares = [
        page.texts[page.texts.index(n) + 1]
        for n in ("Errors", "Cut at the limit", "Loops", "Duplicates")
    ]
    assert shares == ["25.0%", "25.0%", "0.0%", "25.0%"]


def test_the_report_finds_loops_that_ran_to_the_limit(tmp_path):
    job = FakeJob(tmp_path, rows=4, max_tokens=245)
    job.work(
        model=lambda key, tokens: 70 if tokens[7] == ord("0") else 1 + hash(tuple(tokens)) % 90
    )
    invoke("report", job.folder.root, "--output", tmp_path / "page.html")
    texts = Page((tmp_path / "page.html").read_text()).texts
    assert texts[texts.index("Loops") + 1] == "25.0%"
    invoke("report", job.folder.root, "--output", job.folder.root / "page.html", code=2)


def report(tmp_path):
    invoke("report", tmp_path / "out", "--output", tmp_path / "page.html")
    page = Page((tmp_path / "page.html").read_text())
    assert not {"script", "img"} & set(page.tags)
    return page.texts


def report_of(tmp_path, answers, **settings):
    """The page's texts, for an output with these texts or samples."""
    own = {} if "rollout" in settings or "prompt_variants" in settings else {"prompt_column": "q"}
    recipe = Recipe(max_model_len=64, edition=2, **own, **settings)
    rows, schema = len(answers) // recipe.n, pa.schema({"q": pa.string()})
    model, shards = ModelIdentity("none", None, "", ""), [Shard("none", 0, rows, "")]
    folder = OutputFolder(tmp_path / "out")
    manifest = join_job(folder, Manifest(datetime.now(), model, recipe, shards, schema, 50))
    samples = [Sample([i], "stop") if isinstance(a, str) else a for i, a in enumerate(answers)]
    for chunk in range(manifest.chunks):
        numbers = manifest.chunk_rows(chunk)
        inputs = pa.table([[f"Question {row}" for row in numbers]], schema)
        own = samples[numbers.start * recipe.n : numbers.stop * recipe.n]
        tools = [[{"type": "function", "function": {"name": "weather"}}]] * len(own)
        table = build_part(inputs, numbers, own, recipe, lambda ids, _: answers[ids[0]], {}, tools)
        with folder.part(chunk).open("wb") as file:
            write_part(file, table, recipe.n, manifest.identity, chunk, recipe.column)
    return report(tmp_path)


def following(texts, start, count):
    return texts[texts.index(start) + 1 :][:count]


def essays(count):
    rng = random.Random(0)
    return [" ".join(f"w{rng.randrange(10**6)}" for _ in range(80)) for _ in range(count)]


def test_the_data_comes_first_with_its_openings_and_near_duplicates(tmp_path):
    first, second, *rest = essays(7)
    answers = [first, f"{first} too", second, *(f"Sure, here\nis {text}" for text in rest)]
    texts = report_of(tmp_path, [*answers, "当然可以帮助你", Sample([], "error", MARKUP)])
    order = ("Samples, chosen at random", "Common openings", "Near-duplicates", "Commonest errors")
    assert sorted(order, key=texts.index) == list(order) and "Fields" not in texts
    assert texts.index("The engine") > texts.index("Settings") > texts.index(order[-1])
    assert following(texts, "The first 3 words", 4) == [
        *("4 different among 9 texts", "Sure, here is", "55.6%", "5")
    ]
    assert following(texts, "Near-duplicates", 1)[0].startswith("1 of 9 texts (11.1%)")
    assert not any("From a sample" in text for text in texts)


def test_a_large_job_is_sampled_with_each_rows_samples_together(tmp_path, monkeypatch):
    monkeypatch.setattr(report_summary, "READ_SAMPLES", 100)
    texts = report_of(tmp_path, [text for text in essays(500) for _ in "ab"], n=2)
    note, found = following(texts, "Near-duplicates", 2)
    assert 90 <= int(note.removeprefix("From a sample of ").split()[0]) <= 110
    assert "(50.0%)" in found and following(texts, "Duplicates", 2) == ["50.0%", "500"]


@pytest.mark.parametrize("stored", [{}, {"parse_json": True, "output_column": "verdict"}])
def test_json_fields_are_counted_and_compared_by_variant(tmp_path, stored):
    kinds = {"score": {"type": "integer"}, MARKUP: {"type": "array", "items": {"type": "string"}}}
    answers = [json.dumps({"score": n, MARKUP: ["a", "b"][: n % 2 + 1]}) for n in (1, 4, 1, 5)]
    texts = report_of(
        tmp_path,
        [*answers, Sample([0], "length"), Sample([], "error", "bad")],
        json_schema=json.dumps({"type": "object", "properties": kinds}),
        prompt_variants=json.dumps({"harsh": "Rate {{ q }}", "kind": "Praise {{ q }}"}),
        **stored,
    )
    assert following(texts, "score", 7) == [
        *("Mean 2.75, median 2.5, 1 to 5", "1", "50.0%", "2", "4", "25.0%", "1")
    ]
    assert following(texts, f"{MARKUP}[]", 7)[1:] == ["a", "57.1%", "4", "b", "42.9%", "3"]
    assert following(texts, "harsh", 6) == ["3", "0.0%", "33.3%", "66.7%", "1", "1"]
    assert following(texts, "kind", 6) == ["3", "33.3%", "0.0%", "0.0%", "1", "4.5"]
    assert "Praise Question 3" in texts and "Common openings" not in texts


def test_calls_of_tools_are_shown_and_counted(tmp_path):
    call = {"name": "weather", "arguments": {"city": "Oulu"}}
    answers = [f"<tool_call>{json.dumps(call)}</tool_call>", "It rains."]
    texts = report_of(tmp_path, answers, tool_calls=True)
    assert json.loads(following(texts, "tool_calls", 1)[0])[0]["function"] == call
    assert following(texts, "tool_calls (items)", 3)[1:] == ["0", "50.0%"]
    assert following(texts, "tool_calls[].function.arguments.city", 2)[1] == "Oulu"


def test_many_numbers_are_binned_and_odd_json_does_no_harm(tmp_path):
    odd = ['{"\\ud800": "\\udc00", "n": 1e999}', f'{{"n": {10**400}}}', "[" * 999 + "]" * 999, "0"]
    answers = [json.dumps({"n": n, "x": n / 8, "many": {f"k{n}": True}}) for n in range(120)]
    texts = report_of(tmp_path, odd + answers, json_schema="{}")
    assert following(texts, "10 to 19", 2) == ["8.2%", "10"]
    assert following(texts, "0 to 1.488", 2) == ["10.0%", "12"]
    assert "These are the first 40 fields. There are more." in texts


@pytest.mark.parametrize("prefix", ["", "talk"])
def test_a_rollouts_chat_is_shown_as_turns_beside_its_row(tmp_path, prefix):
    text = {"type": "string"}
    turn = {"type": "object", "properties": {"role": text, "content": text}}
    schema = {"type": "object", "properties": {"chat": {"type": "array", "items": turn}}}
    chat = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": MARKUP}]
    answers = [Sample([], "stop", result=json.dumps({"chat": chat}), calls=2)] * 2
    answers += [Sample([], "dropped")]
    answers += [Sample([], "error", f"KeyError: 'a'\nline {n}") for n in (1, 2)]
    settings = {"result_schema": json.dumps(schema), "output_column": prefix or None}
    texts = report_of(tmp_path, answers, rollout="f", **settings)
    name = f"{prefix}.chat".strip(".")
    assert following(texts, "Question 0", 4) == [
        *(f"{name} · user", "Why?", f"{name} · assistant", MARKUP)
    ]
    assert following(texts, "Dropped", 5) == ["20.0%", "1", "Duplicates", "20.0%", "1"]
    assert "Question 2" in following(texts, "Dropped (1)", 3)
    assert following(texts, "Commonest errors", 2) == ["2", "KeyError: 'a'"]
    assert following(texts, "chat (turns)", 2) == ["Mean 2, median 2, 2 to 2", "2"]


def test_a_pipelines_report_says_what_each_stage_kept_and_then_shows_its_data(tiny, tmp_path):
    (tmp_path / "job.yaml").write_text(
        "stages:\n- {name: topic, choice: [owls], max-tokens-column: limit}\n"
        "- {name: label, choice: [good], prompt-template: '{{ text }} {{ topic }}', where: id > 0}"
    )
    columns = {"id": range(5), "text": ["a", "b", "c", "d", None], "limit": [9, 9, 9, 2, 9]}
    pq.write_table(pa.table(columns), source := tmp_path / "in.parquet")
    invoke(*run_arguments(tiny, source, tmp_path / "out", "--job", tmp_path / "job.yaml"))
    texts = report(tmp_path)
    assert following(texts, "Lost", 13) == [
        *("topic", "complete", "5", "5", "2", "40.0%", "1 failed, 1 cut off, 1 filtered out"),
        *("label", "complete", "2", "2", "2", "100.0%"),
    ]
    order = ("Stage topic", "Stage label", "c owls", "The engine in stage topic")
    assert sorted(order, key=texts.index) == list(order)
