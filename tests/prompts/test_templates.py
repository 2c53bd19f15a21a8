"""A template is a function of its row, within limits, and what it leaves out is named."""

import hashlib
import random

import pytest

from batchgen.errors import Refusal
from batchgen.prompts.template import draws
from command import invoke
from row_prompts import save_rows, with_template

DRAW = "{{ range(1000) | random }} {{ [1, 2, 3] | random }} {{ lipsum(1, 0, 2, 3) }} {{ a }}"


@pytest.mark.parametrize("where", ["prompt", "chat"])
def test_draws_depend_on_the_jobs_seed_and_the_row_alone(rows, where):
    def texts(given, **settings):
        if where == "prompt":
            return rows.texts(given, prompt_template=DRAW, **settings)
        template = DRAW.replace("{{ a }}", "{{ messages[0].content }}")
        return rows.texts(given, with_template(template), prompt_column="a", **settings)

    given = [{"a": "<s>", "seed": n % 2} for n in range(20)]
    first = texts(given)
    assert len(set(first)) == 20 and len({text.split()[1] for text in first}) == 3
    assert not any("error" in text for text in first)
    assert texts([{"a": None}, *given[1:]])[1:] == first[1:]
    assert not set(texts(given, seed=1)) & set(first)
    assert texts(given, seed_column="seed") == first[:2] * 10


def test_the_word_random_is_no_draw():
    assert not draws('{{ a }} Pick a "random" word | random, or lipsum(). {{ a.random }}')
    assert all(map(draws, ["{{a|random}}", "{{ a | map('random') }}", "{% set b = lipsum() %}"]))


def test_a_draw_follows_the_documented_formula(rows):
    digest = hashlib.blake2b(b"7 1 prompt").digest()
    drawn = int(random.Random(int.from_bytes(digest, "little")).random() * 1000)
    flags = {"prompt_template": "{{ a }}{{ range(1000) | random }}", "no_chat_template": True}
    assert rows.texts([{"a": "x"}] * 2, seed=7, **flags)[1] == f"⟦<s>⟧x{drawn}"


def test_nan_is_null_and_takes_a_default_even_as_a_rows_only_cell(rows):
    given = [{"a": 1.5}, {"a": float("nan")}, {"a": " "}]
    texts = rows.texts(given, prompt_template="Is {{ a | default('none') }}", no_chat_template=True)
    assert texts == ["⟦<s>⟧Is 1.5", "⟦<s>⟧Is none", "error: the prompt is blank"]
    assert rows.texts(given[1:], prompt_column="a")[0] == "error: the prompt is null"


def test_a_difference_of_keys_keeps_their_order(rows):
    given = [{"a": dict.fromkeys("qwertyuiop", 1)}]
    assert "qwrtyuiop" in rows.texts(given, prompt_template="{{ (a.keys() - ['e']) | join }}")[0]


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ a.upper }}", "prints a method"),
        ("{{ a | map('upper') }}", "prints a method or a generator"),
        ("{{ 'x' ~ a | map('upper') }}", "prints a method or a generator"),
        ("{{ a * 10**12 }}", "over 67,108,864 characters"),
        ("{{ 10**12 * [a] }}", "over 67,108,864 characters"),
        ("{{ a }}{{ 9**(9**9) }}", "too long to print"),
        ("{{ a | center(10**15) }}", "MemoryError"),
        ("{% for i in range(99999) %}{{ a * 10**6 }}{% endfor %}", "over 67,108,864 characters"),
        ("{% for i in range(99999) %}{% for j in a * 99999 %}{% endfor %}{% endfor %}", "steps"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ a }}{{ f() }}", "recursion"),
    ],
)
def test_a_template_that_runs_away_fails_its_row(rows, template, cause):
    assert cause in rows.texts([{"a": "x"}], prompt_template=template)[0]


@pytest.mark.parametrize(
    "template",
    [
        "{{ " + "(" * 500 + "a" + ")" * 500 + " }}",
        "{{ a" + " ~ a | trim + a" * 2000 + " }}",
        "{% for x in a %}" * 30 + "{% endfor %}" * 30,
    ],
    ids=["parentheses", "operators", "loops"],
)
def test_a_template_that_jinja_cannot_compile_is_refused(rows, template):
    with pytest.raises(Refusal, match="nested too deeply"):
        rows.texts([{"a": "x"}], prompt_template=template)


@pytest.mark.parametrize(
    ("row", "flags", "warning"),
    [
        ({"instruction": "a", "input": "b"}, [], "'{{ instruction }} {{ input }}'"),
        ({"question": "a", "Context": "b"}, [], "without 'Context'"),
        ({"prompt": "a", "system": "b"}, [], "without 'system'"),
        ({"text": "a"}, ["--system-prompt=On {{ title }}"], "--system-prompt is not a template"),
        ({"text": "a", "b": "c"}, ["--prompt-template={{ text }} {b}"], "Write {{ b }}"),
        (
            {"text": "a"},
            ["--prompt-template={{ text }}1", "--prompt-template={{ text }}"],
            "--prompt-template is given 2 times",
        ),
        ({"text": "a", "tools": []}, ["--prompt-template={{ text }}"], "--tools-column tools"),
        ({"text": "a", "chat_template_kwargs": "{}"}, [], "'chat_template_kwargs' is not read"),
        ({"text": "a"}, ["--job=job.yaml"] * 3, "--job is given 3 times"),
    ],
)
def test_input_that_is_left_out_is_named(tiny, tmp_path, monkeypatch, row, flags, warning):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job.yaml").write_text("seed: 1")
    shown = invoke("plan", "--model", tiny, "--input", save_rows(tmp_path, [row]), *flags)
    assert warning in shown.stderr and "user:a" in shown.stdout


def test_a_column_that_was_named_draws_no_warning(tiny, tmp_path):
    source = save_rows(tmp_path, [{"instruction": "a", "input": "b"}])
    flags = ("--prompt-column=instruction", "--stop=x", "--stop=y")
    assert "arning" not in invoke("plan", "--model", tiny, "--input", source, *flags).stderr
