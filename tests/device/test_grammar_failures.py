"""Grammars that no sample can finish, that are large, or that fail in the middle of a sample."""

import json
from dataclasses import replace

import jsonschema
import pytest

from batchgen.device import grammar
from batchgen.device.schema_recursion import endless_reference
from batchgen.model.checkpoint import Checkpoint
from batchgen.store.folder import OutputFolder
from batchgen.store.manifest import read_manifest
from command import ids, refused, run

SELF, NODE = {"$ref": "#"}, {"$ref": "#/$defs/a~1b"}


def record(required=True, **properties):
    keys = {"required": list(properties) if required else [], "additionalProperties": False}
    return {"type": "object", "properties": properties, **keys}


def flag(schema):
    return f"--json-schema={json.dumps(schema)}"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([flag(record(next=SELF))], "requires itself"),
        # Free text at each level keeps llguidance from ever failing.
        ([flag(record(name={"type": "string"}, next=SELF))], "requires itself"),
        ([flag({"type": "array", "items": {"const": 1}, "minItems": 100000})], "context holds"),
        (["--regex=a{300}"], "the same 300 tokens or more, and the context holds 256"),
        ([flag({"type": "integer", "minimum": 5, "maximum": 2})], "minimum (5) is greater"),
        ([r"--regex=a[^\s\S]"], "no token can continue"),
        ([r"--regex=a[^\s\S]", "--reasoning"], "no token can continue"),
    ],
)
def test_a_grammar_that_no_sample_can_finish_is_refused(tiny, prompts, tmp_path, flags, cause):
    message = refused(tiny, prompts, tmp_path, *flags)
    assert f"{flags[0].partition('=')[0]} can't be used" in message and cause in message


@pytest.mark.parametrize(
    ("schema", "example"),
    [
        (record(False, next=SELF), {}),
        (record(next={"anyOf": [SELF, {"type": "null"}]}), {"next": None}),
        (record(next=SELF) | {"type": ["object", "null"]}, {"next": None}),
        (record(children={"type": "array", "items": SELF}), {"children": []}),
        ({"type": "array", "prefixItems": [{}], "items": SELF, "minItems": 1}, [0]),
        ({"required": ["next"], "properties": {"next": SELF}}, {"next": 0}),
        (record(False, x=NODE) | {"$defs": {"a/b": record(next=NODE)}}, {}),
        (record(x=NODE) | {"$defs": {"a/b": record()}}, {"x": {}}),
        (record(x={"const": SELF}), {"x": SELF}),
    ],
)
def test_a_recursive_schema_with_a_way_out_is_not_blamed(schema, example):
    jsonschema.validate(example, schema)
    assert endless_reference(schema) is None


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "array", "items": SELF, "minItems": 1},
        {"type": "array", "prefixItems": [{}], "items": SELF, "minItems": 2},
        {"type": "object", "required": ["x"], "additionalProperties": SELF},
        {"oneOf": [record(left=SELF), record(right=SELF)]},
        {"allOf": [{"type": "object"}, record(next=SELF)]},
        record(x=NODE) | {"$defs": {"a/b": record(back=SELF)}},
        {"anyOf": [record(next={"$ref": "#/anyOf/0"})]},
    ],
)
def test_each_way_for_a_schema_to_require_itself_is_found(schema):
    assert f'"$ref": "{endless_reference(schema)}"' in json.dumps(schema)


def test_a_job_that_the_first_release_began_keeps_its_endless_grammar(tiny, prompts, tmp_path):
    run(tiny, prompts, tmp_path, "--max-tokens=1")
    endless = json.dumps(record(name={"type": "string"}, next=SELF))
    recipe = replace(read_manifest(OutputFolder(tmp_path)).recipe, json_schema=endless, edition=1)
    assert (
        grammar.Grammar(recipe, Checkpoint(tiny)).start(False).compute_ff_bytes() == b'{"name": "'
    )


def test_600_optional_keys_and_3000_choices_work(tiny, prompts, tmp_path):
    schema = record(False, **{f"k{number}": {"const": 0} for number in range(600)})
    rows = run(tiny, prompts, tmp_path / "keys", flag(schema), "--max-tokens=200")
    answers = [json.loads(row["completion"]) for row in rows]
    assert any(answers) and all(map(jsonschema.Draft202012Validator(schema).is_valid, answers))
    labels = [f"label {number}" for number in range(3000)]
    rows = run(tiny, prompts, tmp_path / "labels", *(f"--choice={label}" for label in labels))
    assert {row["completion"] for row in rows} <= set(labels)


def test_a_failure_within_a_sample_gives_its_cause_and_spares_the_others_whatever_the_drafts(
    tiny, prompts, tmp_path, monkeypatch
):
    """After `{"b` come 40 optional keys, which are too many under this limit."""
    monkeypatch.setitem(grammar.LIMITS, "max_items_in_row", 30)
    wide = record(False, **{f"k{number}": {"const": 0} for number in range(40)})
    schema = {"anyOf": [record(a={"const": 1}), record(b=wide | {"required": ["k39"]})]}
    # The prompt makes the n-gram drafter propose the failing branch, which the model may not take.
    flags = (flag(schema), "--n=8", '--prompt-template={{ id }} assistant:{"b": {"k1": 0')
    rows = run(tiny, prompts, tmp_path / "plain", *flags, "--speculate=off")
    failed = [row for row in rows if row["finish_reason"] == "error"]
    assert 0 < len(failed) < len(rows)
    assert {row["completion"] for row in rows if row not in failed} == {'{"a": 1}'}
    for row in failed:
        assert row["error"].startswith("the grammar failed at token ")
        assert "max is 30" in row["error"] and "NaN" not in row["error"]
    drafted = run(tiny, prompts, tmp_path / "drafted", *flags, "--num-speculative-tokens=12")
    assert ids(drafted) == ids(rows)
    assert [row["error"] for row in drafted] == [row["error"] for row in rows]
