"""Requests with grammars of their own, beside requests with none."""

import json
import re
from dataclasses import replace
from unittest import mock

import pytest

from batchgen.device import grammar, masks
from batchgen.engine.plan import Constraint
from batchgen.engine.request import Request, Sample
from batchgen.model.checkpoint import Checkpoint
from batchgen.runtime.model_settings import sampling_rules
from batchgen.settings import Sampling
from batchgen.store.folder import OutputFolder
from batchgen.store.manifest import read_manifest
from command import run
from engines import random_prompts, real_engine, tokens_of
from fake_runner import allow_preemption, drain
from random_models import byte_tokenizer, random_model
from tape import Tape

KEYS = {"verdict": {"enum": ["accepted", "rejected"]}, "sure": {"type": "boolean"}}
SCHEMA = {"type": "object", "properties": KEYS, "required": [*KEYS], "additionalProperties": False}
CONSTRAINTS = [
    Constraint(json_schema=json.dumps(SCHEMA)),
    Constraint(),
    Constraint(regex="[A-C]{20}-[0-9]{1,3}"),
    Constraint(choice=("yes", 'né"e')),
]
PROMPTS = random_prompts(*range(5, 29, 2))


@pytest.fixture(scope="module")
def engine_for(tiny, prompts, tmp_path_factory):
    run(tiny, prompts, folder := tmp_path_factory.mktemp("job"), "--max-tokens=1")
    recipe, checkpoint = read_manifest(OutputFolder(folder)).recipe, Checkpoint(tiny)

    def build(speed=(), **settings):
        rules = sampling_rules(replace(recipe, **settings), checkpoint)
        return real_engine(random_model(), rules=rules, **dict(speed))

    return build


def generate(engine, constraints, samples=None):
    samples = samples or [Sample() for _ in constraints]
    drain(
        engine,
        [
            Request(row, 0, PROMPTS[row], 60, Sampling(), row, samples[row], constraint=constraint)
            for row, constraint in enumerate(constraints)
        ],
    )
    return samples


def text_of(sample):
    return byte_tokenizer().decode(sample.tokens, skip_special_tokens=True)


@pytest.mark.parametrize("tags", [(), ("<", ">")])
def test_each_request_gets_the_text_of_a_job_with_its_grammar(engine_for, tags):
    expected = [[]] * len(PROMPTS)
    for index, constraint in enumerate(CONSTRAINTS):
        engine = engine_for({"speculate": "off"}, reasoning_tags=tags, **constraint._asdict())
        expected[index::4] = tokens_of(generate(engine, [None] * len(PROMPTS)))[index::4]

    speed = {"num_speculative_tokens": 3, "kv_cache_memory_bytes": 110_000, "max_num_seqs": 5}
    speed |= {"overlap": True, "recorder": Tape, "max_num_batched_tokens": 32}
    engine = allow_preemption(engine_for(speed, reasoning_tags=tags, rollout="f"))
    samples = generate(engine, CONSTRAINTS * 3)
    assert tokens_of(samples) == expected
    assert engine.preemptions and engine.counts.accepted and not engine.runner.ctx.graphs.failure
    resumed = [Sample(tokens[: len(tokens) // 2]) for tokens in expected]
    assert tokens_of(generate(engine, CONSTRAINTS * 3, resumed)) == expected
    if not tags:
        assert json.loads(text_of(samples[0])).keys() == KEYS.keys()
        assert re.fullmatch(CONSTRAINTS[2].regex, text_of(samples[2]))


def test_a_request_may_replace_the_jobs_grammar_or_have_none(engine_for):
    constraints = [None, Constraint(choice=("own",)), Constraint()]
    samples = generate(engine_for(choice=("job",)), constraints)
    assert [text_of(sample) for sample in samples[:2]] == ["job", "own"]
    assert samples[2].tokens == generate(engine_for(), [None] * 3)[2].tokens


def test_a_grammar_that_does_not_compile_fails_only_its_own_request(engine_for):
    causes = {
        Constraint(regex="(a"): "unclosed group",
        Constraint(json_schema='{"type": "strnig"}'): "strnig",
        Constraint(json_schema="{"): "the schema can't be used",
        Constraint(json_schema="[" * 5000): "the schema can't be used",
        Constraint(json_schema=""): "the schema can't be used",
        Constraint(choice=("\ud800",)): "the choices can't be used",
        Constraint(regex="a{300}"): "the context holds 256",
    }
    engine = engine_for({"max_num_seqs": 3}, json_schema_column="schema")
    *failed, chosen, free = generate(engine, [*causes, Constraint(choice=("ok",)), None])
    for sample, cause in zip(failed, causes.values(), strict=True):
        assert sample.finish_reason == "error" and cause in sample.error
    assert text_of(chosen) == "ok" and len(free.tokens) > 3


def test_a_grammar_says_when_the_job_keeps_it_from_ending(engine_for):
    (sample,) = generate(engine_for(rollout="f", min_tokens=9), CONSTRAINTS[3:])
    assert "--min-tokens" in sample.error


def test_steps_without_a_grammar_neither_wait_nor_need_llguidance(engine_for):
    with mock.patch("llguidance.hf.from_tokenizer", side_effect=AssertionError):
        engine = engine_for(rollout="f")
        before = generate(engine, [None] * 4)
    generate(engine, CONSTRAINTS[:1] * 8)
    with mock.patch.object(masks, "Download", side_effect=AssertionError):
        after = generate(engine, [None] * 4)
    assert tokens_of(before) == tokens_of(after) == tokens_of(generate(engine_for(), [None] * 4))


def test_only_the_latest_grammars_stay_compiled(engine_for, monkeypatch):
    monkeypatch.setattr(grammar, "CACHED_GRAMMARS", 2)
    engine = engine_for({"max_num_seqs": 1}, rollout="f")
    with mock.patch.object(grammar, "_compile", wraps=grammar._compile) as compiled:
        generate(engine, [Constraint(regex=letter) for letter in "ababcba"])
    assert compiled.call_count == len("abca")
